"""The median distance between points: blind to their order, differentiable, and without a host sync.

A median is the distance of one pair. An operator finds that pair, and autograd differentiates its distance.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchkme._autograd import batch_first, carries_gradient, is_plain, is_transformed, without_autocast
from torchkme._backends import choice, get_backend
from torchkme._inputs import to_widest, without_half
from torchkme.gram._ops import define, library

_FEWEST_ROWS, _MOST_ROWS = 384, 2048
_SHARE = 16  # of a subsample in the rows; its pairs are then under 1% of a sweep's
# Neighbours in rank are taken together. The subsample changes only where a point crosses the end of such a run.
_RUN = 4
_ENTRIES_AT_ONCE = 2**23  # bounds the scratch


def median_distance(
    samples: Sequence[Tensor], present: Tensor | None = None, anchored: bool = False, every_row: bool = False
) -> Tensor:
    """The lower median of the non-zero distances within the pooled (..., n, d) samples, or 1 if all rows coincide.

    It has the widest dtype.

    Args:
        samples: If one of them carries no gradient, it anchors the scale, and the median is a constant.
        present: One boolean for each pooled row. The others are ignored.
        anchored: Makes the median a constant regardless.
        every_row: Takes no subsample, for rows that are one already.
    """
    if torch.compiler.is_compiling():
        from torchkme.gram import _traceable  # noqa: F401
    return pooled_median(choice.name, anchored, every_row, present, *samples)


def pooled_median(backend: str, anchored: bool, every_row: bool, present: Tensor | None, *samples: Tensor) -> Tensor:
    if anchored or (len(samples) > 1 and not all(map(carries_gradient, samples))):
        samples = tuple([sample.detach() for sample in samples])
    # Autocast refuses to join half-precision tensors of the other kind.
    pooled = torch.cat([without_half(sample) for sample in samples], -2) if len(samples) > 1 else samples[0]
    present = None if present is None else present.expand(pooled.shape[:-1])
    is_direct = not is_transformed() and is_plain([pooled] if present is None else [pooled, present])
    pair = (_pair if is_direct else _pair_op.registered)(backend, every_row, pooled.detach(), present)
    if is_direct and pair.ndim == 1 and pair.is_cpu and pooled.dtype.itemsize > 2:
        i, j = pair.tolist()  # looking costs nothing here, and spares a third of a small loss
        if i != j:
            median: Tensor = torch.linalg.vector_norm(pooled[i] - pooled[j], dtype=torch.float64)
            return median
    first, second = to_widest(_rows(pooled, pair)).unbind(-2)
    squared = (first - second).square().sum(-1)
    return torch.where(squared > 0, squared, 1).sqrt()


def projections(points: Tensor) -> Tensor:
    """The (..., n) keys by which rows are ranked: their positions along one fixed, irregular direction."""
    if points.shape[-1] == 1:
        return to_widest(points[..., 0])
    direction = to_widest(torch.arange(1, 1 + points.shape[-1], device=points.device)).square_().sin_()
    rows = max(1, _ENTRIES_AT_ONCE // 8 // points[..., 0, :].numel())
    return torch.cat([to_widest(part) @ direction for part in points.split(rows, -2)], -1)


def subsample_size(count: Tensor) -> Tensor:
    return (count // (_SHARE * _RUN) * _RUN).clamp_(_FEWEST_ROWS, _MOST_ROWS).minimum(count)


def subsample_ranks(count: Tensor, slots: int) -> Tensor:
    """The (..., slots) ranks of the subsample among (..., 1) counts of rows. Slots to spare repeat the last.

    The runs are spread evenly. Both extremes are taken too, so that only a constant sample gives a constant subsample.
    """
    size, slot = subsample_size(count), torch.arange(slots, device=count.device)
    centres = (slot // _RUN * 2 + 1) * count // (size // _RUN * 2).clamp_min_(1)
    ranks = torch.where(size < count, centres + (slot % _RUN - _RUN // 2), slot) * (slot > 0)
    return torch.where(slot < size - 1, ranks, count - 1).clamp_min_(0)


def spread_rows(count: int, n: int, device: torch.device) -> Tensor:
    """One pseudo-random row from each of ``count`` equal runs of n rows; sorted or periodic data cannot fool it."""
    runs = torch.arange(count + 1, device=device)
    edges = runs * n // count
    jitter = (runs[:-1] * 2654435761 % 2147483647).square_() % 2147483629
    return edges[:-1] + jitter % edges.diff()


@without_autocast
def _pair(backend: str, every_row: bool, points: Tensor, present: Tensor | None) -> Tensor:
    """The (..., 2) rows whose distance is the median."""
    n = points.shape[-2]
    slots = n if every_row or n <= _FEWEST_ROWS else int(subsample_size(torch.tensor(n, device="cpu")))
    if points.ndim == 2:
        return _pair_in_subsample(backend, slots, points, present)
    problems = points.flatten(0, -3).split(max(1, _ENTRIES_AT_ONCE // max(slots**2, n)))
    masks = [None] * len(problems) if present is None else present.flatten(0, -2).split(len(problems[0]))
    pairs = [_pair_in_subsample(backend, slots, *chunk) for chunk in zip(problems, masks, strict=True)]
    return torch.cat(pairs).reshape(*points.shape[:-2], 2)


def _pair_in_subsample(backend: str, slots: int, points: Tensor, present: Tensor | None) -> Tensor:
    engine, n = get_backend(backend, points.device), points.shape[-2]
    if slots == n:
        return engine.median_pair(points, present)
    keys = projections(points)
    if present is None:
        count, taken = torch.full((1,), n, device=points.device), None
    else:
        keys, count = keys.masked_fill(~present, torch.inf), present.sum(-1, keepdim=True)
        taken = torch.arange(slots, device=points.device) < subsample_size(count)
    chosen = engine.argsort(keys).gather(-1, subsample_ranks(count, slots).expand(*keys.shape[:-1], slots))
    return chosen.gather(-1, engine.median_pair(_rows(points, chosen), taken))


def _rows(points: Tensor, chosen: Tensor) -> Tensor:
    if points.ndim == 2:
        return points.index_select(0, chosen)
    return points.gather(-2, chosen[..., None].expand(*chosen.shape, points.shape[-1]))


def _fake_pair(backend: str, every_row: bool, points: Tensor, present: Tensor | None) -> Tensor:
    return points.new_empty((*points.shape[:-2], 2), dtype=torch.long)


def _batched_pair(info: Any, axes: Any, backend: str, every_row: bool, *given: Any) -> tuple[Tensor, int]:
    tensors = [tensor for tensor in given if tensor is not None]
    points, *present = batch_first(info, axes[2 : 2 + len(tensors)], tensors)
    return _pair_op.registered(backend, every_row, points, present[0] if present else None), 0


_pair_op = define(
    "median_pair(str backend, bool every_row, Tensor points, Tensor? present) -> Tensor", _pair, _fake_pair
)
torch.library.register_vmap(_pair_op.registered, _batched_pair, lib=library)
