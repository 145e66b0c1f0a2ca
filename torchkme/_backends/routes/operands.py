"""The arrays of one call, as the clouds of its pieces see them."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, reduce
from typing import Any, TypeAlias

import numpy as np

from torchkme._backends.routes.pieces import Bundle, Cloud, Radial
from torchkme._backends.terms import Term

Array: TypeAlias = np.ndarray
# The form of a term on arrays without a batch axis, and its gradients in the wanted slots; in float64, or not.
Sweep: TypeAlias = Callable[[Term, list[Array], tuple[int, ...], bool], list[Array]]

_SAMPLE_ROWS = 64


class Operands:
    """Every array has a batch axis, of length 1 if the batch shares it. An absent array of weights stands for ones.

    Args:
        core: The C++ core.
        sweep: Sums what a route leaves out, pair by pair.
        is_double: Whether the results must meet the float64 contract.
    """

    def __init__(
        self, core: Any, sweep: Sweep, bundle: Bundle, arrays: Sequence[Array], batch: int, is_double: bool
    ) -> None:
        self.core, self.sweep, self.bundle, self.arrays = core, sweep, bundle, list(arrays)
        self.batch, self.is_double = batch, is_double
        self.dtype = np.float64 if is_double or bundle.cancels else np.float32
        self._points: dict[tuple[int, ...], Array] = {}
        self._bounds: dict[tuple[int, ...], Array] = {}
        self._orders: dict[tuple[int, ...], tuple[Array, Array]] = {}

    def shape(self, term: Term) -> tuple[int, int]:
        return self.rows(term.factors[0].x), self.rows(term.factors[0].y)

    def rows(self, slot: int) -> int:
        return int(self.arrays[slot].shape[1])

    def width(self, slot: int) -> int:
        return int(self.arrays[slot].shape[2])

    def columns(self, cloud: Cloud) -> int:
        return max(map(self.width, cloud.weights), default=1)

    def points(self, slots: tuple[int, ...]) -> Array:
        """(batch, n, d): the columns of those slots, side by side."""
        if slots not in self._points:
            self._points[slots] = np.ascontiguousarray(joined([self.arrays[slot] for slot in slots], 2), self.dtype)
        return self._points[slots]

    def bounds(self, slots: tuple[int, ...]) -> Array:
        """(batch, 2, d): the least and the greatest of a few columns, or NaN for one that is not finite."""
        if slots not in self._bounds:
            self._bounds[slots] = self.core.bounds(len(self.points(slots)), self.points(slots))
        return self._bounds[slots]

    def sample(self, slots: tuple[int, ...]) -> Array:
        """A few rows of :meth:`points`, in float64. An odd stride keeps most periodic data from fooling it."""
        return self.points(slots)[:, :: self.rows(slots[0]) // _SAMPLE_ROWS | 1].astype(np.float64)

    def in_order(self, slots: tuple[int, ...]) -> tuple[Array, Array]:
        """The scalars of those slots, one after another as (batch, n) in float64, and the order that sorts them."""
        if slots not in self._orders:
            pooled = joined([self.arrays[slot][..., 0] for slot in slots], 1)
            self._orders[slots] = pooled.astype(np.float64, copy=False), pooled.argsort()
        return self._orders[slots]

    def are_finite(self, slots: Iterable[int]) -> Array:
        """(batch,) booleans."""
        return reduce(np.logical_and, [np.isfinite(self.arrays[slot]).all((1, 2)) for slot in slots], np.ones(1, bool))

    def weights(self, slots: Sequence[int]) -> Array | None:
        """(batch, n, columns): the product of those slots."""
        factors = [self.arrays[slot].astype(self.dtype, copy=False) for slot in slots]
        return reduce(np.multiply, factors) if factors else None

    def metric(self, radial: Radial) -> Array:
        """(batch, 1) or (batch, d), in float64."""
        if radial.metric is None:
            return np.ones((1, 1))
        given = self.arrays[radial.metric]
        return given.reshape(len(given), -1).astype(np.float64)

    def multiplier(self, term: Term) -> Array:
        """(batch,), in float64."""
        scale = np.array([term.scale(*self.shape(term))], np.float64)
        return scale if term.gain is None else scale * self.arrays[term.gain].reshape(-1)

    def classes(self, cloud: Cloud) -> Array | None:
        """(batch, n, 1) whole numbers below :attr:`class_count`, in float64."""
        return self._classes[cloud.labels] if cloud.labels else None

    def class_count(self, cloud: Cloud) -> int:
        return 1 + int(max(classes.max() for classes in self._classes.values())) if cloud.labels else 1

    @cached_property
    def _classes(self) -> dict[tuple[int, ...], Array]:
        """Equal rows of labels get one number, whichever side they are on."""
        tables = {cloud.labels: self.points(cloud.labels) for cloud in self.bundle.clouds if cloud.labels}
        numbers = {}
        for width in {table.shape[2] for table in tables.values()}:
            alike = {slots: table for slots, table in tables.items() if table.shape[2] == width}
            pooled = _numbered(joined([table.reshape(-1, width) for table in alike.values()], 0))
            for slots, table in alike.items():
                own, pooled = np.split(pooled, [table.size // width])
                numbers[slots] = own.reshape(len(table), -1, 1).astype(np.float64)
        return numbers


def joined(arrays: Sequence[Array], axis: int) -> Array:
    """``np.concatenate``, for arrays of which the batch may share some."""
    if len(arrays) == 1:
        return arrays[0]
    if axis:
        batch = max(map(len, arrays))
        arrays = [array if len(array) == batch else array.repeat(batch, 0) for array in arrays]
    return np.concatenate(arrays, axis)


def _numbered(rows: Array) -> Array:
    """Column by column, as ``np.unique`` is thirty times slower on whole rows."""
    numbers = np.zeros(len(rows), np.int64)
    for column in rows.T:
        if (column != column[0]).any():
            values, own = np.unique(column, return_inverse=True)
            numbers = np.unique(numbers * len(values) + own, return_inverse=True)[1] if numbers.any() else own
    return numbers
