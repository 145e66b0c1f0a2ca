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

from torchkme._backends.profiles import IDENTITY, INDICATOR, decode, is_affine
from torchkme._inputs import working_dtype

Operand: TypeAlias = Any  # a tensor or a slot
Pairs: TypeAlias = Literal["all", "distinct", "upper", "lower"]  # every (i, j); i != j; i < j; i > j


class Factor(NamedTuple):
    """``F_ij = f(q_ij) - x_offset_i - y_offset_j``, where ``q_ij`` is, by argument:

    - ``distance``: ``sum_k metric_k (x_ik - y_jk) ** 2``, with a positive metric
    - ``cross``: ``sum_k metric_k (x_ik - y_jk) (u_ik - v_jk)``, the derivative of a distance
    - ``dot``: ``x_i . y_j``
    - ``matrix``: ``x_ij``, for an explicit (n, m) matrix; in forms only. With y the same, it is symmetric
    - ``formula``: the expression in ``profile`` (see formulas/) of ``x_i``, ``y_j`` and the parameters in ``metric``
    - ``shift``: ``exp(-x_i - y_j)``, for (n, 1) and (m, 1) shifts of the widest dtype; 0 where either is infinite

    A shift has no f, and never comes first. Backends take one exponential for a term's shifts and the tails of its
    factors that :meth:`decays`, so that the product is accurate where those factors underflow.

    A formula has no f. Each ``direction`` that follows it is no factor of its own, but differentiates the formula
    along the tangents in its ``x``, ``y`` and ``metric``, any of which may be absent.
    """

    argument: Literal["distance", "cross", "dot", "matrix", "formula", "direction", "shift"]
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

    def is_linear(self, through_origin: bool = False) -> bool:
        """Whether f(q) is a multiple of ``x_i . y_j`` plus a constant, or ``x_i . y_j`` itself."""
        return self.argument == "dot" and (self.profile == IDENTITY if through_origin else is_affine(self.profile))

    def decays(self) -> bool:
        """Whether f has a tail that a shift can scale. That of the indicator, and of its derivatives, stands for 0."""
        if self.argument != "distance" or self.x_offset is not None:
            return False
        profile = decode(self.profile)
        if profile.family == "power":
            return profile.power < 0 < profile.offset
        return self.metric is not None or profile.rates != decode(INDICATOR).rates

    def is_symmetric(self) -> bool:
        if self.argument == "formula" and self.profile[0] != SYMMETRIC:
            return False
        return _same(self.x, self.y) and _same(self.u, self.v) and _same(self.x_offset, self.y_offset)

    def transposed(self) -> "Factor":
        argument, profile, x, y, metric, u, v, x_offset, y_offset = self
        if argument == "formula":
            profile = _REVERSED[profile[0]] + profile[1:]
        return Factor(argument, profile, y, x, metric, v, u, y_offset, x_offset)


def _same(first: Operand, second: Operand) -> bool:
    return first == second if isinstance(first, int) else first is second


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

    def map(self, change: Callable[[Operand], Operand]) -> "Term":
        factors = tuple([factor.map(change) for factor in self.factors])
        return Term(factors, None if self.gain is None else change(self.gain), *self[2:])

    def times(self, *factors: Factor) -> "Term":
        return Term(self.factors + factors, *self[1:])

    def transposed(self) -> "Term":
        factors = tuple([factor.transposed() for factor in self.factors])
        return self._replace(factors=factors, pairs=_MIRRORED[self.pairs])

    def is_symmetric(self) -> bool:
        """Whether one triangle determines the other."""
        return self.pairs in ("all", "distinct") and all(factor.is_symmetric() for factor in self.factors)

    def is_linear(self) -> bool:
        """Whether it is a product of linear kernels on all pairs, or on the distinct ones, and so of low rank."""
        return self.pairs in ("all", "distinct") and all(factor.is_linear() for factor in self.factors)

    def scale(self, n: int, m: int) -> float:
        return self.coefficient if self.mean is None else self.coefficient / (n * (m - self.mean))


Terms: TypeAlias = tuple[Term, ...]


def points_of(terms: Terms) -> list[Operand]:
    """The left operands that decide the dtype of results."""
    return [factor.x for term in terms for factor in term.factors if factor.argument != "shift"]


def pack(terms: Sequence[Term], others: Sequence[Tensor] = ()) -> tuple[tuple[Any, ...], list[Tensor], tuple[int, ...]]:
    """Terms of tensors as nested plain tuples of slots, the operands, and the slots of any other tensors.

    One tensor gets one slot, which is how backends see symmetry. Written flat, as it is on every call's path.
    """
    identify = _position_finder() if torch.compiler.is_compiling() else id  # Dynamo cannot take a tensor's id
    slots: dict[int, int] = {}
    operands: list[Tensor] = []

    def slot(tensor: Tensor) -> int:
        position = slots.setdefault(identify(tensor), len(operands))
        if position == len(operands):
            operands.append(tensor)
        return position

    rows = []
    for factors, gain, coefficient, pairs, mean in terms:
        packed: list[tuple[Any, ...]] = []
        for argument, profile, x, y, metric, u, v, x_offset, y_offset in factors:
            if x is not None and y is not None and u is None and x_offset is None:  # nearly every factor
                packed.append(
                    (
                        argument,
                        profile,
                        slot(x),
                        slot(y),
                        None if metric is None else slot(metric),
                        None,
                        None,
                        None,
                        None,
                    )
                )
            else:
                given = (x, y, metric, u, v, x_offset, y_offset)
                packed.append((argument, profile, *[None if tensor is None else slot(tensor) for tensor in given]))
        rows.append((tuple(packed), None if gain is None else slot(gain), coefficient, pairs, mean))
    return tuple(rows), operands, tuple([slot(tensor) for tensor in others]) if others else ()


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
    rows, operands, _ = pack(terms)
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
        self.has_linear_terms = any(term.is_linear() for term in terms)
        sides = {getattr(factor, role) for factor in factors for role in X_SIDE + Y_SIDE}
        self.shift_slots = {slot for factor in factors if factor.argument == "shift" for slot in (factor.x, factor.y)}
        self.data_slots = sorted(sides - {None} - self.shift_slots)  # all but metrics, gains and shifts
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
