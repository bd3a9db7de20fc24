"""The preflight check: tests a client's data on the first model, before a stake is at risk."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from fl_common.http_schema import TrialVerdict
from fl_core.data.datasets.registry import get_task_dataset
from fl_core.data.samples import Samples
from fl_core.data.validation.diagnostics import DataDiagnostic
from fl_core.data.validation.labels import LabelReference, check_labels, has_target_unit_mismatch
from fl_core.engine import Engine, TrainingJob
from fl_core.seeds import create_generator
from fl_core.task import MIN_SAMPLES, Task
from fl_core.updates.weights import is_finite
from fl_ledger.contract.federation import Federation
from fl_ledger.contract.reasons import describe_reason, get_reason_name
from fl_node.deadline_check import estimate_training_seconds, require_round_fits_deadline
from fl_node.errors import ClientError, SuspectDataError
from fl_node.http_client import CoordinatorClient
from fl_node.trainer import decode_verified_model
from fl_node.trial import SkippedTrial

log = logging.getLogger(__name__)

_MAX_CHECKED_ROWS = 2000
_INITIAL_BATCH_COUNT = 8
_ADVICE = "correct it, or pass `skip_label_check=True` if you are sure"

LabelStatus = Literal["agree", "unclear", "skipped"]

_LABEL_SUMMARIES = {
    "agree": "The labels agree with the sponsor's.",
    "unclear": "The first model cannot tell whether the labels agree with the sponsor's.",
    "skipped": "The labels were not checked.",
}


@dataclass(frozen=True)
class PreflightResult:
    samples: int
    labels: LabelStatus
    """`unclear` if the data or the first model is too weak to show either way."""
    round_seconds: float
    """Roughly how long a round's training takes."""
    transfer_seconds: float
    """How long it took to download the model, and to upload a body of an update's size."""
    deadline_seconds: float | None

    warnings: list[str] = field(default_factory=list)
    """How the data differs from the sponsor's."""
    verdict: str | None = None
    """The verdict of a trial update, such as `accepted`. None if there was no trial."""
    reason: str | None = None
    """The name of the verdict's reason code."""
    prediction: str = ""
    """A sentence that gives the verdict, or why there is none."""

    @property
    def ok(self) -> bool:
        """Whether the trial was accepted or, without one, there is no warning."""
        return self.verdict == "accepted" if self.verdict else not self.warnings

    def __str__(self) -> str:
        warnings = [f"Warning: {warning}." for warning in self.warnings]
        return "\n".join([self.format_measurements(), *warnings, self.prediction])

    def format_measurements(self) -> str:
        """Return the sample count, the timings and the label check's result, as one line."""
        deadline = (
            f", within a deadline of {self.deadline_seconds:,.0f} s"
            if self.deadline_seconds
            else ""
        )
        return (
            f"Read {self.samples:,} samples, and reached the coordinator. A round trains in about"
            f" {max(self.round_seconds, 0.1):,.1f} s and transfers in"
            f" {max(self.transfer_seconds, 0.1):,.1f} s{deadline}. {_LABEL_SUMMARIES[self.labels]}"
        )


def require_min_samples(samples: Samples) -> None:
    """Raise `ClientError` if `samples` has fewer than `MIN_SAMPLES` rows."""
    if len(samples) < MIN_SAMPLES:
        raise ClientError(
            f"work on {len(samples)} samples can look like poisoning, and cost you the stake;"
            f" bring at least {MIN_SAMPLES}",
            code="too-few-samples",
        )


def require_plausible_data(diagnostics: Sequence[DataDiagnostic]) -> None:
    """Raise `SuspectDataError` if any of `diagnostics` is an error."""
    if errors := [diagnostic for diagnostic in diagnostics if diagnostic.is_error]:
        cause = "; ".join(error.message for error in errors)
        raise _build_suspect_data_error(f"in your data, {cause}", errors[0].code)


def download_first_model(
    federation: Federation, http_client: CoordinatorClient, engine: Engine
) -> Tensor:
    """Return the first model from `http_client`, as weights for `engine`.

    Raise `ClientError` if it is not that of `federation`.
    """
    model = http_client.download_preflight_resource("model", engine.layout.max_model_bytes)
    return decode_verified_model(model, federation.terms.first_model, engine)


def run_preflight(
    http_client: CoordinatorClient,
    task: Task,
    engine: Engine,
    weights: Tensor,
    samples: Samples,
    labels: bool,
    *,
    deadline_seconds: float | None,
    download_seconds: float,
    is_restart: bool = False,
) -> PreflightResult:
    """Train briefly from the first model's `weights` on `samples`, with `engine`, and time it.

    Raise `ClientError` if training under `task` is not finite, or if it would miss
    `deadline_seconds` together with `download_seconds` and an upload through `http_client`. With
    `labels`, also check the labels. Nothing about the data leaves this machine.

    With `is_restart`, the stake is already locked and a late update costs no strike, so an estimate
    over the deadline is a warning.
    """
    order = torch.randperm(len(samples), generator=create_generator(task.split.seed, "check"))

    checked = samples[_sample_evenly_by_class(order, samples.y)]
    outputs = engine.logits(weights[None], checked.x)[0]
    initial_row_count = _INITIAL_BATCH_COUNT * task.training.batch_size
    training_config = task.training.model_copy(update={"epochs": 1})

    def train_one_epoch(row_count: int) -> bool:
        """Return whether the update is finite. Reading that also waits for a GPU to finish."""
        job = TrainingJob(samples[order[:row_count]], 0)
        return is_finite(engine.train(weights, job, training_config, round_number=1))

    if not (train_one_epoch(initial_row_count) and is_finite(outputs)):
        raise ClientError(
            "training on this data gives numbers that are not finite;"
            " look for extreme values, or other units than the sponsor's",
            code="training-not-finite",
        )
    label_status = _compare_labels(http_client, task, outputs, checked.y) if labels else "skipped"
    training_seconds = estimate_training_seconds(
        train_one_epoch, initial_row_count, len(samples), task.training.epochs, deadline_seconds
    )
    http_client.probe_upload(engine.layout.max_update_bytes)
    transfer_seconds = download_seconds + http_client.last_request_seconds
    try:
        require_round_fits_deadline(training_seconds, transfer_seconds, deadline_seconds)
    except ClientError as error:
        if not is_restart:
            raise
        log.warning("%s", error, extra={"event": "deadline_at_risk"})
    return PreflightResult(
        len(samples), label_status, training_seconds, transfer_seconds, deadline_seconds
    )


def add_trial_outcome(
    result: PreflightResult, outcome: TrialVerdict | SkippedTrial, *, must_be_accepted: bool
) -> PreflightResult:
    """Return `result` with the `outcome` of a trial.

    With `must_be_accepted`, raise `SuspectDataError` for any other verdict, with the warnings in
    `result` as its likely cause.
    """
    if isinstance(outcome, SkippedTrial):
        return replace(result, prediction=f"The verdict was not predicted: {outcome.cause}.")
    verdict, reason = outcome.verdict, get_reason_name(outcome.reason)
    summary = f"trial update was judged {verdict}, as it {describe_reason(outcome.reason)}"
    if must_be_accepted and verdict != "accepted":
        cause = (
            f"the likely cause: {'; '.join(result.warnings)}"
            if result.warnings
            else "no difference in the inputs explains that, so compare your labels with the"
            " sponsor's definitions"
        )
        raise SuspectDataError(
            f"a {summary} ({reason}), so taking part could burn your stake; {cause}; {_ADVICE}",
            code="trial-not-accepted",
        )
    return replace(result, verdict=verdict, reason=reason, prediction=f"A {summary}.")


def _sample_evenly_by_class(order: Tensor, y: Tensor) -> Tensor:
    """Return row indices from `order`, including all those of a rare class."""
    if y.is_floating_point():
        return order[:_MAX_CHECKED_ROWS]
    shuffled, classes = y[order], y.unique()
    rows_per_class = max(_MAX_CHECKED_ROWS // len(classes), MIN_SAMPLES)
    return torch.cat([order[shuffled == label][:rows_per_class] for label in classes])


def _compare_labels(
    http_client: CoordinatorClient, task: Task, outputs: Tensor, y: Tensor
) -> LabelStatus:
    width = outputs.shape[1]
    reference = LabelReference.decode(
        http_client.download_preflight_resource(
            "reference", LabelReference.compute_max_bytes(width)
        ),
        width,
    )
    result = check_labels(outputs, y, reference)
    limit = get_task_dataset(task).target_limit
    if y.is_floating_point() and has_target_unit_mismatch(outputs, y, result, limit):
        raise _build_suspect_data_error(
            "your targets seem to be in another unit than the sponsor's", "data-unit-mismatch"
        )
    if not result.mistaken:
        return "agree" if result.agreeing else "unclear"
    if y.is_floating_point():
        cause = "your targets fall where the sponsor's rise"
    else:
        actual, predicted = (
            repr(task.data.label.classes[k] if task.data else k) for k in result.mistaken[0]
        )
        cause = f"your rows labelled {actual} look like the sponsor's {predicted}"
    raise _build_suspect_data_error(f"{cause}, so the labels seem swapped", "labels-swapped")


def _build_suspect_data_error(cause: str, code: str) -> SuspectDataError:
    return SuspectDataError(
        f"{cause}, and training on that could burn your stake; {_ADVICE}",
        code,
    )
