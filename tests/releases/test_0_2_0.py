"""What fedchain 0.2.0 stored still works."""

import pytest

import fedchain
from tests.releases.stored_release import ReleaseValues, StoredReleaseTests, resume_with_policy_file

VERSION = "0.2.0"


class TestStoredRelease(StoredReleaseTests):
    release = ReleaseValues(
        version=VERSION,
        alice="0xed0A6A450bF2bC645257F60ACf3BCEEe07DddBeD",
        policy_versions={"running": 2, "closed": 1},
        task_hashes={
            "running": "76cbf0739f977f39c6d7dd6d5e764dc95583d198bca70ed2144c2ba8a1ddae83",
            "closed": "bab12576269837e88a82586d4be6be89b76687b66901281afdf8ed05f08b99ed",
        },
        policy_hashes={
            "running": "d9fe3d27d98f539e4b20c31e1a5e9e93b10d06dc43a26ec2bf3c83e0a3c1531f",
            "closed": "16938ef7bc2f7115111bbacce070069eeee7920ca6ce2e6be8d50d0f467a9b8e",
        },
        predictions={
            "running": [0.763431, 0.010458, 0.107831, 0.975927],
            "closed": [0.424565, 0.449426, 0.467066, 0.519094],
        },
        sweep_file_name="1dc9eeec5c48d08c8913ef26.json",
        invitation_changes={},
    )


POLICY_CODE_HASH = "7c7aa74d6d9c2518ec766ef9ee3c8a2bdd5128bab95b3986ae097ae646608879"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("running", ("guard", None)),
        ("closed", ("loss-threshold", None)),
        ("own-policy", ("policy.py:NormBound", POLICY_CODE_HASH)),
    ],
)
def test_status_names_the_policy_from_the_invitation(rpc_url, name, expected):
    status = fedchain.Participant(f"{name}/invitation.json").status()
    assert (status["policy"], status["policy_code_hash"]) == expected


def test_the_federation_with_a_policy_file_resumes_and_replays_in_full(root, rpc_url, monkeypatch):
    assert resume_with_policy_file(root, monkeypatch).not_checked == []
