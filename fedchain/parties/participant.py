"""The operations of a participant, who holds data: preflight check, training and leaving."""

__lazy_modules__ = [
    "fedchain.operations.join",
    "fl_core.behaviours",
    "fl_node.preflight",
    "fl_node.trial",
]

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypedDict, Unpack

from fedchain import prompts
from fedchain.consent import get_trust_callback
from fedchain.errors import CommandError
from fedchain.operations.claim import ExitNotice, give_notice
from fedchain.operations.join import PreparedClient, TrialGate, prepare_client
from fedchain.operations.status import read_status
from fedchain.parties.party import Party, to_optional_path
from fedchain.shard import Shard
from fedchain.startup import preload_torch
from fedchain.workspace.directory import Location
from fedchain.workspace.fixed_settings import read_deployed_task
from fedchain.workspace.invitation import Invitation
from fl_common.loopback import COORDINATOR_URL
from fl_common.settings import get_registered
from fl_core.behaviours import check_options, load_behaviour
from fl_node.preflight import PreflightResult
from fl_node.trial import SkippedTrial

log = logging.getLogger(__name__)


class PreflightOptions(TypedDict, total=False):
    """The options of `fedchain client` that also apply to its preflight check."""

    missing: Sequence[str | float] | None
    trust_code: bool
    skip_label_check: bool
    coordinator_url: str | None
    ca_cert: Location | None
    wait: float | None
    device: str


class Participant(Party):
    """A data holder, who trains a client of the federation and is paid for its updates."""

    def check(self, data: Location | Shard, **options: Unpack[PreflightOptions]) -> PreflightResult:
        """Return the preflight check of `data`, its labels, the connection and the funds.

        It spends nothing, and raises one of `USER_ERRORS` if a check fails. It sends an update for
        a trial verdict only with `yes=True`, or if the user agrees on a terminal.
        """
        with self._prepare_client(
            data, options, lambda _is_member: self._ask_trial_consent(), exclusive=False
        ) as client:
            return client.check

    def _ask_trial_consent(self) -> "SkippedTrial | None":
        """Unlike `Session.confirm`, it also asks on a local chain, since the data is real."""
        if self._session.yes:
            return None
        if prompts.has_terminal():
            with suppress(CommandError):
                prompts.ask_confirmation(
                    "Send the coordinator one update trained on your data, to predict its verdict?"
                )
                return None
        return SkippedTrial(
            "that sends the coordinator one update trained on your data; pass `yes=True` to agree"
        )

    def take_part(
        self,
        data: Location | Shard,
        *,
        patience: int = 5,
        behaviour: str = "honest",
        attack_settings: Mapping[str, object] | None = None,
        **options: Unpack[PreflightOptions],
    ) -> dict[str, Any]:
        """Check `data`, join, train until the last round, and return the `account` of `status`.

        Stop after `patience` unpaid rounds. `attack_settings` are the options of `behaviour`. Raise
        one of `USER_ERRORS` if a check fails, a trial update is not accepted, or it is banned.
        """
        preload_torch()
        check_options([behaviour], attack_settings or {})
        loaded_behaviour = load_behaviour(behaviour, attack_settings or {})

        def gate_trial(is_member: bool) -> SkippedTrial | None:
            if behaviour != "honest":
                return SkippedTrial("an attack gets no trial")
            # The trial precedes the prompt for joining, which the user may still decline.
            may_decline = not (is_member or self._session.node.is_local)
            return self._ask_trial_consent() if may_decline else None

        with self._prepare_client(data, options, gate_trial, exclusive=True) as client:
            check = client.check
            log.info("%s", check.format_measurements())
            for warning in check.warnings:
                log.warning("%s", warning)
            log.log(logging.INFO if check.ok else logging.WARNING, "%s", check.prediction)
            client.take_part(self._session.confirm, loaded_behaviour, patience)
        status = read_status(client.federation, client.account.address)
        account_status: dict[str, Any] = status["account"]
        if account_status["status"] == "banned":
            reason = (
                account_status["updates"][-1]["reason"] if account_status["updates"] else "failed"
            )
            raise CommandError(
                f"banned, as the last update {reason}; see `fedchain status`", code="banned"
            )
        return account_status

    def leave(self) -> ExitNotice:
        """Give notice, and return when the stake unlocks, which is when today's pay vests."""
        session = self._session
        return give_notice(session.federation, session.load_signer(), session.confirm)

    def _prepare_client(
        self,
        data: Location | Shard,
        options: PreflightOptions,
        trial_gate: TrialGate,
        *,
        exclusive: bool,
    ) -> AbstractContextManager[PreparedClient]:
        for name in options:
            get_registered("option", name, PreflightOptions.__annotations__)
        trust_code = get_trust_callback(options.get("trust_code", False))
        invitation = self._get_invitation(options.get("coordinator_url"))
        account = self._session.load_signer()

        preload_torch()
        return prepare_client(
            invitation,
            self._session.federation,
            account,
            data if isinstance(data, Shard) else Path(data),
            trust_code=trust_code,
            trial_gate=trial_gate,
            missing=options.get("missing"),
            device=options.get("device", "auto"),
            check_labels=not options.get("skip_label_check"),
            wait=options.get("wait"),
            ca_certificate=to_optional_path(options.get("ca_cert")),
            exclusive=exclusive,
        )

    def _get_invitation(self, coordinator_url: str | None) -> Invitation:
        """Return the session's invitation or, in the sponsor's directory, an equivalent one."""
        session = self._session
        federation = session.federation
        invitation = session.invitation or Invitation(
            chain_id=federation.node.chain_id,
            contract=federation.address,
            coordinator_url=COORDINATOR_URL,
            task=read_deployed_task(session.workspace, federation),
        )
        return invitation.model_copy(
            update={"coordinator_url": coordinator_url} if coordinator_url else {}
        )
