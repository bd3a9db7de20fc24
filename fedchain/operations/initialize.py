"""Creates a workspace, from a built-in data set or from the sponsor's own sample."""

__lazy_modules__ = [
    "fl_core.data.inference.task_inference",
    "fl_core.data.partition",
    "fl_core.engine_factory",
]

import secrets
from collections.abc import Iterable, Sequence
from inspect import signature
from pathlib import Path
from typing import Any, TypedDict, Unpack

from fedchain.errors import CommandError
from fedchain.startup import preload_torch
from fedchain.workspace.directory import Location, Workspace
from fedchain.workspace.offer import plan_offer
from fl_common.errors import TaskError
from fl_common.settings import get_registered, read_settings_text
from fl_core.data.inference.overrides import SchemaOverrides
from fl_core.data.inference.task_inference import infer_task
from fl_core.data.partition import DataSplits
from fl_core.engine_factory import adapt_learning_rate, pin_frozen_hash
from fl_core.task import DEFAULT_MODEL, DataFiles, Task, create_default_task


class InitOptions(TypedDict, total=False):
    """The options of `fedchain init`."""

    dataset: str
    sample: Location
    validation: Location
    test: Location
    seed: int
    task_file: Location

    label: str
    columns: Sequence[str]
    text: str
    regression: bool
    image_size: int
    disclose: Sequence[str]
    missing: Sequence[str | float]

    reward: str
    stake: str
    budget: str
    asset: str
    rounds: int
    clients: int


def _infer_task_with_notes(
    files: DataFiles, overrides: SchemaOverrides, code: str | None
) -> tuple[Task, list[str]]:
    preload_torch()
    inferred = infer_task(files, overrides, code)
    splits = DataSplits(inferred.task, files=files)
    split_note = (
        f"{len(splits.validation):,} samples are for validation, {len(splits.warmup):,} for warm-up"
        f" and {len(splits.test):,} for testing. They stay with you and the coordinator."
    )
    try:
        splits.require_min_samples()
    except TaskError as error:  # The fix may be an edit of the files, so they are still written.
        return inferred.task, [
            *inferred.notes,
            split_note,
            f"`fedchain deploy` will refuse this: {error}.",
        ]
    return inferred.task, [*inferred.notes, split_note]


def initialize_workspace(
    directory: Path, **options: Unpack[InitOptions]
) -> tuple[Workspace, list[str]]:
    """Create a workspace in `directory`, and return it with a note on each decision.

    Raise CommandError if it exists, or if `options` conflict.
    """
    for name in options:
        get_registered("option", name, InitOptions.__annotations__)
    remaining: dict[str, Any] = {
        name: value for name, value in options.items() if value is not None
    }

    def pop_options(names: Iterable[str]) -> dict[str, Any]:
        return {name: remaining.pop(name) for name in names if name in remaining}

    workspace, files = Workspace(directory), None
    workspace.require_new()
    offer, offer_notes = plan_offer(**pop_options(signature(plan_offer).parameters))
    dataset, task_file = remaining.pop("dataset", None), remaining.pop("task_file", None)
    code = read_settings_text(Path(task_file)) if task_file else None
    if "sample" not in remaining:
        if remaining:
            names = ", ".join(f"`{name}=`" for name in remaining)
            raise CommandError(
                f"{names} can only describe your own data; pass that with `sample=`",
                code="missing-sample",
            )
        task = create_default_task(dataset or "digits").with_changes({"code": code})
        notes: list[str] = []
    elif dataset:
        raise CommandError(
            "`sample=` and `dataset=` both name the data; omit one", code="conflicting-options"
        )
    else:
        files = DataFiles.parse(
            {"seed": secrets.randbits(63)} | pop_options(DataFiles.model_fields), ""
        )
        task, notes = _infer_task_with_notes(files, SchemaOverrides.parse(remaining, ""), code)
    if code is not None:
        task = pin_frozen_hash(adapt_learning_rate(task.with_changes({"model": DEFAULT_MODEL})))
        notes.append(f"The model is {workspace.code_path}, a copy. Clients must agree to run it.")
        notes.append(f"It learns at a rate of {task.training.lr:g}, which is training.lr.")
    workspace.create(task, offer, files)
    return workspace, [*notes, *offer_notes]
