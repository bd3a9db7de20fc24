"""Evaluate policies on honest federations and on every attack, and print Markdown tables."""

from pathlib import Path
from statistics import fmean

import click

from benchmarks.defence.cases import BASE, PARTITIONS, POLICIES, SECTIONS, TARGETED, Case
from benchmarks.defence.scoring import Score, compute_score
from benchmarks.harness.markdown import format_markdown_table
from fedchain.cli.console import log_to_console
from fedchain.errors import USER_ERRORS
from fedchain.simulation.batch import run_experiments
from fedchain.simulation.experiment import Experiment
from fedchain.simulation.oracle import ORACLE

DIRECTORY = click.Path(file_okay=False, path_type=Path)


def _create_experiment(
    case: Case, policy: str, seed: int, directories: dict[str, Path | None]
) -> Experiment:
    settings = {**BASE, "policy": policy, **case.settings, "seed": seed}
    if policy == ORACLE:
        settings |= {"policy": ORACLE, "policy_settings": {}}
    if policy == ORACLE and settings.get("attack", TARGETED[0]) not in TARGETED:
        # The oracle ignores attackers, so one cheap run serves for every untargeted attack.
        settings |= {"attack": "lazy", "attack_settings": {}}
    return Experiment.from_options(
        {**settings, "data_dir": directories.get(str(settings["dataset"]), directories[""])}
    )


def _format_cells(scores: list[Score]) -> str:
    columns = list(dict.fromkeys(score.case.column for score in scores))
    rows: dict[str, dict[str, str]] = {}
    for score in scores:
        rows.setdefault(score.case.row, {})[score.case.column] = ", ".join(score.misses) or "✓"
    body = [[row, *(cells.get(column, "") for column in columns)] for row, cells in rows.items()]
    return format_markdown_table([["", *columns], *body])


def _format_comparison(by_policy: dict[str, list[Score]]) -> str:
    rows = [["policy", "cells met", "accuracy", "honest paid", "honest banned", "attackers' pay"]]
    rows += [
        [
            f"`{policy}`",
            f"{sum(not score.misses for score in scores)} of {len(scores)}",
            f"{100 * fmean(score.gap for score in scores):+.1f}",
            f"{fmean(score.honest_paid for score in scores):.1%}",
            str(sum(score.honest_banned for score in scores)),
            f"{fmean(score.attacker_pay for score in scores):.1%}",
        ]
        for policy, scores in by_policy.items()
    ]
    return format_markdown_table(rows)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--section", "sections", type=click.Choice(list(SECTIONS)), multiple=True)
@click.option("--policy", "policies", multiple=True, default=POLICIES)
@click.option("--partition", type=click.Choice(list(PARTITIONS)), help="Only the cases with it.")
@click.option("--seed", "seeds", type=int, multiple=True, default=(302, 303, 304))
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY,
    default="runs/defence",
    help="Runs are kept here, to resume.",
)
@click.option("--data-dir", type=DIRECTORY, help="The directory of the data sets.")
@click.option("--fashion-mnist-dir", type=DIRECTORY, help="Overrides --data-dir for Fashion-MNIST.")
@click.option("--jobs", type=click.IntRange(min=1), default=2)
def main(
    sections: tuple[str, ...],
    policies: tuple[str, ...],
    partition: str | None,
    seeds: tuple[int, ...],
    output_directory: Path,
    data_dir: Path | None,
    fashion_mnist_dir: Path | None,
    jobs: int,
) -> None:
    click.get_current_context().with_resource(log_to_console())
    directories = {"": data_dir, "fashion-mnist": fashion_mnist_dir or data_dir}
    for section in sections or SECTIONS:
        cases = [c for c in SECTIONS[section]() if partition in (None, c.settings["partition"])]
        if not cases:
            continue
        compared = ("guard",) if section == "ablation" else policies
        all_policies = ORACLE, *compared
        keys = [
            (policy, n, seed)
            for policy in all_policies
            for n in range(len(cases))
            for seed in seeds
        ]
        try:
            experiments = [
                _create_experiment(cases[n], policy, seed, directories) for policy, n, seed in keys
            ]
            runs = dict(
                zip(keys, run_experiments(experiments, output_directory, jobs), strict=True)
            )
        except USER_ERRORS as error:
            raise click.ClickException(str(error)) from None
        by_policy = {
            policy: [
                compute_score(
                    case, *([runs[p, n, seed] for seed in seeds] for p in (policy, ORACLE))
                )
                for n, case in enumerate(cases)
            ]
            for policy in compared
        }
        click.echo(f"## {section}\n\n{_format_comparison(by_policy)}")
        for policy, scores in by_policy.items():
            click.echo(f"### {section}: `{policy}`\n\n{_format_cells(scores)}")


if __name__ == "__main__":
    main(prog_name="scripts/defence")
