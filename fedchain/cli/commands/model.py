"""`fedchain evaluate` and `fedchain predict`."""

__lazy_modules__ = [
    "fedchain.formatting.csv_output",
    "fedchain.inference.bundle",
    "fedchain.inference.model",
    "fedchain.workspace.directory",
    "fl_core.metrics",
    "polars",
    "pydantic_core",
]

import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

import click
from polars import DataFrame
from pydantic_core import from_json

from fedchain.cli import options
from fedchain.cli.help_layout import format_examples
from fedchain.cli.output import is_json_requested, print_result, with_reporting
from fedchain.consent import confirm_code, confirm_task_code, escape_control_characters
from fedchain.errors import CommandError
from fedchain.formatting.csv_output import write_rows, write_table
from fedchain.formatting.tables import format_table
from fedchain.inference.bundle import Bundle
from fedchain.inference.model import Model
from fedchain.session import Session
from fedchain.startup import preload_torch
from fedchain.workspace.directory import Workspace
from fl_common.atomic_io import write_atomically
from fl_core.metrics import Scores

log = logging.getLogger(__name__)

_MODEL_ARGUMENT = click.argument(
    "path", metavar="[MODEL]", type=options.EXISTING_DIRECTORY, required=False
)

_METRIC_FORMATS = {
    "accuracy": ("accuracy", ".1%"),
    "balanced_accuracy": ("balanced accuracy", ".1%"),
    "roc_auc": ("ROC-AUC", ".3f"),
    "pr_auc": ("PR-AUC", ".3f"),
    "r2": ("R²", ".3f"),
    "rmse": ("RMSE", ",.6g"),
    "mae": ("MAE", ",.6g"),
}


def _read_bundle(path: Path) -> Bundle:
    preload_torch()
    return Bundle.read(path)


def _load_model(bundle: Bundle, trust_code: bool, device: str) -> Model:
    trusted = trust_code or confirm_task_code(bundle.task, confirm_code)
    return Model(bundle, trust_code=trusted, device=device)


def _get_identifiers(bundle: Bundle) -> dict[str, object]:
    return {"round": bundle.round, "model_hash": bundle.model_hash, "task_hash": bundle.task_hash}


def _format_scores(scores: Scores, classes: tuple[str, ...]) -> list[str]:
    def format_metric(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    overall = [["samples", f"{scores.samples:,}"]] + [
        [title, format(value, style)]
        for key, (title, style) in _METRIC_FORMATS.items()
        if (value := getattr(scores, key)) is not None
    ]
    by_class = [["class", "samples", "recall", "precision", "ROC-AUC", "PR-AUC"]] + [
        [
            escape_control_characters(name),
            f"{class_scores.samples:,}",
            format_metric(class_scores.recall, ".1%"),
            format_metric(class_scores.precision, ".1%"),
            format_metric(class_scores.roc_auc, ".3f"),
            format_metric(class_scores.pr_auc, ".3f"),
        ]
        for name, class_scores in zip(classes, scores.classes, strict=True)
    ]
    return [format_table(overall), format_table(by_class)] if classes else [format_table(overall)]


@click.command(epilog=format_examples("evaluate model --data test.csv"))
@_MODEL_ARGUMENT
@click.option(
    "--data", type=options.EXISTING_PATH, help="Labelled data.  [default: the sponsor's test data]"
)
@options.missing
@click.option("--verify", is_flag=True, help="Check its hashes on chain. --contract implies it.")
@options.trust_code
@options.device
@options.with_session(key=False)
@with_reporting
def evaluate(
    session: Session,
    path: Path | None,
    data: Path | None,
    missing: tuple[str, ...] | None,
    verify: bool,
    trust_code: bool,
    device: str,
) -> None:
    """Score a model on labelled data, and check it on chain.

    MODEL is a bundle, or a federation's directory for its latest model. The default is --dir.
    """
    bundle = _read_bundle(path or session.directory)
    if path and Workspace(path).deployment_path.exists():
        session.directory = path
    result = {**_get_identifiers(bundle), "verified": verify or session.contract is not None}
    parts = [f"The model of round {bundle.round} has the hash {bundle.model_hash}."]
    if result["verified"]:
        bundle.verify(session.federation)
        parts[0] += f"\n{session.federation.address} holds that hash, and that of its task."
        if (chain_round := session.federation.get_state().round) > bundle.round:
            parts[0] += f"\nIt is not the latest model: the chain is at round {chain_round}."
        result["chain_round"] = chain_round
    elif not (data or bundle.coordinator):
        raise click.UsageError(
            "a bundle holds no test data; give --data, or --contract to check it"
        )
    if data or bundle.coordinator:
        scores = _load_model(bundle, trust_code, device).evaluate(data, missing=missing)
        scores_by_class = zip(bundle.classes, scores.classes, strict=True)
        result |= asdict(scores) | {
            "classes": [
                {"name": name, **asdict(class_scores)} for name, class_scores in scores_by_class
            ]
        }
        parts += _format_scores(scores, bundle.classes)
    print_result(result, "\n\n".join(parts))


def _escape_cell(cell: object) -> object:
    return escape_control_characters(cell) if isinstance(cell, str) else cell


def _write_predictions(stream: TextIO, table: DataFrame) -> None:
    """Write `table` as CSV, with control characters escaped if `stream` is a terminal."""
    if not stream.isatty():
        write_table(stream, table, "writing predictions")
        return
    columns = list(map(escape_control_characters, table.columns))
    rows = (dict(zip(columns, map(_escape_cell, row), strict=True)) for row in table.iter_rows())
    write_rows(stream, columns, rows, numbers_in_text=True)


def _check_output_path(out: Path, data: Path, overwrite: bool) -> None:
    if out.suffix.lower() in (".parquet", ".pq", ".npz", ".xlsx", ".json"):
        raise CommandError(
            f"{out} would hold CSV; end its name in .csv", code="invalid-output-path"
        )
    if not out.parent.is_dir():
        raise CommandError(
            f"the directory {out.parent} is missing; create it, or correct --out",
            code="invalid-output-path",
        )
    if not out.exists():
        return
    is_sample = data.resolve() in out.resolve().parents and out.suffix.lower() != ".csv"
    if out.samefile(data) or is_sample:
        raise CommandError(f"{out} is your input; give --out another name", code="output-is-input")
    if not out.is_file():
        raise CommandError(
            f"{out} is not a regular file; omit --out to print the predictions",
            code="invalid-output-path",
        )
    if not overwrite:
        raise CommandError(
            f"{out} already exists; give --out another name, or add --overwrite",
            code="output-exists",
        )


@click.command(epilog=format_examples("predict model --data new.csv --out scored.csv"))
@_MODEL_ARGUMENT
@click.option(
    "--data", type=options.EXISTING_PATH, required=True, help="The samples. They need no labels."
)
@options.missing
@click.option("--out", type=options.FILE, help="The CSV file to write.  [default: print it]")
@click.option("--overwrite", is_flag=True, help="Replace --out, unless it is the input.")
@options.directory
@options.trust_code
@options.device
@with_reporting
def predict(
    path: Path | None,
    data: Path,
    missing: tuple[str, ...] | None,
    out: Path | None,
    overwrite: bool,
    directory: Path,
    trust_code: bool,
    device: str,
) -> None:
    """Give each sample's prediction and probabilities.

    They stand beside the columns that identify it. MODEL is a bundle, or a federation's directory
    for its latest model. The default is --dir.
    """
    if out:
        _check_output_path(out, data, overwrite)
    bundle = _read_bundle(path or directory)
    log.info("using the model of round %d", bundle.round, extra={"event": "model_loaded"})
    table = _load_model(bundle, trust_code, device).predict(data, missing=missing)
    result = {**_get_identifiers(bundle), "samples": len(table)}

    if out:
        with (
            write_atomically(out) as (temporary_path,),
            temporary_path.open("w", encoding="utf-8", newline="") as file,
        ):
            _write_predictions(file, table)
        print_result(result | {"out": str(out)}, f"Wrote {len(table):,} predictions to {out}.")
    elif is_json_requested():
        # Through polars, which has JSON for dates, decimals and NaN.
        print_result(result | {"predictions": from_json(table.write_json())}, "")
    else:
        _write_predictions(sys.stdout, table)
