"""The reason codes of verdicts. They are on chain, so a number never changes its meaning."""

from enum import IntEnum


class Reason(IntEnum):
    PASSED = 0
    HIGH_LOSS = 1
    LOW_SIMILARITY = 2
    NO_DATA = 3
    WRONG_LABELS = 4
    TWIN = 5
    REVERSED = 6
    NOT_FINITE = 7
    NOT_CHOSEN = 8
    LOW_REPUTATION = 9
    ORACLE = 10
    STALE = 11
    OWN_POLICY = 255


_EXPLANATIONS = {
    Reason.PASSED: "passed every check",
    Reason.HIGH_LOSS: "made the model worse on validation data",
    Reason.LOW_SIMILARITY: "pointed away from the reference step",
    Reason.NO_DATA: "showed no trace of training on real data",
    Reason.WRONG_LABELS: "taught the model wrong labels",
    Reason.TWIN: "copied another update",
    Reason.REVERSED: "kept moving the opposite way to training",
    Reason.NOT_FINITE: "gave results that are not finite numbers",
    Reason.NOT_CHOSEN: "was not among those that the aggregation rule kept",
    Reason.LOW_REPUTATION: "came from a client whose reputation is too low",
    Reason.ORACLE: "came from a simulated attacker",
    Reason.STALE: "repeated an update of an earlier round",
    Reason.OWN_POLICY: "failed a check of the sponsor's own policy",
}


def get_reason_name(code: int) -> str:
    """Return a label such as `high-loss` for `code`. Another coordinator may use unknown codes."""
    return Reason(code).name.lower().replace("_", "-") if code in _EXPLANATIONS else f"code-{code}"


def describe_reason(code: int) -> str:
    """Explain `code`, as the end of a sentence that starts with "The update"."""
    return _EXPLANATIONS[Reason(code)] if code in _EXPLANATIONS else f"got reason code {code}"
