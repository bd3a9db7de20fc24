"""A small synthetic table, such as a sponsor might hold."""

import csv

import numpy as np
import polars as pl

from fl_core.data.inference.overrides import SchemaOverrides
from fl_core.data.inference.task_inference import infer_task
from fl_core.task import DataFiles

HEADER = ["customer_id", "Full Name", "joined", "age", "balance", "city", "plan", "churned"]


def make_customers(count=200, every=4):
    """Return `count` rows. One in `every` has churned, and those are older."""
    rng = np.random.default_rng(0)
    return [
        [
            str(7000 + 13 * row),
            f"Person {row}",
            f"2024-{1 + row % 12:02}-{1 + row % 28:02}",
            str(rng.integers(20, 45) + 35 * (row % every == 0)),
            f"{rng.normal(2000, 900):.2f}",
            "Timbuktu" if row == 1 else str(rng.choice(["Zürich", "New York", "Rome, IT"])),
            "basic",
            "no" if row % every else "yes",
        ]
        for row in range(count)
    ]


def make_patients(count, seed=0):
    """Return a table of `count` rows. High cholesterol and the East ward predict `ill`."""
    rng = np.random.default_rng(seed)
    cholesterol, ward = rng.normal(240, 45, count), rng.choice(["North", "East", "West"], count)
    risk = (cholesterol - 240) / 45 + 2 * (ward == "East") + rng.normal(-0.6, 0.3, count)
    return pl.DataFrame(
        {
            "cholesterol": cholesterol.round().astype(int),
            "pressure": rng.normal(130, 15, count).round().astype(int),
            "weight_change": rng.normal(0, 5, count).round().astype(int),
            "ward": ward,
            "ill": np.where(risk > 0, "yes", "no"),
        }
    )


def write_csv(path, rows, header=HEADER, **dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows] if header else rows)
    return path


def infer_table_task(path, **overrides):
    return infer_task(DataFiles(sample=path), SchemaOverrides(**overrides)).task
