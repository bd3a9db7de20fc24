"""The tests of whether an update is new work: not noise, a copy, or the negation of training."""

import torch
from torch import Tensor

from coordinator.policies.guard.data_subspace import DataSubspace, PublicSubspace
from coordinator.policies.guard.features import UpdateFeatures
from coordinator.policies.guard.history_statistics import compare_updates
from coordinator.policies.guard.limits import Limits, fit_ascent_limits, fit_z_limits
from coordinator.policies.guard.probe_pool import ProbePool
from coordinator.policies.guard.probes import TRACKED_PROBE_IDS, ProbeKind
from coordinator.policies.guard.sketch_history import SketchHistory

# The number of probes that span the data subspace, and of values in a null distribution's window.
_BASIS_PROBE_COUNT = 96
_WINDOW_SIZE = 128
_TRACKED_WINDOW_SIZE = 24
# Sign steps, such as Adam's first ones, are more uniform, and can honestly repeat.
_MAX_UNIFORMITY = 0.9
_GAUSSIAN_UNIFORMITY = 0.79
_INVERSION_LIMITS = Limits(0.4, 0.8)


class EffortTests:
    """One round's subspaces and limits. Construction adds the probes' scores to `memory`.

    `probes` are the features of the latest probes in `pool`, and `tracked` of those with a history.
    """

    def __init__(
        self,
        memory: dict[str, Tensor],
        history: SketchHistory,
        pool: ProbePool,
        probes: UpdateFeatures,
        tracked: UpdateFeatures,
    ) -> None:
        self._memory, self._history = memory, history
        self._public = PublicSubspace(torch.cat([history.weights[None], history.steps]))
        rows = (pool.kinds != ProbeKind.SYNTHETIC).nonzero()[-_BASIS_PROBE_COUNT:, 0]
        residuals = self._public.compute_residuals(pool.directions[rows])
        self._data = DataSubspace(residuals, self._public.residual_dimension)
        # Probes of fold 1 meet the subspace of fold 0 as clients do: without a row in common.
        held_out_data = DataSubspace(
            residuals[pool.folds[rows] == 0], self._public.residual_dimension
        )
        is_null = ((pool.kinds == ProbeKind.HONEST) & (pool.folds == 1))[-len(probes.norms) :]
        null = self._score_data(held_out_data, probes[is_null])
        self._data_limits = fit_z_limits(self._extend_window("data", null, _WINDOW_SIZE))

        self._takes_sign_steps = tracked.uniformity.max() > _GAUSSIAN_UNIFORMITY
        ids = list(TRACKED_PROBE_IDS)
        values = compare_updates(
            ids, tracked.norms, tracked.directions, history, self._public, held_out_data
        )
        stale = values["stale"].where(tracked.uniformity < _MAX_UNIFORMITY, torch.nan)
        stale_null = self._extend_window("stale", stale, _TRACKED_WINDOW_SIZE)
        self._copy_limits = fit_z_limits(torch.cat([stale_null, memory["null.data"]]), 4)
        self._ascent_limits = fit_ascent_limits(
            self._extend_window("ascent", values["ascent"], _TRACKED_WINDOW_SIZE)
        )

    def _extend_window(self, name: str, latest: Tensor, size: int) -> Tensor:
        key = f"null.{name}"
        self._memory[key] = torch.cat([self._memory.get(key, latest[:0]), latest])[-size:]
        return self._memory[key]

    def _score_data(self, data: DataSubspace, features: UpdateFeatures) -> Tensor:
        return data.score(
            *map(self._public.compute_residuals, (features.directions, features.randomised))
        )

    def compute_noise_signal(self, features: UpdateFeatures) -> Tensor:
        """Return the signal `noise` of the updates with `features`."""
        return self._data_limits.standardise(self._score_data(self._data, features))

    def compare(self, clients: list[int], rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the signals that compare the measured `rows` of `clients` with other updates."""
        values = compare_updates(
            clients, rows["norms"], rows["directions"], self._history, self._public, self._data
        )
        signals = {
            "stale": self._copy_limits.standardise(values["stale"]),
            "ascent": self._ascent_limits.standardise(values["ascent"]),
            "total_ascent": self._ascent_limits.standardise(values["total_ascent"]),
        }
        may_repeat = (rows["uniformity"] > _MAX_UNIFORMITY) & self._takes_sign_steps
        return {
            "twin": self._data_limits.standardise(values["twin"]),
            **{name: value.masked_fill(may_repeat, torch.nan) for name, value in signals.items()},
            "repetition": values["repetition"],
            "inversion": _INVERSION_LIMITS.standardise(values["inversion"]),
        }
