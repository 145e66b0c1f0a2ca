"""Where a grid lies, which points it leaves out, and whether it would resolve the rest."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np

from torchkme._backends.routes.operands import Array, joined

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
        for level in np.flatnonzero(sum(counts.values(), np.zeros(1))[:_FARTHEST]).tolist():
            outside = {slots: int(own[level + 1 :].sum()) for slots, own in counts.items()}
            yield level, 2 ** (level / _STEPS_PER_DOUBLING), outside

    def outside(self, level: int) -> dict[tuple[int, ...], Array]:
        return {slots: levels > level for slots, levels in self.levels.items()}


def close_pairs(left: Sequence[Array], right: Sequence[Array], scale: Array) -> int:
    """The pairs of (batch, n, d) points that share a cell, with (batch, d) cells to each unit of length."""
    origin = left[0][:, :1]
    keys = [_cells(joined(points, 1), origin, scale) for points in ([left] if right is left else [left, right])]
    return int((keys[-1].searchsorted(keys[0], "right") - keys[-1].searchsorted(keys[0], "left")).sum())


def _cells(points: Array, origin: Array, scale: Array) -> Array:
    keys = (np.rint((points - origin) * scale[:, None]) * _IRREGULAR[: points.shape[2]]).sum(2)
    keys = (keys + np.arange(len(keys))[:, None] * (math.sqrt(3) * 1e11)).ravel()
    keys.sort()
    return keys
