"""The process that judges trial updates, at low priority. It exits when its input closes.

It reads the coordinator's pickled `JobSpec`, then one `ClientUpdate` for each trial, and answers
each with a line of JSON: `verdict` and `reason`, or `error`.
"""

import json
import os
import pickle
import sys
from dataclasses import replace

import torch

from coordinator.job_spec import JobSpec
from coordinator.policies.base import Judgement
from coordinator.policies.registry import load_committed_policy
from coordinator.verification.updates import ClientUpdate
from coordinator.verification.verifier import Verifier
from fl_core.engine import Engine
from fl_core.engine_factory import build_engine
from fl_core.plugins import summarise_exception
from fl_core.seeds import derive_seed

_NICE_INCREMENT = 10


def judge_trial_update(job_spec: JobSpec, engine: Engine, update: ClientUpdate) -> Judgement:
    """Judge `update` alone on `engine`, as round 1 of `job_spec` with the policy's first memory.

    The policy is created and prepared anew, since `measure` may modify what `prepare` computed.
    """
    # With the real secret, an attacker would know the exact verdict of its update in round 1.
    job_spec = replace(job_spec, secret=derive_seed(job_spec.secret, "trial"))
    verifier = Verifier(job_spec, load_committed_policy(job_spec.rules), engine)
    weights = engine.layout.decode_model(job_spec.first_model).to(engine.device)
    round_ = verifier.build_round(1, weights, [update])
    (judgement,) = verifier.judge(verifier.measure(round_, [update]))
    return judgement


def serve_requests() -> None:
    """Answer the requests on standard input, until it closes."""
    if sys.platform != "win32":
        os.nice(_NICE_INCREMENT)
    torch.set_num_threads(1)
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The sponsor's code may print.
    requests = os.fdopen(sys.stdin.fileno(), "rb")
    job_spec: JobSpec = pickle.load(requests)
    task = job_spec.task
    # On a GPU, it could take memory that a round needs.
    engine = build_engine(
        task, torch.device("cpu"), job_spec.secret, allow_file=task.code is not None
    )
    while requests.peek(1):
        response: dict[str, object]
        try:
            judgement = judge_trial_update(job_spec, engine, pickle.load(requests))
            response = {"verdict": judgement.verdict.name.lower(), "reason": int(judgement.reason)}
        except Exception as error:  # A policy's code may raise anything.
            response = {"error": summarise_exception(error)}
        print(json.dumps(response), file=responses)


if __name__ == "__main__":
    serve_requests()
