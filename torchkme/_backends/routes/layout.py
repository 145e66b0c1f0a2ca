"""Where a grid lies, which points it leaves out, and whether it would resolve the rest."""

import math
from collections.abc import Iterator, Mapping
from functools import reduce

import numpy as np

from torchkme._backends.routes.operands import Array

_STEPS_PER_DOUBLING, _NEAREST, _FARTHEST = 4, 8, 100  # of a box's radius, which runs from 4 to 3e7 spacings
_IRREGULAR = np.array([1, math.pi * 1e3, math.e * 1e6, math.sqrt(2) * 1e9])  # turns a cell's indices into one number


class Tails:
    """Ever smaller boxes around the middle of one problem's points, and the points that each leaves out.

    Args:
        sites: Points of shape (n, d).
        middle: (d,).
        scale: (d,) nodes for each unit of length.
    """

    def __init__(self, sites: Mapping[tuple[int, ...], Array], middle: Array, scale: Array) -> None:
        self.levels = {}
        for slots, points in sites.items():
            radii = reduce(
                np.maximum, [abs(column - c) * s for column, c, s in zip(points.T, middle, scale, strict=True)]
            )
            levels = np.ceil(np.log2(radii.astype(np.float32)) * _STEPS_PER_DOUBLING)
            self.levels[slots] = np.fmin(np.maximum(levels, _NEAREST), _FARTHEST).astype(np.uint8)  # NaN is farthest

    def boxes(self) -> Iterator[tuple[int, float, dict[tuple[int, ...], int]]]:
        """Each box's level, its radius in spacings, and how many points of each site lie outside it."""
        counts = {slots: np.bincount(levels, minlength=_FARTHEST + 1) for slots, levels in self.levels.items()}
        for level in np.flatnonzero(sum(counts.values(), np.zeros(1))[:_FARTHEST])[::-1].tolist():
            outside = {slots: int(own[level + 1 :].sum()) for slots, own in counts.items()}
            yield level, 2 ** (level / _STEPS_PER_DOUBLING), outside

    def outside(self, level: int) -> dict[tuple[int, ...], Array]:
        return {slots: levels > level for slots, levels in self.levels.items()}


def cells_of(points: Array, origin: Array, scales: Array) -> Array:
    """One number for the cell of each (batch, n, d) point, at (..., batch, d) cells to each unit of length."""
    keys = np.einsum("...d,d->...", np.rint((points - origin) * scales[..., None, :]), _IRREGULAR[: points.shape[2]])
    if keys.shape[-2] > 1:
        keys += np.arange(keys.shape[-2])[:, None] * (math.sqrt(3) * 1e11)
    return keys.reshape(*keys.shape[:-2], -1)


def occupied_cells(points: Array, scales: Array) -> list[int]:
    """How many cells hold a point, for each of the (count, batch, d) scales."""
    keys = cells_of(points, points[:, :1], scales)
    keys.sort()
    return [1 + int(np.count_nonzero(steps)) for steps in keys[:, 1:] != keys[:, :-1]]
