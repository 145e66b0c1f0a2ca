"""Proves that two expressions are equal, by the order of operands and the parity of functions alone."""

import math

from torchkme._backends.formulas.expressions import Expression, apply, ordered

_EVEN = ("square", "abs", "cos")
# These change sign with each of their inputs.
_ODD = ("multiply", "reciprocal", "sign", "sin", "asin", "atan", "tanh", "sum", "slice", "matvec", "vecmat", "outer")
_COMMUTATIVE = ("multiply", "maximum", "equal")

_Signed = tuple[int, Expression]


def provably_equal(first: Expression, second: Expression) -> bool:
    """Never true for expressions that differ, though it may miss an identity that takes more algebra."""
    forms: dict[Expression, _Signed] = {}
    for part in ordered(apply("concat", first, second)):
        forms[part] = _normal_form(part, [forms[source] for source in part.inputs])
    return forms[first] == forms[second]


def _normal_form(part: Expression, inputs: list[_Signed]) -> _Signed:
    """A sign, and an expression that serves as a key only: its sums and products take any number of inputs."""
    operation, sign = part.operation, 1
    if operation == "negate":
        return -inputs[0][0], inputs[0][1]
    if operation == "add":
        terms = sorted([term for source in inputs for term in _terms(*source)], key=lambda term: id(term[1]))
        sign = terms[0][0]
        return sign, apply("add", *[key for _, key in terms], settings=tuple([sign * own for own, _ in terms]))
    if operation in _EVEN + _ODD:
        keys = [key for _, key in inputs]
        sign = math.prod([own for own, _ in inputs]) if operation in _ODD else 1
    else:
        keys = [key if own > 0 else -key for own, key in inputs]
    if operation == "multiply":
        keys = [factor for key in keys for factor in (key.inputs if key.operation == "multiply" else [key])]
    return sign, apply(
        operation, *(sorted(keys, key=id) if operation in _COMMUTATIVE else keys), settings=part.settings
    )


def _terms(sign: int, key: Expression) -> list[_Signed]:
    if key.operation != "add":
        return [(sign, key)]
    return [(sign * own, term) for own, term in zip(key.settings, key.inputs, strict=True)]
