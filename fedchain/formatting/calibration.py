"""Formats a calibration, and the advice for one that `deploy` refuses."""

from fedchain.calibration.result import (
    ENFORCED_POLICY,
    LABEL_FLIP,
    Calibration,
    ClientCounts,
)
from fedchain.formatting.tables import format_table


def describe_honest_rates(paid_rate: float, ban_rate: float, client_count: int) -> str:
    """Return a phrase with `paid_rate`, and the `ban_rate` of `client_count` honest clients."""
    return (
        f"{paid_rate:.1%} of honest updates were paid, and {ban_rate:.1%} of {client_count} honest"
        " clients were banned"
    )


def _describe_honest_clients(calibration: Calibration) -> str:
    return describe_honest_rates(
        calibration.honest_paid_rate, calibration.honest_ban_rate, calibration.honest.clients
    )


def summarise_calibration(calibration: Calibration) -> list[str]:
    """Return two lines, with the honest rates and the pay shares of `calibration`."""
    shares = (f"{name} {attack.pay_share:.0%}" for name, attack in calibration.attacks.items())
    return [
        f"in simulation, {_describe_honest_clients(calibration)}",
        f"the pay that an attack keeps if a third of the clients use it: {', '.join(shares)}",
    ]


def advise_on_violations(calibration: Calibration) -> str:
    """Return what could bring `calibration` within the limits, as the next step of an error."""
    current, needed = calibration.validation_samples, calibration.validation_samples_needed
    if LABEL_FLIP not in calibration.list_overpaid_attacks():
        cause = "more validation rows are unlikely to help"
    elif needed is None:
        cause = (
            f"the {current:,} validation rows show no effect of flipped labels, so even many more"
            " may not suffice"
        )
    elif needed <= current:
        cause = (
            f"about {needed:,} validation rows should reveal flipped labels and there are"
            f" {current:,}, so more are unlikely to help"
        )
    else:
        return (
            f"about {needed:,} validation rows should suffice, instead of {current:,}, so label"
            " more samples and raise split.validation_samples in task.toml"
        )
    return f"{cause}; check the label, or try another model or training.lr in task.toml"


def format_calibration(calibration: Calibration) -> str:
    """Return `calibration` as a table, with a conclusion."""

    def format_row(name: str, counts: ClientCounts, pay_share: str = "") -> list[str]:
        values = counts.clients, counts.banned, counts.updates, counts.paid_updates
        return [name, *map(str, values), pay_share]

    rows = [
        ["behaviour", "clients", "banned", "updates", "paid", "pay share"],
        *(format_row(f"honest, {kind}", c) for kind, c in calibration.honest_by_kind.items()),
        *(format_row(name, a, f"{a.pay_share:.1%}") for name, a in calibration.attacks.items()),
    ]
    lines = [
        format_table(rows),
        "",
        f"Under {calibration.policy}, {_describe_honest_clients(calibration)}.",
        f"Most clients had {calibration.client_samples:,} rows, for {calibration.rounds} rounds.",
        "A pay share is what the attack keeps if a third of the clients use it.",
    ]
    if calibration.policy == ENFORCED_POLICY and (violations := calibration.list_violations()):
        lines.append(
            f"`fedchain deploy` refuses such a task: {' and '.join(violations)};"
            f" {advise_on_violations(calibration)}."
        )
    return "\n".join(lines)
