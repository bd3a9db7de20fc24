"""Pools the clients of finished runs into paid rates and pay shares."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from statistics import fmean
from typing import Any

from benchmarks.defence.scoring import compute_allowed_pay_share
from benchmarks.suite.cases import CLIENT_KINDS, SuiteCase
from fedchain.simulation.batch import Run
from fedchain.simulation.population import HONEST

Client = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """A finished run."""

    task: str
    case: SuiteCase
    seed: int
    run: Run


def get_client_kind(client: Client) -> str:
    """Return the name of the behaviour of `client`, without its file."""
    return str(client["behaviour"]).rpartition(":")[2]


def _is_honest(client: Client) -> bool:
    return get_client_kind(client) in (HONEST, *CLIENT_KINDS)


def list_honest_clients(outcomes: Iterable[Outcome]) -> list[Client]:
    return [c for outcome in outcomes for c in outcome.run["clients"] if _is_honest(c)]


def compute_paid_rate(clients: list[Client]) -> float:
    """Return the share of the updates of `clients` whose pay they kept."""
    update_count = sum(client["updates"] for client in clients)
    return float(sum(client["paid_updates"] for client in clients) / max(1, update_count))


def count_bans(clients: list[Client]) -> int:
    return sum(client["banned"] for client in clients)


def compute_net_pay_share(outcome: Outcome) -> float:
    """Return the attackers' share of the pay, minus the share that their real work has earned."""
    allowed = compute_allowed_pay_share(outcome.case.attack, len(list_honest_clients([outcome])))
    return max(0.0, float(outcome.run["attacker_pay_share"]) - allowed)


def compute_behaviour_pay_share(
    run: Run, behaviour: str, attacker_share: Fraction | None = None
) -> float:
    """Return the pay share if every attacker of `run` had earned what those of `behaviour` did.

    The attackers count as `attacker_share` of the clients, by default their share in `run`.
    """
    honest = [client for client in run["clients"] if _is_honest(client)]
    selected = [client for client in run["clients"] if client["behaviour"] == behaviour]
    share = attacker_share or 1 - Fraction(len(honest), len(run["clients"]))
    dishonest_pay = share * fmean(client["earned_dishonestly"] for client in selected)
    total_pay = share * fmean(client["earned"] for client in selected)
    total_pay += (1 - share) * fmean(client["earned"] for client in honest)
    return dishonest_pay / (total_pay or 1)
