"""Whether a policy met its targets in one case, over several seeds."""

from dataclasses import dataclass
from statistics import fmean

from benchmarks.defence.cases import Case
from fedchain.simulation.batch import Run
from fedchain.simulation.population import HONEST

MIN_HONEST_PAID_RATE = 0.95
MAX_ATTACKER_PAY_SHARE = 0.02
MAX_SUCCESS_GAP = 0.05


@dataclass(frozen=True)
class Score:
    """Means over the seeds. `gap` is accuracy minus the oracle's, and bans are a total."""

    case: Case
    gap: float
    honest_paid: float
    honest_banned: int
    attacker_pay: float
    misses: list[str]


def _compute_mean_utility(run: Run, *, honest: bool) -> float:
    clients = [c for c in run["clients"] if (c["behaviour"] == HONEST) == honest]
    return fmean(client["utility"] for client in clients)


def compute_allowed_pay_share(attack: object, honest_count: int) -> float:
    """Return the share that `attack` earns by real work: clones do that of one client."""
    return (attack == "clone") / (honest_count + 1)


def compute_score(case: Case, runs: list[Run], oracles: list[Run]) -> Score:
    def compute_mean(key: str, selected_runs: list[Run] = runs) -> float:
        return fmean(run[key] for run in selected_runs)

    gap = compute_mean("accuracy") - compute_mean("accuracy", oracles)
    paid, pay = compute_mean("honest_paid_rate"), compute_mean("attacker_pay_share")
    banned = sum(run["honest_banned"] for run in runs)
    honest = sum(client["behaviour"] == HONEST for client in runs[0]["clients"])
    max_pay = MAX_ATTACKER_PAY_SHARE + compute_allowed_pay_share(
        case.settings.get("attack"), honest
    )
    misses = {
        f"accuracy {100 * gap:+.1f}": gap < -case.accuracy_tolerance,
        f"paid {paid:.0%}": paid < MIN_HONEST_PAID_RATE,
        f"{banned} banned": banned > 0,
        f"pay {pay:.0%}": pay > max_pay,
    }
    if runs[0]["attacker_utility"] is not None:
        attacker_advantage = fmean(
            _compute_mean_utility(run, honest=False) - _compute_mean_utility(run, honest=True)
            for run in runs
        )
        misses["profitable"] = attacker_advantage >= 0
    if runs[0]["attack_success"] is not None:
        success = compute_mean("attack_success") - compute_mean("attack_success", oracles)
        misses[f"success {100 * success:+.0f}"] = success > MAX_SUCCESS_GAP
    return Score(case, gap, paid, banned, pay, [miss for miss, fails in misses.items() if fails])
