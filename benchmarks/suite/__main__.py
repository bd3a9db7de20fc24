"""Run `guard` with default settings on a suite of tasks, and print Markdown tables."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import click
import torch

from benchmarks.defence.cases import ATTACKS, Settings
from benchmarks.suite import calibration, cases, tables
from benchmarks.suite.cases import SuiteCase
from benchmarks.suite.scoring import Outcome
from benchmarks.suite.tasks import DEVELOPMENT, GROUPS, ROUND_COUNT, TASKS, SuiteTask
from fedchain.cli.console import log_to_console
from fedchain.errors import USER_ERRORS
from fedchain.simulation.batch import build_file_names, run_experiments
from fedchain.simulation.experiment import Experiment

DIRECTORY = click.Path(file_okay=False, path_type=Path, resolve_path=True)


CALIBRATION = "calibration"
# The cases of `CALIBRATION` depend on its predictions, so it has no entry in these.
CASE_LISTERS = {
    "honest": cases.list_honest_cases,
    "core": cases.list_core_cases,
    "attacks": cases.list_attack_cases,
}
TABLE_FORMATTERS = {
    "honest": tables.format_honest_tables,
    "core": tables.format_core_tables,
    "attacks": tables.format_attack_tables,
}
SECTIONS = (*CASE_LISTERS, CALIBRATION)


@dataclass(frozen=True)
class PlannedRun:
    task: SuiteTask
    section: str
    case: SuiteCase
    experiment: Experiment


@dataclass(frozen=True)
class SeededTask:
    """`settings` include the seed, and `base` is their experiment."""

    task: SuiteTask
    settings: Settings
    base: Experiment

    def plan_runs(
        self, section: str, section_cases: list[SuiteCase], attacks: tuple[str, ...]
    ) -> list[PlannedRun]:
        """Return the runs of those `section_cases` that have no attack, or one of `attacks`."""
        return [
            PlannedRun(
                self.task, section, case, Experiment.from_options(self.settings | case.changes)
            )
            for case in section_cases
            if case.attack in (None, *attacks)
        ]


def _plan_measurements(
    seeded_tasks: list[SeededTask], attacks: tuple[str, ...], directory: Path
) -> tuple[calibration.Calibrations, list[PlannedRun]]:
    """Return the calibrations that have finished in `directory`, and the runs that check them."""
    calibrations: calibration.Calibrations = {}
    plan = []
    for seeded in seeded_tasks:
        if result := calibration.read_calibration(seeded.base, directory):
            calibrations.setdefault(seeded.task.name, {})[seeded.base.seed] = result
            checks = calibration.list_measurement_cases(
                seeded.task, seeded.base, result.calibration
            )
            plan += seeded.plan_runs(CALIBRATION, checks, attacks)
    return calibrations, plan


def _read_outcomes(plan: list[PlannedRun], directory: Path) -> list[Outcome]:
    """Return the runs of `plan` that have finished in `directory`."""
    outcomes = []
    for planned, name in zip(plan, build_file_names([p.experiment for p in plan]), strict=True):
        try:
            run = json.loads((directory / name).read_bytes())
        except (FileNotFoundError, ValueError):  # Another process may still be writing it.
            continue
        outcomes.append(Outcome(planned.task.name, planned.case, planned.experiment.seed, run))
    return outcomes


def _print_report(
    plan: list[PlannedRun], calibrations: calibration.Calibrations, directory: Path
) -> None:
    click.echo("A number in parentheses is the count of runs that the figure rests on.\n")
    for group, section in itertools.product(GROUPS, SECTIONS):
        if not (selected := [p for p in plan if (p.task.group, p.section) == (group, section)]):
            continue
        outcomes = _read_outcomes(selected, directory)
        click.echo(f"## {group}: {section}\n\n{len(outcomes)} of {len(selected)} runs.\n")
        if section == CALIBRATION:
            by_task = {name: c for name, c in calibrations.items() if TASKS[name].group == group}
            click.echo("\n".join(calibration.format_calibration_tables(by_task, outcomes)))
        elif outcomes:
            click.echo("\n".join(TABLE_FORMATTERS[section](outcomes)))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--section", "sections", type=click.Choice(SECTIONS), multiple=True, default=SECTIONS)
@click.option("--group", "groups", type=click.Choice(GROUPS), multiple=True, default=(DEVELOPMENT,))
@click.option(
    "--task", "task_names", type=click.Choice(list(TASKS)), multiple=True, help="Overrides --group."
)
@click.option("--attack", "attacks", type=click.Choice(ATTACKS), multiple=True)
@click.option("--seed", "seeds", type=int, multiple=True, default=(401, 402, 403))
@click.option("--policy", default="guard")
@click.option("--rounds", "round_count", type=click.IntRange(min=1), default=ROUND_COUNT)
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY,
    default="runs/suite",
    help="Runs are cached here by their settings. After a change of the source, use a new one.",
)
@click.option(
    "--data-dir", "data_directory", type=DIRECTORY, required=True, help="Holds the public data."
)
@click.option(
    "--task-dir",
    "task_directory",
    type=DIRECTORY,
    default="runs/suite-tasks",
    help="The tasks' files are written here once.",
)
@click.option("--workers", "worker_count", type=click.IntRange(min=1), default=2)
@click.option("--report-only", is_flag=True, help="Print the tables of the selected cached runs.")
def main(
    sections: tuple[str, ...],
    groups: tuple[str, ...],
    task_names: tuple[str, ...],
    attacks: tuple[str, ...],
    seeds: tuple[int, ...],
    policy: str,
    round_count: int,
    output_directory: Path,
    data_directory: Path,
    task_directory: Path,
    worker_count: int,
    report_only: bool,
) -> None:
    click.get_current_context().with_resource(log_to_console())
    torch.set_num_threads(1)  # Each worker then gets one thread too.
    tasks = [
        t for t in TASKS.values() if (t.name in task_names if task_names else t.group in groups)
    ]
    attacks = attacks or ATTACKS

    def run_plan(plan: list[PlannedRun]) -> None:
        if plan and not report_only:
            run_experiments([p.experiment for p in plan], output_directory, worker_count)

    try:
        seeded_tasks = []
        for task, seed in itertools.product(tasks, dict.fromkeys(seeds)):
            settings = task.build_settings(data_directory, task_directory)
            settings |= {"policy": policy, "rounds": round_count, "seed": seed}
            seeded_tasks.append(SeededTask(task, settings, Experiment.from_options(settings)))
        plan = [
            planned
            for seeded in seeded_tasks
            for section, list_cases in CASE_LISTERS.items()
            if section in sections
            for planned in seeded.plan_runs(section, list_cases(seeded.task, seeded.base), attacks)
        ]
        run_plan(plan)
        calibrated_tasks = seeded_tasks if CALIBRATION in sections else []
        if not report_only:
            bases = [seeded.base for seeded in calibrated_tasks]
            calibration.run_calibrations(bases, output_directory, worker_count)
        calibrations, measurements = _plan_measurements(calibrated_tasks, attacks, output_directory)
        run_plan(measurements)
        _print_report(plan + measurements, calibrations, output_directory)
    except USER_ERRORS as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main(prog_name="scripts/suite")
