"""Expressions written out feature by feature, as a graph of the C++ core's scalar operations."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from torchkme._backends.formulas.expressions import Expression, Side, ordered

_ODD, _EVEN = ("sign", "reciprocal", "sin", "atan", "tanh"), ("abs", "cos")


class Node:
    """An operation, or with no inputs a ``constant`` or one column of a ``variable``. Equal nodes are one object."""

    def __init__(self, operation: str, inputs: tuple["Node", ...], settings: Any, sides: frozenset[Side]) -> None:
        self.operation, self.inputs, self.settings, self.sides = operation, inputs, settings, sides

    @property
    def is_pairwise(self) -> bool:
        return len(self.sides) == 2


class Scalar(NamedTuple):
    """A sign rides along until some operation absorbs it, so that ``x - y`` and ``y - x`` are computed once."""

    node: Node
    is_negated: bool = False

    def __neg__(self) -> "Scalar":
        return Scalar(self.node, not self.is_negated)


class Graph:
    def __init__(self, weight: Expression) -> None:
        """``weight`` stands for the weight of each pair in a gradient."""
        self.nodes: dict[Any, Node] = {}
        self.weight = self.node("weight", sides=("x", "y"))
        self.entries: dict[Expression, list[Scalar]] = {weight: [Scalar(self.weight)]}
        self.zero, self.one = self.constant(0), self.constant(1)

    def node(self, operation: str, *inputs: Node, settings: Any = None, sides: Sequence[Side] = ()) -> Node:
        key = operation, inputs, settings
        if key not in self.nodes:
            self.nodes[key] = Node(*key, frozenset(sides).union(*[source.sides for source in inputs]))
        return self.nodes[key]

    def constant(self, value: float) -> Scalar:
        return Scalar(self.node("constant", settings=float(value)))

    def of(self, output: Expression) -> list[Scalar]:
        for part in ordered(output, self.entries):
            self.entries[part] = self._entries(part, [self.entries[source] for source in part.inputs])
        return self.entries[output]

    def _entries(self, part: Expression, inputs: list[list[Scalar]]) -> list[Scalar]:
        match part.operation, inputs:
            case "variable", _:
                sides = list(part.sides - {"shared"})
                return [Scalar(self.node("variable", settings=(part, k), sides=sides)) for k in range(part.width)]
            case "constant", _:
                return [self.constant(part.settings[0])] * part.width
            case "sum" | "max", [a]:
                return [reduce(lambda u, v: self.apply("add" if part.operation == "sum" else "maximum", u, v), a)]
            case "slice", [a]:
                return a[slice(*part.settings)]
            case "concat", [a, b]:
                return a + b
            case "outer", [a, b]:
                return [self.apply("multiply", u, v) for u in a for v in b]
            case "matvec", [a, b]:
                return [self._dot(a[start : start + len(b)], b) for start in range(0, len(a), len(b))]
            case "vecmat", [a, b]:
                return [self._dot(a[column :: part.width], b) for column in range(part.width)]
        return [self.apply(part.operation, *[own[k % len(own)] for own in inputs]) for k in range(part.width)]

    def _dot(self, left: Sequence[Scalar], right: Sequence[Scalar]) -> Scalar:
        products = [self.apply("multiply", u, v) for u, v in zip(left, right, strict=True)]
        return reduce(lambda u, v: self.apply("add", u, v), products)

    def apply(self, operation: str, *inputs: Scalar) -> Scalar:
        a, b, apply = inputs[0], inputs[-1], self.apply
        match operation:
            case "negate":
                return -a
            case "square":
                return apply("multiply", a, a)
            case "add" if self.zero.node in (a.node, b.node):
                return b if a.node is self.zero.node else a
            case "add":
                a, b = self._with_y_second(a, b)
                return Scalar(
                    self.node("add" if a.is_negated == b.is_negated else "subtract", a.node, b.node), a.is_negated
                )
            case "multiply":
                a, b = self._with_y_second(a, b)
                node = a.node if b.node is self.one.node else b.node if a.node is self.one.node else None
                return Scalar(node or self.node("multiply", a.node, b.node), a.is_negated != b.is_negated)
            case "asin":
                cosine = apply("sqrt", apply("multiply", apply("add", self.one, -a), apply("add", self.one, a)))
                return apply("atan", apply("multiply", a, apply("reciprocal", cosine)))
            case "acos":
                return apply("add", self.constant(math.pi / 2), -apply("asin", a))
        if operation in _ODD + _EVEN:
            return Scalar(self.node(operation, a.node), a.is_negated and operation in _ODD)
        return Scalar(self.node(operation, *map(self.signed, inputs)))

    def signed(self, scalar: Scalar) -> Node:
        return self.node("negate", scalar.node) if scalar.is_negated else scalar.node

    @staticmethod
    def _with_y_second(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
        return (b, a) if a.node.sides == {"y"} != b.node.sides else (a, b)
