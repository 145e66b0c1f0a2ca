"""Between expressions and the ``formula`` and ``direction`` factors of terms."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from torchkme._backends import profiles
from torchkme._backends.formulas.expressions import ZERO, Expression, Side, replay, serialise, variable
from torchkme._backends.formulas.gradients import gradient
from torchkme._backends.formulas.symmetry import provably_equal
from torchkme._backends.terms import BACKWARD, FORWARD, SYMMETRIC, X_SIDE, Y_SIDE, Factor


def encode_formula(output: Expression) -> str:
    """The profile of a ``formula`` factor, for an expression in one variable of each side."""
    text = serialise(output)
    mirrored = replay(text, x=variable("y"), y=variable("x"), shared=variable("shared"))
    return (SYMMETRIC if provably_equal(output, mirrored) else FORWARD) + text


def grouped(factors: Sequence[Factor]) -> list[tuple[Factor, ...]]:
    """Each factor, with the directions that follow it."""
    groups: list[tuple[Factor, ...]] = []
    for factor in factors:
        groups.append((*groups.pop(), factor) if factor.argument == "direction" else (factor,))
    return groups


def profile_of(factor: Factor) -> profiles.Profile:
    return profiles.decode(profiles.IDENTITY if factor.argument == "formula" else factor.profile)


def side_of(role: str) -> Side:
    return "x" if role in X_SIDE else "y" if role in Y_SIDE else "shared"


def with_variables(factors: Sequence[Factor], operands: Sequence[Tensor], batch_axes: int) -> tuple[Factor, ...]:
    return as_variables(factors, [operand.shape[batch_axes:][-1:].numel() for operand in operands])


def as_variables(factors: Sequence[Factor], widths: Sequence[int]) -> tuple[Factor, ...]:
    """Factors of slots as factors of variables, which know their side, slot and width."""

    def at(role: str, slot: int) -> Any:
        return variable(side_of(role), slot, widths[slot])

    return tuple([factor._replace(**{role: at(role, slot) for role, slot in factor.roles()}) for factor in factors])


@lru_cache(maxsize=1024)
def formula_expression(formula: Factor, *directions: Factor) -> Expression:
    """The value of a formula, or its derivative along the directions, for factors of variables."""
    x, y = (formula.y, formula.x) if formula.profile[0] == BACKWARD else (formula.x, formula.y)
    output = replay(formula.profile[1:], x=x, y=y, shared=formula.metric)
    if output.width != 1:
        raise ValueError(
            f"A formula must give one number for each pair of points, but gives {output.width}. "
            "Sum over the features with .sum(-1)."
        )
    for direction in directions:
        slopes = [(gradient(output, getattr(formula, role)) * tangent).sum() for role, tangent in direction.roles()]
        output = sum(slopes, ZERO)
    return output
