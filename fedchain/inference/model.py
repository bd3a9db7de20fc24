"""Load, evaluate and export a trained model, and predict with it."""

__lazy_modules__ = ["fl_ledger.contract.federation", "fl_ledger.providers.rpc_node"]

from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import polars as pl
import torch
from torch import nn

from coordinator.storage.archive import Archive
from fedchain.consent import require_boolean
from fedchain.errors import CommandError
from fedchain.inference.bundle import Bundle
from fedchain.inference.inputs import (
    Data,
    read_labelled,
    read_unlabelled,
    rename_conflicting_columns,
)
from fl_common.loopback import NODE_URL
from fl_core import metrics
from fl_core.data.datasets.registry import get_task_dataset
from fl_core.data.missing_markers import DeclaredMarkers, parse_markers
from fl_core.data.schema import Scale
from fl_core.devices import resolve_device
from fl_core.engine_factory import build_engine
from fl_core.models.builder import cast_input, get_input_dtype
from fl_core.models.frozen import get_frozen_tensors
from fl_core.task import CODE_FILE
from fl_core.updates.weights import read_frozen_hash
from fl_ledger.contract.federation import Federation
from fl_ledger.providers.rpc_node import RpcNode

PREDICTION_COLUMN = "prediction"


class Model:
    """A trained model, with the schema that turns data into its inputs."""

    def __init__(self, bundle: Bundle, *, trust_code: bool = False, device: str = "auto") -> None:
        has_code = bundle.task.code is not None
        if has_code and not require_boolean("trust_code", trust_code):
            code_location = (
                bundle.directory / CODE_FILE if bundle.directory else "the federation's task file"
            )
            raise CommandError(
                f"this model runs custom code; read {code_location}, then pass `trust_code=True`",
                code="untrusted-code",
            )
        self.task = bundle.task
        self.classes = bundle.classes
        self.round = bundle.round
        self.model_hash = bundle.model_hash
        self.task_hash = bundle.task_hash
        self._bundle = bundle
        self._dataset = get_task_dataset(self.task)
        self._scale = self.task.data.label if self.task.data else Scale()
        self._build_engine = partial(
            build_engine,
            self.task,
            resolve_device(device),
            allow_file=has_code,
            frozen=bundle.frozen,
        )
        self._engine = self._build_engine()
        self._weights = self._engine.layout.decode_model(bundle.model).to(self._engine.device)

    @cached_property
    def module(self) -> nn.Module:
        """A separate `nn.Module` in evaluation mode, which takes the output of `encode`."""
        return self._build_engine().release(self._weights)

    def encode(self, data: Data, *, missing: DeclaredMarkers = None) -> torch.Tensor:
        """Return the inputs of `module` for `data`, on its device and in its dtype.

        `missing` is as for `predict`.
        """
        x = self._dataset.encode(read_unlabelled(data, self.task, missing)[0])
        return cast_input(x, get_input_dtype(self.module)).to(self._engine.device)

    def predict(self, data: Data, *, missing: DeclaredMarkers = None) -> pl.DataFrame:
        """Return one row per sample of `data`: its id columns, `prediction`, and each `p_CLASS`.

        With class weights, `prediction` is the class whose probability times weight is highest.
        `missing` lists further values that stand for a missing one in `data`, such as -9.
        """
        x, id_columns = read_unlabelled(data, self.task, missing)
        chunks = metrics.iter_input_chunks(self._dataset, x)
        outputs = metrics.compute_outputs(self._engine, self._weights, chunks)
        metrics.check_finite(outputs)
        if self.classes:
            probabilities = metrics.compute_probabilities(
                outputs, self._engine.class_weights
            ).numpy()
            predictions = pl.DataFrame(
                probabilities, [f"p_{name}" for name in self.classes], orient="row"
            )
            predicted_classes = pl.Series(PREDICTION_COLUMN, self.classes).gather(
                outputs.argmax(dim=1).numpy()
            )
            predictions.insert_column(0, predicted_classes)
        else:
            values = outputs[:, 0].double() * self._scale.deviation + self._scale.mean
            predictions = pl.DataFrame({PREDICTION_COLUMN: values.numpy()})
        return pl.DataFrame(
            [*rename_conflicting_columns(predictions.columns, id_columns), *predictions]
        )

    def evaluate(
        self, data: Data | None = None, *, missing: DeclaredMarkers = None
    ) -> metrics.Scores:
        """Return the scores on the labelled `data` (default: the sponsor's test data).

        `missing` is as for `predict`. Without `data`, raises `CommandError` if `missing` is given,
        or the model did not come from a federation's directory.
        """
        if data is not None:
            raw = read_labelled(data, self.task, missing)
        elif parse_markers(missing):
            raise CommandError(
                "`missing=` describes your own file; pass that as `data=`",
                code="conflicting-options",
            )
        elif self._bundle.coordinator:
            with closing(Archive(self._bundle.coordinator)) as archive:
                raw = archive.read_test_data()
        else:
            raise CommandError(
                "a bundle holds no test data; pass labelled data as `data=`", code="no-test-data"
            )
        scores = metrics.evaluate_model(self._engine, self._weights, self._dataset, raw)
        if scores.rmse is None or scores.mae is None:
            return scores
        unit = self._scale.deviation
        return replace(scores, rmse=scores.rmse * unit, mae=scores.mae * unit)

    def verify(self, contract: str, rpc_url: str = NODE_URL) -> None:
        """Check the task and model hashes against `contract` on the node at `rpc_url`.

        Raises `CommandError` if either differs.
        """
        self._bundle.verify(Federation(RpcNode(rpc_url), contract))


def export_bundle(coordinator_directory: Path, out: Path) -> Path:
    """Write the latest model in `coordinator_directory` as a bundle in `out`, and return `out`.

    Only the directory's owner should call this: it runs the task's code to collect frozen weights.
    """
    bundle = Bundle.read_latest(coordinator_directory)
    if read_frozen_hash(bundle.model):
        module = Model(bundle, trust_code=True, device="cpu").module
        bundle = replace(bundle, frozen=get_frozen_tensors(module))
    bundle.write(out)
    return out
