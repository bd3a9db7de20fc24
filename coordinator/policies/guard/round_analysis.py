"""Computes one round's signals: first the probes', which calibrate the tests, then the updates'."""

from itertools import batched

import torch
from torch import Tensor

from coordinator.policies.base import Round
from coordinator.policies.guard.effort_tests import EffortTests
from coordinator.policies.guard.features import FeatureExtractor, UpdateFeatures
from coordinator.policies.guard.label_tests import LOWEST_LIMITS, LabelTests
from coordinator.policies.guard.probe_pool import ProbePool
from coordinator.policies.guard.probes import TRACKED_PROBE_IDS, ProbeKind, ProbeSampler
from coordinator.policies.guard.sketch_history import SketchHistory
from coordinator.policies.measurements import EPSILON
from coordinator.verification.updates import BLOCK_FLOATS, Updates
from fl_core.engine import TrainingJob

FIRST_PROBE_COUNT = 128
PROBES_PER_ROUND = 16
# A model with more weights trains half as many probes.
LARGE_MODEL_SIZE = 1 << 20
_MAX_BATCH_SIZE = 32
# The quantile of the honest probes' norms that counts as an ordinary update's.
_HONEST_NORM_QUANTILE = 0.75


class RoundAnalysis:
    """Construction needs no update: it trains the probes, and adds them to `memory`."""

    def __init__(self, round_: Round, memory: dict[str, Tensor]) -> None:
        self._round, self._memory = round_, memory
        self._extractor = FeatureExtractor(round_)
        self._history = SketchHistory(memory, round_.number, self._sketch(round_.weights))
        self.base_logits = round_.engine.logits(round_.weights[None], round_.validation.x)[0]

        sampler, start = ProbeSampler(round_), int(memory.get("probe_count", 0))
        count = PROBES_PER_ROUND if start else FIRST_PROBE_COUNT
        stop = start + (count // 2 if round_.engine.layout.size > LARGE_MODEL_SIZE else count)
        memory["probe_count"] = torch.tensor(stop)
        probes = [sampler.sample_probe(index) for index in range(start, stop)]
        tracked_jobs = map(sampler.sample_tracked_job, TRACKED_PROBE_IDS)
        features = self._train_probes([*(probe.job for probe in probes), *tracked_jobs])
        latest, self._tracked = features[: len(probes)], features[len(probes) :]
        pool = ProbePool.extend(memory, probes, latest)
        self.honest_norm = pool.norms[pool.kinds == ProbeKind.HONEST].nanquantile(
            _HONEST_NORM_QUANTILE
        )
        self._label_tests = LabelTests(pool)
        self._effort_tests = EffortTests(memory, self._history, pool, latest, self._tracked)

    def _sketch(self, flat: Tensor) -> Tensor:
        return self._extractor.sketcher(flat[None])[0]

    def _train_probes(self, jobs: list[TrainingJob]) -> UpdateFeatures:
        round_, engine = self._round, self._round.engine
        updates = engine.train_many(round_.weights, jobs, round_.training_config, round_.number)
        size = min(max(BLOCK_FLOATS[engine.device.type] // engine.layout.size, 1), _MAX_BATCH_SIZE)
        return UpdateFeatures.concatenate(
            self._extractor.extract(torch.stack(batch)) for batch in batched(updates, size)
        )

    def measure_updates(self, updates: Updates) -> dict[str, Tensor]:
        """Return the measurements that read `updates` in full. Each row is independent."""
        results = []
        for block in updates.blocks():
            features = self._extractor.extract(block)
            results.append(
                {
                    "norms": features.norms,
                    "directions": features.directions,
                    "uniformity": features.uniformity,
                    **self._label_tests.compute_signals(features),
                    "noise": self._effort_tests.compute_noise_signal(features),
                    "full_norms": block.norm(dim=1),
                    "changes": self._compute_logit_changes(block),
                }
            )
        return {name: torch.cat([rows[name] for rows in results]) for name in results[0]}

    def compute_signals(self, round_: Round, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the signals of all updates of `round_`, from their measured `rows`."""
        self._round, self.rows = round_, rows
        # One negative variance among the buffers would break the model permanently.
        is_finite = rows["changes"].isfinite().flatten(1).all(1)
        weights_norm = round_.weights.norm().clamp(min=EPSILON)
        step_count = self._memory.get("step_count", torch.tensor(0))
        return {
            "size": (rows["norms"] / weights_norm).where(is_finite, torch.nan),
            "honest_size": (self.honest_norm / weights_norm).expand(len(is_finite)),
            "step_count": step_count.expand(len(is_finite)),
            **{name: rows[name] for name in ("noise", *LOWEST_LIMITS)},
            **self._effort_tests.compare(round_.clients, rows),
        }

    def compute_scaled_logit_changes(self, rows: list[int], scales: Tensor) -> Tensor:
        """Return the logit changes of the updates in `rows`, each multiplied by one of `scales`.

        Logits are far from linear in a large update, so a clipped one is evaluated again.
        """
        changes = self.rows["changes"][rows]
        for index in (scales < 1).nonzero()[:, 0].tolist():
            (block,) = self._round.updates.subset([rows[index]]).blocks()
            changes[index] = self._compute_logit_changes(block.mul_(scales[index]))[0]
        return changes

    def record_step(self, step: Tensor) -> None:
        """Add the sketches of `step`, the updates and the tracked probes to the history."""
        norms = torch.cat([self._tracked.norms, self.rows["norms"]])
        directions = torch.cat([self._tracked.directions, self.rows["directions"]])
        clients = [*TRACKED_PROBE_IDS, *self._round.clients]
        self._history.add_round(clients, norms[:, None] * directions, self._sketch(step))
        if step.any():
            self._memory["step_count"] = self._memory.get("step_count", torch.tensor(0)) + 1

    def _compute_logit_changes(self, block: Tensor) -> Tensor:
        round_ = self._round
        models = block.add_(round_.weights)
        return round_.engine.logits(models, round_.validation.x) - self.base_logits
