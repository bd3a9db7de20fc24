"""What fedchain 0.1.0 stored still works."""

from pathlib import Path

import pytest

import fedchain
from tests.releases.stored_release import ReleaseValues, StoredReleaseTests, resume_with_policy_file

VERSION = "0.1.0"


class TestStoredRelease(StoredReleaseTests):
    release = ReleaseValues(
        version=VERSION,
        alice="0x49d96Bb2f31df0ec052FE0D26B19f66B4fF6b5fc",
        policy_versions={"running": 1, "closed": 1},
        task_hashes={
            "running": "81577fe3b9e571f34269b4710bcac53b8c43e1c9cb3ae38ee425bd006de5152d",
            "closed": "dfcac5cb0d2ab7ccd645a7146dafb25feaf753c4653a605034d90a5b7f858801",
        },
        policy_hashes={
            "running": "e19005a170b89b938b7dd5e8a764a460f0d810086059081b9bd34d7f8967ade9",
            "closed": "4515bb48cc3dba833947223e0c6675183f6e447b5a051e98c0541ee82a81d06b",
        },
        predictions={
            "running": [0.782999, 0.008605, 0.120055, 0.977615],
            "closed": [0.453990, 0.442860, 0.410424, 0.459196],
        },
        sweep_file_name="2f01a34057f6b627270a9556.json",
        invitation_changes={"format": 2, "deadline_seconds": 300},
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("running/invitation.json", "guard"),
        ("closed", "loss-threshold"),
        ("closed/invitation.json", None),
        ("own-policy", "policy.py:NormBound"),
    ],
)
def test_status_names_the_policy_where_the_hash_proves_it(rpc_url, source, expected):
    status = fedchain.Participant(source).status()
    assert (status["policy"], status["policy_code_hash"]) == (expected, None)


def test_the_federation_with_a_policy_file_resumes(root, rpc_url, monkeypatch):
    audit = resume_with_policy_file(root, monkeypatch)
    assert "commit only to the policy's name" in audit.not_checked[0]

    Path("policy.py").unlink()
    assert fedchain.audit(replay=".").findings.checked["verdicts"] == 0
