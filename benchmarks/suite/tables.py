"""The Markdown tables of each section. A number in parentheses is a count of runs."""

from collections import Counter
from collections.abc import Callable, Iterable
from statistics import fmean

from benchmarks.harness.markdown import format_markdown_table
from benchmarks.suite.cases import CORE_ATTACKS, list_scaled_behaviours
from benchmarks.suite.scoring import (
    Client,
    Outcome,
    compute_behaviour_pay_share,
    compute_net_pay_share,
    compute_paid_rate,
    count_bans,
    get_client_kind,
    list_honest_clients,
)
from fedchain.simulation.oracle import ORACLE
from fl_ledger.contract.reasons import Reason, get_reason_name

MAX_MEAN_PAY_SHARE = 0.03
_ALL = "**all**"


def group_by[T](items: Iterable[T], get_key: Callable[[T], str]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def _group_by_task(outcomes: list[Outcome]) -> dict[str, list[Outcome]]:
    return group_by(outcomes, lambda outcome: outcome.task) | {_ALL: outcomes}


def _format_mean_share(values: list[float]) -> str:
    return f"{fmean(values):.1%} ({len(values)})" if values else ""


def format_paid_rate(outcomes: list[Outcome]) -> str:
    rate = compute_paid_rate(list_honest_clients(outcomes))
    return f"{rate:.1%} ({len(outcomes)})" if outcomes else ""


def _format_honest_cells(outcomes: list[Outcome]) -> list[str]:
    return [format_paid_rate(outcomes), str(count_bans(list_honest_clients(outcomes)))]


def _format_reasons(clients: list[Client]) -> str:
    counts = sum((Counter(client["reasons"]) for client in clients), Counter[str]())
    del counts[get_reason_name(Reason.PASSED)]
    return ", ".join(f"{reason} {count}" for reason, count in counts.most_common(3))


def format_honest_tables(outcomes: list[Outcome]) -> list[str]:
    variants = list(dict.fromkeys(outcome.case.variant for outcome in outcomes))
    by_task = [["task", *variants, "paid", "banned", "client-runs"]]
    for task, selected in _group_by_task(outcomes).items():
        rates = [format_paid_rate([o for o in selected if o.case.variant == v]) for v in variants]
        client_count = len(list_honest_clients(selected))
        by_task.append([task, *rates, *_format_honest_cells(selected), f"{client_count:,}"])
    by_kind = [["client", "paid", "banned", "client-runs", "lowest paid on", "refused for"]]
    pairs = [(o.task, client) for o in outcomes for client in list_honest_clients([o])]
    for kind, kind_pairs in sorted(group_by(pairs, lambda p: get_client_kind(p[1])).items()):
        clients = [client for _, client in kind_pairs]
        lowest_rate, lowest_task = min(
            (compute_paid_rate([client for _, client in task_pairs]), task)
            for task, task_pairs in group_by(kind_pairs, lambda pair: pair[0]).items()
        )
        by_kind.append(
            [
                *(kind, f"{compute_paid_rate(clients):.1%}", str(count_bans(clients))),
                f"{len(clients):,}",
                f"{lowest_task} {lowest_rate:.1%}" if lowest_rate < 1 else "",
                _format_reasons(clients),
            ]
        )
    return [format_markdown_table(by_task), format_markdown_table(by_kind)]


def _format_behaviour_pay_share(outcomes: list[Outcome], behaviour: str) -> str:
    runs = [o.run for o in outcomes if any(c["behaviour"] == behaviour for c in o.run["clients"])]
    return _format_mean_share([compute_behaviour_pay_share(run, behaviour) for run in runs])


def format_core_tables(outcomes: list[Outcome]) -> list[str]:
    behaviours = {
        f"{attack} x{scale:g}": behaviour
        for attack in CORE_ATTACKS
        for scale, behaviour in list_scaled_behaviours(attack).items()
    }
    rows = [["task", "attacking", *behaviours, "honest paid", "honest banned"]]
    for task, task_outcomes in _group_by_task(outcomes).items():
        for share, selected in group_by(task_outcomes, lambda o: o.case.variant).items():
            shares = [_format_behaviour_pay_share(selected, name) for name in behaviours.values()]
            rows.append([task, share, *shares, *_format_honest_cells(selected)])
    return [format_markdown_table(rows)]


def _format_attack_table(
    title: str,
    groups: dict[str, list[Outcome]],
    get_part: Callable[[Outcome], str],
    oracle_accuracies: dict[tuple[str, int], float],
) -> str:
    """Return a row for each of `groups`, which lists its parts that exceed the pay limit."""
    header = [title, "pay share", "accuracy gap", "honest paid", "honest banned"]
    rows = [[*header, f"over {MAX_MEAN_PAY_SHARE:.0%}"]]
    for name, outcomes in groups.items():
        gaps = [
            100 * (outcome.run["accuracy"] - oracle_accuracies[outcome.task, outcome.seed])
            for outcome in outcomes
            if (outcome.task, outcome.seed) in oracle_accuracies
        ]
        shares = {
            part: fmean(map(compute_net_pay_share, selected))
            for part, selected in group_by(outcomes, get_part).items()
        }
        rows.append(
            [
                name,
                _format_mean_share(list(map(compute_net_pay_share, outcomes))),
                f"{fmean(gaps):+.1f} ({len(gaps)})" if gaps else "",
                *_format_honest_cells(outcomes),
                ", ".join(f"{p} {s:.0%}" for p, s in shares.items() if s > MAX_MEAN_PAY_SHARE),
            ]
        )
    return format_markdown_table(rows)


def format_attack_tables(outcomes: list[Outcome]) -> list[str]:
    def get_attack(outcome: Outcome) -> str:
        return str(outcome.case.attack)

    accuracies = {(o.task, o.seed): o.run["accuracy"] for o in outcomes if o.case.variant == ORACLE}
    if not (attacked := [outcome for outcome in outcomes if outcome.case.attack]):
        return []
    by_attack = group_by(attacked, get_attack)
    return [
        _format_attack_table("task", _group_by_task(attacked), get_attack, accuracies),
        _format_attack_table("attack", by_attack, lambda outcome: outcome.task, accuracies),
    ]
