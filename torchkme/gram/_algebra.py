"""Sums, multiples and elementwise products of terms of tensors. A sum is just ``left + right``."""

from collections.abc import Sequence

from torch import Tensor

from torchkme._backends.profiles import IDENTITY
from torchkme._backends.terms import Factor, Pairs, Term, Terms, to_slots, to_tensors
from torchkme._inputs import to_widest, working_dtype


def scaled(terms: Terms, gain: Tensor) -> Terms:
    return tuple([term._replace(gain=gain if term.gain is None else gain * term.gain) for term in terms])


def weighted(terms: Terms, left: Tensor, right: Tensor) -> Terms:
    """Each entry times ``left_i . right_j``, for (n, c) and (m, c) weights."""
    return tuple([term.times(Factor("dot", IDENTITY, left, right)) for term in terms])


def averaged(terms: Terms, coefficient: int = 1, distinct: bool = False) -> Terms:
    """Terms whose form is ``coefficient`` times the mean over all pairs, or over those with i != j."""
    pairs: Pairs = "distinct" if distinct else "all"
    return tuple([Term(t.factors, t.gain, coefficient * t.coefficient, pairs, int(distinct)) for t in terms])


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


def widened(terms: Terms) -> Terms:
    """The same terms in float64, for formulas whose parts cancel."""
    slots, operands = to_slots(terms)
    return to_tensors(slots, [to_widest(operand) for operand in operands])


def involved(terms: Terms, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those of the tensors that the terms are made of."""
    used = {id(term.gain) for term in terms} | {id(part) for t in terms for factor in t.factors for part in factor}
    return [tensor for tensor in tensors if id(tensor) in used]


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
