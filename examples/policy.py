"""A policy of your own: pay only for updates that are not much longer than the round's median.

fedchain simulate --policy examples/policy.py:NormBound --attackers rescale:2
"""

from torch import Tensor

from coordinator.policies.base import Evidence, Judgement, Policy, Round, accept, reject


class NormBound(Policy):
    def measure(self, round_: Round) -> dict[str, Tensor]:
        """Named signals, each with one value an update."""
        norms = round_.updates.norms()
        return {"relative_norm": norms / norms.median()}

    def judge(self, evidence: list[Evidence]) -> list[Judgement]:
        """Accepted updates are paid for and averaged. Override `aggregate` for another step."""
        return [accept() if row["relative_norm"] <= 3 else reject() for row in evidence]
