"""The command line. Commands import heavy modules lazily, so that each starts quickly."""

import signal

import click

from fedchain.cli.commands import (
    audit,
    demo,
    incentives,
    init,
    keys,
    member,
    model,
    report,
    reproduce,
    servers,
    simulate,
    sponsor,
)
from fedchain.cli.help_layout import SectionedGroup, format_examples
from fedchain.startup import skip_httpx_cli, watch_parent_process


@click.group(
    cls=SectionedGroup,
    sections={
        "Try it": [demo.demo, simulate.simulate, reproduce.reproduce],
        "Prepare": [keys.key, servers.chain, init.init, incentives.incentives, sponsor.calibrate],
        "Run a federation": [
            *(sponsor.deploy, sponsor.invite, servers.coordinator),
            *(sponsor.fund, sponsor.appoint, sponsor.close),
        ],
        "Take part": [member.status, member.client, member.claim, member.leave],
        "Watch and check": [report.dashboard, report.report, audit.audit],
        "Use the model": [model.evaluate, model.predict],
    },
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
    epilog=format_examples("demo", "init --help")
    + "\n\n\b\nTo complete commands with Tab (zsh_source and fish_source are alike):"
    + '\n  eval "$(_FEDCHAIN_COMPLETE=bash_source fedchain)"',
)
@click.version_option(package_name="fedchain")
def main() -> None:
    """Federated learning that pays. To see it work, run `fedchain demo`."""
    skip_httpx_cli()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    watch_parent_process()
