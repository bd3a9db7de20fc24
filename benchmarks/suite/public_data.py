"""Converts the public data sets in `data_directory` to a sponsor's file, `path`."""

import importlib
from pathlib import Path

import numpy as np
import polars as pl
import torch

from fl_common.errors import TaskError
from fl_core.data.datasets.registry import find_dataset
from fl_core.data.files import find_files, read_lines
from fl_core.data.formats.npz import write_npz

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_CENSUS_COLUMNS = (
    *("age", "workclass", "weight", "education", "education_years", "marital_status"),
    *("occupation", "relationship", "race", "sex", "capital_gain", "capital_loss"),
    *("weekly_hours", "country", "income"),
)


def _shuffle_rows(table: pl.DataFrame) -> pl.DataFrame:
    return table[np.random.default_rng(0).permutation(len(table))]


def _find_table(data_directory: Path, name: str) -> Path:
    return find_files(data_directory, "tabular", [name])[0]


def write_images(dataset: str, data_directory: Path, path: Path) -> None:
    # Debian's package of Fashion-MNIST has a directory of this name.
    subdirectory = data_directory / dataset
    train, _ = find_dataset(dataset).load(subdirectory if subdirectory.is_dir() else data_directory)
    write_npz(path, train[np.arange(8000)])


def _read_census(data_directory: Path) -> pl.DataFrame:
    lines = read_lines(_find_table(data_directory, "adult.data"), "utf-8").values()
    rows = [line.split(", ") for line in lines]
    return pl.DataFrame(rows, _CENSUS_COLUMNS, orient="row").drop("weight", "education")


def write_census(data_directory: Path, path: Path) -> None:
    _read_census(data_directory).head(12_000).write_csv(path)


def write_rare_positives(data_directory: Path, path: Path) -> None:
    census, is_positive = _read_census(data_directory), pl.col("income") == ">50K"
    parts = census.filter(is_positive).head(200), census.filter(~is_positive).head(19_800)
    _shuffle_rows(pl.concat(parts)).write_csv(path)


def write_occupations(data_directory: Path, path: Path) -> None:
    """Write census rows that `write_census` omits, of the 11 most frequent occupations."""
    census = _read_census(data_directory).filter(pl.col("occupation") != "?")
    census.filter(pl.len().over("occupation") > 900).tail(12_000).write_csv(path)


def _read_wines(data_directory: Path) -> pl.DataFrame:
    parts = [
        pl.read_csv(
            _find_table(data_directory, f"winequality-{colour}.csv"),
            separator=";",
            infer_schema_length=None,
        ).with_columns(colour=pl.lit(colour))
        for colour in ("red", "white")
    ]
    # Duplicate rows would leak into the test split.
    return pl.concat(parts).unique(maintain_order=True)


def write_wine_scores(data_directory: Path, path: Path) -> None:
    _read_wines(data_directory).write_csv(path)


def write_wine_grades(data_directory: Path, path: Path) -> None:
    grade = pl.when(pl.col("quality") >= 6).then(pl.lit("good")).otherwise(pl.lit("poor"))
    _read_wines(data_directory).with_columns(quality=grade).write_csv(path)


def write_housing(data_directory: Path, path: Path) -> None:
    pl.read_csv(_find_table(data_directory, "california-housing.csv")).write_csv(path)


def _read_reviews(data_directory: Path) -> pl.DataFrame:
    paths = find_files(data_directory, "rt-polaritydata", ["rt-polarity.neg", "rt-polarity.pos"])
    rows = [
        (line, path.suffix.removeprefix("."))
        for path in paths
        for line in read_lines(path, "windows-1252").values()
    ]
    return _shuffle_rows(pl.DataFrame(rows, ["review", "label"], orient="row"))


def write_reviews(data_directory: Path, path: Path) -> None:
    _read_reviews(data_directory).write_csv(path)


def write_embeddings(data_directory: Path, path: Path) -> None:
    """Write 3,500 reviews as the unit-length mean of their `EMBEDDING_MODEL` token embeddings."""
    try:
        transformers = importlib.import_module("transformers")
    except ModuleNotFoundError:
        raise TaskError(
            f"the task `embeddings` needs the package transformers to run {EMBEDDING_MODEL} once;"
            " run `.venv/bin/pip install transformers`, or select other tasks with --task",
            code="package-missing",
        ) from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDING_MODEL)
    model = transformers.AutoModel.from_pretrained(EMBEDDING_MODEL).eval()
    # Batches of similar length need little padding.
    reviews = _read_reviews(data_directory).head(3500)
    reviews = reviews.sort(pl.col("review").str.len_chars(), maintain_order=True)
    embeddings = []
    for batch in reviews.iter_slices(64):
        tokens = tokenizer(batch["review"].to_list(), padding=True, return_tensors="pt")
        with torch.inference_mode():
            states = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        embeddings.append(torch.nn.functional.normalize(states.sum(dim=1)))
    labels = (reviews["label"] == "pos").to_numpy().astype(np.int64)
    np.savez(path, x=torch.cat(embeddings).numpy(), y=labels)
