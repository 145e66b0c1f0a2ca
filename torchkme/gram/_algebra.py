"""Sums, multiples and elementwise products of terms of tensors. A sum is just ``left + right``."""

from torch import Tensor

from torchkme._backends.profiles import IDENTITY
from torchkme._backends.terms import Factor, Pairs, Term, Terms, to_slots, to_tensors
from torchkme._inputs import to_widest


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


def _common_pairs(first: Pairs, second: Pairs) -> Pairs | None:
    if first == second or second == "all" or (second == "distinct" and first != "all"):
        return first
    return second if first in ("all", "distinct") else None
