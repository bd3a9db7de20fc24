"""A simulation's contract, deployed in process, funded and joined."""

__lazy_modules__ = ["fl_ledger.providers.in_process"]

from collections.abc import Sequence

from coordinator.rules import Selection
from fedchain.errors import CommandError
from fl_core.progress import track
from fl_ledger.audit.account_state import ClientState
from fl_ledger.audit.reconciliation import audit_federation
from fl_ledger.contract.federation import Federation
from fl_ledger.contract.records import MAX_UNITS, Member, Terms
from fl_ledger.providers.in_process import InProcessNode


class SimulatedChain:
    """A contract with `terms`, and one member for each of `tiers`, with ids from 1."""

    def __init__(self, terms: Terms, tiers: Sequence[int]) -> None:
        self.node = node = InProcessNode()
        sponsor, self.coordinator_account = map(node.get_account, ("sponsor", "coordinator"))
        self.federation = Federation.deploy(node, sponsor, terms, self.coordinator_account.address)
        self.federation.fund(sponsor, MAX_UNITS * terms.unit)
        accounts = [node.get_account(f"client {number}") for number in range(1, len(tiers) + 1)]
        for tier in sorted(set(tiers)):
            invited = [a.address for a, t in zip(accounts, tiers, strict=True) if t == tier]
            self.federation.invite(sponsor, invited, tier)
        for account in track(accounts, "clients join", len(accounts)):
            self.federation.join(account)

    def remove_banned(self, members: list[Member], selection: Selection) -> list[Member]:
        """Return the `members` that the latest settlement did not ban, as `selection` needs."""
        if selection == "reputation":
            return [member for member in self.federation.get_members() if not member.banned]
        # Reading every record costs more than settling, and only bans matter here.
        block_number = self.node.get_block_number()
        events = self.federation.iter_events(block_number, block_number)
        banned = {event.args["id"] for event in events if event.name == "Banned"}
        return [member for member in members if member.id not in banned]

    def audit_clients(self) -> list[ClientState]:
        """Return each client's audited state. Raise CommandError if the audit fails."""
        audit = audit_federation(self.federation)
        if not audit.ok:
            raise CommandError(
                f"the audit failed, which is a bug; report: {audit.problems[0]}",
                code="audit-failed",
            )
        return list(audit.clients)
