"""The sponsor's commands: calibrate, deploy, fund, invite, appoint and close."""

__lazy_modules__ = [
    "fedchain.formatting.calibration",
    "fedchain.parties.sponsor",
    "fedchain.workspace.invitation",
    "fl_ledger.contract.reverts",
    "fl_node.http_client",
]

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from fedchain.cli import options
from fedchain.cli.help_layout import format_examples
from fedchain.cli.output import print_result, with_reporting
from fedchain.formatting.calibration import format_calibration
from fedchain.parties.sponsor import Sponsor
from fedchain.session import DEV_SPONSOR, Session
from fedchain.startup import pause_garbage_collection
from fedchain.workspace.invitation import Invitation
from fl_common.loopback import COORDINATOR_PORT, is_loopback
from fl_ledger.contract.reverts import format_time
from fl_node.http_client import parse_url


@click.command(epilog=format_examples("calibrate", "calibrate my-federation --json"))
@click.argument("directory", metavar="[DIR]", type=options.DIRECTORY, default=".")
@options.data_dir
@options.device
@click.option("--seed", type=click.IntRange(0, 2**63), help="The seed that `deploy` will get.")
@with_reporting
def calibrate(directory: Path, **values: Any) -> None:
    """Measure how often verdicts are wrong on your task.

    It simulates honest clients and attackers on your test data, and spends nothing.
    """
    calibration = Sponsor.from_session(Session(None, directory)).calibrate(**values)
    print_result(calibration.model_dump(), format_calibration(calibration))


@click.command(epilog=format_examples("deploy", "deploy --account sponsor --coordinator operator"))
@options.with_session(contract=False, spends=True)
@click.option("--coordinator", help="Its address or key name.  [default on a local chain: dev1]")
@options.data_dir
@options.device
@click.option("--seed", type=click.IntRange(0, 2**63), help="Repeat a run. Local chains only.")
@click.option("--test-token", is_flag=True, help="Pay in a test stablecoin. Local chains only.")
@click.option("--allow-weak-start", is_flag=True, help="Go on if verdicts would be unreliable.")
@with_reporting
def deploy(session: Session, **values: Any) -> None:
    """Train the first model, calibrate, deploy and fund."""
    sponsor = Sponsor.from_session(session)
    deployed = sponsor.deploy(**values)
    capacities = [tier.describe(session.federation.asset.currency) for tier in deployed.tiers]
    by_tier = ", or".join(f"\n  in tier {tier}, {text}" for tier, text in enumerate(capacities))
    print_result(
        asdict(deployed)
        | {"calibration": deployed.calibration and deployed.calibration.model_dump()},
        f"Deployed {deployed.contract} with a budget of {sponsor.format(deployed.budget)}."
        f"\nIt pays for{by_tier if capacities[1:] else f' {capacities[0]}'}."
        "\nNext, `fedchain invite` the clients.",
    )


@click.command(epilog=format_examples("fund 0.5ether"))
@click.argument("amount", nargs=-1, required=True)
@options.with_session(spends=True)
@with_reporting
@pause_garbage_collection()
def fund(session: Session, amount: tuple[str, ...]) -> None:
    """Add to the budget.

    What is not spent returns to you after closing.
    """
    sponsor = Sponsor.from_session(session)
    funded = sponsor.fund(" ".join(amount))
    paid, budget = map(sponsor.format, (funded.amount, funded.budget))
    print_result(asdict(funded), f"Paid in {paid}. The budget is {budget}.")


@click.command(
    epilog=format_examples(
        "invite dev2 dev3", "invite alice --coordinator-url https://fl.example:8470"
    )
)
@click.argument("clients", nargs=-1)
@click.option("--tier", type=click.IntRange(0, 7), default=0, help="The reward tier they earn.")
@click.option("--gas", metavar="AMOUNT", help="Bring each one's ether up to this, at your cost.")
@click.option("--cover-stake", is_flag=True, help="Give each what it lacks of the stake.")
@click.option("--coordinator-url", help="Where clients reach it.  [default: this machine]")
@click.option("--node-url", help="A node for clients. They see all of this URL.")
@click.option("--tls-cert", type=options.EXISTING_FILE, help="Pin this, not the coordinator's own.")
@click.option("--no-pin", is_flag=True, help="Have clients trust public authorities instead.")
@click.option("--out", type=options.FILE, help="[default: DIR/invitation.json]")
@options.with_session(spends=True)
@with_reporting
@pause_garbage_collection()
def invite(session: Session, tier: int, tls_cert: Path | None, no_pin: bool, **values: Any) -> None:
    """Admit clients, and write the one file that they need.

    CLIENTS are addresses, or names of keys on this machine.
    """
    sponsor = Sponsor.from_session(session)
    invited = sponsor.invite(tier=tier, tls_cert=tls_cert, pin=not no_pin, **values)
    invitation, transfers = invited.invitation, invited.gifts
    result = {
        "invitation": str(invited.path),
        **invitation.model_dump(include={"node_url", "coordinator_url", "tls_fingerprint"}),
        "invited": invited.addresses,
        "tier": tier,
        "gifts": [
            {"to": transfer.to, "asset": transfer.asset.address, "amount": transfer.amount}
            for transfer in transfers
        ],
        "transactions": invited.transactions,
    }
    terms = session.federation.terms
    lines = [
        f"Invited {address} at {sponsor.format(terms.get_reward(tier))} an update."
        for address in invited.addresses
    ]
    lines += [f"Sent {transfer}." for transfer in transfers]
    lines += [f"Give the clients {invited.path}.", *_iter_advice(invitation, tls_cert)]
    print_result(result, "\n".join(lines))


def _iter_advice(invitation: Invitation, certificate: Path | None) -> Iterator[str]:
    if invitation.node_url is None:
        yield (
            "It names no node, since your URL may hold an API key. Give --node-url a public one,"
            " or have each client give its own --rpc-url."
        )
    url = parse_url(invitation.coordinator_url)
    if is_loopback(url.host):
        yield "It serves clients on this machine. For others, give --coordinator-url."
    if invitation.tls_fingerprint:
        flags = "--tls" if is_loopback(url.host) else "--host 0.0.0.0"
        if url.port != COORDINATOR_PORT:
            flags += f" --port {url.port or 443}"
        if certificate:
            flags += " --tls-cert FILE --tls-key FILE"
        yield f"It pins the certificate. Serve it with `fedchain coordinator {flags}`."


@click.command(epilog=format_examples("appoint operator --account sponsor"))
@click.argument("coordinator")
@options.with_session(spends=True)
@with_reporting
@pause_garbage_collection()
def appoint(session: Session, coordinator: str) -> None:
    """Replace the coordinator's key, if it is lost or stolen."""
    federation, address = session.federation, session.resolve_trusted_address(coordinator)
    sponsor = session.load_signer(DEV_SPONSOR)
    session.confirm(f"Let {address} decide who is paid")
    mined = federation.set_coordinator(sponsor, address)
    print_result({"coordinator": address, "transaction": mined.hash}, f"{address} now coordinates.")


@click.command(epilog=format_examples("close --skip-notice"))
@options.with_session(spends=True)
@click.option("--skip-notice", is_flag=True, help="Move a local chain's clock to the closing time.")
@with_reporting
@pause_garbage_collection()
def close(session: Session, skip_notice: bool) -> None:
    """Set the closing time, and after it take back what is unspent."""
    sponsor = Sponsor.from_session(session)
    closing = sponsor.close(skip_notice=skip_notice)
    refund, closing_time = sponsor.format(closing.refund), format_time(closing.closes_at)
    print_result(
        asdict(closing),
        f"Closed. {refund} of unspent budget came back, and clients can claim."
        if closing.closed
        else f"It closes at {closing_time}. Run this again then, for the unspent budget.",
    )
