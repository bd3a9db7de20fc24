"""The suite's tasks. Each sets only its data, model and sizes; the rest is inferred, as by `init`.

Held-out tasks must not inform the design of `guard`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.defence.cases import Settings
from benchmarks.suite import generated_data, public_data
from fl_core.data.files import find_files

DEVELOPMENT, HELD_OUT = GROUPS = ("development", "held-out")
ROUND_COUNT = 10
_BASE: Settings = {"rounds": ROUND_COUNT, "warm_up": True, "evaluate_every": 0}
_CLIENT_COUNT = 6
_HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
_HEART_COLUMNS = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"

Writer = Callable[[Path, Path], None]
"""Takes the directory of the public data, and the path to write."""
Builder = Callable[[Path, Path], Settings]
"""Takes the directories of the public data and of the task's files, and returns data settings."""


def _write_once(
    file_name: str, write: Writer, data_directory: Path, output_directory: Path
) -> Settings:
    path = output_directory / file_name
    if not path.exists():
        output_directory.mkdir(parents=True, exist_ok=True)
        partial_path = path.with_stem(f"{path.stem}-partial")
        write(data_directory, partial_path)
        partial_path.replace(path)
    return {"dataset": str(path)}


def _convert_file(file_name: str, write: Writer) -> Builder:
    return partial(_write_once, file_name, write)


def _generate_file(file_name: str, write: Callable[[Path], None]) -> Builder:
    return _convert_file(file_name, lambda _data_directory, path: write(path))


def _find_hospitals(data_directory: Path, _output_directory: Path) -> Settings:
    names = [f"processed.{hospital}.data" for hospital in _HOSPITALS]
    sample, *sites = map(str, find_files(data_directory, "heart", names))
    return {"dataset": sample, "client_data": sites}


@dataclass(frozen=True)
class SuiteTask:
    """`shard_size` is None for real sites. A cheap task has `max_clients` above the default."""

    name: str
    group: str
    build_data: Builder
    shard_size: int | None
    settings: Settings
    max_clients: int = _CLIENT_COUNT

    @property
    def has_sites(self) -> bool:
        return self.shard_size is None

    @property
    def is_cheap(self) -> bool:
        return self.max_clients > _CLIENT_COUNT

    def build_settings(self, data_directory: Path, output_directory: Path) -> Settings:
        """Write the task's missing files, and return its keyword arguments for `simulate`."""
        settings = _BASE | self.build_data(data_directory, output_directory) | self.settings
        if self.has_sites:
            return settings
        return settings | {"clients": _CLIENT_COUNT, "samples_per_client": self.shard_size}


# In ascending order of CPU time.
_TASKS = (
    SuiteTask(
        "hospitals", DEVELOPMENT, _find_hospitals, None, {"columns": _HEART_COLUMNS, "label": "num"}
    ),
    SuiteTask(
        "tiny-model",
        DEVELOPMENT,
        _convert_file("wine-grades.csv", public_data.write_wine_grades),
        200,
        {"label": "quality", "task_file": str(Path(__file__).with_name("linear_model.py"))},
        max_clients=18,
    ),
    SuiteTask(
        "wine",
        DEVELOPMENT,
        _convert_file("wine-scores.csv", public_data.write_wine_scores),
        200,
        {"label": "quality", "regression": True},
        max_clients=18,
    ),
    SuiteTask(
        "housing",
        HELD_OUT,
        _convert_file("housing.csv", public_data.write_housing),
        300,
        {"label": "median_house_value"},
        max_clients=18,
    ),
    SuiteTask(
        "census",
        DEVELOPMENT,
        _convert_file("census.csv", public_data.write_census),
        400,
        {"label": "income"},
        max_clients=18,
    ),
    SuiteTask(
        "series",
        HELD_OUT,
        _generate_file("series.npz", generated_data.write_series),
        300,
        {},
        max_clients=18,
    ),
    SuiteTask(
        "weak-start",
        DEVELOPMENT,
        _generate_file("weak-start.npz", generated_data.write_weak_signal),
        200,
        {"warmup_samples": 125},
        max_clients=18,
    ),
    SuiteTask(
        "embeddings",
        DEVELOPMENT,
        _convert_file("embeddings.npz", public_data.write_embeddings),
        200,
        {},
        max_clients=12,
    ),
    SuiteTask(
        "many-classes",
        HELD_OUT,
        _convert_file("occupations.csv", public_data.write_occupations),
        400,
        {"label": "occupation", "warmup_samples": 800},
        max_clients=12,
    ),
    SuiteTask(
        "rare-positives",
        DEVELOPMENT,
        _convert_file("rare-positives.csv", public_data.write_rare_positives),
        400,
        # `init` makes the warm-up split half the size of the validation split, which has 2,000.
        {"label": "income", "warmup_samples": 1000},
        max_clients=12,
    ),
    SuiteTask(
        "mnist-mlp",
        DEVELOPMENT,
        _convert_file("mnist.npz", partial(public_data.write_images, "mnist")),
        400,
        {"model": "mlp"},
        max_clients=12,
    ),
    SuiteTask(
        "fashion-cnn",
        DEVELOPMENT,
        _convert_file("fashion-mnist.npz", partial(public_data.write_images, "fashion-mnist")),
        150,
        {"model": "cnn-small", "test_samples": 1000},
    ),
    SuiteTask(
        "cifar-cnn",
        HELD_OUT,
        _convert_file("cifar10.npz", partial(public_data.write_images, "cifar10")),
        150,
        {"model": "cnn-cifar", "test_samples": 1000},
    ),
    SuiteTask(
        "long-tail-text",
        DEVELOPMENT,
        _generate_file("long-tail-text.csv", generated_data.write_long_tail_text),
        150,
        {"label": "label"},
    ),
    SuiteTask(
        "reviews",
        HELD_OUT,
        _convert_file("reviews.csv", public_data.write_reviews),
        150,
        {"label": "label", "warmup_samples": 1000, "test_samples": 1000},
    ),
)
TASKS = {task.name: task for task in _TASKS}
