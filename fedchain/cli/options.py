"""Options that several commands share. Those for the chain follow Foundry's `cast`."""

import functools
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from fedchain.cli import completion
from fedchain.cli.output import Command
from fedchain.session import Session
from fl_common.loopback import NODE_URL

DIRECTORY = click.Path(file_okay=False, path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
EXISTING_PATH = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
# Not checked by click, which would echo a password or a key given instead of the path.
SECRET_PATH = click.Path(readable=False, path_type=Path)
PORT = click.IntRange(0, 65535)
COUNT = click.IntRange(min=1)

data_dir = click.option(
    "--data-dir", type=EXISTING_DIRECTORY, help="Read the data set from here, and download nothing."
)
device = click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
directory = click.option(
    "--dir", "directory", type=DIRECTORY, default=".", help="The federation's directory."
)
attackers = click.option(
    "--attackers",
    metavar="KIND:COUNT",
    multiple=True,
    shell_complete=completion.complete_behaviours,
    help="Add attackers of a kind.",
)
missing = click.option(
    "--missing",
    metavar="VALUE",
    multiple=True,
    callback=lambda _context, _parameter, markers: markers or None,
    help="A value that stands for a missing one, such as -9; repeat it.",
)
trust_code = click.option(
    "--trust-code", is_flag=True, help="Run code that comes with the task without asking."
)
password_file = click.option(
    "--password-file",
    type=SECRET_PATH,
    envvar="ETH_PASSWORD",
    show_envvar=True,
    help="A file that holds the keystore's password.",
)

_CHAIN_OPTIONS = [
    click.option(
        "--rpc-url",
        "-r",
        envvar="ETH_RPC_URL",
        show_envvar=True,
        help=f"The node.  [default: the invitation's, or {NODE_URL}]",
    ),
    directory,
    click.option(
        "--confirmations",
        type=click.IntRange(min=0),
        help="Blocks to wait for.  [default: 0 on a local chain, else 3]",
    ),
]
_CONTRACT = click.option(
    "--contract",
    envvar="FEDCHAIN_CONTRACT",
    show_envvar=True,
    help="The federation's address, if no invitation or directory gives it.",
)
_KEY_OPTIONS = [
    click.option(
        "--account",
        envvar="ETH_KEYSTORE_ACCOUNT",
        show_envvar=True,
        shell_complete=completion.complete_accounts,
        help="A name from `fedchain key list`; on a local chain also dev0 to dev19.",
    ),
    click.option(
        "--keystore",
        type=SECRET_PATH,
        envvar="ETH_KEYSTORE",
        show_envvar=True,
        help="A keystore file, instead of --account.",
    ),
    password_file,
    click.option(
        "--max-fee",
        metavar="AMOUNT",
        envvar="FEDCHAIN_MAX_FEE",
        show_envvar=True,
        help="The most that one transaction may pay for gas.  [default: 0.05ether]",
    ),
]
_INVITATION = click.argument(
    "invitation_path", metavar="[INVITATION]", type=EXISTING_FILE, required=False
)
_YES = click.option("--yes", "-y", is_flag=True, help="Spend real money without asking.")


def add_options(command: Command, options: Sequence[Command]) -> Command:
    """Return `command` decorated with `options`, which `--help` lists in that order."""
    return functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def with_session(
    *, contract: bool = True, key: bool = True, spends: bool = False, invitation: bool = False
) -> Command:
    """Return a decorator that adds the chain options, and passes them on as one `session`.

    `contract`, `key` and `invitation` add the parameters that name those, and `spends` adds --yes.
    """
    options = [
        *[_INVITATION] * invitation,
        *_CHAIN_OPTIONS,
        *[_CONTRACT] * contract,
        *_KEY_OPTIONS * key,
        *[_YES] * spends,
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**values: Any) -> Any:
            session_values = {
                f.name: values.pop(f.name) for f in fields(Session) if f.name in values
            }
            return command(session=Session(**session_values), **values)

        return add_options(run_command, options)

    return decorate
