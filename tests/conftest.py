import os

import pytest
from hypothesis import settings

from tests.support.calibration import create_calibration

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolate_home(tmp_path_factory, monkeypatch):
    """No test may touch the user's own node, keys or receipts."""
    for name in [name for name in os.environ if name.startswith(("ETH_", "FEDCHAIN_CONTRACT"))]:
        monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("FEDCHAIN_HOME", str(home))
    monkeypatch.setattr(
        "fl_ledger.accounts.keystore.FOUNDRY_KEY_DIRECTORY", str(home / ".foundry/keystores")
    )


@pytest.fixture(autouse=True, scope="session")
def _stub_calibration():
    """A calibration takes seconds. Its own tests restore it, and child processes always run it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedchain.operations.calibrate.run_calibration", create_calibration)
        yield
