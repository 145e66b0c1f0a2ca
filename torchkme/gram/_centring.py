"""Double centring: row and column offsets, which backends subtract inside each tile."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._backends.profiles import falls_from_one
from torchkme._backends.terms import Term, Terms, points_of
from torchkme._inputs import to_widest, working_dtype
from torchkme.gram._algebra import mapped, offset_factor, once_each, restricted, scaled
from torchkme.gram._reductions import Reducer

_LEAST_LEVEL = 1e-20  # for a matrix of zeros


class Centring(NamedTuple):
    """How a matrix was centred, or each of the two ``matrices`` whose elementwise product it is.

    The total of such a product, under the same weights, is stationary in the offsets: its gradient need not
    follow them, which spares a sweep.
    """

    weights: object
    distinct: bool
    offsets: tuple[Tensor, ...]
    matrices: int = 1

    def times(self, other: "Centring") -> "Centring | None":
        alike = self.weights is other.weights and self.distinct == other.distinct
        if not alike or self.matrices + other.matrices != 2:
            return None
        return Centring(self.weights, self.distinct, self.offsets + other.offsets, 2)


def centring_offsets(sums: Tensor, columns: int, weights: Tensor | None = None, distinct: bool = False) -> Tensor:
    """From the (n, 1) row sums of F, the offsets a for which the rows of ``F_ij - a_i - a_j`` sum to zero.

    The sums are over so many columns, or under the (n, 1) probabilities ``weights``, or over the ``distinct`` pairs.
    """
    if weights is not None:
        return sums - (sums * weights).sum() / 2
    if distinct:
        return (sums - sums.sum() / (2 * (columns - 1))) / (columns - 2)
    return (sums - sums.sum() / (2 * sums.shape[0])) / columns


def centred(terms: Terms, weights: Tensor | None, distinct: bool, reducer: Reducer) -> tuple[Terms, tuple[Tensor, ...]]:
    """Each term less its own offsets, so that gains stay outside; and all those offsets."""
    result: Terms = ()
    offsets: tuple[Tensor, ...] = ()
    for term in terms:
        if _tiles_can_centre(term) and term.factors[0].is_linear():
            term = _on_centred_points(term, weights)
            if not distinct and term.factors[0].is_linear(through_origin=True):
                result += (term,)
                continue
        elif not (_tiles_can_centre(term) or _can_telescope(term)):
            (term,) = mapped((term,), to_widest)
        rows, columns = _offsets_of(Term(term.factors, pairs=term.pairs), weights, distinct, reducer)
        parts = _telescoped(term, rows, columns, weights) if _can_telescope(term) else less_offsets(term, rows, columns)
        result += parts
        offsets += (parts[-1].factors[-1].x_offset, parts[-1].factors[-1].y_offset)
    return restricted(result, "distinct") if distinct else result, offsets


def less_offsets(term: Term, rows: Tensor, columns: Tensor) -> Terms:
    """Where the tiles cannot subtract them, the offsets are a second term, and the two cancel: use float64."""
    if _tiles_can_centre(term):
        return (term._replace(factors=(term.factors[0]._replace(x_offset=rows, y_offset=columns),)),)
    return term, Term((offset_factor(rows, columns),), term.gain, term.coefficient)


def _tiles_can_centre(term: Term) -> bool:
    return len(term.factors) == 1 and term.pairs == "all" and term.factors[0].x_offset is None


def _can_telescope(term: Term) -> bool:
    """Whether it is a float32 product of factors that fall from 1 to 0. In float64, two terms may simply cancel."""
    is_falling = all(
        f.argument == "distance" and f.x_offset is None and falls_from_one(f.profile) for f in term.factors
    )
    is_product = len(term.factors) > 1 and term.pairs == "all"
    return is_product and is_falling and working_dtype(*points_of((term,))) is torch.float32


def _telescoped(term: Term, rows: Tensor, columns: Tensor, weights: Tensor | None) -> Terms:
    """``F G H - a - b = (F - c) G H + c (G - 1) H + c (H - a / c - b / c)``, whose offsets tiles can subtract.

    With c the mean entry, each part is about as small as the whole, whether the entries are near 0 or near 1.
    """
    level = 2 * (rows.mean() if weights is None else (rows * weights).sum()).detach() + _LEAST_LEVEL
    parts: Terms = ()
    for index, factor in enumerate(term.factors):
        if index == len(term.factors) - 1:
            change = once_each(lambda offsets: offsets / level)
        else:
            change = once_each(partial(_filled, value=0.5 if index else level / 2))
        first = factor._replace(x_offset=change(rows), y_offset=change(columns))
        part = (term._replace(factors=(first, *term.factors[index + 1 :])),)
        parts += scaled(part, level) if index else part
    return parts


def _filled(column: Tensor, value: Tensor | float) -> Tensor:
    return column.new_zeros(column.shape[0], 1) + value


def _offsets_of(term: Term, weights: Tensor | None, distinct: bool, reducer: Reducer) -> tuple[Tensor, Tensor]:
    (term,) = restricted((term,), "distinct") if distinct else (term,)
    n, m = term.factors[0].x.shape[0], term.factors[0].y.shape[0]
    row_sums = reducer.row_sums((term,), weights)
    if term.is_symmetric():
        offsets = centring_offsets(row_sums, m, weights, distinct)
        return offsets, offsets
    column_sums = reducer.row_sums((term.transposed(),), weights)
    if distinct:  # the missing entry ties the offset of row i to that of column i
        exchange = (column_sums - row_sums) / n
        row_sums, column_sums = row_sums + exchange, column_sums - exchange
    return centring_offsets(row_sums, m, weights, distinct), centring_offsets(column_sums, n, weights, distinct)


def about_origin(matrices: Sequence[Terms], weights: Tensor | None) -> list[Terms]:
    """The blocks of one kernel, with the points of each linear term moved by the same constant."""
    moved = [list(terms) for terms in matrices]
    for index, term in enumerate(matrices[0]):
        if _tiles_can_centre(term) and term.factors[0].is_linear():
            origin = _origin(term.factors[0].x, weights)
            move = once_each(partial(_less, origin=origin))
            for terms in moved:
                terms[index] = terms[index]._replace(factors=(terms[index].factors[0].map(move),))
    return [tuple(terms) for terms in moved]


def _floating(points: Tensor) -> Tensor:
    return points.to(working_dtype(points))


def _mean(points: Tensor, weights: Tensor | None) -> Tensor:
    return points.sum(0) / points.shape[0] if weights is None else (points * weights).sum(0)


def _origin(points: Tensor, weights: Tensor | None) -> Tensor:
    """A constant among the points that have weight."""
    return points.detach()[:1] if weights is None else _mean(_floating(points), weights).detach()


def _less(points: Tensor, origin: Tensor) -> Tensor:
    return _floating(points) - origin


def _on_centred_points(term: Term, weights: Tensor | None) -> Term:
    """For a linear kernel that is the same, and keeps the digits of points far from the origin."""

    def less_mean(points: Tensor) -> Tensor:
        near = _less(points, _origin(points, weights))  # so that the mean is small, and its rounding too
        return near - _mean(near, weights)

    return term._replace(factors=(term.factors[0].map(once_each(less_mean)),))
