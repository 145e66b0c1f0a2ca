"""Products of linear kernels have low rank, so their sums come from moments: ``n d e`` operations for ``n m (d + e)``.

Each factor is ``A B'``. With X and Y the sides of the widest, and U and V the row-wise tensor products of the others,
the sum of all entries is ``<X'U, Y'V>``. A lone linear kernel is summed in float64, so points far from the origin keep
their digits.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._autograd import without_autocast
from torchkme._backends import profiles
from torchkme._backends.terms import Factor, Plan, Term, encode, plan_of, term_shape
from torchkme._backends.tiled import TiledBackend
from torchkme._inputs import widest_dtype

_FIXED_COST = 2**22  # the multiply-adds that a sweep does while the calls here start


class _Side(NamedTuple):
    """A or B, and for each operand in it: the slot, and its gradient given that in the matrix."""

    matrix: Tensor
    pullbacks: list[tuple[int, Callable[[Tensor], Tensor]]]


class MomentBackend(TiledBackend):
    """Takes the terms for which moments are cheaper, and leaves the others to ``sweeps``."""

    def __init__(self, sweeps: TiledBackend) -> None:
        self.sweeps = sweeps

    def dense(self, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return self.sweeps.dense(plan, operands, dtype)

    @without_autocast
    def product(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> Tensor:
        terms, rest = _divided(plan, tuple([_is_cheaper(term, operands, vectors.shape[-1]) for term in plan.terms]))
        parts = [_product(term, operands, vectors, _precision(term, operands, dtype)) for term in terms]
        if rest:
            parts.append(self.sweeps.product(rest, operands, vectors, dtype))
        return reduce(torch.add, parts).to(dtype).contiguous()

    @without_autocast
    def form(self, plan: Plan, operands: Sequence[Tensor], wanted: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        terms, rest = _divided(plan, tuple([_is_cheaper(term, operands, 1) for term in plan.terms]))
        if not terms:
            return self.sweeps.form(plan, operands, wanted, dtype)
        sums: dict[int | None, list[Tensor]] = {slot: [] for slot in (None, *wanted)}
        for term in terms:
            _add_form(sums, term, operands, _precision(term, operands, dtype))
        if rest:
            for parts, result in zip(sums.values(), self.sweeps.form(rest, operands, wanted, dtype), strict=True):
                parts.append(result)
        for slot in wanted:
            sums[slot] = sums[slot] or [torch.zeros_like(operands[slot])]
        value, *gradients = [reduce(torch.add, parts).to(dtype).contiguous() for parts in sums.values()]
        return [value.add_(value * 0), *gradients]  # an infinite point gives NaN, as in a sweep


def _is_cheaper(term: Term, operands: Sequence[Tensor], columns: int) -> bool:
    if not term.is_linear():
        return False
    (n, m), widths = term_shape(term, operands), [_width(factor, operands) for factor in term.factors]
    if min(n, m) == 0 or (term.pairs == "distinct" and n != m):
        return False
    others = math.prod(widths) // max(widths) * columns
    return _is_lone(term, operands) or others * max(widths) * (n + m) + _FIXED_COST <= n * m * (sum(widths) + columns)


def _width(factor: Factor, operands: Sequence[Tensor]) -> int:
    return operands[factor.x].shape[-1] + 2 * (factor.x_offset is not None)


def _precision(term: Term, operands: Sequence[Tensor], dtype: torch.dtype) -> torch.dtype:
    return widest_dtype(operands[0].device) if _is_lone(term, operands) else dtype


def _is_lone(term: Term, operands: Sequence[Tensor]) -> bool:
    """Whether it is one linear kernel, with no more than a weight for each row and column."""
    return sum(operands[factor.x].shape[-1] > 1 for factor in term.factors) <= 1


@lru_cache(maxsize=1024)
def _divided(plan: Plan, by_moments: tuple[bool, ...]) -> tuple[list[Term], Plan | None]:
    taken, rest = [
        [t for t, flag in zip(plan.terms, by_moments, strict=True) if flag is side] for side in (True, False)
    ]
    return taken, plan_of(encode(rest)) if rest else None


def _sides(factor: Factor, operands: Sequence[Tensor], dtype: torch.dtype) -> tuple[_Side, _Side]:
    x = operands[factor.x].to(dtype)
    y = x if factor.y == factor.x else operands[factor.y].to(dtype)
    if factor.is_linear(through_origin=True) and factor.x_offset is None:
        return _Side(x, [(factor.x, lambda g: g)]), _Side(y, [(factor.y, lambda g: g)])
    # slope x.y + level - a - b = [slope (x - c), own_x - a, 1] . [y - c, 1, own_y - b]. About a centre c among the
    # points, what the offsets cancel does so in each row, before the products magnify it.
    profile, centre = profiles.decode(factor.profile), x[..., :1, :]
    slope, level = sum(profile.derivative().weights), sum(profile.weights) * profile.offset**profile.power
    own_x, own_y = [((side - centre / 2) * centre).sum(-1, keepdim=True) * slope + level / 2 for side in (x, y)]
    left = [(factor.x, lambda g: (g[..., :-2] + g[..., -2:-1] * centre) * slope)]
    right = [(factor.y, lambda g: g[..., :-2] + g[..., -1:] * centre * slope)]
    if factor.x_offset is not None:
        own_x, own_y = own_x - operands[factor.x_offset].to(dtype), own_y - operands[factor.y_offset].to(dtype)
        left.append((factor.x_offset, lambda g: -g[..., -2:-1]))
        right.append((factor.y_offset, lambda g: -g[..., -1:]))
    return (
        _Side(torch.cat([(x - centre) * slope, own_x, torch.ones_like(own_x)], -1), left),
        _Side(torch.cat([y - centre, torch.ones_like(own_y), own_y], -1), right),
    )


def _tensor_product(matrices: Sequence[Tensor], like: Tensor) -> Tensor:
    """Row by row, with the columns of the first matrix outermost."""
    if not matrices:
        return torch.ones_like(like[..., :1])
    return reduce(lambda first, second: (first[..., :, None] * second[..., None, :]).flatten(-2), matrices)


def _multiplier(term: Term, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor | float:
    scale = term.scale(*term_shape(term, operands))
    return scale if term.gain is None else scale * operands[term.gain].to(dtype)[..., None, None]


def _product(term: Term, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> Tensor:
    sides, vectors = [_sides(factor, operands, dtype) for factor in term.factors], vectors.to(dtype)
    left, right = [_tensor_product([pair[side].matrix for pair in sides], vectors) for side in (0, 1)]
    result = left @ (right.mT @ vectors)
    if term.pairs == "distinct":
        result -= (left * right).sum(-1, keepdim=True) * vectors
    return result.mul_(_multiplier(term, operands, dtype))


def _add_form(sums: dict[int | None, list[Tensor]], term: Term, operands: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Appends the term's value under None, and its gradients under their slots."""
    factors = sorted([_sides(factor, operands, dtype) for factor in term.factors], key=lambda f: -f[0].matrix.shape[-1])
    sides = [[pair[side].matrix for pair in factors] for side in (0, 1)]
    is_symmetric, is_distinct = term.is_symmetric(), term.pairs == "distinct"
    is_twin = all(left is right for left, right in zip(*sides, strict=True))
    narrow = [_tensor_product(matrices[1:], matrices[0]) for matrices in sides[: 2 - is_twin]]
    moments = [matrices[0].mT @ others for matrices, others in zip(sides, narrow, strict=False)]
    total = (moments[0] * moments[-1]).sum((-2, -1), keepdim=True)
    diagonals = [(left * right).sum(-1, keepdim=True) for left, right in zip(*sides, strict=True) if is_distinct]
    if is_distinct:
        total -= reduce(torch.mul, diagonals).sum(-2, keepdim=True)
    multiplier = _multiplier(term, operands, dtype)
    sums[None].append((total * multiplier)[..., 0, 0])
    if term.gain is not None and term.gain in sums:
        sums[term.gain].append(total[..., 0, 0] * term.scale(*term_shape(term, operands)))

    is_square = term.factors == term.factors[:1] * 2  # whose two factors have the same gradient
    for side in (0,) if is_symmetric else (0, 1):  # in a symmetric term, each point is on both sides
        own, weight = sides[side], multiplier * (2 if is_symmetric else 1) * (2 if is_square else 1)
        for index, pair in enumerate(factors[:1] if is_square else factors):
            if parts := [part for part in pair[side].pullbacks if part[0] in sums]:
                gradient = _side_gradient(own, index, narrow[-side], moments[side - 1] * weight)
                if is_distinct:
                    others = math.prod(diagonals[:index] + diagonals[index + 1 :], start=weight)
                    gradient -= others * sides[1 - side][index]
                for slot, pullback in parts:
                    sums[slot].append(pullback(gradient))


def _side_gradient(matrices: Sequence[Tensor], index: int, narrow: Tensor, opposite: Tensor) -> Tensor:
    """The gradient of ``<matrices[0]' narrow, opposite>`` in one of the matrices."""
    if index == 0:
        return narrow @ opposite.mT
    gradient = matrices[0] @ opposite
    if len(matrices) == 2:
        return gradient
    before, after = [_tensor_product(part, gradient) for part in (matrices[1:index], matrices[index + 1 :])]
    gradient = gradient.unflatten(-1, (before.shape[-1], matrices[index].shape[-1], after.shape[-1]))
    return (gradient * before[..., :, None, None] * after[..., None, None, :]).sum((-3, -1))
