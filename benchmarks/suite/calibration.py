"""Calibrates each task as `deploy` does, and compares the predicted pay shares with simulations."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from pydantic import BaseModel

from benchmarks.harness.markdown import format_markdown_table
from benchmarks.suite.cases import THIRD, SuiteCase, create_attack_case
from benchmarks.suite.scoring import Outcome, compute_behaviour_pay_share
from benchmarks.suite.tables import format_paid_rate, group_by
from benchmarks.suite.tasks import SuiteTask
from fedchain import Sponsor
from fedchain.calibration.result import Calibration
from fedchain.simulation.batch import build_file_names
from fedchain.simulation.experiment import Experiment
from fedchain.workspace.directory import Workspace
from fedchain.workspace.offer import Offer
from fl_common.atomic_io import write_atomically

MAX_PREDICTION_ERROR = 0.1


class TimedCalibration(BaseModel):
    """`seconds` is wall time on one thread, and includes the warm-up."""

    calibration: Calibration
    seconds: float


Calibrations = dict[str, dict[int, TimedCalibration]]
"""By task name, then by seed."""


def _build_cache_path(experiment: Experiment, directory: Path) -> Path:
    return directory / f"calibration-{build_file_names([experiment])[0]}"


def _calibrate_and_save(experiment: Experiment, path: Path) -> None:
    """Calibrate a workspace with the task, the sponsor's splits and the seed of `experiment`."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="fedchain-") as directory:
        offer = Offer(policy=experiment.policy, rounds=experiment.rounds)
        workspace = Workspace(Path(directory))
        workspace.create(experiment.build_task(), offer, experiment.get_data_files())
        start_time = time.perf_counter()
        calibration = Sponsor(directory).calibrate(seed=experiment.seed)
    result = TimedCalibration(calibration=calibration, seconds=time.perf_counter() - start_time)
    with write_atomically(path) as (temporary_path,):
        temporary_path.write_text(result.model_dump_json(), "utf-8")


def run_calibrations(experiments: list[Experiment], directory: Path, worker_count: int) -> None:
    """Calibrate each of `experiments` whose result `directory` lacks."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = {_build_cache_path(experiment, directory): experiment for experiment in experiments}
    pending = {path: experiment for path, experiment in paths.items() if not path.exists()}
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as executor:
        list(executor.map(_calibrate_and_save, pending.values(), pending))


def read_calibration(experiment: Experiment, directory: Path) -> TimedCalibration | None:
    path = _build_cache_path(experiment, directory)
    return TimedCalibration.model_validate_json(path.read_bytes()) if path.exists() else None


def list_measurement_cases(
    task: SuiteTask, base: Experiment, calibration: Calibration
) -> list[SuiteCase]:
    """Return a case for each attack of `calibration`, with the options that it simulated."""
    cases = []
    for attack, prediction in calibration.attacks.items():
        case = create_attack_case(task, base, THIRD, attack)
        cases.append(replace(case, changes=case.changes | {"attack_settings": prediction.options}))
    return cases


def _compare_pay_shares(
    attack: str, outcomes: list[Outcome], by_seed: dict[int, TimedCalibration]
) -> tuple[float, float]:
    """Return the mean predicted and measured pay shares, over the seeds of `outcomes`."""
    predicted = fmean(by_seed[o.seed].calibration.attacks[attack].pay_share for o in outcomes)
    return predicted, fmean(compute_behaviour_pay_share(o.run, attack, THIRD) for o in outcomes)


def format_calibration_tables(calibrations: Calibrations, outcomes: list[Outcome]) -> list[str]:
    attacks = list(dict.fromkeys(str(outcome.case.attack) for outcome in outcomes))
    summary = [
        [
            *("task", "`deploy` accepts", "seconds", "honest paid, predicted", "measured"),
            *("largest error", f"errors over {100 * MAX_PREDICTION_ERROR:g} points", "refused as"),
        ]
    ]
    details = [["predicted / measured", *attacks]]
    for task, by_seed in calibrations.items():
        task_outcomes = [outcome for outcome in outcomes if outcome.task == task]
        cells, errors = {}, {}
        for attack, selected in group_by(task_outcomes, lambda o: str(o.case.attack)).items():
            predicted, measured = _compare_pay_shares(attack, selected, by_seed)
            cells[attack] = f"{predicted:.0%} / {measured:.0%} ({len(selected)})"
            errors[attack] = abs(predicted - measured)
        results = list(by_seed.values())
        violations = [result.calibration.list_violations() for result in results]
        summary.append(
            [
                task,
                f"{violations.count([])} of {len(results)}",
                f"{fmean(result.seconds for result in results):.0f}",
                f"{fmean(result.calibration.honest_paid_rate for result in results):.1%}",
                format_paid_rate(task_outcomes),
                f"{100 * max(errors.values()):.1f}" if errors else "",
                ", ".join(name for name, error in errors.items() if error > MAX_PREDICTION_ERROR),
                "; ".join(next(filter(None, violations), [])),
            ]
        )
        details.append([task, *(cells.get(attack, "") for attack in attacks)])
    return [format_markdown_table(summary), format_markdown_table(details)]
