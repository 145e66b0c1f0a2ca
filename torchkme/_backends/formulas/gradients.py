"""Reverse-mode differentiation of expressions. A gradient is an expression again, so all orders follow."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from torchkme._backends.formulas.expressions import ONE, ZERO, Expression, apply, constant, ordered

# The derivative of each function of one input, from that input and the result.
_SLOPES: dict[str, Callable[[Expression, Expression], Expression]] = {
    "reciprocal": lambda a, result: -(result**2),
    "square": lambda a, result: 2 * a,
    "sqrt": lambda a, result: a**-0.5 / 2,
    "rsqrt": lambda a, result: -0.5 * result**3,
    "abs": lambda a, result: apply("sign", a),
    "exp": lambda a, result: result,
    "log": lambda a, result: 1 / a,
    "log1p": lambda a, result: 1 / (1 + a),
    "sin": lambda a, result: apply("cos", a),
    "cos": lambda a, result: -apply("sin", a),
    "asin": lambda a, result: (1 - a**2) ** -0.5,
    "acos": lambda a, result: -((1 - a**2) ** -0.5),
    "atan": lambda a, result: 1 / (1 + a**2),
    "tanh": lambda a, result: 1 - result**2,
}
_FLAT = ("sign", "less", "equal")
_BROADCASTING = ("add", "multiply", "maximum", "where")


def gradient(output: Expression, variable: Expression, weight: Expression = ONE) -> Expression:
    """``weight`` times the gradient of a scalar ``output``, for each pair.

    On the way, a cotangent of width 1 stands for the same number in every entry, which keeps scalar work scalar.
    """
    moving = {variable: None}
    for part in ordered(output):
        if part.operation not in _FLAT and any(source in moving for source in part.inputs):
            moving[part] = None
    cotangents = {output: weight}
    for part in reversed(moving):
        if part is variable or cotangents.get(part, ZERO) is ZERO:
            continue
        for source, share in zip(part.inputs, _pull(part, cotangents[part]), strict=True):
            if source in moving and share is not ZERO:
                if part.operation in _BROADCASTING and source.width < part.width:
                    share = share.sum() if share.width > 1 else share * part.width
                cotangents[source] = cotangents.get(source, ZERO) + share
    return _spread(cotangents.get(variable, ZERO), variable.width)


def concatenated(parts: Sequence[Expression]) -> Expression:
    return reduce(partial(apply, "concat"), parts)


def _spread(value: Expression, width: int) -> Expression:
    return value if value.width == width else value * constant(1, width)


def _pull(part: Expression, cotangent: Expression) -> Sequence[Expression]:
    """The share of each input in the cotangent of ``part``."""
    a, b, full = part.inputs[0], part.inputs[-1], _spread(cotangent, part.width)
    match part.operation:
        case "add" | "sum":
            return [cotangent] * len(part.inputs)
        case "negate":
            return [-cotangent]
        case "multiply":
            return [cotangent * b, cotangent * a]
        case "maximum":  # ties share equally, which keeps the gradients of a symmetric formula symmetric
            return [cotangent / 2 * (1 + apply("sign", gap)) for gap in (a - b, b - a)]
        case "max":
            ties = apply("equal", a, part)
            return [cotangent / ties.sum() * ties]
        case "where":
            return [ZERO, apply("where", a, cotangent, 0), apply("where", a, 0, cotangent)]
        case "slice":
            before, after = constant(0, part.span.start), constant(0, a.width - part.span.stop)
            return [concatenated([piece for piece in (before, full, after) if piece.width])]
        case "concat":
            return [full[: a.width], full[a.width :]]
        case "matvec":
            return [apply("outer", full, b), apply("vecmat", a, full)]
        case "vecmat":
            return [apply("outer", b, full), apply("matvec", a, full)]
        case "outer":
            return [apply("matvec", full, b), apply("vecmat", full, a)]
    return [cotangent * _SLOPES[part.operation](a, part)]
