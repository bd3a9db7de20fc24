"""The simulated transport, which runs every client's pipeline in this process."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coordinator.rounds import OpenRound
from coordinator.verification.updates import ClientUpdate, UpdateFile, UpdateRow
from fedchain.errors import CommandError
from fedchain.simulation.experiment import Experiment
from fedchain.simulation.population import FREE_RIDING_ATTACKS
from fedchain.simulation.sites import SiteSplits
from fedchain.simulation.tier_assignment import TierAssignment
from fedchain.simulation.training_batcher import TrainingBatcher
from fl_core.behaviours import (
    BEHAVIOURS,
    COLLUDING,
    check_options,
    load_behaviour,
    resolve_behaviour_names,
)
from fl_core.behaviours.history import StepHistory
from fl_core.behaviours.loading import Options
from fl_core.behaviours.turn import Behaviour, Turn, honest
from fl_core.data.partition import DataSplits
from fl_core.data.samples import Array, Samples
from fl_core.engine import Engine
from fl_core.updates.weights import hash_update, is_admissible
from fl_node.trainer import Trainer

# By device type, the memory limit for one round's updates. The other updates spill to disk.
MAX_RESIDENT_BYTES = {"cpu": 1 << 26, "cuda": 1 << 32}


@dataclass
class SimulatedClient:
    """The ground truth about a client, for the result's metrics. No policy sees it."""

    behaviour: str
    assignment: TierAssignment
    trainer: Trainer
    site: str | None
    dishonest_rounds: set[int] = field(default_factory=set)
    rounds_trained: int = 0
    work: float = 0
    """The training that its behaviour needs, in rounds of honest work."""


def load_behaviours(experiment: Experiment) -> dict[str, Behaviour]:
    """Return the behaviours of `experiment` by name. Raise TaskError for a bad name or option."""
    names, options = set(experiment.assign_behaviours()), experiment.attack_settings
    check_options(names | {experiment.attack}, options)
    return {name: load_behaviour(name, options, alone=False) for name in names}


def should_cache_inputs(splits: DataSplits, device: torch.device) -> bool:
    """Return whether `device` is a GPU that fits the encoded inputs of `splits`.

    A GPU consumes inputs faster than the CPU encodes them.
    """
    byte_count = 4 * (len(splits.train) + len(splits.test)) * math.prod(splits.dataset.form.shape)
    return device.type == "cuda" and byte_count <= MAX_RESIDENT_BYTES["cuda"]


def _assign_shards(
    experiment: Experiment, splits: DataSplits
) -> list[tuple[TierAssignment, Array]]:
    """Return each client's tier assignment, and its row indices in the training data."""
    if (assignments := experiment.assign_tiers()) is None:
        shards = splits.partition_clients(len(experiment.assign_behaviours()))
        return [(TierAssignment(None, 0, len(rows), experiment.cost), rows) for rows in shards]
    (rows,) = splits.partition_clients(1)
    ends = np.cumsum([assignment.samples for assignment in assignments])
    if ends[-1] > len(rows):
        raise CommandError(
            f"the menu's clients need {ends[-1]:,} samples and only {len(rows):,} are left;"
            " use a larger `dataset=`, or fewer clients or samples in the menu's file",
            code="too-few-samples",
        )
    return list(zip(assignments, np.split(rows, ends)[:-1], strict=True))


def _is_colluding(behaviour: str, options: Options) -> bool:
    """Return whether `behaviour` may use shared state. One from a file counts as colluding."""
    return bool(resolve_behaviour_names([behaviour], options) - (BEHAVIOURS.keys() - COLLUDING))


class SimulatedTransport:
    """Runs `clients`, whose trainers have one task, engine and shared state.

    `options` are those of their attacks. Updates spill to `spill_directory`.
    """

    def __init__(
        self, clients: Sequence[SimulatedClient], options: Options, spill_directory: Path
    ) -> None:
        self.by_id = {client.trainer.client: client for client in clients}
        trainer, names = clients[0].trainer, {client.behaviour for client in clients}
        self._engine = trainer.engine
        self._training_config = trainer.task.training
        self._shared = trainer.shared
        self._spill_directory = spill_directory
        self._history = StepHistory()
        self._has_attackers = any(client.trainer.behaviour is not honest for client in clients)
        self._free_riding = {
            name for name in names if resolve_behaviour_names([name], options) & FREE_RIDING_ATTACKS
        }
        # These run unbatched: their shared state must not change while one is suspended.
        self._colluding = {name for name in names if _is_colluding(name, options)}

    @property
    def samples_trained(self) -> int:
        """The number of samples that all clients have trained on, counting each epoch."""
        return sum(client.trainer.samples_trained for client in self.by_id.values())

    def collect(self, open_round: OpenRound) -> list[ClientUpdate]:
        """Return the admissible updates of the clients that `open_round` selected."""
        selected = [self.by_id[client] for client in open_round.selected]
        trained_before = [client.trainer.samples_trained for client in selected]
        uploads: list[tuple[int, Future[bytes], UpdateRow, dict[str, float]]] = []
        with ThreadPoolExecutor(torch.get_num_threads()) as hash_pool:
            for client, update in self._iter_updates(open_round, selected):
                if is_admissible(update):  # As over the network, any other is rejected.
                    row = self._store_update(update, len(uploads), len(selected))
                    update_hash = hash_pool.submit(
                        hash_update, row if isinstance(row, Tensor) else update
                    )
                    if not isinstance(row, Tensor):
                        update_hash.result()  # Or spilled updates would queue in memory.
                    report = client.trainer.build_report(open_round.weights, open_round.asks)
                    uploads.append((client.trainer.client, update_hash, row, report))
        for client, before in zip(selected, trained_before, strict=True):
            trained = client.trainer.samples_trained - before
            client.rounds_trained += trained > 0
            is_dishonest = open_round.number in client.dishonest_rounds
            if not (is_dishonest and client.behaviour in self._free_riding):
                client.work += trained / (client.assignment.samples * self._training_config.epochs)
        return [
            ClientUpdate(client, update_hash.result(), row, report)
            for client, update_hash, row, report in uploads
        ]

    def _iter_updates(
        self, open_round: OpenRound, selected: list[SimulatedClient]
    ) -> Iterator[tuple[SimulatedClient, Tensor]]:
        number, weights, config = open_round.number, open_round.weights, self._training_config
        batcher = TrainingBatcher(
            lambda jobs: self._engine.train_many(weights, jobs, config, number)
        )
        turns = self._build_attacker_turns(open_round, selected, batcher)

        def compute_update(client: SimulatedClient) -> Tensor:
            turn = turns.get(client.trainer.client)
            update = client.trainer.compute_update(
                number, weights, self._history.steps, batcher.run_job, turn
            )
            if turn and not turn.state.get("honest"):
                client.dishonest_rounds.add(number)
            return update

        batched = [client for client in selected if client.behaviour not in self._colluding]
        # Longest job first, so that no worker waits for one at the end. Free riders may not train.
        batched.sort(key=lambda c: (c.behaviour in self._free_riding, -c.assignment.samples))
        updates = batcher.run_all(partial(compute_update, client) for client in batched)
        yield from zip(batched, updates, strict=True)
        yield from ((c, compute_update(c)) for c in selected if c.behaviour in self._colluding)

    def _build_attacker_turns(
        self, open_round: OpenRound, selected: list[SimulatedClient], batcher: TrainingBatcher
    ) -> dict[int, Turn]:
        """Return the turns by client id. They are built first, as colluders read each other's."""
        if not self._has_attackers:
            return {}
        self._history.observe(open_round.weights)
        # A copy, or an attack could modify the global model and bypass verification.
        weights = open_round.weights.to("cpu", copy=True)
        turns: dict[int, Turn] = {}
        groups: dict[str, list[Turn]] = defaultdict(list)
        for client in selected:
            if (trainer := client.trainer).behaviour is not honest:
                turn = trainer.build_turn(
                    open_round.number, weights, self._history.steps, batcher.run_job
                )
                turns[trainer.client] = turn
                groups[client.behaviour].append(turn)
        self._shared.update(turns=dict(groups), selected=len(selected))
        return turns

    def _store_update(self, update: Tensor, index: int, client_count: int) -> UpdateRow:
        device = self._engine.device
        # On the CPU, keeping only some updates would cost memory and save almost no time.
        resident_count = client_count if device.type == "cpu" else index + 1
        if resident_count * update.nbytes <= MAX_RESIDENT_BYTES[device.type]:
            return update.to(device, copy=True)  # An attack may mutate its tensor later.
        path = self._spill_directory / str(index)
        path.touch()
        with path.open("r+b") as file:  # Overwriting reuses the last round's pages.
            file.write(update.cpu().contiguous().numpy().data)
        return UpdateFile(path, len(update))


def create_transport(
    experiment: Experiment, splits: DataSplits, engine: Engine, spill_directory: Path
) -> SimulatedTransport:
    """Return the clients of `experiment`, which train on `engine` with their part of `splits`.

    Updates spill to `spill_directory`.
    """
    names, task = experiment.assign_behaviours(), experiment.build_task()
    behaviours, options = load_behaviours(experiment), experiment.attack_settings

    def load_samples(rows: Array) -> Samples:
        return splits.dataset.to_samples(splits.train[rows])

    def load_on_device(rows: Array) -> Samples:
        return load_samples(rows).to(engine.device)

    caches_inputs = should_cache_inputs(splits, engine.device)
    sites = splits.sites if isinstance(splits, SiteSplits) else []
    shared: dict[str, Any] = {}
    clients = []
    for index, (assignment, rows) in enumerate(_assign_shards(experiment, splits)):
        name = names[index]
        load: Callable[[], Samples] = partial(load_samples, rows)
        if caches_inputs and behaviours[name] is honest:  # Attacks take CPU tensors.
            load = partial(load_on_device, rows)
        if caches_inputs and not _is_colluding(name, options):  # Colluders may mutate them.
            load = cache(load)
        trainer = Trainer(index + 1, task, engine, load, behaviours[name], shared)
        site = sites[index].name if index < len(sites) else None
        clients.append(SimulatedClient(name, assignment, trainer, site))
    return SimulatedTransport(clients, options, spill_directory)
