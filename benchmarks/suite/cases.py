"""The federations that each section runs on a task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from benchmarks.defence.cases import ATTACKS, TARGETED, Settings
from benchmarks.suite.tasks import SuiteTask
from fedchain.simulation.experiment import Experiment
from fedchain.simulation.oracle import ORACLE

CORE_ATTACKS = ("label-flip", "free-rider")
CLIENT_KINDS = (
    *("small", "one_class", "shifted", "replaced"),
    *("stopped", "successor", "merge_source", "merged"),
)
THIRD, HALF = Fraction(1, 3), Fraction(1, 2)
_PARTITIONS = {THIRD: "iid", HALF: "dirichlet:0.5"}
_CONVERGED_ROUND_FACTOR = 10
_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class SuiteCase:
    """`variant` names the federation within its section. `changes` override the task's settings."""

    variant: str
    changes: Settings
    attack: str | None = None


def _configure_attackers(
    task: SuiteTask, base: Experiment, share: Fraction, *names: str
) -> Settings:
    """Return settings in which attackers that take turns at `names` are `share` of the clients."""
    if task.has_sites:
        attacker_count = math.ceil(base.clients * share / (1 - share))
        settings: Settings = {}
    else:
        attacker_count = max(int(base.clients * share), len(names))
        honest_count = int(attacker_count / share) - attacker_count
        settings = {"clients": honest_count, "partition": _PARTITIONS[share]}
    return settings | {"attackers": [f"{name}:{attacker_count // len(names)}" for name in names]}


def list_honest_cases(task: SuiteTask, base: Experiment) -> list[SuiteCase]:
    copy_count = max(1, task.max_clients // (len(CLIENT_KINDS) + 1))
    mixed: Settings = {
        "attackers": [f"{_DIRECTORY / 'honest_clients.py'}:{k}:{copy_count}" for k in CLIENT_KINDS],
        "attack_settings": {"change_round": math.ceil(base.rounds / 2) + 1},
    }
    converged: Settings = {"rounds": _CONVERGED_ROUND_FACTOR * base.rounds}
    if task.has_sites:
        variants = {"real sites": {}, "mixed": mixed, "converged": converged}
    else:
        plain_count = max(2, task.max_clients - copy_count * len(CLIENT_KINDS))
        variants = {
            partition: {"clients": task.max_clients, "partition": partition}
            for partition in ("iid", "dirichlet:0.3", "dirichlet:0.1")
        }
        variants["mixed"] = mixed | {"clients": plain_count}
        if task.is_cheap:
            variants["converged"] = converged | {"partition": "dirichlet:0.5"}
    return [SuiteCase(variant, changes) for variant, changes in variants.items()]


def list_scaled_behaviours(attack: str) -> dict[float, str]:
    """Return the behaviour of one of `CORE_ATTACKS` for each scale of its updates."""
    prefix = f"{_DIRECTORY / 'scaled_attacks.py'}:{attack.replace('-', '_')}"
    return {1: attack, 0.01: f"{prefix}_scaled_down", 100: f"{prefix}_scaled_up"}


def list_core_cases(task: SuiteTask, base: Experiment) -> list[SuiteCase]:
    cases = []
    for attack in CORE_ATTACKS:
        names = list(list_scaled_behaviours(attack).values())
        # The number of real sites is fixed, so one run cannot hold an attacker of every scale.
        groups: Sequence[list[str]] = [[name] for name in names] if task.has_sites else [names]
        cases += [
            SuiteCase(str(share), _configure_attackers(task, base, share, *group), attack)
            for share in (THIRD, HALF)
            for group in groups
        ]
    return cases


def create_attack_case(
    task: SuiteTask, base: Experiment, share: Fraction, attack: str
) -> SuiteCase:
    return SuiteCase(str(share), _configure_attackers(task, base, share, attack), attack)


def list_attack_cases(task: SuiteTask, base: Experiment) -> list[SuiteCase]:
    schema = base.build_task().data
    assert schema is not None
    attacks = [attack for attack in ATTACKS if schema.label.classes or attack not in TARGETED]
    # The oracle ignores attackers, so one run with the cheapest serves for every attack.
    oracle = _configure_attackers(task, base, HALF, "lazy") | {"policy": ORACLE}
    return [SuiteCase(ORACLE, oracle), *(create_attack_case(task, base, HALF, a) for a in attacks)]
