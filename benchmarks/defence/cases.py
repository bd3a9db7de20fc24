"""The federations that policies are evaluated on."""

from dataclasses import dataclass
from pathlib import Path

PARTITIONS = {"iid": "IID", "dirichlet:0.5": "0.5", "dirichlet:0.1": "0.1"}
IMAGE_DATASETS = ("mnist", "fashion-mnist")
POLICIES = ("guard", "loss-threshold", "mdifl", "fltrust", "krum", "median", "fedavg")
ATTACKS = (
    *("label-flip", "targeted-flip", "noisy-labels", "backdoor", "free-rider", "replay", "stale"),
    *("self-label", "sign-randomize", "sign-flip", "rescale", "value-invert", "alie", "ipm"),
    *("min-max", "clone", "on-off"),
)
TARGETED = ("targeted-flip", "backdoor")

Settings = dict[str, object]
Variants = dict[str, tuple[str, Settings]]

_DIRECTORY = Path(__file__).parent

BASE: Settings = {
    "dataset": "fashion-mnist",
    "partition": "dirichlet:0.5",
    "clients": 12,
    "samples_per_client": 400,
    "rounds": 20,
    "warm_up": True,  # Every policy starts from the same first model.
    "evaluate_every": 0,
}
HALF_MALICIOUS: Settings = {"clients": 24, "malicious": 0.5}


@dataclass(frozen=True)
class Case:
    """One cell of a table. Accuracy may fall `accuracy_tolerance` below the oracle's."""

    row: str
    column: str
    settings: Settings
    accuracy_tolerance: float = 0.01


def _format_column(dataset: str, partition: str) -> str:
    return f"{dataset.removesuffix('-mnist')} {PARTITIONS[partition]}"


def list_honest_cases() -> list[Case]:
    all_data: Settings = {"samples_per_client": None}
    small: Settings = {"clients": 6, "rounds": 10}
    rows: dict[str, Settings] = {
        "digits": {"dataset": "digits", **all_data},
        "MNIST": {"dataset": "mnist"},
        "Fashion-MNIST": {},
        "census": {"dataset": "census"},
        "wine (regression)": {"dataset": "wine", **all_data},
        "momentum 0.9": {"momentum": 0.9},
        "Adam 0.001": {"optimizer": "adam", "lr": 0.001},
        "Adam 0.01": {"optimizer": "adam", "lr": 0.01},
        "BatchNorm and dropout": {"model": "mlp-bn"},
        "16 samples a client": {"samples_per_client": 16},
        "3,200 samples a client": {"samples_per_client": 3200, "clients": 6},
        "3 clients": {"clients": 3},
    }
    slow_rows: dict[str, Settings] = {
        "100 clients": {"clients": 100},
        "a tenth taking part": {"clients": 100, "clients_per_round": 10, "rounds": 60},
        "150 rounds": {"rounds": 150},
        "CIFAR-10": {"dataset": "cifar10", **small},
        "movie reviews": {"dataset": "reviews", "samples_per_client": 200, **small},
    }
    return [
        Case(row, title, {**settings, "partition": partition})
        for row, settings in (rows | slow_rows).items()
        for partition, title in PARTITIONS.items()
        if row in rows or partition == "dirichlet:0.5"
    ]


def list_attack_cases() -> list[Case]:
    return [
        Case(
            attack,
            _format_column(data, split),
            {**HALF_MALICIOUS, **_select_data(data, split), "attack": attack},
        )
        for attack in ATTACKS
        for data in IMAGE_DATASETS
        for split in PARTITIONS
    ]


def _select_data(dataset: str, partition: str = "dirichlet:0.5") -> Settings:
    return {"dataset": dataset, "partition": partition}


def _expand_datasets(rows: dict[str, Settings], accuracy_tolerance: float = 0.01) -> list[Case]:
    return [
        Case(
            row,
            _format_column(data, "dirichlet:0.5"),
            {**_select_data(data), **settings},
            accuracy_tolerance,
        )
        for row, settings in rows.items()
        for data in IMAGE_DATASETS
    ]


def list_cnn_cases() -> list[Case]:
    small: Settings = {"model": "cnn-small", "clients": 12, "samples_per_client": 200, "rounds": 12}
    return _expand_datasets(
        {attack: {**HALF_MALICIOUS, **small, "attack": attack} for attack in ATTACKS}
    )


def list_majority_cases() -> list[Case]:
    majority: Settings = {"clients": 40, "malicious": 0.9}
    rows = {f"90% {attack}": {**majority, "attack": attack} for attack in ATTACKS}
    rows["all kinds mixed"] = {"attackers": tuple(f"{attack}:2" for attack in ATTACKS)}
    return _expand_datasets(rows, accuracy_tolerance=0.02)


def _configure_attack(attack: str, options: Settings) -> Settings:
    return {**HALF_MALICIOUS, "attack": attack, "attack_settings": options}


def _expand_variants(variants: Variants) -> list[Case]:
    return _expand_datasets({row: _configure_attack(*variant) for row, variant in variants.items()})


def list_adaptive_cases() -> list[Case]:
    path = _DIRECTORY / "adaptive.py"
    variants: Variants = {
        "noise shaped like real steps": ("free-rider", {"shaped": True}),
        "a mix of all past steps": ("replay", {"which": "mix"}),
        "stale, under as much noise": ("stale", {"noise": 1}),
        "clones, under as much noise": ("clone", {"noise": 1}),
        "ipm, under as much noise": ("ipm", {"noise": 1}),
        "self-labelled shuffled pixels": ("self-label", {"inputs": "shuffled"}),
        "backdoor in 5% of the data": ("backdoor", {"rate": 0.05}),
        "blended backdoor": ("backdoor", {"trigger": "blended"}),
        "faint label flip": (f"{path}:faint_flip", {}),
        "disguised sign flip": (f"{path}:disguised_sign_flip", {}),
        "one class, boosted": (f"{path}:boosted", {}),
        "own updates, recycled": (f"{path}:recycled", {}),
        "clones, each a round later": (f"{path}:echo", {}),
        "noise in every other round": ("on-off", {"then": "free-rider", "alternate": True}),
    }
    return _expand_variants(variants)


def list_unseen_cases() -> list[Case]:
    path = _DIRECTORY / "unseen.py"
    variants: Variants = {
        "another label flip each round": (f"{path}:shifting_flip", {}),
        "two look-alike classes swapped": (f"{path}:swapped_look_alikes", {}),
        "label flip in every other round": ("on-off", {"then": "label-flip", "alternate": True}),
        "backdoor, ten times as large": ("backdoor", {"scale": 10}),
        "honest but for a negated last layer": (f"{path}:negated_head", {}),
        "back toward the first model": (f"{path}:rollback", {}),
        "shrinking the weights": (f"{path}:shrink", {}),
        "loud noise that changes no output": (f"{path}:silent_noise", {}),
        "low-rank noise": (f"{path}:low_rank_noise", {}),
        "self-labelled blends of real inputs": ("self-label", {"inputs": "mixed"}),
    }
    return _expand_variants(variants)


def list_ablation_cases() -> list[Case]:
    """Test guard without each component, against the attack that the component targets."""
    attacks: Variants = {
        "noise": ("free-rider", {}),
        "synthesis": ("self-label", {}),
        "twin": ("clone", {}),
        "stale": ("stale", {}),
        "mislabelling+harm": ("noisy-labels", {}),
        "confusion": ("targeted-flip", {}),
        "ascent": ("sign-flip", {}),
        "inversion": ("on-off", {}),
        "mixing": (f"{_DIRECTORY / 'adaptive.py'}:disguised_sign_flip", {}),
        "cleaning": ("backdoor", {"rate": 0.05}),
    }
    return [
        Case(
            component,
            column,
            {
                **_select_data("mnist"),
                **_configure_attack(*attack),
                "policy": f"{_DIRECTORY / 'ablation.py'}:Ablated",
                "policy_settings": {"without": without},
            },
        )
        for component, attack in attacks.items()
        for column, without in (("with", None), ("without", component))
    ]


SECTIONS = {
    "honest": list_honest_cases,
    "attacks": list_attack_cases,
    "cnn": list_cnn_cases,
    "crowds": list_majority_cases,
    "adaptive": list_adaptive_cases,
    "unseen": list_unseen_cases,
    "ablation": list_ablation_cases,
}
