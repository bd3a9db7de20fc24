import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedchain.consent import confirm_task_code, escape_control_characters
from fedchain.workspace.invitation import MAX_BYTES, Invitation
from fl_core.task import create_default_task
from fl_ledger.providers.rpc_node import RpcNode
from tests.support.errors import raises_code
from tests.support.ledger import deploy

TASK = create_default_task("digits")
INVITATION = Invitation(
    chain_id=1, contract="0x" + "11" * 20, coordinator_url="https://fl.example", task=TASK
)
FIELDS = INVITATION.model_dump(mode="json")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("invitation") / "invitation.json"


@given(code=st.text(), encoding=st.sampled_from(["utf-8", "utf-8-sig"]))
def test_any_text_survives_however_the_file_is_saved(path, code, encoding):
    invitation = INVITATION.model_copy(update={"task": TASK.with_changes({"code": code})})
    path.write_text(invitation.encode().decode(), encoding, newline="\r\n")
    assert Invitation.read(path).task.compute_digest() == invitation.task.compute_digest()


@pytest.mark.parametrize(
    ("content", "code", "value"),
    [
        pytest.param("", "invalid-invitation", "invitation.json", id="empty"),
        pytest.param("[" * 100_000, "invalid-invitation", "invitation.json", id="deep"),
        pytest.param(" " * (MAX_BYTES + 1), "file-too-large", "8 MiB", id="huge"),
        (FIELDS | {"format": 4, "new": 1}, "format-too-new", "format 4"),
        (FIELDS | {"node_url": "file:///etc"}, "invalid-invitation", "node_url"),
        (FIELDS | {"coordinator_url": "https://a\x1b[2J"}, "invalid-invitation", "coordinator_url"),
        (FIELDS | {"coordinator_url": "https://a\n"}, "invalid-invitation", "coordinator_url"),
        (FIELDS | {"tls_fingerprint": ""}, "invalid-invitation", "tls_fingerprint"),
        (
            FIELDS | {"task": {"dataset": "digits", "code_file": "task.py"}},
            "invalid-invitation",
            "unknown key",
        ),
        (FIELDS | {"k" * 100_000: 1}, "invalid-invitation", "unknown key"),
    ],
)
def test_a_bad_file_is_one_short_line(path, content, code, value):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with raises_code(code, value) as caught:
        Invitation.read(path)
    assert len(str(caught.value)) < 500
    assert str(caught.value).isprintable()


def test_the_task_must_be_the_chains():
    run = deploy(0, task_hash=TASK.compute_digest())
    location = {"chain_id": run.node.chain_id, "contract": run.federation.address}
    invitation = INVITATION.with_changes(location)
    assert invitation.open_federation(run.node).address == run.federation.address
    with raises_code("task-mismatch"):
        invitation.with_changes({"task.code": "import os"}).open_federation(run.node)


def test_the_clients_own_node_takes_precedence():
    invitation = INVITATION.with_changes({"node_url": "https://sponsor.example"})
    assert invitation.connect_node().url == "https://sponsor.example"
    assert invitation.connect_node("https://own.example").url == "https://own.example"
    with raises_code("missing-rpc-url", "`rpc_url=`", "chain 1"):
        INVITATION.connect_node()


@pytest.mark.parametrize(
    "url",
    [
        "https://node.example/v3/KEY",
        "https://KEY.node.example",
        "http://127.0.0.1:8545/KEY",
        "http://127.0.0.1:8545?key=KEY",
        "http://127.0.0.1:8545#KEY",
        "http://me:KEY@127.0.0.1:8545",
    ],
)
def test_a_url_that_could_hold_a_key_is_not_shared(url):
    assert RpcNode(url).shareable_url is None


@given(st.text())
def test_untrusted_text_cannot_control_a_terminal(text):
    assert escape_control_characters(text).replace("\t", " ").isprintable()


def test_the_copy_to_read_hides_no_code():
    saved_copies = []
    task = TASK.with_changes({"code": "steal()\r# harmless \x1b[1A\u202e"})
    assert confirm_task_code(task, lambda path: saved_copies.append(path.read_bytes()))
    assert not confirm_task_code(TASK, saved_copies.append)
    assert saved_copies == [b"steal()\n# harmless \\x1b[1A\\u202e"]
