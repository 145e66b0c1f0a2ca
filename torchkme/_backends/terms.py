"""What backends reduce: sums of terms, each an elementwise product of implicit (n, m) matrices.

The same records hold tensors above the backends and *slots*, positions in a flat list of operands, below.
Every operand may carry the same leading batch axes, which the shapes here leave out.
"""

import ast
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchkme._inputs import working_dtype

Operand: TypeAlias = Any  # a tensor or a slot
Pairs: TypeAlias = Literal["all", "distinct", "upper", "lower"]  # every (i, j); i != j; i < j; i > j


class Factor(NamedTuple):
    """``F_ij = f(q_ij) - x_offset_i - y_offset_j``, where ``q_ij`` is, by argument:

    - ``distance``: ``sum_k metric_k (x_ik - y_jk) ** 2``, with a positive metric
    - ``cross``: ``sum_k metric_k (x_ik - y_jk) (u_ik - v_jk)``, the derivative of a distance
    - ``dot``: ``x_i . y_j``
    - ``matrix``: ``x_ij``, for an explicit (n, m) matrix; in forms only
    - ``formula``: the expression in ``profile`` (see formulas/) of ``x_i``, ``y_j`` and the parameters in ``metric``

    A formula has no f. Each ``direction`` that follows it is no factor of its own, but differentiates the formula
    along the tangents in its ``x``, ``y`` and ``metric``, any of which may be absent.
    """

    argument: Literal["distance", "cross", "dot", "matrix", "formula", "direction"]
    profile: str  # an encoded Profile or formula
    x: Operand  # (n, d)
    y: Operand = None  # (m, d)
    metric: Operand = None  # () or (d,); absent means 1
    u: Operand = None  # (n, d)
    v: Operand = None  # (m, d)
    x_offset: Operand = None  # (n, 1)
    y_offset: Operand = None  # (m, 1)

    def map(self, change: Callable[[Operand], Operand]) -> "Factor":
        operands = [None if operand is None else change(operand) for operand in self[2:]]
        return Factor(self.argument, self.profile, *operands)

    def map_sides(self, rows: Callable[[Operand], Operand], columns: Callable[[Operand], Operand]) -> "Factor":
        """Changes the operands that have one row for each i, and those that have one for each j."""
        left, right = self.map_only(rows, X_SIDE), self.map_only(columns, Y_SIDE)
        return self._replace(**left, **right)

    def map_only(self, change: Callable[[Operand], Operand], roles: Sequence[str]) -> dict[str, Operand]:
        return {role: change(getattr(self, role)) for role in roles if getattr(self, role) is not None}

    def roles(self) -> list[tuple[str, Operand]]:
        """The operands that are present, with the names of their fields."""
        return [item for item in zip(self._fields[2:], self[2:], strict=True) if item[1] is not None]

    def transposed(self) -> "Factor":
        argument, profile, x, y, metric, u, v, x_offset, y_offset = self
        if argument == "formula":
            profile = _REVERSED[profile[0]] + profile[1:]
        return Factor(argument, profile, y, x, metric, v, u, y_offset, x_offset)


X_SIDE = ("x", "u", "x_offset")
Y_SIDE = ("y", "v", "y_offset")
# The first character of a formula's profile: whether its expression takes (x, y) or (y, x), unless that is all one.
FORWARD, BACKWARD, SYMMETRIC = ">", "<", "="
_REVERSED = {FORWARD: BACKWARD, BACKWARD: FORWARD, SYMMETRIC: SYMMETRIC}
_MIRRORED: dict[Pairs, Pairs] = {"all": "all", "distinct": "distinct", "upper": "lower", "lower": "upper"}


class Term(NamedTuple):
    """``coefficient * gain * F1 * F2 * ...`` on the chosen pairs, and 0 on the others."""

    factors: tuple[Factor, ...]  # the first is never a matrix, so it gives n and m
    gain: Operand = None  # (); for numbers that users choose or learn
    coefficient: int = 1  # for constants of a formula; torch.compile would turn a float into a symbol
    pairs: Pairs = "all"
    mean: int | None = None  # k divides the term by n (m - k)
    centred: bool = False  # see gram/_centring.py; backends receive explicit offsets in its place

    def map(self, change: Callable[[Operand], Operand]) -> "Term":
        factors = tuple([factor.map(change) for factor in self.factors])
        return Term(factors, None if self.gain is None else change(self.gain), *self[2:])

    def times(self, *factors: Factor) -> "Term":
        return Term(self.factors + factors, *self[1:])

    def transposed(self) -> "Term":
        factors = tuple([factor.transposed() for factor in self.factors])
        return self._replace(factors=factors, pairs=_MIRRORED[self.pairs])

    def is_symmetric(self) -> bool:
        """For terms of slots: whether one triangle determines the other."""
        return all(factor.argument != "matrix" for factor in self.factors) and self == self.transposed()

    def scale(self, n: int, m: int) -> float:
        return self.coefficient if self.mean is None else self.coefficient / (n * (m - self.mean))


Terms: TypeAlias = tuple[Term, ...]


def pack(terms: Sequence[Term]) -> tuple[tuple[Any, ...], list[Tensor]]:
    """Terms of tensors as nested plain tuples of slots, and the operands.

    One tensor gets one slot, which is how backends see symmetry. Written flat, as it is on every call's path.
    """
    identify = _position_finder() if torch.compiler.is_compiling() else id  # Dynamo cannot take a tensor's id
    found: dict[int, tuple[int, Tensor]] = {}
    rows = []
    for factors, gain, *settings in terms:
        packed = []
        for argument, profile, *tensors in factors:
            slots = [t if t is None else found.setdefault(identify(t), (len(found), t))[0] for t in tensors]
            packed.append((argument, profile, *slots))
        gain = gain if gain is None else found.setdefault(identify(gain), (len(found), gain))[0]
        rows.append((tuple(packed), gain, *settings))
    return tuple(rows), [tensor for _, tensor in found.values()]


def _position_finder() -> Callable[[Tensor], int]:
    seen: list[Tensor] = []

    def position_of(tensor: Tensor) -> int:
        for position, known in enumerate(seen):
            if known is tensor:
                return position
        seen.append(tensor)
        return len(seen) - 1

    return position_of


def _unpack(rows: Sequence[Any]) -> Terms:
    return tuple([Term(tuple([Factor(*row) for row in factors]), *rest) for factors, *rest in rows])


def to_slots(terms: Sequence[Term]) -> tuple[Terms, list[Tensor]]:
    rows, operands = pack(terms)
    return _unpack(rows), operands


def to_tensors(terms: Sequence[Term], operands: Sequence[Tensor]) -> Terms:
    return tuple([term.map(lambda slot: operands[slot]) for term in terms])


def as_text(rows: Sequence[Any]) -> str:
    """Packed terms as text, the form that operator schemas and compiled graphs can carry."""
    return f"{[([tuple(factor) for factor in factors], *rest) for factors, *rest in rows]}"


_cached_text = lru_cache(maxsize=1024)(as_text)


def encode(terms: Sequence[Any]) -> str:
    """:func:`as_text` for terms of slots, packed or not, outside ``torch.compile``."""
    return _cached_text(tuple(terms))


class Plan:
    """Decoded terms of slots. Equal text gives the same object, so backends can cache by identity."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        factors = [factor for term in terms for factor in term.factors]
        self.arguments = frozenset(factor.argument for factor in factors)
        self.has_formula = "formula" in self.arguments
        self.has_centring = any(term.centred for term in terms)
        sides = {getattr(factor, role) for factor in factors for role in X_SIDE + Y_SIDE}
        self.data_slots = sorted(sides - {None})  # all but metrics and gains
        self.parameter_slots = ({factor.metric for factor in factors} | {term.gain for term in terms}) - {None}

    def batch_shape(self, operands: Sequence[Tensor]) -> torch.Size:
        return operands[self.terms[0].factors[0].x].shape[:-2]

    def matrix_shape(self, operands: Sequence[Tensor]) -> tuple[int, int]:
        """(n, m) of the first term. Only in a form may the other terms differ."""
        return term_shape(self.terms[0], operands)

    def dtype(self, operands: Sequence[Tensor], *others: Tensor) -> torch.dtype:
        return working_dtype(*[operands[slot] for slot in self.data_slots], *others)


def term_shape(term: Term, operands: Sequence[Tensor]) -> tuple[int, int]:
    first = term.factors[0]
    return operands[first.x].shape[-2], operands[first.y].shape[-2]


@lru_cache(maxsize=1024)
def plan_of(spec: str) -> Plan:
    return Plan(_unpack(ast.literal_eval(spec)))
