"""An attack of your own: honest work, with the sign of its largest coordinates flipped.

fedchain simulate --attackers examples/attack.py:flip_largest:3 --set attack.share=0.05
"""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from fl_core.behaviours import Turn


def flip_largest(turn: Turn, share: Annotated[float, Field(ge=0, le=1)] = 0.01) -> Tensor:
    update = turn.train(turn.x, turn.y)
    largest = update.abs().topk(round(share * len(update))).indices
    update[largest] *= -1
    return update
