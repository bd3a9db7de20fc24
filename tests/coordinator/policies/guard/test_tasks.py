"""End-to-end verdicts on tasks and clients that are unlike the digits benchmark."""

import numpy as np
import polars as pl
import pytest

import fedchain
from benchmarks.suite.generated_data import write_long_tail_text, write_weak_signal
from fedchain.calibration.run import run_calibration
from fedchain.operations.calibrate import prepare_inputs
from fedchain.simulation.experiment import Experiment
from fedchain.simulation.run import Simulation
from fedchain.workspace.directory import Workspace
from fl_core.task import MIN_SAMPLES
from tests.support.network import CPU

MIN_HONEST_PAID_RATE = 0.9
MAX_ATTACKER_PAY_SHARE = 0.02

TEXT_MODEL = """
from torch import nn


class MeanEmbedding(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.embedding = nn.Embedding(form.vocabulary, 4, padding_idx=0)
        nn.init.normal_(self.embedding.weight, std=0.01)
        self.head = nn.Linear(4, form.outputs)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).sum(1) / (tokens > 0).sum(1, True).clamp(min=1))


def model(form):
    return MeanEmbedding(form)
"""
ATTACKS = '''
from fl_core.behaviours import load_behaviour


def scale_poison(turn, scale: float = 1.0):
    """Give each identity another attack, and multiply its update by `scale`."""
    if "attack" not in turn.state:
        names = ["label-flip", "noisy-labels", "free-rider", "sign-flip"]
        turn.state["attack"] = turn.shared.setdefault("unassigned", names).pop()
    update = scale * load_behaviour(turn.state["attack"], {})(turn)
    turn.state["honest"] = False
    return update


def rotate_updates(turn):
    """Train in round 1, then submit an update that another identity submitted in it."""
    updates = turn.shared.setdefault("updates", [])
    turn.state["honest"] = turn.round == 1
    if turn.round == 1:
        turn.state["index"] = len(updates)
        updates.append(turn.train(turn.x, turn.y))
    return updates[(turn.state["index"] + turn.round - 1) % len(updates)]
'''


def create_table(row_count, seed, positive_rate=0.25):
    """Return 8 numbers and 4 categories, which predict `label` with about 85% accuracy."""
    rng = np.random.default_rng(seed)
    numbers, categories = rng.normal(size=(row_count, 8)), rng.geometric(0.4, (row_count, 4)) % 8
    risk = numbers[:, :4].sum(1) + (categories[:, :2] == 1).sum(1) + rng.normal(size=row_count)
    columns = {f"number_{index}": column.round(3) for index, column in enumerate(numbers.T)}
    for index, column in enumerate(categories.T):
        columns[f"category_{index}"] = [f"value_{value}" for value in column]
    is_positive = risk > np.quantile(risk, 1 - positive_rate)
    return pl.DataFrame(columns | {"label": np.where(is_positive, "yes", "no")})


def write_table(path, table):
    table.write_csv(path)
    return path


@pytest.fixture
def attack_file(tmp_path):
    (path := tmp_path / "attacks.py").write_text(ATTACKS)
    return path


def assert_only_honest_work_is_paid(result):
    assert result.honest_banned == 0
    assert result.honest_paid_rate >= MIN_HONEST_PAID_RATE
    assert result.attacker_pay_share <= MAX_ATTACKER_PAY_SHARE


def count_strikes(result):
    return sum(client.log.verdict.count("suspect") for client in result.clients)


@pytest.mark.parametrize("seed", range(2))
def test_tiny_and_one_class_clients_earn_no_strike(tmp_path, seed):
    rows = create_table(1000, seed + 10)
    tables = {
        "tiny": create_table(MIN_SAMPLES, seed + 20),
        "negatives": rows.filter(label="no").head(150),
        "positives": rows.filter(label="yes").head(60),
    }
    result = fedchain.simulate(
        dataset=write_table(tmp_path / "sample.csv", create_table(600, seed)),
        label="label",
        client_data=[write_table(tmp_path / f"{name}.csv", rows) for name, rows in tables.items()],
        rounds=10,
        seed=seed,
    )
    assert count_strikes(result) == 0
    assert result.honest_paid_rate >= MIN_HONEST_PAID_RATE


def test_a_member_that_takes_over_a_departed_members_rows_is_paid(tmp_path):
    options = {"label": "label", "clients": 3, "samples_per_client": 300, "rounds": 14}
    dataset = write_table(tmp_path / "table.csv", create_table(2000, 0))
    simulation = Simulation(Experiment.from_options(options | {"dataset": dataset}), tmp_path)
    coordinator, clients = simulation.coordinator, simulation.clients
    entries, trainers = [], [client.trainer for client in clients.by_id.values()]
    for number in range(1, options["rounds"] + 1):
        has_departed = number > options["rounds"] // 2
        if has_departed:
            trainers[0].load_samples = trainers[2].load_samples
        selected = dict.fromkeys([1, 2] if has_departed else [1, 2, 3], 0)
        entries += coordinator.run_round(selected, clients.collect).settlement.entries
    assert {entry.verdict.name for entry in entries if entry.client == 1} == {"ACCEPTED"}


def test_long_tailed_text_pays_honest_clients_and_usually_no_label_flipper(tmp_path):
    """With this weak model a flipper scores near the limit, and is paid with one seed of three."""
    write_long_tail_text(tmp_path / "text.csv", 1600)
    (tmp_path / "task.py").write_text(TEXT_MODEL)
    options = {"dataset": tmp_path / "text.csv", "task": tmp_path / "task.py", "label": "label"}
    results = [
        fedchain.simulate(clients=4, malicious=0.25, rounds=6, seed=seed, **options)
        for seed in range(3)
    ]
    assert [result.honest_paid_rate for result in results] == [1, 1, 1]
    assert sum(result.attacker_pay_share == 0 for result in results) >= 2


def test_a_label_flipper_is_unpaid_although_the_signal_is_weak(tmp_path):
    write_weak_signal(tmp_path / "weak.npz", 2000)
    result = fedchain.simulate(
        dataset=tmp_path / "weak.npz",
        clients=3,
        malicious=0.34,
        samples_per_client=200,
        warmup_samples=125,
        rounds=10,
    )
    assert_only_honest_work_is_paid(result)


def test_label_flippers_are_unpaid_on_a_skewed_two_class_table(tmp_path):
    result = fedchain.simulate(
        dataset=write_table(tmp_path / "table.csv", create_table(5000, 0)),
        label="label",
        clients=8,
        samples_per_client=400,
        partition="dirichlet:0.3",
        malicious=0.34,
        rounds=10,
    )
    assert_only_honest_work_is_paid(result)


@pytest.mark.parametrize("scale", [0.1, 0.001])
def test_poison_is_unpaid_although_it_is_scaled_down(attack_file, scale):
    options = {"attack": f"{attack_file}:scale_poison", "attack.scale": scale}
    result = fedchain.simulate(clients=8, malicious=0.5, rounds=10, **options)
    assert_only_honest_work_is_paid(result)


def test_old_updates_that_pass_among_identities_are_unpaid(attack_file):
    result = fedchain.simulate(
        clients=8, malicious=0.5, attack=f"{attack_file}:rotate_updates", rounds=4
    )
    assert_only_honest_work_is_paid(result)
    for client in result.clients:
        if client.behaviour != "honest":
            assert client.log.reason[1:] == ["stale"] * 3


def test_a_targeted_flipper_of_rare_positives_is_unpaid_or_disclosed(tmp_path):
    dataset = write_table(tmp_path / "table.csv", create_table(3000, 0, positive_rate=0.01))
    attack = {"attack": "targeted-flip", "attack.source": 1, "attack.target": 0}
    result = fedchain.simulate(
        dataset=dataset, label="label", clients=6, malicious=0.34, rounds=2, **attack
    )
    workspace = Workspace(tmp_path / "workspace")
    fedchain.init(workspace.path, sample=dataset, label="label", rounds=2, seed=0)
    config, task, splits = (
        workspace.read_config(),
        workspace.read_task(),
        workspace.load_splits(None),
    )
    calibration = run_calibration(prepare_inputs(workspace, config, task, splits, CPU, seed=0))
    disclosed = calibration.attacks["targeted-flip"]
    assert disclosed.options == {"source": 1, "target": 0}
    assert result.attacker_pay_share <= max(2 * disclosed.pay_share, MAX_ATTACKER_PAY_SHARE)
