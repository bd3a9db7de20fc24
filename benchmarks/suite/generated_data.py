"""Seeded generators of the data that no public set provides. Each writes the file `path`."""

from pathlib import Path

import numpy as np
import polars as pl


def write_long_tail_text(path: Path, row_count: int = 4000) -> None:
    """Write messages with a Zipf vocabulary. 14% are spam, which is longer and has topic words."""
    rng = np.random.default_rng(1)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(rng.choice(letters, rng.integers(3, 9))) for _ in range(20_000)])
    frequencies = np.arange(1, len(words) + 1) ** -1.05
    topic_indices = rng.choice(np.arange(50, 5000), 300, replace=False)
    topic_frequencies = np.zeros(len(words))
    topic_frequencies[topic_indices] = frequencies[: len(topic_indices)]
    general, topic = frequencies / frequencies.sum(), topic_frequencies / topic_frequencies.sum()
    is_spam = rng.permutation(row_count) < 0.14 * row_count
    lengths = np.where(is_spam, rng.poisson(16, row_count), rng.geometric(0.1, row_count)) + 2
    messages = [
        " ".join(rng.choice(words, length, p=(1 - share) * general + share * topic))
        for length, share in zip(lengths, np.where(is_spam, 0.25, 0.01), strict=True)
    ]
    pl.DataFrame({"message": messages, "label": np.where(is_spam, "spam", "ham")}).write_csv(path)


def write_weak_signal(path: Path, row_count: int = 8000) -> None:
    """Write 384 Gaussian features whose two class means are 1.6 deviations apart: 79% at best."""
    rng = np.random.default_rng(2)
    direction = rng.standard_normal(384)
    y = rng.permutation(row_count) % 2
    means = 1.6 * np.outer(y - 0.5, direction / np.linalg.norm(direction))
    np.savez(path, x=(means + rng.standard_normal(means.shape)).astype(np.float32), y=y)


def write_series(path: Path, row_count: int = 8000) -> None:
    """Write 6 channels of 48 steps. Each of 4 classes is a noisy oscillation of its own period."""
    rng = np.random.default_rng(3)
    y = rng.permutation(row_count) % 4
    periods = np.array([9, 12, 16, 24])[y] * rng.uniform(0.85, 1.15, row_count)
    phases = rng.normal(0, 1, (row_count, 1, 1)) + rng.uniform(0, 2 * np.pi, (6, 1))
    waves = np.sin(2 * np.pi * np.arange(48) / periods[:, None, None] + phases)
    amplitudes = rng.lognormal(0, 0.4, (row_count, 6, 1))
    drift = 0.2 * rng.standard_normal(waves.shape).cumsum(axis=2)
    x = amplitudes * waves + drift + rng.standard_normal(waves.shape)
    np.savez(path, x=x.astype(np.float32), y=y)
