"""A calibration's result, and the limits that `deploy` enforces. It imports no torch."""

from typing import Annotated

from pydantic import BaseModel, Field

from fl_common.settings import Settings

ENFORCED_POLICY = "guard"
"""A sponsor who chooses another policy accepts its error rates."""
LABEL_FLIP = "label-flip"
ENFORCED_ATTACKS = (LABEL_FLIP, "free-rider")
MAX_PAY_SHARE = 0.1
MIN_HONEST_PAID_RATE = 0.9
# One ban among a hundred clients is disclosed, but is too little evidence to refuse a task.
MAX_HONEST_BANS = 1

_Rate = Annotated[float, Field(ge=0, le=1)]


class HonestRates(Settings):
    """The part of a calibration that clients see. Nothing proves it."""

    honest_paid_rate: _Rate
    """The fraction of honest updates that were paid, and not forfeited by a ban."""
    honest_ban_rate: _Rate
    honest_clients: int = Field(ge=1, le=10**6)
    """The number of simulated honest clients."""


class ClientCounts(BaseModel):
    """Totals over a group of simulated clients. `paid_updates` excludes forfeits."""

    clients: int
    banned: int
    updates: int
    paid_updates: int


class AttackResult(ClientCounts):
    """Here `paid_updates` counts only dishonest updates."""

    pay_share: float
    """The fraction of all pay that the attack keeps, if a third of the clients use it."""
    options: dict[str, int]
    """The attack's options, as in `simulate --set attack.NAME=VALUE`."""


class Calibration(BaseModel):
    """The error rates of `policy` in `federations` simulated runs of `rounds` rounds."""

    policy: str
    honest_paid_rate: float
    honest_ban_rate: float
    honest: ClientCounts
    honest_by_kind: dict[str, ClientCounts]
    attacks: dict[str, AttackResult]
    federations: int
    rounds: int
    client_samples: int
    """The row count of an attacker, and of a typical honest client."""
    validation_samples: int
    validation_samples_needed: int | None = None
    """Estimated only if label flippers exceed `MAX_PAY_SHARE`, and the data show their harm."""

    def get_honest_rates(self) -> HonestRates:
        """Return the part that clients may see."""
        return HonestRates(
            honest_paid_rate=self.honest_paid_rate,
            honest_ban_rate=self.honest_ban_rate,
            honest_clients=self.honest.clients,
        )

    def list_overpaid_attacks(self) -> list[str]:
        """Return those of `ENFORCED_ATTACKS` that keep more than `MAX_PAY_SHARE`."""
        return [name for name in ENFORCED_ATTACKS if self.attacks[name].pay_share > MAX_PAY_SHARE]

    def list_violations(self) -> list[str]:
        """Return a phrase for each limit that the rates exceed."""
        violations = [
            f"{name} would keep {self.attacks[name].pay_share:.1%} of the pay"
            f" (limit {MAX_PAY_SHARE:.0%})"
            for name in self.list_overpaid_attacks()
        ]
        if self.honest_paid_rate < MIN_HONEST_PAID_RATE:
            violations.append(
                f"only {self.honest_paid_rate:.1%} of honest updates would be paid"
                f" (limit {MIN_HONEST_PAID_RATE:.0%})"
            )
        if self.honest.banned > MAX_HONEST_BANS:
            violations.append(f"{self.honest_ban_rate:.1%} of honest clients would be banned")
        return violations
