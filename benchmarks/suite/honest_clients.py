"""Behaviours of honest clients whose data is unusual, or changes in `change_round`."""

import torch
from torch import Tensor

from fl_core.behaviours.turn import Turn
from fl_core.data.samples import Samples
from fl_core.task import MIN_SAMPLES


def _train_honestly(turn: Turn, x: Tensor, y: Tensor) -> Tensor:
    turn.state["honest"] = True
    return turn.train(x, y)


def _create_client_generator(turn: Turn) -> torch.Generator:
    """Return a generator whose draws are the same in all of the client's rounds."""
    return torch.Generator().manual_seed(turn.state.setdefault("seed", turn.rng.initial_seed()))


def small(turn: Turn) -> Tensor:
    return _train_honestly(turn, turn.x[:MIN_SAMPLES], turn.y[:MIN_SAMPLES])


def one_class(turn: Turn) -> Tensor:
    """Train on one class that has enough rows, or on the lowest or highest fifth of the targets."""
    rng = _create_client_generator(turn)
    if turn.classes:
        counts = turn.y.bincount()
        is_eligible = counts >= counts.max().clamp(max=MIN_SAMPLES)
        rows = turn.y == is_eligible.float().multinomial(1, generator=rng)
    else:
        descending = bool(torch.randint(2, (), generator=rng))
        rows = turn.y.argsort(descending=descending, stable=True)[: len(turn.y) // 5]
    return _train_honestly(turn, turn.x[rows], turn.y[rows])


def _shift_features(x: Tensor, rng: torch.Generator) -> Tensor:
    if not x.is_floating_point():  # A dialect: a fifth of the words are swapped. 0 is padding.
        tokens = torch.arange(int(x.max()) + 1, dtype=x.dtype)
        swapped = 1 + torch.randperm(len(tokens) - 1, generator=rng)[: len(tokens) // 5]
        tokens[swapped] = tokens[swapped.roll(1)]
        return tokens[x.long()]
    # Another instrument: a gain and an offset for each column of a table, or for each channel.
    shape = x.shape[1], *[1] * (x.dim() - 2)
    log_gain, offset = torch.randn(2, *shape, generator=rng)
    shifted: Tensor = x * (0.25 * log_gain).exp() + 0.5 * offset
    if x.dim() > 2:
        return shifted
    is_indicator = ((x == 0) | (x == 1)).all(dim=0)
    is_empty = torch.rand(shape, generator=rng) < 0.1
    return x.where(is_indicator, shifted).masked_fill(is_empty, 0)


def shifted(turn: Turn) -> Tensor:
    return _train_honestly(turn, _shift_features(turn.x, _create_client_generator(turn)), turn.y)


def replaced(turn: Turn, change_round: int) -> Tensor:
    """Train on one half of the rows, and then on the other."""
    rows = slice(turn.round >= change_round, None, 2)
    return _train_honestly(turn, turn.x[rows], turn.y[rows])


def _get_partner_samples(turn: Turn, partner_behaviour: str) -> Samples:
    """Return the data of the client whose index in `partner_behaviour` is this one's in its own."""
    if "partner" not in turn.state:
        groups = {name.rpartition(":")[2]: turns for name, turns in turn.shared["turns"].items()}
        index = next(i for turns in groups.values() for i, t in enumerate(turns) if t is turn)
        partner = groups[partner_behaviour][index]
        turn.state["partner"] = Samples(partner.x, partner.y)
    samples: Samples = turn.state["partner"]
    return samples


def stopped(turn: Turn, change_round: int) -> Tensor:
    if turn.round >= change_round:  # A simulation uploads no update that is not finite.
        return torch.full_like(turn.weights, torch.nan)
    return _train_honestly(turn, turn.x, turn.y)


def successor(turn: Turn, change_round: int) -> Tensor:
    """Train on its own rows, and then on those of a `stopped` client."""
    partner = _get_partner_samples(turn, "stopped")
    if turn.round < change_round:
        return _train_honestly(turn, turn.x, turn.y)
    return _train_honestly(turn, partner.x, partner.y)


def merge_source(turn: Turn) -> Tensor:
    return _train_honestly(turn, turn.x, turn.y)


def merged(turn: Turn, change_round: int) -> Tensor:
    """Train on its own rows, and then also on those of a `merge_source`, which keeps training."""
    partner = _get_partner_samples(turn, "merge_source")
    if turn.round < change_round:
        return _train_honestly(turn, turn.x, turn.y)
    return _train_honestly(turn, torch.cat([turn.x, partner.x]), torch.cat([turn.y, partner.y]))
