"""The product rule on terms of slots. Every higher derivative in the library comes from it."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from torchkme._backends import profiles
from torchkme._backends.profiles import IDENTITY
from torchkme._backends.terms import Factor, Plan, Term, Terms
from torchkme.gram._algebra import offset_factor


def differentiate(
    terms: Sequence[Term], operands: Sequence[Tensor], tangents: Mapping[int, Tensor]
) -> tuple[Terms, list[Tensor]]:
    """The derivative of the terms along ``tangents`` (by slot), and the extended operands that it needs."""
    extended = list(operands)
    moving: dict[int, int] = {}

    def append(tensor: Tensor) -> int:
        extended.append(tensor)
        return len(extended) - 1

    plan = Plan(tuple(terms))
    for slot, tangent in tangents.items():
        # The tangent of a shift becomes an offset, which must not widen the result.
        moving[slot] = append(tangent.to(plan.dtype(operands)) if slot in plan.shift_slots else tangent)
    # Operands that enter as a difference move together; the one at rest gets a zero tangent.
    for factor in (factor for term in terms for factor in term.factors if factor.argument != "matrix"):
        for pair in _differences(factor):
            if any(slot in tangents for slot in pair):
                for slot in set(pair) - set(moving):
                    dtype = plan.dtype(operands) if slot in plan.shift_slots else None
                    moving[slot] = append(torch.zeros_like(operands[slot], dtype=dtype))

    derivative = []
    for term in terms:
        if term.gain in tangents:
            derivative.append(term._replace(gain=moving[term.gain]))
        for index, factor in enumerate(term.factors):
            before, after = term.factors[:index], term.factors[index + 1 :]
            for multiple, factors in _factor_tangents(factor, moving, set(tangents)):
                coefficient = multiple * term.coefficient
                derivative.append(term._replace(factors=before + factors + after, coefficient=coefficient))
    return tuple(derivative), extended


def _differences(factor: Factor) -> list[tuple[int, int]]:
    if factor.argument == "shift":
        return [(factor.x, factor.y)]
    points = [(factor.x, factor.y), (factor.u, factor.v)] if factor.argument in ("distance", "cross") else []
    return [*points, (factor.x_offset, factor.y_offset)]


def _factor_tangents(
    factor: Factor, moving: Mapping[int, int], active: set[int]
) -> Iterator[tuple[int, tuple[Factor, ...]]]:
    """d(f(q) - a - b) = f'(q) dq - da - db."""
    if factor.argument == "shift":
        if {factor.x, factor.y} & active:
            yield 1, (factor, offset_factor(moving[factor.x], moving[factor.y]))
        return
    if {factor.x_offset, factor.y_offset} & active:
        yield 1, (offset_factor(moving[factor.x_offset], moving[factor.y_offset]),)
    uncentred = factor._replace(x_offset=None, y_offset=None)
    if factor.argument in ("formula", "direction"):
        # A formula gains a direction. A direction enters linearly, so its tangent takes its place.
        direction = Factor("direction", "", *[moving[slot] if slot in active else None for slot in factor[2:5]])
        if direction.roles():
            yield 1, (uncentred, direction) if factor.argument == "formula" else (direction,)
        return
    slope = profiles.decode(factor.profile).derivative()
    if not any(slope.weights):
        return
    outer = () if factor.profile == IDENTITY else (uncentred._replace(profile=slope.encode()),)
    for multiple, inner in _argument_tangents(uncentred._replace(profile=IDENTITY), moving, active):
        yield multiple, (*outer, inner)


def _argument_tangents(q: Factor, moving: Mapping[int, int], active: set[int]) -> Iterator[tuple[int, Factor]]:
    if q.argument in ("dot", "matrix"):
        if q.x in active:
            yield 1, q._replace(x=moving[q.x])
        if q.y in active:
            yield 1, q._replace(y=moving[q.y])
        return
    cross = q if q.argument == "cross" else q._replace(argument="cross", u=q.x, v=q.y)
    if {q.x, q.y} & active:
        yield 1 if q.argument == "cross" else 2, cross._replace(x=moving[q.x], y=moving[q.y])
    if {q.u, q.v} & active:
        yield 1, cross._replace(u=moving[q.u], v=moving[q.v])
    if q.metric in active:
        yield 1, cross._replace(metric=moving[q.metric])
