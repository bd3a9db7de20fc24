"""The participant's commands: client, status, claim and leave."""

__lazy_modules__ = [
    "fedchain.formatting.status",
    "fedchain.parties.participant",
    "fedchain.parties.party",
    "fl_ledger.contract.reverts",
]

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from fedchain.cli import completion, options
from fedchain.cli.help_layout import format_examples
from fedchain.cli.key_value import parse_key_values
from fedchain.cli.output import print_result, with_reporting
from fedchain.formatting.status import format_status
from fedchain.parties.participant import Participant
from fedchain.parties.party import Party
from fedchain.session import Session
from fedchain.shard import Shard
from fedchain.startup import pause_garbage_collection
from fl_common.loopback import COORDINATOR_URL
from fl_ledger.contract.reverts import format_time


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("write it like 2/5, for the second of five", param_hint="--shard")
    return int(match[1]), int(match[2])


@click.command(epilog=format_examples("client invitation.json --account alice --data mine.csv"))
@options.with_session(spends=True, invitation=True)
@click.option("--data", type=options.EXISTING_PATH, help="Your data: a file or a directory.")
@options.missing
@click.option("--shard", metavar="I/N", help="Or part I of N of the task's built-in data set.")
@options.data_dir
@click.option(
    "--check",
    "only_check",
    is_flag=True,
    help="Spend nothing. With --yes, also predict the verdict.",
)
@click.option(
    "--skip-label-check", is_flag=True, help="Go on though labels, units or the trial look wrong."
)
@options.trust_code
@click.option(
    "--coordinator", "coordinator_url", help=f"[default: the invitation's, or {COORDINATOR_URL}]"
)
@click.option("--ca-cert", type=options.EXISTING_FILE, help="Without a pin, trust only this PEM.")
@click.option(
    "--behaviour",
    default="honest",
    shell_complete=completion.complete_behaviours,
    help="Or an attack, such as label-flip.",
)
@click.option(
    "--set", "attack_settings", metavar="attack.NAME=VALUE", multiple=True, help="Its options."
)
@click.option("--patience", type=options.COUNT, default=5, help="Unpaid rounds before it stops.")
@click.option(
    "--wait",
    type=click.IntRange(0, 10**9),
    help="Seconds to wait for a silent coordinator or node.  [default: 60 at first, then 600]",
)
@options.device
@with_reporting
def client(
    session: Session,
    data: Path | None,
    shard: str | None,
    data_dir: Path | None,
    only_check: bool,
    behaviour: str,
    attack_settings: tuple[str, ...],
    patience: int,
    **preflight_options: Any,
) -> None:
    """Check your data, join, then train and upload each round."""
    if (data is None) == (shard is None):
        raise click.UsageError("give either --data or --shard")
    attack = parse_key_values(attack_settings, "--set", lambda key: key.removeprefix("attack."))

    participant = Participant.from_session(session)
    source = data or Shard(*_parse_shard(str(shard)), data_dir)
    if only_check:
        check = participant.check(source, **preflight_options)
        advice = (
            "Run this without --check to take part."
            if check.ok
            else "Updates on this data may go unpaid."
        )
        text = f"{check}\nNothing was spent. {advice}"
        return print_result({"ok": check.ok, **asdict(check)}, text)
    account_status = participant.take_part(
        source, patience=patience, behaviour=behaviour, attack_settings=attack, **preflight_options
    )
    format_amount, parts = participant.format, ["Finished."]
    if account_status["claimable"]:
        parts.append(
            f"`fedchain claim` takes out {format_amount(account_status['claimable'])} now."
        )
    if account_status["unvested"]:
        vesting_time = format_time(account_status["next_vesting"])
        unvested = format_amount(account_status["unvested"])
        parts.append(f"{unvested} will vest from {vesting_time}, or at closing.")
    return print_result(account_status, " ".join(parts))


@click.command(epilog=format_examples("status invitation.json --account alice"))
@options.with_session(invitation=True)
@click.option("--client", "address", help="Show this address, instead of your key's.")
@with_reporting
@pause_garbage_collection()
def status(session: Session, address: str | None) -> None:
    """Show the offer and its risks, and your pay and verdicts."""
    result = Party.from_session(session).status(address)
    print_result(result, format_status(session.federation, result))


@click.command(epilog=format_examples("claim invitation.json --account alice"))
@options.with_session(spends=True, invitation=True)
@click.option("--to", help="Send it to this address, instead of your key's.")
@with_reporting
@pause_garbage_collection()
def claim(session: Session, to: str | None) -> None:
    """Take out vested pay and an unlocked stake.

    After closing, it also takes out unspent deposits.
    """
    party = Party.from_session(session)
    payout = party.claim(to)
    amounts = {"pay": payout.pay, "stake": payout.stake, "refund": payout.refund}
    parts = [f"{party.format(value)} of {name}" for name, value in amounts.items() if value]
    print_result(asdict(payout), f"Sent {' and '.join(parts) or party.format(0)} to {payout.to}.")


@click.command(epilog=format_examples("leave invitation.json --account alice"))
@options.with_session(spends=True, invitation=True)
@with_reporting
@pause_garbage_collection()
def leave(session: Session) -> None:
    """Give notice. The stake unlocks when today's pay vests."""
    notice = Participant.from_session(session).leave()
    vesting_time = format_time(notice.unlocks_at)
    print_result(
        asdict(notice),
        f"Gave notice. Run `fedchain claim` after {vesting_time} for all pay and stake.",
    )
