"""Progress on a terminal and in a pipe, and the JSON log."""

import io
import json
import logging
import os
import re
import select
import signal
import subprocess
import sys
from contextlib import closing, redirect_stderr
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import click
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from rich.file_proxy import FileProxy

from fedchain.cli import main
from fedchain.cli.console import handler, progress_tracker
from fedchain.cli.output import print_result, with_reporting
from fedchain.errors import CommandError
from fl_common.errors import TaskError
from fl_common.progress import report_progress
from fl_core.data.validation.diagnostics import DataDiagnostic
from fl_core.progress import track
from fl_ledger.accounts.dev_accounts import get_dev_account
from fl_ledger.contract.federation import Federation
from fl_ledger.providers.rpc_node import RpcNode
from fl_node import preflight
from tests.support.ledger import make_terms
from tests.support.network import find_free_port

FORGED_TEXT = "x\x1b[2J\r\nround 9: 9 accepted\u202e\x9b"
log = logging.getLogger("fedchain.test")


@pytest.fixture(autouse=True)
def _isolate_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_args: None)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    for module in ("handler", "json_log"):
        monkeypatch.setattr(f"fedchain.cli.console.{module}.time", clock)
    return clock


def run_as_command(body, *args):
    # With colour, click strips no escape codes itself.
    command = click.command()(with_reporting(lambda: body()))
    return CliRunner().invoke(command, [*args, "--log", "log"], color=True)


def read_events(name=None):
    entries = [json.loads(line) for line in Path("log").read_text("ascii").splitlines()]
    return [event for event in entries if name in (None, event["event"])]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.2, "1 s"), (99, "99 s"), (100, "2 min"), (3599, "1 h 0 min"), (7500, "2 h 5 min")],
)
def test_a_duration_is_rounded(seconds, expected):
    assert progress_tracker.format_time_estimate(seconds) == expected


def test_a_pipe_gets_a_plain_line_each_half_minute_with_the_time_left(clock):
    def body():
        for _ in track(range(100), "rounds", 100):
            clock.now += 1

    result = run_as_command(body)
    assert result.stdout == ""
    assert result.stderr.splitlines() == [
        f"rounds: {count} of 100, about {100 - count} s left" for count in (10, 40, 70)
    ]
    assert [(e["done"], e["seconds_left"]) for e in read_events("progress")] == [
        (10, 90),
        (40, 60),
        (70, 30),
    ]


def test_the_estimate_excludes_the_initial_wait_and_resumed_steps(clock):
    def body():
        with report_progress("rounds") as set_progress:
            clock.now += 5000
            set_progress(50, 60)
            clock.now += 2
            set_progress(51, 60)

    assert run_as_command(body).stderr == "rounds: 51 of 60, about 18 s left\n"


def test_repeated_work_is_expected_to_take_as_long_again():
    tracker = progress_tracker.ProgressTracker()
    for now, state in [(0, "repeated"), (40, "ended"), (100, "repeated")]:
        tracker.handle_record(logging.makeLogRecord({"msg": "training", "progress": state}), now)
    described = [tracker.active_tasks["training"].describe(now) for now in (110, 150)]
    assert described == ["about 30 s left", "50 s so far"]


@given(st.integers(0, 5000))
def test_tracking_gives_every_item_in_few_records(count):
    records, listener = [], logging.getLogger("progress")
    listener.setLevel(logging.DEBUG)
    listener.addFilter(records.append)
    try:
        assert list(track(range(count), "items", count)) == list(range(count))
    finally:
        listener.removeFilter(records.append)
    assert len(records) <= 1002
    assert (records[0].progress, records[-1].progress) == ("begun", "ended")


def test_a_chain_scan_reports_its_block_count(url, clock, monkeypatch):
    monkeypatch.setattr(progress_tracker, "LINE_INTERVAL_SECONDS", 0)
    node, sponsor = RpcNode(url), get_dev_account(0)
    federation = Federation.deploy(node, sponsor, make_terms(), sponsor.address)
    first = federation.fund(sponsor, federation.terms.unit).block
    last = federation.fund(sponsor, federation.terms.unit).block

    def body():
        for _ in federation.iter_events(first, last):
            clock.now += 20

    assert run_as_command(body).stderr == "reading blocks: 1 of 2, about 20 s left\n"


def test_the_manual_lists_each_event_of_the_log():
    root = Path(__file__).parents[3]
    packages = ("fedchain", "coordinator", "fl_node", "fl_ledger")
    code = "".join(p.read_text("utf-8") for name in packages for p in (root / name).rglob("*.py"))
    named = set(re.findall(r'(?:"event": |_event\(\s*|\._notify\()"(\w+)"', code))
    assert {"round_settled", "verdict", "paused"} <= named
    manual = (root / "docs" / "reference" / "cli.md").read_text("utf-8")
    named -= {"info", "warning", "error"}  # The level is the first argument of `write_event`.
    assert {name for name in named if f"`{name}`" not in manual} == set()


@given(st.text())
def test_any_message_is_one_printable_line(text):
    line = handler.ConsoleHandler().format(logging.makeLogRecord({"msg": "%s", "args": (text,)}))
    assert line.replace("\t", "").isprintable()


def test_untrusted_text_forges_no_console_or_log_line():
    def body():
        log.warning("paused: %s", FORGED_TEXT, extra={"event": "paused"})
        print_result({}, "\x1b[2Jresult")
        raise CommandError(FORGED_TEXT, code="forged")

    result = run_as_command(body)
    assert [line[:6] for line in result.stderr.splitlines()] == ["paused", "Error:"]
    assert result.output.replace("\n", "").isprintable()
    assert [event["event"] for event in read_events()] == ["started", "paused", "failed"]
    assert read_events("failed")[0]["message"] == FORGED_TEXT


def test_the_log_holds_no_message_that_may_quote_data():
    def body():
        log.info("a cell is 'private'")
        logging.getLogger("fl_core.data").warning("a cell is 'private'")
        try:
            raise TaskError("a cell is 'private'", code="invalid-cell")
        except TaskError as error:
            raise CommandError(f"{error}; correct it", code=error.code) from None

    assert run_as_command(body).stderr.count("private") == 3
    assert "private" not in Path("log").read_text()
    assert [event["event"] for event in read_events()] == ["started", "other", "failed"]


def test_the_log_holds_no_error_about_client_data():
    diagnostic = DataDiagnostic("data-unit-mismatch", "'private' is in grams", is_error=True)
    result = run_as_command(lambda: preflight.require_plausible_data([diagnostic]))
    assert "private" in result.stderr
    assert [event["message"] for event in read_events("failed")] == [None]


def test_the_log_holds_no_secret_of_a_node_s_url():
    url = f"http://user:SECRETWORD@127.0.0.1:{find_free_port()}/v3/SECRETKEY"
    CliRunner().invoke(main, ["status", "--rpc-url", url, "--log", "log"])
    assert "refused the connection" in read_events("failed")[0]["message"]
    assert "SECRET" not in Path("log").read_text()


def test_the_log_holds_no_url_credentials():
    run_as_command(
        lambda: log.info("waiting for https://me:p@ss@fl.example/a", extra={"event": "waiting"})
    )
    assert read_events("waiting")[0]["message"] == "waiting for https://fl.example/a"


def test_the_log_is_appended_to_and_records_each_outcome():
    def interrupt():
        raise KeyboardInterrupt

    for body in (lambda: None, lambda: sys.exit(1), interrupt):
        run_as_command(body)
    outcomes = [(e["event"], e["level"], e.get("status")) for e in read_events()[1::2]]
    assert outcomes == [
        ("finished", "info", 0),
        ("finished", "error", 1),
        ("interrupted", "warning", None),
    ]
    assert all(datetime.fromisoformat(event["time"]).tzinfo for event in read_events())


def test_the_log_never_appends_to_another_kind_of_file():
    Path("log").write_text("[pay]\n")
    failure = json.loads(run_as_command(pytest.fail, "--json").stdout)
    assert (failure["code"], "--log" in failure["error"]) == ("output-exists", True)
    assert Path("log").read_text() == "[pay]\n"


def test_the_log_continues_after_a_rotation():
    run_as_command(lambda: Path("log").rename("log.1"))
    assert [event["event"] for event in read_events()] == ["finished"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
def test_a_full_disk_is_reported_once_and_stops_nothing():
    Path("log").symlink_to("/dev/full")
    result = run_as_command(lambda: print_result({}, "the result"))
    assert (result.exit_code, result.stdout) == (0, "the result\n")
    assert len(result.stderr.splitlines()) == result.stderr.count("cannot write to") == 1


def test_a_simulation_logs_its_rounds_and_leaves_a_report():
    small = "--clients 3 --samples-per-client 40 --rounds 2 --epochs 1 --policy fedavg"
    result = CliRunner().invoke(main, f"simulate {small} --json --log log --report run.html")
    summary, rounds = json.loads(result.stdout), read_events("round_simulated")
    assert [(event["round"], event["accepted"]) for event in rounds] == [(0, 0), (1, 3), (2, 3)]
    assert [e["gas_used"] for e in rounds[1:]] == [r["gas_used"] for r in summary["history"]]
    assert result.stderr.splitlines() == [
        *(event["message"] for event in rounds),
        f"The report is at {Path('run.html').resolve().as_uri()}",
    ]
    assert f"to {summary['accuracy']:.1%} in 2 rounds" in Path("run.html").read_text("utf-8")


def test_a_report_that_would_replace_another_file_is_refused_before_any_round():
    Path("notes.html").write_text("mine")
    result = CliRunner().invoke(main, "simulate --rounds 1 --report notes.html")
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
    assert Path("notes.html").read_text() == "mine"


ON_TERMINAL = """
import fcntl, logging, sys, termios, click
from fedchain.cli.output import print_result, with_reporting
from fl_common.progress import report_progress
fcntl.ioctl(2, termios.TIOCSCTTY, 0)

@click.command()
@with_reporting
def command():
    with report_progress("quick"):
        pass
    assert "rich" not in sys.modules
    with report_progress("rounds") as set_progress:
        set_progress(0, 10**9)
        set_progress(1, 10**9)
        sys.stdin.readline()
        logging.getLogger("fedchain").info("round 1: [red]%s", "\\x1b[2J")
    print_result({"ok": True}, "")

command(["--json"])
"""


def test_a_terminal_gets_a_bar_that_leaves_only_the_lines_behind():
    controller_fd, terminal_fd = os.openpty()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal_fd}
    env, output = os.environ | {"TERM": "xterm", "COLUMNS": "80"}, b""
    command = [sys.executable, "-c", ON_TERMINAL]
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as child:
        while b" left" not in output:
            assert select.select([controller_fd], [], [], 60)[0], output
            output += os.read(controller_fd, 1 << 16)
        assert json.loads(child.communicate(b"\n")[0]) == {"ok": True}
    while select.select([controller_fd], [], [], 0.2)[0]:
        output += os.read(controller_fd, 1 << 16)
    for end in (controller_fd, terminal_fd):
        os.close(end)
    assert re.search(rb"rounds .*1 of 1,000,000,000, about .* left", output)
    assert b"round 1: [red]\\x1b[2J\r\n" in output
    assert b"quick" not in output
    assert output.endswith(b"\x1b[2K")  # The bar's line is erased.


def test_a_bar_stays_while_rich_proxies_standard_error(clock, monkeypatch):
    monkeypatch.setattr(FileProxy, "isatty", io.TextIOBase.isatty)  # As in its older releases.
    monkeypatch.setattr(os, "tcgetpgrp", lambda _terminal: os.getpgrp())
    monkeypatch.setenv("TERM", "xterm")
    controller_fd, terminal_fd = os.openpty()
    terminal = os.fdopen(terminal_fd, "w")
    with (
        os.fdopen(controller_fd),
        terminal,
        redirect_stderr(terminal),
        closing(handler.ConsoleHandler()) as console,
    ):
        console.handle(logging.makeLogRecord({"msg": "rounds", "progress": "begun"}))
        for clock.now in (1, 2):
            console.redraw()
            assert isinstance(sys.stderr, FileProxy)  # Erasing the bars would restore it.


def test_the_python_api_shows_no_progress():
    program = "from fl_core.progress import track; list(track('ab', 'letters', 2))"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
