"""The count sketch: a secret random projection that approximately preserves inner products."""

import torch
from torch import Tensor

from fl_core.seeds import create_generator

SKETCH_SIZE = 16381
# The number of further sign vectors, which estimate how an update with random signs measures.
RANDOM_SIGN_COUNT = 3
# The signs of a model that is larger than this many sketches are drawn in chunks, as int8.
FOLDS_PER_CHUNK = 256


class CountSketch:
    """Multiplies each coordinate by a secret sign, and sums them by index modulo `width`."""

    def __init__(
        self, size: int, secret: int, device: torch.device, width: int | None = None
    ) -> None:
        self._size = size
        self.width = min(size, width or SKETCH_SIZE)
        chunk_size = FOLDS_PER_CHUNK * self.width
        dtype = torch.int8 if size > chunk_size else torch.float32
        signs = torch.empty(1 + RANDOM_SIGN_COUNT, size, dtype=dtype)
        rng = create_generator(secret, "sketch")
        for chunk in signs.view(-1).split(chunk_size):
            chunk.copy_(torch.where(torch.rand(len(chunk), generator=rng) < 0.5, 1.0, -1.0))
        self._signs = signs.to(device)

    def __call__(self, rows: Tensor) -> Tensor:
        """Return the (rows, width) sketches of flat weights or updates, without their buffers."""
        return self._fold(rows, self._signs[:1])[:, 0]

    def sketch_with_random_signs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sketches of `rows`, and (rows, RANDOM_SIGN_COUNT, width) with other signs."""
        sketches = self._fold(rows, self._signs)
        return sketches[:, 0].clone(), sketches[:, 1:]

    def _fold(self, rows: Tensor, signs: Tensor) -> Tensor:
        sketches = rows.new_zeros(len(rows), len(signs), self.width)
        folds = rows[:, None, : self._size].split(self.width, -1)
        for fold, fold_signs in zip(folds, signs.split(self.width, -1), strict=True):
            sketches[..., : fold.shape[-1]].addcmul_(fold, fold_signs)
        return sketches
