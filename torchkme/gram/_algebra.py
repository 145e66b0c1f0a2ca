"""Sums, multiples and elementwise products of terms of tensors. A sum is just ``left + right``."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchkme._autograd import is_readable
from torchkme._backends.profiles import IDENTITY, ZERO, homogeneous_power
from torchkme._backends.terms import Factor, Operand, Pairs, Term, Terms
from torchkme._inputs import to_widest, widest_dtype, working_dtype
from torchkme._numerics import is_moderate, nearest_power_of_two


def scaled(terms: Terms, gain: Tensor) -> Terms:
    return tuple([term._replace(gain=gain if term.gain is None else gain * term.gain) for term in terms])


def repeated(terms: Terms, count: int) -> Terms:
    """A whole multiple, which needs no operand."""
    return tuple([Term(term.factors, term.gain, count * term.coefficient, term.pairs, term.mean) for term in terms])


def weighted(terms: Terms, left: Tensor, right: Tensor) -> Terms:
    """Each entry times ``left_i . right_j``, for (n, c) and (m, c) weights."""
    return tuple([term.times(Factor("dot", IDENTITY, left, right)) for term in terms])


def shifted(terms: Terms, rows: Tensor | None, columns: Tensor | None) -> Terms:
    """Each entry times ``exp(-rows_i - columns_j)``, for (n, 1) and (m, 1) shifts of the widest dtype. None is 0."""
    first = terms[0].factors[0]
    rows, columns = [
        points.new_zeros((*points.shape[:-1], 1), dtype=widest_dtype(points.device)) if given is None else given
        for given, points in ((rows, first.x), (columns, first.y))
    ]
    return tuple([term.times(Factor("shift", IDENTITY, rows, columns)) for term in terms])


def offset_factor(rows: Operand, columns: Operand) -> Factor:
    """The matrix ``-rows_i - columns_j``, for (n, 1) and (m, 1) offsets."""
    return Factor("dot", ZERO, rows, columns, x_offset=rows, y_offset=columns)


def restricted(terms: Terms, pairs: Pairs) -> Terms:
    """Zero outside ``pairs``."""
    kept = [(term, _common_pairs(term.pairs, pairs)) for term in terms]
    return tuple([t._replace(pairs=common) if common else t._replace(coefficient=0) for t, common in kept])


def multiplied(left: Terms, right: Terms) -> Terms:
    terms: Terms = ()
    for other in right:
        part = tuple([t._replace(coefficient=t.coefficient * other.coefficient).times(*other.factors) for t in left])
        part = part if other.pairs == "all" else restricted(part, other.pairs)
        terms += part if other.gain is None else scaled(part, other.gain)
    return terms


def mapped(terms: Terms, change: Callable[[Tensor], Tensor]) -> Terms:
    """The same terms on changed operands."""
    change = once_each(change)
    return tuple([term.map(change) for term in terms])


def once_each(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """``change``, giving one result for one tensor, so that symmetric matrices stay recognisably so."""
    done: list[tuple[Tensor, Tensor]] = []

    def lookup(tensor: Tensor) -> Tensor:
        for known, result in done:
            if known is tensor:
                return result
        done.append((tensor, change(tensor)))
        return done[-1][1]

    return lookup


def has_formula(terms: Terms) -> bool:
    return any(factor.argument == "formula" for term in terms for factor in term.factors)


def in_own_units(terms: Terms) -> tuple[Terms, Tensor | float] | None:
    """Terms whose entries are of moderate size, and the constant that they were divided by; None for no change.

    Only a lone term can shed its gain, and only a power of a dot product the size of its points.
    """
    term = terms[0]
    if len(terms) > 1 or (term.gain is None and "dot" not in [factor.argument for factor in term.factors]):
        return None
    unit, factors = 1.0 if term.gain is None else to_widest(term.gain.detach()), []
    gain = None if term.gain is None else term.gain / unit
    for factor in term.factors:
        degree = 2 * homogeneous_power(factor.profile) if factor.argument == "dot" and factor.x_offset is None else 0
        points = factor.x.detach()
        if degree and not (is_readable(points) and _are_moderate(points, degree)):
            size = nearest_power_of_two(to_widest(points.abs().amax()))
            factor, unit = factor.map(once_each(partial(_divided, size=size))), unit * size**degree
        factors.append(factor)
    return (Term(tuple(factors), gain, *term[2:]),), unit


def _are_moderate(points: Tensor, degree: float) -> bool:
    typical = torch.linalg.vector_norm(points, dtype=working_dtype(points)).item() / points.shape[0] ** 0.5
    return is_moderate(typical) and is_moderate(typical**degree)


def _divided(points: Tensor, size: Tensor) -> Tensor:
    return points.to(working_dtype(points)) / size


def on_diagonal(terms: Terms) -> Terms:
    """Terms of shape (n, 1) that hold the diagonal of square terms without a formula."""
    return tuple(
        [
            Term(tuple([_from_origin(factor) for factor in t.factors]), t.gain, t.coefficient * (t.pairs == "all"))
            for t in terms
        ]
    )


def _from_origin(factor: Factor) -> Factor:
    """``k(x[i], y[i])`` is ``k(x[i] - y[i], 0)`` for a distance, and ``k(x[i] . y[i], 1)`` for a dot product."""
    argument, profile, x, y, metric, u, v, x_offset, y_offset = factor
    if argument == "shift":
        return Factor(argument, profile, torch.where(x.isinf() | y.isinf(), torch.inf, x + y), x.new_zeros(1, 1))
    x = x.to(working_dtype(x, y))
    if x_offset is not None:
        x_offset, y_offset = x_offset + y_offset, x.new_zeros(1, 1)
    if argument == "dot":
        return Factor(argument, profile, (x * y).sum(1, keepdim=True), x.new_ones(1, 1), None, u, v, x_offset, y_offset)
    origin = x.new_zeros(1, x.shape[1])
    if u is not None:
        u, v = u.to(working_dtype(u, v)) - v, origin
    return Factor(argument, profile, x - y, origin, metric, u, v, x_offset, y_offset)


def _common_pairs(first: Pairs, second: Pairs) -> Pairs | None:
    if first == second or second == "all" or (second == "distinct" and first != "all"):
        return first
    return second if first in ("all", "distinct") else None
