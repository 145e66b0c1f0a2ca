"""The rows of a table as observations: repeated rows are merged, or each would vouch for its own copy."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._inputs import as_points, to_widest, widest_dtype
from torchkme._text import is_text
from torchkme.gram import spread_rows

_CHUNK_CELLS = 2**20
_MIXER = -0x61C8864680B583EB  # odd, with no pattern in its bits
_SERIES_ROWS, _FEWEST_SERIES_ROWS = 2048, 40


class Observations(NamedTuple):
    """The distinct rows of (x, y), in the order in which they first appear.

    Attributes:
        rows: (m,), where each first appears.
        sites: (m,), numbers that are equal where x is, also in the order of appearance.
        counts: (m,), how many independent observations each is: 1, unless rows tie by chance, as labels do.
        weights: (m,), the total weight of its copies, scaled to the same sum as ``counts``.
        copies: The weight of one observation: 2 if each row is given twice.
    """

    rows: Tensor
    sites: Tensor
    counts: Tensor
    weights: Tensor
    copies: float


def observations(x: Tensor, y: Tensor, weights: Tensor | None = None) -> Observations:
    """Of (n, d) inputs and (n, e) outputs, which may be labels. A weight of 2 is a row given twice."""
    weights = torch.ones(len(x), dtype=widest_dtype(x.device), device=x.device) if weights is None else weights
    (present,) = weights.nonzero(as_tuple=True)
    of_x, of_y = _hashes(x)[present], _hashes(y)[present]
    members, first = _groups(_mixed(of_x) + of_y)
    totals = to_widest(weights.new_zeros(len(first))).index_add_(0, members, to_widest(weights.detach()[present]))
    sites, counts = _groups(of_x[first])[0], torch.ones_like(totals)
    if 2 * len(of_y.unique()) <= len(first):  # so few outputs recur by chance, wherever one x has several
        counts = totals.clamp_min(1).where(sites.bincount()[sites] > 1, 1)
    copies = float(totals.sum() / counts.sum())
    return Observations(present[first], sites, counts, totals / copies, copies)


def label_numbers(y: Tensor) -> tuple[Tensor, Tensor]:
    """A number from 0 for each distinct row of y, and where each first appears."""
    return _groups(_hashes(y))


def moves_slowly(x: Tensor) -> bool:
    """Whether each row lies near the last, as in a series. A table sorted by its design repeats most cells instead."""
    if len(x) < _FEWEST_SERIES_ROWS or is_text(x):
        return False
    starts = spread_rows(min(len(x) - 1, _SERIES_ROWS), len(x) - 1, x.device)
    before, after = map(to_widest, as_points([x[starts], x[starts + 1]]))
    steps, distances = (after - before).abs(), (before.roll(len(before) // 3, 0) - before).abs()
    varies = distances.any(0)
    moves = varies & ((steps > 0).sum(0) > 0.75 * len(steps))
    is_slow = moves & (steps.median(0).values < 0.7 * distances.median(0).values)
    return bool(is_slow.any() and 2 * moves.sum() >= varies.sum())


def _hashes(sample: Tensor) -> Tensor:
    """64 bits for each row, from its exact values. ``torch.unique`` on whole rows takes a hundred times as long."""
    salts = _mixed(torch.arange(1, sample.shape[1] + 1, device=sample.device))

    def bits(chunk: Tensor) -> Tensor:
        if not chunk.is_floating_point():
            return chunk.long()
        values = to_widest(chunk) + 0.0  # which turns -0 into 0
        return values.contiguous().view(torch.int64 if values.itemsize == 8 else torch.int32).long()

    chunks = sample.detach().split(max(_CHUNK_CELLS // sample.shape[1], 1))
    return torch.cat([_mixed(_mixed(bits(chunk)) + salts).sum(1) for chunk in chunks])


def _mixed(numbers: Tensor) -> Tensor:
    numbers = (numbers ^ (numbers >> 32 & 0xFFFFFFFF)) * _MIXER
    return (numbers ^ (numbers >> 29 & 0x7FFFFFFFF)) * _MIXER


def _groups(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Each key's group, numbered by first appearance, and where each group first appears."""
    distinct, members = keys.unique(return_inverse=True)
    places = torch.arange(len(keys), device=keys.device)
    first, order = torch.empty_like(distinct).scatter_reduce_(0, members, places, "amin", include_self=False).sort()
    return order.argsort()[members], first
