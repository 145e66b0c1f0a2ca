"""Parts of a field that a grid hands back to the sweep."""

from typing import Any, NamedTuple

import numpy as np

from torchkme._backends import profiles
from torchkme._backends.routes.operands import Array, Operands
from torchkme._backends.routes.pieces import Cloud, Radials
from torchkme._backends.terms import Factor, Term


class Sums(NamedTuple):
    values: Array  # (n, columns)
    slopes: Any  # (n, d) under the target's weights, or None


def pairwise(
    operands: Operands,
    radials: Radials,
    problem: int,
    target: Cloud,
    rows: Array | slice,
    source: Cloud,
    columns: Array | slice,
    slopes: bool = False,
) -> Sums:
    """For one problem, the field of some of the source's points at some of the target's.

    The values are the gradient of a form in the target's weights, so one sweep gives them with the slopes.
    """
    arrays: list[Array] = []

    def slot(array: Array, part: Any = ...) -> int:
        arrays.append(array[problem % len(array), ...][part])
        return len(arrays) - 1

    factors = [
        Factor("distance", radial.profile, slot(x, rows), slot(y, columns), slot(operands.metric(radial)))
        for radial, x, y in zip(
            radials, *[[operands.arrays[own] for own in cloud.points] for cloud in (target, source)], strict=True
        )
    ]
    wanted = [factor.x for factor in factors if slopes]
    if (left := operands.classes(target)) is not None and (right := operands.classes(source)) is not None:
        factors.append(Factor("distance", profiles.INDICATOR, slot(left, rows), slot(right, columns)))
    sides = []
    for cloud, part, weights in (
        (target, rows, operands.weights(target.weights) if slopes else None),
        (source, columns, operands.weights(source.weights)),
    ):
        ones = np.broadcast_to(operands.dtype(1), (1, operands.rows(cloud.points[0]), operands.columns(source)))
        sides.append(slot(ones if weights is None else weights, part))
    term = Term((*factors, Factor("dot", profiles.IDENTITY, *sides)))
    _, values, *gradients = operands.sweep(term, arrays, (sides[0], *wanted), operands.dtype is np.float64)
    return Sums(values, np.concatenate(gradients, 1) if slopes else None)
