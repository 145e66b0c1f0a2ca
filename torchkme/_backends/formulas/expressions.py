"""Expressions: one vector for each pair (i, j). A vector of width 1 broadcasts against any other."""

import json
import threading
from collections.abc import Container
from functools import cached_property
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

Side: TypeAlias = Literal["x", "y", "shared"]  # one vector for each i, for each j, or for all pairs
Value: TypeAlias = "Expression | float"


class Expression:
    """A primitive applied to its inputs. Equal expressions are one object, so shared work is done once.

    The primitives are the keys of ``evaluation.PRIMITIVES``, and the leaves :func:`variable` and :func:`constant`.
    """

    def __init__(self, operation: str, inputs: tuple["Expression", ...], settings: tuple[Any, ...]) -> None:
        self.operation, self.inputs, self.settings = operation, inputs, settings
        own = settings[:1] if operation == "variable" else ()
        self.sides: frozenset[Side] = frozenset(own).union(*[source.sides for source in inputs])

    @cached_property
    def width(self) -> int:
        """Worked out on demand, as a user's function is recorded before the points' width is known."""
        widths = [source.width for source in self.inputs]
        match self.operation:
            case "variable" | "constant":
                return int(self.settings[-1])
            case "sum" | "max":
                return 1
            case "slice" if self.span:
                return len(self.span)
            case "slice":
                raise ValueError(f"The formula's index {self.settings} is outside a vector of {widths[0]} entries.")
            case "concat":
                return sum(widths)
            case "outer":
                return widths[0] * widths[1]
            case "matvec" | "vecmat" if widths[0] % widths[1] == 0:
                return widths[0] // widths[1]
            case operation if operation not in ("matvec", "vecmat") and len({*widths, 1}) <= 2:
                return max(widths)
        raise ValueError(
            f"The formula applies {self.operation} to operands of {widths} entries, which do not fit. "
            "Check the sizes of its parameters against the number of columns of the points."
        )

    @property
    def span(self) -> range:
        """The entries that a slice keeps."""
        return range(self.inputs[0].width)[slice(*self.settings)]

    def __add__(self, other: Value) -> "Expression":
        other = as_expression(other)
        return other if self is ZERO else self if other is ZERO else apply("add", self, other)

    def __mul__(self, other: Value) -> "Expression":
        other = as_expression(other)
        return other if self is ONE else self if other is ONE else apply("multiply", self, other)

    def __neg__(self) -> "Expression":
        return apply("negate", self)

    def __sub__(self, other: Value) -> "Expression":
        return self + -other

    def __rsub__(self, other: float) -> "Expression":
        return -self + other

    def __truediv__(self, other: Value) -> "Expression":
        return self * apply("reciprocal", other)

    def __rtruediv__(self, other: float) -> "Expression":
        return apply("reciprocal", self) * other

    def __pow__(self, power: Value) -> "Expression":
        """Fractional powers of 0 are 0, and so are their derivatives: they only ever multiply a zero difference."""
        if isinstance(power, Expression) or 2 * power % 1:
            zero = apply("equal", self, 0)
            return apply("where", zero, 0, apply("exp", apply("log", self + zero) * power))
        if power % 1:
            return apply("sqrt" if power > 0 else "rsqrt", self) ** abs(2 * power)
        if power < 0:
            return (1 / self) ** -power
        if power < 2:
            return self if power else apply("equal", self, self)
        return apply("square", self ** (power // 2)) * (self if power % 2 else 1)

    def __getitem__(self, part: slice) -> "Expression":
        return apply("slice", self, settings=(part.start, part.stop))

    def sum(self) -> "Expression":
        return apply("sum", self)

    __radd__, __rmul__ = __add__, __mul__


_known: WeakValueDictionary[Any, Expression] = WeakValueDictionary()
_lock = threading.Lock()


def apply(operation: str, *values: Value, settings: tuple[Any, ...] = ()) -> Expression:
    inputs = tuple([as_expression(value) for value in values])
    key = (operation, inputs, settings)
    with _lock:
        return _known.get(key) or _known.setdefault(key, Expression(*key))


def variable(side: Side, slot: int = 0, width: int | None = None) -> Expression:
    return apply("variable", settings=(side, slot, width))


def constant(value: float, width: int = 1) -> Expression:
    return apply("constant", settings=(float(value), width))


def as_expression(value: Value) -> Expression:
    return value if isinstance(value, Expression) else constant(value)


ZERO, ONE = constant(0), constant(1)


def ordered(output: Expression, known: Container[Expression] = ()) -> list[Expression]:
    """What ``output`` is made of, each part after its inputs, down to those that are ``known``."""
    done: dict[Expression, None] = {}
    pending = [] if output in known else [output]
    while pending:
        missing = [source for source in pending[-1].inputs if source not in done and source not in known]
        if missing:
            pending.append(missing[0])
        else:
            done[pending.pop()] = None
    return list(done)


def serialise(output: Expression) -> str:
    positions = {part: position for position, part in enumerate(ordered(output))}
    steps = [(part.operation, [positions[source] for source in part.inputs], part.settings) for part in positions]
    return json.dumps(steps, separators=(",", ":"))


def replay(text: str, **variables: Expression) -> Expression:
    """The serialised expression, on other variables, given by side."""
    parts: list[Expression] = []
    for operation, positions, settings in json.loads(text):
        if operation == "variable":
            parts.append(variables[settings[0]])
        else:
            parts.append(apply(operation, *[parts[position] for position in positions], settings=tuple(settings)))
    return parts[-1]
