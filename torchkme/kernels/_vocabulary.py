"""What a formula may call, under the names of both torch and KeOps, in terms of the backends' primitives."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchkme._backends.formulas.evaluation import FUNCTIONS
from torchkme._backends.formulas.expressions import Expression, Value, apply, as_expression
from torchkme._backends.formulas.gradients import concatenated

_where, _less, _equal = partial(apply, "where"), partial(apply, "less"), partial(apply, "equal")


def _over_features(reduce: Callable[[Any], Expression]) -> Callable[..., Expression]:
    def call(values: Any, dim: int = -1, keepdim: bool = False, *, axis: int = -1) -> Expression:
        if not {dim, axis} <= {-1, 2}:
            raise ValueError(
                f"A formula works along the features only, which are dim=-1; got {dim if axis == -1 else axis}."
            )
        return reduce(values)

    return call


def _norm(values: Expression, p: float = 2, dim: int = -1, keepdim: bool = False) -> Expression:
    def reduce(a: Expression) -> Expression:
        if p == math.inf:
            return apply("max", apply("abs", a))
        return (a**2).sum() ** 0.5 if p in (2, -1) else (apply("abs", a) ** p).sum() ** (1 / p)  # KeOps: norm(-1)

    return _over_features(reduce)(values, dim)


def _clamp(values: Expression, min: "Value | None" = None, max: "Value | None" = None) -> Expression:
    values = values if min is None else _where(_less(values, min), min, values)
    return values if max is None else _where(_less(max, values), max, values)


def _sinxdivx(a: Expression) -> Expression:
    size = apply("abs", a)
    small = _less(size, 0.01)  # the quotient's derivatives cancel there, and the series is exact in float64
    series = 1 - a**2 / 6 * (1 - a**2 / 20 * (1 - a**2 / 42))
    return _where(small, series, apply("sin", size) / (size + small))


def _softplus(a: Expression) -> Expression:
    positive = _less(0, a)
    return _where(positive, a, 0) + apply("log1p", apply("exp", _where(positive, -a, a)))


def _index(values: Expression, index: Any) -> Expression:
    *leading, last = index if isinstance(index, tuple) else (index,)
    if leading in ([], [...], [slice(None)] * 2):
        if last is None:  # after a sum, where torch would have dropped the axis
            return values
        if isinstance(last, int):
            return values[last : last + 1 or None]
        if isinstance(last, slice) and last.step in (None, 1):
            return values[last]
    raise ValueError(f"A formula takes one feature, x[..., k], or a run of them, x[..., a:b]; got the index {index}.")


def _weighted_square(a: Expression, weights: Value) -> Expression:
    return (a**2 * weights).sum()


_ALIASES: dict[Sequence[str], Callable[..., Expression]] = {
    ("add",): operator.add,
    ("sub", "subtract"): operator.sub,
    ("mul", "multiply"): operator.mul,
    ("div", "divide", "truediv"): operator.truediv,
    ("pow", "power"): lambda a, power: as_expression(a) ** power,
    ("neg", "negative"): operator.neg,
    ("or", "dot"): lambda a, b: (a * b).sum(),
    ("matmul", "vecmatmult"): lambda vector, matrix: apply("vecmat", matrix, vector),
    ("matvecmult",): partial(apply, "matvec"),
    ("tensorprod",): partial(apply, "outer"),
    ("getitem", "elem"): _index,
    ("extract",): lambda a, start, count: a[start : start + count],
    ("cat", "concatenate"): _over_features(concatenated),
    ("concat",): partial(apply, "concat"),
    ("sum",): _over_features(Expression.sum),
    ("mean",): _over_features(lambda a: a.sum() / (a**0).sum()),
    ("max", "amax"): _over_features(partial(apply, "max")),
    ("min", "amin"): _over_features(lambda a: -apply("max", -a)),
    ("norm", "norm2"): _norm,
    ("normalize",): lambda a: a * (a**2).sum() ** -0.5,
    ("sqnorm2",): lambda a: (a**2).sum(),
    ("sqdist",): lambda a, b: ((a - b) ** 2).sum(),
    ("weightedsqnorm",): _weighted_square,
    ("weightedsqdist",): lambda a, b, weights: _weighted_square(a - b, weights),
    ("sigmoid",): lambda a: apply("exp", -_softplus(-a)),
    ("softplus",): _softplus,
    ("sinxdivx",): _sinxdivx,
    ("sinc",): lambda a: _sinxdivx(math.pi * a),
    ("relu",): lambda a: _where(_less(a, 0) + _equal(a, 0), 0, a),
    ("step",): lambda a: 1 - _less(a, 0),
    ("clamp", "clip"): _clamp,
    ("clamp_min",): _clamp,
    ("clamp_max",): lambda a, limit: _clamp(a, max=limit),
    ("maximum",): partial(apply, "maximum"),
    ("minimum",): lambda a, b: -apply("maximum", -a, -b),
    ("where",): _where,
    ("ifelse",): lambda test, a, b: _where(_less(test, 0), b, a),
    ("eq",): _equal,
    ("ne",): lambda a, b: 1 - _equal(a, b),
    ("lt",): _less,
    ("gt",): lambda a, b: _less(b, a),
    ("le",): lambda a, b: _less(a, b) + _equal(a, b),
    ("ge",): lambda a, b: _less(b, a) + _equal(a, b),
}

VOCABULARY: dict[str, Callable[..., Expression]] = {
    **{name: partial(apply, name) for name in (*FUNCTIONS, "reciprocal", "rsqrt", "log1p", "tanh")},
    **{name: function for names, function in _ALIASES.items() for name in names},
}
