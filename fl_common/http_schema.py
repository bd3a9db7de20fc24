"""The headers, limits and JSON bodies of the coordinator's HTTP API."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

LONG_POLL_SECONDS = 20
# A body transfer that moves fewer bytes than this within its timeout has stalled.
MIN_PROGRESS_BYTES = 32 * 1024
MAX_ROUND = 2**40 - 1
# A trial's upload is signed for a round that never opens, so it cannot be settled.
TRIAL_ROUND = 0
TRIAL_TIMEOUT_SECONDS = 300
ACCESS_SCHEME = "Fedchain"
HASH_HEADER = "Fedchain-Update-Hash"
REPORT_HEADER = "Fedchain-Report"
SIGNATURE_HEADER = "Fedchain-Signature"

RoundNumber = Annotated[int, Field(ge=0, le=MAX_ROUND)]


class ServerInfo(BaseModel):
    """Identifies the federation that a coordinator serves. It needs no authentication."""

    chain_id: int
    contract: Annotated[str, Field(pattern="^0x[0-9a-fA-F]{40}$")]
    last_round: RoundNumber
    deadline_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """How long each round stays open. None if the coordinator does not report it."""


class TrialVerdict(BaseModel):
    """All that a trial reveals. `reason` is a reason code of the contract."""

    verdict: Literal["accepted", "rejected", "suspect", "malicious"]
    reason: Annotated[int, Field(ge=0, le=255)]


class TrialStatus(BaseModel):
    """The response to a trial's long poll. The state is `open` if it awaits the update."""

    state: Literal["waiting", "open", "judged"]
    asks: tuple[str, ...] = ()
    result: TrialVerdict | None = None


class Announcement(BaseModel):
    """The response to a client's long poll. The state is `open` if the round awaits its update."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    state: Literal["waiting", "open", "finished"]
    last_round: RoundNumber = MAX_ROUND
    """Once the chain has settled this round, an unreachable coordinator counts as finished."""
    round: RoundNumber = 0
    model: Annotated[str, Field(pattern="^([0-9a-f]{64})?$")] = ""
    seconds_left: Annotated[float, Field(ge=0)] = 0
    """Until the deadline. It is relative, so that clocks need not agree."""
    asks: tuple[str, ...] = ()
