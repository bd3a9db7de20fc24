"""Prints each command's result or error, as text or as JSON."""

__lazy_modules__ = ["fedchain.cli.console.json_log"]

import atexit
import functools
import gc
import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from fedchain.cli.console import log_to_console
from fedchain.cli.console.json_log import log_to_json_file
from fedchain.cli.flag_names import translate_keywords
from fedchain.consent import escape_control_characters
from fedchain.errors import USER_ERRORS

Command = Callable[..., Any]

_JSON_META_KEY = "fedchain.json"
_MESSAGE_KEYS = {"notes", "warnings", "prediction"}


def is_json_requested() -> bool:
    """Return True if the current command was given --json."""
    return bool(click.get_current_context().meta.get(_JSON_META_KEY))


def print_result(result: Mapping[str, object], text: str) -> None:
    """Print `result` with --json, or else `text`. Keywords in its messages become flags."""
    translate = functools.partial(translate_keywords, context=click.get_current_context())
    if not is_json_requested():
        click.echo("\n".join(map(escape_control_characters, translate(text).split("\n"))))
        return
    values = dict(result)
    for key in values.keys() & _MESSAGE_KEYS:
        if isinstance(messages := values[key], list | str):
            is_list = isinstance(messages, list)
            values[key] = list(map(translate, messages)) if is_list else translate(str(messages))
    click.echo(json.dumps(values))


def with_reporting(command: Command) -> Command:
    """Add --json, --log and progress output to `command`.

    On an expected error, raise ClickException, which prints one line and exits with status 1.
    """

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
    @click.option(
        "--log",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Add what happens to this file, as JSON lines.",
    )
    @functools.wraps(command)
    def run_command(as_json: bool, log: Path | None, **options: Any) -> None:
        context = click.get_current_context()
        context.meta[_JSON_META_KEY] = as_json
        translate = functools.partial(translate_keywords, context=context)
        atexit.register(gc.freeze)  # Skips the garbage collection of all modules at exit.
        try:
            with log_to_console(translate), ExitStack() as stack:
                if log:
                    command_name = context.command_path.partition(" ")[2]
                    stack.enter_context(log_to_json_file(log, command_name, translate))
                command(**options)
            return
        except USER_ERRORS as error:
            message, code = translate(str(error)), error.code
        except BrokenPipeError:
            raise
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            cause = error.strerror or error
            message = f"{prefix}{cause}; check the path, its permissions and the disk"
            code = "os-error"
        message = escape_control_characters(message)  # It may quote an untrusted file.
        if as_json:
            click.echo(json.dumps({"error": message, "code": code}))
        raise click.ClickException(message)

    return run_command
