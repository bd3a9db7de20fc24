"""Built-in attacks whose updates are multiplied by 0.01 or 100."""

from functools import partial

from torch import Tensor

from fl_core.behaviours.free_riding import free_rider
from fl_core.behaviours.poisoning import label_flip
from fl_core.behaviours.turn import Behaviour, Turn


def _scale_update(attack: Behaviour, scale: float, turn: Turn) -> Tensor:
    return scale * attack(turn)


label_flip_scaled_down = partial(_scale_update, label_flip, 0.01)
label_flip_scaled_up = partial(_scale_update, label_flip, 100)
free_rider_scaled_down = partial(_scale_update, free_rider, 0.01)
free_rider_scaled_up = partial(_scale_update, free_rider, 100)
