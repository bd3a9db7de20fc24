"""The Python API's safe defaults, and the checks of `deploy`."""

import io
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import fedchain
from fedchain.formatting.status import format_status
from fedchain.session import Session, get_password
from fedchain.simulation.experiment import Experiment
from fedchain.workspace.directory import Workspace
from fl_ledger.accounts import keystore
from fl_ledger.accounts.dev_accounts import get_dev_account
from fl_ledger.contract.federation import Federation
from fl_ledger.providers.rpc_node import RpcNode
from tests.support.errors import raises_code
from tests.support.own_data import make_customers, write_csv

LINEAR = """
import torch

def model(form):
    return torch.nn.Sequential(torch.nn.Linear(form.shape[0], 8), torch.nn.Linear(8, form.outputs))
"""
FROZEN = LINEAR.replace("8), ", "8).requires_grad_(False), ")


@pytest.fixture(autouse=True)
def _isolate_process(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ETH_RPC_URL", url)
    write_csv(Path("sample.csv"), make_customers())


def init_sponsor(code=None, **options):
    if code:
        Path("mine.py").write_text(code)
        options["task_file"] = "mine.py"
    fedchain.init(sample="sample.csv", label="churned", seed=0, **options)
    return fedchain.Sponsor()


def test_importing_the_package_or_its_parties_loads_no_torch():
    code = (
        "import sys, fedchain; assert 'pydantic' not in sys.modules;"
        "[getattr(fedchain, name) for name in fedchain.__all__]; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_off_the_local_chain_nothing_is_spent_without_consent(url, monkeypatch):
    init_sponsor().deploy(seed=0)
    account = keystore.parse_private_key("11" * 32)
    keystore.save_key(keystore.get_keystore_path("own"), account, "secret", light=True)
    Path("password").write_text("secret")
    RpcNode(url).request_faucet_funds(account.address)
    monkeypatch.setattr(RpcNode, "is_local", False)
    connection = {"account": "own", "password_file": "password", "confirmations": 0}

    with raises_code("confirmation-required", "`yes=True`"):
        fedchain.Sponsor(**connection).fund("1 gwei")
    with raises_code("invalid-boolean", "'no'"):
        fedchain.Sponsor(**connection, yes="no")
    with raises_code("well-known-key"):
        fedchain.Sponsor(account="dev0", yes=True).fund("1 gwei")
    assert fedchain.Sponsor(**connection, yes=True).fund("1 gwei").budget == 10**17 + 10**9


def test_a_tasks_code_does_not_run_untrusted():
    sponsor = init_sponsor(f"{LINEAR}\nopen('ran', 'w').close()\n")
    sponsor.deploy(seed=0)
    invited = sponsor.invite("dev2")
    assert invited.addresses == [get_dev_account(2).address]
    Path("ran").unlink()
    participant = fedchain.Participant(invited.path, account="dev2")
    for method in (participant.check, participant.take_part):
        with raises_code("untrusted-code", "`trust_code=True`"):
            method("sample.csv")
    with raises_code("invalid-boolean", "'no'"):
        fedchain.load_model(".", trust_code="no")
    assert not Path("ran").exists()


@pytest.mark.parametrize(("answer", "is_confirmed"), [("yes\n", True), ("\n", False), ("", False)])
def test_a_terminal_is_prompted_before_spending(monkeypatch, capsys, answer, is_confirmed):
    monkeypatch.setattr(RpcNode, "is_local", False)
    monkeypatch.setattr("fedchain.prompts.has_terminal", lambda: True)
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    with nullcontext() if is_confirmed else raises_code("declined"):
        Session(os.environ["ETH_RPC_URL"], Path()).confirm("Pay 1 ETH")
    output = capsys.readouterr()
    assert (output.out, output.err.startswith("Pay 1 ETH, on chain")) == ("", True)


def test_a_new_password_is_asked_for_until_both_entries_match(monkeypatch):
    entries = iter(["", "first", "typo", "second", "second"])
    monkeypatch.setattr("fedchain.prompts.has_terminal", lambda: True)
    monkeypatch.setattr("fedchain.prompts.getpass", lambda _prompt: next(entries))
    assert get_password(None, new=True) == "second"


def test_a_mistyped_option_gets_a_suggestion():
    with raises_code("unknown-name", "did you mean 'reward'"):
        fedchain.init(rewrad="1 gwei")
    with raises_code("unknown-name", "did you mean 'rpc_url'"):
        fedchain.Sponsor(rpc="http://127.0.0.1:1")


@pytest.mark.parametrize(
    ("optimizer", "rate"),
    [("AdamW(model.parameters(), lr)", 0.001), ("SGD(model.parameters(), lr, 0.9)", 0.005)],
)
def test_an_own_optimiser_gets_a_rate_that_suits_it(optimizer, rate):
    init_sponsor(f"{LINEAR}\ndef optimizer(model, lr):\n    return torch.optim.{optimizer}\n")
    settings = {"dataset": "sample.csv", "label": "churned", "task": "mine.py"}
    assert Workspace(Path()).read_task().training.lr == rate
    assert Experiment.from_options(settings).build_task().training.lr == rate
    assert Experiment.from_options(settings | {"lr": 0.3}).build_task().training.lr == 0.3


def test_layers_frozen_after_init_are_pinned_and_a_stale_pin_is_refused():
    sponsor, file = init_sponsor(LINEAR), Path("task.py")
    file.write_text(f'{FROZEN}\nFROZEN_HASH = "{"0" * 64}"\n')
    with raises_code("frozen-weights-mismatch", "FROZEN_HASH"):
        sponsor.deploy(seed=0)

    file.write_text(FROZEN)
    pinned = Workspace(Path()).read_pinned_task().code
    file.write_text(pinned.replace("FROZEN_HASH", "# FROZEN_HASH"))
    sponsor.deploy(seed=0)
    assert sponsor.invite().invitation.task.code.splitlines()[-1] == pinned.splitlines()[-1]
    assert pinned.splitlines()[-1].startswith('FROZEN_HASH = "')


def test_status_shows_the_deadline_unless_the_invitation_lacks_it(url):
    sponsor = init_sponsor()
    sponsor.deploy(seed=0)
    sponsor.invite("dev2")
    config_path = Path("federation.toml")
    config_path.write_text(config_path.read_text().replace('deadline = "5m"', 'deadline = "20s"'))
    path = sponsor.invite().path
    participant = fedchain.Participant(path)
    status = participant.status()
    federation = Federation(RpcNode(url), status["contract"])
    assert status["deadline_seconds"] == sponsor.status()["deadline_seconds"] == 20
    assert "deadline     20s a round" in format_status(federation, status)

    fields = json.loads(path.read_text())
    del fields["deadline_seconds"], fields["policy"]
    path.write_text(json.dumps(fields | {"format": 1}))
    assert fedchain.Participant(path).status()["deadline_seconds"] is None
