import shutil
import tarfile
from pathlib import Path

import pytest

from tests.support.nodes import serve_local_chain

pytest.register_assert_rewrite("tests.releases.stored_release")

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def root(request, tmp_path, monkeypatch, _isolate_home):
    """A copy of the fixture of the test module's `VERSION`, as the working directory.

    The parties run in one process here, so their homes are merged.
    """
    with tarfile.open(FIXTURES / f"{request.module.VERSION}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for home in (tmp_path / "homes").iterdir():
        shutil.copytree(home, tmp_path / "home", dirs_exist_ok=True)
    monkeypatch.setenv("FEDCHAIN_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ETH_PASSWORD", str(tmp_path / "data" / "password.txt"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def rpc_url(root, monkeypatch):
    """Serves the fixture's chain. `ETH_RPC_URL` overrides the stale URL in its invitations."""
    with serve_local_chain(root / "chain") as url:
        monkeypatch.setenv("ETH_RPC_URL", url)
        yield url
