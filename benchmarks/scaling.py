"""The unit costs behind docs/benchmarks/capacity.md, as rank 0's CPU time. It needs Fashion-MNIST.

torchrun --nproc-per-node 4 -m benchmarks.scaling FASHION_MNIST_DIR
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks import BenchmarkError
from benchmarks.harness.timing import measure_wall_and_cpu_seconds
from coordinator.policies.guard.sketch import SKETCH_SIZE, CountSketch
from coordinator.policies.robust.aggregators import compute_median, compute_squared_distances
from coordinator.verification.updates import UpdateFile, Updates
from fedchain.current_pool import get_current_pool
from fedchain.ranks import leading
from fedchain.simulation.experiment import Experiment
from fedchain.simulation.run import Simulation
from fl_core.distributed.tensor_cache import RequestBuilder
from fl_core.distributed.worker_pool import WorkerPool
from fl_core.updates.validation import UpdateValidator
from fl_core.updates.weights import encode_update, hash_update

CPU = torch.device("cpu")
UPDATE_COUNT, WEIGHT_COUNT = 100, 1 << 20
SKETCH_COUNT = 1000

UnitCost = tuple[str, float, str]


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the minimum of three runs."""
    return min(measure_wall_and_cpu_seconds(function)[1] for _ in range(3))


def measure_byte_costs(pool: WorkerPool, directory: Path) -> Iterator[UnitCost]:
    rows = torch.randn(UPDATE_COUNT, WEIGHT_COUNT)
    encoded, sketcher = encode_update(rows[0]), CountSketch(WEIGHT_COUNT, 0, CPU)
    files = [UpdateFile(directory / str(index), WEIGHT_COUNT) for index in range(UPDATE_COUNT)]
    for file, row in zip(files, rows, strict=True):
        file.path.write_bytes(encode_update(row))
    updates = Updates(files, WEIGHT_COUNT, CPU)

    def validate_updates() -> None:
        for _ in rows:
            UpdateValidator(WEIGHT_COUNT).feed(encoded)

    def send_updates() -> None:
        for row in rows:
            slot = (builder := RequestBuilder(pool.tensor_cache, 1)).add_uncached(row)
            pool.submit(1, builder.build("norms", updates=[slot])).result()

    operations: dict[str, Callable[[], object]] = {
        "hashing": lambda: list(map(hash_update, rows)),
        "checking an upload's values": validate_updates,
        "sending to a rank, on loopback": send_updates,
        "a weighted sum, from cached files": partial(updates.weighted_sum, [1] * UPDATE_COUNT),
        "the median of 100": partial(compute_median, updates),
        "Krum's distances among 100": partial(compute_squared_distances, updates),
        "guard's sketches": lambda: list(map(sketcher.sketch_with_random_signs, rows.split(4))),
    }
    for name, function in operations.items():
        yield name, measure_cpu_seconds(function) / rows.nbytes * 1e9, "s a GB"
    sketches = torch.randn(SKETCH_COUNT, SKETCH_SIZE)
    yield "guard's pairs of 1,000 sketches", measure_cpu_seconds(lambda: sketches @ sketches.T), "s"


def measure_last_round(
    directory: Path, pool: WorkerPool | None = None, **settings: object
) -> tuple[float, int]:
    """Return the CPU seconds of a simulation's last round, and its policy memory in bytes."""
    defaults = {"dataset": "fashion-mnist", "data_dir": sys.argv[1], "device": "cpu", "rounds": 2}
    experiment = Experiment.from_options(defaults | {"warm_up": False} | settings)
    simulation, timestamps = Simulation(experiment, directory, pool), []
    coordinator, members = simulation.coordinator, simulation.federation.get_members()
    for _ in range(experiment.rounds):
        timestamps.append(time.process_time())
        coordinator.run_round(coordinator.select_clients(members), simulation.clients.collect)
    memory_bytes = sum(tensor.nbytes for tensor in coordinator.policy.memory.values())
    return time.process_time() - timestamps[-1], memory_bytes


def measure_round_costs(pool: WorkerPool, directory: Path) -> Iterator[UnitCost]:
    few, many = (
        measure_last_round(directory, clients=clients, samples_per_client=16, rounds=4)
        for clients in (50, 250)
    )
    yield "one more client of mlp under guard", (many[0] - few[0]) / 200 * 1e3, "ms a round"
    yield "guard's memory per client", (many[1] - few[1]) / 200 / 1e3, "kB"
    for model in ("cnn", "mlp"):
        measure = partial(
            measure_last_round, directory, model=model, clients=48, samples_per_client=300
        )
        yield f"a simulated round of {model}, alone", measure()[0], "s"
        yield f"a simulated round of {model}, on rank 0 of {pool.size}", measure(pool)[0], "s"


def main() -> None:
    if len(sys.argv) != 2 or int(os.environ.get("WORLD_SIZE", 1)) < 2:
        raise BenchmarkError(__doc__)
    torch.set_num_threads(1)
    with leading(device="cpu"), tempfile.TemporaryDirectory() as directory:
        pool = get_current_pool()
        assert pool is not None
        for measure_costs in (measure_byte_costs, measure_round_costs):
            for name, value, unit in measure_costs(pool, Path(directory)):
                print(f"{name:45} {value:8.3g} {unit}", flush=True)


if __name__ == "__main__":
    main()
