"""The statistics that compare an update with the round's other updates, and with earlier ones."""

from functools import partial
from itertools import batched

import torch
from torch import Tensor

from coordinator.policies.guard.data_subspace import MIN_SQUARED_NORM, DataSubspace, PublicSubspace
from coordinator.policies.guard.geometry import compute_cosine, normalise
from coordinator.policies.guard.sketch_history import RECENT_UPDATE_COUNT, SketchHistory

_CLIENT_BATCH_SIZE = 16
# In a smaller data subspace, a few sources fit any update, so only an exact copy counts.
_MIN_COPY_DIMENSION = 10
_EXACT_COPY_DISTANCE = 1e-4
_EXACT_COPY_Z = -100.0
_CHANCE_RESPONSE, _MAX_RESPONSE_CREDIT = 2, 4
# A smaller share of an update's squared norm has no meaningful direction.
_MIN_REMAINDER = 0.01


def _compare_with_model(history: SketchHistory, client: int, sketch: Tensor) -> Tensor:
    """Return `ascent`, `total_ascent`, `repetition` and a response for `client`'s `sketch`.

    The first two are secant tests: the cosine between an update's change since earlier ones in
    `history`, and the model's. Where the loss is convex, it is negative for descent. The response
    is the z-score of the same for the last step alone, which no rescaled or noisy copy can raise.
    """
    earlier = history.get_updates(client)
    if not (count := len(earlier)):
        return sketch.new_full([4], torch.nan)
    indices = [0, *range(max(count - RECENT_UPDATE_COUNT, 0), count)]
    displacements = torch.stack([history.get_model_displacement(client, i) for i in indices])
    ascents = compute_cosine(sketch - earlier[indices], displacements)
    # The previous update's own noise may be in the step, so the one before is tested too.
    turns = compute_cosine(normalise(sketch) - normalise(earlier[-2:]), displacements[-1])
    response = -turns.max() * len(sketch) ** 0.5
    return torch.stack(
        [ascents[1:].mean(), ascents[0], compute_cosine(sketch, earlier[-1]), response]
    )


def _score_exact_copies(sketches: Tensor) -> Tensor:
    """Return a z-score far below noise for each of `sketches` that equals another, or else NaN."""
    sketches = sketches.double()
    distances = torch.cdist(sketches, sketches).fill_diagonal_(torch.inf).amin(1)
    is_copy = distances < _EXACT_COPY_DISTANCE * sketches.norm(dim=1)
    return torch.where(is_copy, _EXACT_COPY_Z, torch.nan)


def _compute_inversion(gram: Tensor, projections: Tensor) -> Tensor:
    """Return minus the last vector's lowest cosine with those between it and the first.

    The data subspace is removed, since the class balance changes there. So is the first vector,
    another client's update: near convergence the clients' updates cancel, so that one who takes
    over another's rows would seem to invert its own.
    """
    gram = gram - projections @ projections.mT
    other = gram[:, :, :1] / gram[:, :1, :1].clamp(min=MIN_SQUARED_NORM).sqrt()
    squared_norms = gram.diagonal(dim1=1, dim2=2)[:, 1:].clamp(min=_MIN_REMAINDER)
    products = (gram - other @ other.mT)[:, -1, 1:-1]
    return -(products / (squared_norms[:, :-1] * squared_norms[:, -1:]).sqrt()).amin(1).float()


def compare_updates(
    clients: list[int],
    norms: Tensor,
    directions: Tensor,
    history: SketchHistory,
    public: PublicSubspace,
    data: DataSubspace,
) -> dict[str, Tensor]:
    """Return the named statistics of `clients`' updates, which have `norms` and `directions`.

    `twin` and `stale` are z-scores, as `DataSubspace.score_remainder` gives them.
    """
    cosines = (directions @ directions.T).fill_diagonal_(-torch.inf)
    twin_rows = cosines.argmax(1)
    own_sources, other_sources = history.find_nearest_updates(clients, directions)
    results = []
    for batch in batched(range(len(clients)), _CLIENT_BATCH_SIZE):
        # The vectors are: the round's nearest update, the client's nearest earlier one, the nearest
        # earlier one of another client, the client's first and recent ones, and the update.
        vectors = directions.new_zeros(len(batch), 5 + RECENT_UPDATE_COUNT, directions.shape[1])
        for target, row in zip(vectors, batch, strict=True):
            earlier = history.get_updates(clients[row])
            earlier = torch.cat([earlier[:1], earlier[1:][-RECENT_UPDATE_COUNT:]])
            target[0] = directions[twin_rows[row]] * (len(clients) > 1)
            target[1], target[2] = own_sources[row], other_sources[row]
            target[3 : 3 + len(earlier)], target[-1] = earlier, directions[row]
        residuals = public.compute_residuals(normalise(vectors))
        doubles, projections = residuals.double(), data.project(residuals).double()
        gram, pair = doubles @ doubles.mT, [0, -1]
        results.append(
            (
                data.score_remainder(gram[:, pair][:, :, pair], projections[:, pair]),
                data.score_remainder(gram[:, 1:, 1:], projections[:, 1:]),
                _compute_inversion(gram[:, 2:, 2:], projections[:, 2:]),
            )
        )
    twin, stale, inversion = map(torch.cat, zip(*results, strict=True))
    sketches = norms[:, None] * directions
    if data.dimension < _MIN_COPY_DIMENSION:
        twin, stale = _score_exact_copies(sketches), torch.full_like(stale, torch.nan)
    rows = map(partial(_compare_with_model, history), clients, sketches)
    ascent, total_ascent, repetition, response = torch.stack(list(rows)).T
    # With few rows, training nearly repeats itself, but unlike a copy it responds to the model.
    credit = (response.nan_to_num() - _CHANCE_RESPONSE).clamp(0, _MAX_RESPONSE_CREDIT)
    return {
        "twin": twin,
        "stale": stale + credit,
        "inversion": inversion,
        "ascent": ascent,
        "total_ascent": total_ascent,
        "repetition": repetition,
    }
