"""Format a federation's status for a reader who has never used Ethereum."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from fedchain.formatting.calibration import describe_honest_rates
from fedchain.workspace.config import format_duration
from fl_core.plugins import is_file_spec
from fl_ledger.amounts import ETHER
from fl_ledger.contract.asset import Asset
from fl_ledger.contract.federation import Federation
from fl_ledger.contract.reverts import format_time

Rows = Iterator[tuple[str, str]]


def format_status(federation: Federation, status: dict[str, Any]) -> str:
    """Return `status`, the result of `read_status` for `federation`, as labelled lines."""
    rows = [
        *_iter_federation_rows(federation, status),
        ("", ""),
        *_iter_offer_rows(federation, status),
    ]
    if "account" in status:
        rows += [("", ""), *_iter_account_rows(federation, status)]
    return "\n".join(f"{label:<12} {text}".rstrip() for label, text in rows)


def describe_token(token: Asset) -> str:
    """Return the address of `token` and its symbol, which is unverified: any can claim USDC."""
    note = "; a test token, worth nothing" if token.is_test_token else ""
    return f"{token.address}, which calls itself {token.currency.symbol}{note}"


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _describe_policy(name: str | None, code_hash: str | None) -> str:
    if name is None:
        return "unknown; the chain has only its hash, and no invitation here discloses it"
    if code_hash:
        return f"{name}, the sponsor's own code, with SHA-256 {code_hash}"
    if is_file_spec(name):
        return f"{name}, the sponsor's own code, which the terms do not commit to"
    return name


def _describe_deadline(seconds: int | None) -> str:
    if seconds is None:
        return "unknown; `fedchain client --check` gets it from the coordinator"
    return f"{format_duration(seconds)} a round, to train and upload; the sponsor can change it"


def _describe_calibration(status: dict[str, Any]) -> str:
    if status["honest_clients"] is None:
        return "unknown; the sponsor can run `fedchain calibrate`, then write a new invitation"
    rates = describe_honest_rates(
        status["honest_paid_rate"], status["honest_ban_rate"], status["honest_clients"]
    )
    return f"the sponsor claims that in simulation {rates}"


def _iter_federation_rows(federation: Federation, status: dict[str, Any]) -> Rows:
    yield "contract", f"{status['contract']} on chain {status['chain_id']}"
    if not federation.asset.is_ether:
        yield "token", describe_token(federation.asset)
    if status.get("holds_code"):
        yield "task", "holds code, which `fedchain client` runs only if you agree"
    if "policy" in status:
        yield "policy", _describe_policy(status["policy"], status["policy_code_hash"])
    yield "sponsor", status["sponsor"]
    yield "coordinator", status["coordinator"]
    yield "rounds", f"{status['round']} settled; model {status['model_hash'][:16]}"
    if "deadline_seconds" in status:
        yield "deadline", _describe_deadline(status["deadline_seconds"])
    admission = "open to anyone" if status["open_admission"] else "by invitation"
    yield "members", f"{status['members']} joined, {status['banned']} banned; {admission}"
    if status["closes_at"] is None:
        yield "closing", f"not called; it takes {format_duration(status['notice_seconds'])} notice"
    else:
        yield "closed" if status["closed"] else "closing", format_time(status["closes_at"])


def _iter_offer_rows(federation: Federation, status: dict[str, Any]) -> Rows:
    format_amount, rewards, gas = federation.format_amount, status["rewards"], status["gas"]
    tiers = [f"{format_amount(reward)} in tier {tier}" for tier, reward in enumerate(rewards)]
    reward = ", ".join(tiers) if len(tiers) > 1 else format_amount(rewards[0])
    yield "reward", f"{reward} for each accepted update"
    rounds = _format_count(status["rounds_funded"], "more round")
    clients = _format_count(status["clients_a_round"], "client")
    yield "budget", f"{format_amount(status['budget'])}, which funds {rounds} of {clients}"
    rate, updates = status["acceptance_rate"], _format_count(status["updates"], "update")
    yield "acceptance", "no update has been judged" if rate is None else f"{rate:.1%} of {updates}"
    if "honest_clients" in status:
        yield "calibration", _describe_calibration(status)
    period = status["vesting_seconds"]
    vesting_range = f"{format_duration(period)} to {format_duration(2 * period)}"
    yield "vesting", f"pay can be claimed {vesting_range} after its round, or at closing"
    yield (
        "stake",
        f"{format_amount(status['stake'])}, locked on joining, and returned unless you are banned",
    )
    forgive_after = _format_count(status["forgive_after"], "accepted update")
    rule = (
        f"one is forgiven after {forgive_after}" if status["forgive_after"] else "none is forgiven"
    )
    yield (
        "ban",
        f"at {_format_count(status['strike_limit'], 'strike')}, or for a proven fault; {rule}",
    )
    fees = ", ".join(f"{ETHER.format_estimate(cost)} to {step}" for step, cost in gas.items())
    yield "gas", f"the chain's fees are now about {fees}"
    loss = f"the stake of {format_amount(status['most_to_lose'])}"
    yield "most to lose", f"{loss}, pay that has not vested, and the gas"


def _iter_account_rows(federation: Federation, status: dict[str, Any]) -> Rows:
    format_amount, account = federation.format_amount, status["account"]
    yield "account", account["address"]
    tokens = "" if federation.asset.is_ether else f"{format_amount(account['balance'])} and "
    yield "holds", tokens + ETHER.format(account["ether"])
    if account["unspent_deposits"]:
        yield (
            "deposits",
            f"{format_amount(account['unspent_deposits'])} unspent, returned after closing",
        )
    if account["status"] == "not-joined":
        may_join = account["invited_tier"] is not None or status["open_admission"]
        reward = format_amount(account["reward"])
        offer = f"may join at {reward} an update; try `fedchain client --check`"
        yield "status", f"not joined; {offer if may_join else 'not invited'}"
        return
    yield "status", f"{account['status']}; client {account['id']}, tier {account['tier']}"
    strikes = f"{_format_count(account['strikes'], 'strike')}, {account['strikes_left']} left"
    yield "standing", f"reputation {account['reputation']:.2f}; {strikes}"
    yield "claimed", format_amount(account["claimed"])
    yield "claimable", format_amount(account["claimable"])
    due = account["next_vesting"]
    yield (
        "unvested",
        format_amount(account["unvested"]) + (f"; next due {format_time(due)}" if due else ""),
    )
    yield "at risk", format_amount(account["at_risk"])
    yield from _iter_verdict_rows(account["updates"])


def _iter_verdict_rows(updates: list[dict[str, Any]]) -> Rows:
    """Yield one row per range of consecutive `updates` with the same outcome."""
    get_outcome = itemgetter("verdict", "explanation")
    runs = groupby(
        enumerate(updates), lambda item: (item[1]["round"] - item[0], *get_outcome(item[1]))
    )
    for (_, verdict, explanation), run in runs:
        first, *rest = (update["round"] for _, update in run)
        label = f"rounds {first}-{rest[-1]}" if rest else f"round {first}"
        yield label, f"{'each ' if rest else ''}{verdict}. {explanation}"
