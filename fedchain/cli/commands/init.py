"""`fedchain init`."""

__lazy_modules__ = ["fedchain.operations.initialize"]

from pathlib import Path
from typing import Any

import click

from fedchain.cli import completion, options
from fedchain.cli.help_layout import format_examples
from fedchain.cli.output import Command, print_result, with_reporting
from fedchain.consent import escape_control_characters
from fedchain.operations.initialize import initialize_workspace

_OWN_DATA_OPTIONS = [
    click.option("--label", help="The column to predict, by name or position."),
    click.option("--columns", metavar="A,B", help="Names for a table that has no header row."),
    click.option("--text", metavar="COLUMN", help="Learn from this column of text alone."),
    click.option("--regression/--classes", default=None, help="What a numeric label is."),
    click.option("--image-size", type=int, help="Resize images to a square of this side."),
    options.missing,
    click.option("--task", "task_file", type=options.EXISTING_FILE, help="Your model's FILE.py."),
]


def add_own_data_options(command: Command) -> Command:
    """Return `command` with the options that describe a user's own data."""
    return options.add_options(command, _OWN_DATA_OPTIONS)


@click.command(
    epilog=format_examples(
        "init my-federation --from sample.csv --label churned", "init --dataset mnist"
    )
)
@click.argument("directory", metavar="[DIR]", type=options.DIRECTORY, default=".")
@click.option(
    "--from",
    "sample",
    type=options.EXISTING_PATH,
    help="Your labelled CSV, Parquet, NPZ or directory.",
)
@add_own_data_options
@click.option(
    "--disclose", metavar="A,B", help="Show every client these columns' values, unhashed."
)
@click.option(
    "--validation", type=options.EXISTING_PATH, help="Judge updates on this, not on part of --from."
)
@click.option(
    "--test", type=options.EXISTING_PATH, help="Test the model on this, not on part of --from."
)
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), help="Repeat a split of --from.")
@click.option(
    "--dataset",
    shell_complete=completion.complete_datasets,
    help="A built-in data set, instead of --from.  [default: digits]",
)
@click.option("--reward", metavar="AMOUNT", help="For an accepted update.  [default: 0.001ether]")
@click.option("--stake", metavar="AMOUNT", help="What each client locks.  [default: two rewards]")
@click.option("--budget", metavar="AMOUNT", help="[default: enough for every client and round]")
@click.option("--asset", metavar="ADDRESS", help="The token that the amounts are in.")
@click.option("--rounds", type=int, help="[default: 20]")
@click.option(
    "--clients", type=int, help="How many to budget and wait for.  [default: budget for 5]"
)
@with_reporting
def init(directory: Path, **settings: Any) -> None:
    """Write the settings, for your own data or a built-in set.

    They are federation.toml and task.toml, with comments.
    """
    workspace, notes = initialize_workspace(directory, **settings)
    paths = {"config": str(workspace.config_path), "task": str(workspace.task_path)}
    summary = (
        f"Wrote {workspace.config_path} and {workspace.task_path}."
        " Read them, then run `fedchain deploy` in that directory."
    )
    print_result(
        {**paths, "notes": notes}, "\n".join(map(escape_control_characters, [*notes, summary]))
    )
