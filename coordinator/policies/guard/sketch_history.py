"""The sketches of earlier updates, steps and weights in guard's memory."""

import torch
from torch import Tensor

from coordinator.policies.guard.geometry import normalise

MAX_STEP_COUNT = 256
# Each client's first and recent updates are kept, and older ones while all clients' fit in this.
RECENT_UPDATE_COUNT = 3
MAX_UPDATE_COUNT = 256
# The search for an update's source compares this many of a sketch's columns.
_SEARCH_WIDTH = 2048
_UPDATES_PREFIX = "updates."


class SketchHistory:
    """A view of `memory` in round `number`, whose model has the sketch `weights`."""

    def __init__(self, memory: dict[str, Tensor], number: int, weights: Tensor) -> None:
        self._memory = memory
        self._number = number
        self.weights = weights
        self._empty = weights.new_empty(0, len(weights))
        self.steps = memory.get("steps", self._empty)

    def get_updates(self, client: int) -> Tensor:
        """Return the sketches of `client`'s first update and its most recent ones, oldest first."""
        return self._memory.get(f"{_UPDATES_PREFIX}{client}", self._empty)

    def get_model_displacement(self, client: int, since: int) -> Tensor:
        """Return the model's change since the update at index `since` in `client`'s history."""
        number = int(self._memory[f"rounds.{client}"][since])
        return self.weights - self._memory[f"weights.{number}"]

    def _list_clients(self) -> list[int]:
        keys = (key for key in self._memory if key.startswith(_UPDATES_PREFIX))
        return sorted(int(key.removeprefix(_UPDATES_PREFIX)) for key in keys)

    def find_nearest_updates(
        self, clients: list[int], sketches: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the earlier sketches nearest to those of `clients`: its own, and another's.

        Where there is none, the result is a zero vector. Probes, whose ids are negative, are no
        source for others.
        """
        owners, candidates = [], [torch.zeros_like(self.weights)]
        for client in self._list_clients():
            candidates += self.get_updates(client)
            owners += [client] * len(self.get_updates(client))
        columns = normalise(torch.stack([sketch[:_SEARCH_WIDTH] for sketch in candidates]))
        cosines = sketches[:, :_SEARCH_WIDTH] @ columns.T
        owner_ids = torch.tensor([0, *owners], device=sketches.device)
        is_own = owner_ids == owner_ids.new_tensor(clients)[:, None]
        own, other = (
            [candidates[index] for index in (cosines * mask).argmax(1).tolist()]
            for mask in (is_own, ~is_own & (owner_ids > 0))
        )
        return own, other

    def add_round(self, clients: list[int], sketches: Tensor, step: Tensor) -> None:
        """Store the `sketches` of `clients`' updates and that of the `step`, unless it is zero."""
        if not step.any():
            return  # On an unchanged model, an honest update can repeat.
        for client, sketch in zip(clients, sketches, strict=True):
            if sketch.norm().isfinite():
                self._append(f"{_UPDATES_PREFIX}{client}", sketch[None])
                self._append(f"rounds.{client}", torch.tensor([self._number], device=step.device))
        limit = min(MAX_STEP_COUNT, len(step) // 16 + 1)
        self._memory["steps"] = torch.cat([self.steps, step[None]])[-limit:]
        self._memory[f"weights.{self._number}"] = self.weights
        self._drop_old_sketches()

    def _append(self, key: str, latest: Tensor) -> None:
        self._memory[key] = torch.cat([self._memory.get(key, latest[:0]), latest])

    def _drop_old_sketches(self) -> None:
        clients, used = self._list_clients(), set()
        count = max(RECENT_UPDATE_COUNT, MAX_UPDATE_COUNT // max(len(clients), 1) - 1)
        for client in clients:
            for key in (f"{_UPDATES_PREFIX}{client}", f"rounds.{client}"):
                if len(rows := self._memory[key]) > count + 1:
                    self._memory[key] = torch.cat([rows[:1], rows[-count:]])
            numbers = self._memory[f"rounds.{client}"].tolist()
            used |= {f"weights.{n}" for n in numbers[:1] + numbers[-RECENT_UPDATE_COUNT:]}
        for key in [key for key in self._memory if key.startswith("weights.") and key not in used]:
            del self._memory[key]
