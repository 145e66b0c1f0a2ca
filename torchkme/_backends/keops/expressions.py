"""A whole term, built-in factors included, as one expression."""

import math
from collections.abc import Sequence
from functools import lru_cache

from torchkme._backends.formulas.expressions import ONE, ZERO, Expression, apply, variable
from torchkme._backends.formulas.factors import formula_expression, grouped, profile_of
from torchkme._backends.formulas.gradients import concatenated, gradient
from torchkme._backends.profiles import Profile
from torchkme._backends.terms import Factor, Pairs
from torchkme._backends.tiled_profiles import MATERN_CUTOFF

# Row numbers travel as two digits, each of which float32 holds exactly.
INDEX_BASE = 2**16
INDEX = {"x": variable("x", -1, 2), "y": variable("y", -1, 2)}


@lru_cache(maxsize=1024)
def value_and_gradients(
    factors: tuple[Factor, ...], pairs: Pairs, wanted: tuple[int, ...], right: Expression | None
) -> tuple[Expression, list[Expression]]:
    """For factors of variables: their product (times ``right``), followed by its gradients in the returned variables.

    Those are the variables of the ``wanted`` slots, except the ones along the columns.
    """
    groups = grouped(factors)
    arguments = [_argument(*group) for group in groups]
    shapes = [profile_of(group[0]) for group in groups]
    offsets = [ZERO if first.x_offset is None else first.x_offset + first.y_offset for first, *_ in groups]
    values = [_profile(shape, q) for shape, q in zip(shapes, arguments, strict=True)]
    values = [value if offset is ZERO else value - offset for value, offset in zip(values, offsets, strict=True)]

    def derivative(moving: Expression) -> Expression:
        # The chain rule passes through each profile's own derivative, which stays exact where points coincide.
        total = ZERO
        for index, (shape, q, offset) in enumerate(zip(shapes, arguments, offsets, strict=True)):
            others = _product(values[:index] + values[index + 1 :])
            total += gradient(q, moving, others * _profile(shape.derivative(), q)) + gradient(offset, moving, -others)
        return total

    variables = dict.fromkeys([part for factor in factors for _, part in factor.roles()])
    moving = [part for part in variables if part.settings[0] != "y" and part.settings[1] in wanted]
    output = concatenated(
        [_masked(_product(values), pairs) * (right or ONE), *[_masked(derivative(part), pairs) for part in moving]]
    )
    return output, moving


def _product(values: Sequence[Expression]) -> Expression:
    return math.prod(values, start=ONE)


def _argument(factor: Factor, *directions: Factor) -> Expression:
    if factor.argument == "formula":
        return formula_expression(factor, *directions)
    x, y, metric = factor.x, factor.y, factor.metric or ONE
    if factor.argument == "dot":
        return (x * y).sum()
    products = (x - y) ** 2 if factor.argument == "distance" else (x - y) * (factor.u - factor.v)
    return products.sum() * metric if metric.width == 1 else (products * metric).sum()


def _profile(profile: Profile, q: Expression) -> Expression:
    shape = {"exp": _exp, "power": _power, "matern": _matern}[profile.family]
    components = zip(profile.weights, profile.rates, strict=True)
    return sum([weight * shape(profile, q, rate) for weight, rate in components if weight], ZERO)


def _exp(profile: Profile, q: Expression, rate: float) -> Expression:
    return apply("exp", q * -rate)


def _power(profile: Profile, q: Expression, rate: float) -> Expression:
    if profile.power < 0 and profile.offset == 1:  # a large power would magnify the rounding of 1 + z
        return apply("exp", apply("log1p", q * rate) * profile.power)
    return (q * rate + profile.offset) ** profile.power if profile.power else ONE


def _matern(profile: Profile, q: Expression, rate: float) -> Expression:
    (*lower, leading), pole = profile.matern_form()
    u = q**0.5 * math.sqrt(rate)
    capped = apply("where", apply("less", MATERN_CUTOFF, u), MATERN_CUTOFF, u)
    polynomial = ONE * leading
    for coefficient in reversed(lower):
        polynomial = polynomial * capped + coefficient
    return polynomial * apply("exp", -u) * ((q**-0.5 * rate**-0.5) ** pole if pole else ONE)


def _masked(value: Expression, pairs: Pairs) -> Expression:
    if pairs == "all":
        return value
    digits = INDEX["y"] - INDEX["x"]
    ahead = digits[:1] * INDEX_BASE + digits[1:]  # j - i, whose sign survives rounding
    kept = {"distinct": apply("abs", ahead), "upper": ahead, "lower": -ahead}[pairs]
    return apply("where", apply("less", 0, kept), value, 0)
