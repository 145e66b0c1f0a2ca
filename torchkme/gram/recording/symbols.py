"""Stand-ins for tensors, which remember how they were computed and how gradients flow back through that."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch

# A number is Python's, such as a size. A scalar has no axes, and an array may have any shape.
Kind: TypeAlias = Literal["number", "scalar", "array"]
_KINDS: tuple[Kind, ...] = ("number", "scalar", "array")

# The gradient in a step's result -> its inputs, each with its gradient
Pullback: TypeAlias = Callable[[Any], list[tuple[Any, Any]]]


class Tape:
    """The steps of one formula, in order. A step that is asked for again is not repeated."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps: dict[tuple[Any, ...], Symbol] = {}

    def step(self, code: str, *inputs: Any, kind: Kind, dtype: Any, pullback: Pullback | None = None) -> "Symbol":
        """``code`` is a Python expression with a ``{}`` for each input. Without a pullback it is a constant."""
        moving = pullback is not None and any(map(is_moving, inputs))
        symbol = Symbol(self, code, inputs, kind, dtype, pullback if moving else None)
        return self.steps.setdefault((code, *inputs), symbol)

    def gradients(self, result: "Symbol") -> dict["Symbol", Any]:
        """Reverse mode: records the steps that give the gradient of the result in each symbol."""
        gradients: dict[Symbol, Any] = {result: 1}
        for symbol in reversed(list(self.steps.values())):
            if symbol.pullback and symbol in gradients:
                for source, part in symbol.pullback(gradients[symbol]):
                    if is_moving(source):
                        gradients[source] = gradients[source] + part if source in gradients else part
        return gradients


def is_moving(value: Any) -> bool:
    return isinstance(value, Symbol) and value.pullback is not None


class Symbol:
    """Has the few methods of a tensor that formulas and ``LazyGram`` use. Its code suits NumPy and torch alike."""

    def __init__(
        self, tape: Tape, code: str, inputs: tuple[Any, ...], kind: Kind, dtype: Any, pullback: Pullback | None
    ) -> None:
        self.tape, self.code, self.inputs, self.kind, self.pullback = tape, code, inputs, kind, pullback
        self.dtype, self.device = dtype, tape.device
        self.ndim = 2 if kind == "array" else 0

    @property
    def shape(self) -> tuple["Symbol", ...]:
        return tuple(self.tape.step("{}.shape[{}]", self, axis, kind="number", dtype=None) for axis in (0, 1))

    def to(self, dtype: torch.dtype) -> "Symbol":
        return self if dtype == self.dtype else self.cast(dtype)

    def cast(self, dtype: torch.dtype) -> "Symbol":
        return self.tape.step("cast({}, {})", self, dtype, kind=self.kind, dtype=dtype, pullback=lambda g: [(self, g)])

    def new_zeros(self, *size: Any) -> "Symbol":
        dtype = torch.promote_types(self.dtype, torch.float32)
        return self.tape.step("zeros(({}, {}), {})", *size, dtype, kind="array", dtype=dtype)

    def new_ones(self, *size: Any) -> "Symbol":
        return self.new_zeros(*size) + 1

    def filled(self, value: Any) -> "Symbol":
        """A constant of this shape."""
        return self.tape.step("filled({}, {})", self, value, kind=self.kind, dtype=self.dtype)

    def detach(self) -> "Symbol":
        return self._then("{}", self.kind) if self.pullback else self

    def sum(self, dim: int | None = None, keepdim: bool = False) -> "Symbol":
        if dim is None:
            return self._then("total({})", "scalar", self.filled)
        return self._then(f"{{}}.sum(axis={dim}, keepdims={keepdim})", "array", self._spread)

    def mean(self) -> "Symbol":
        return self.sum() / self.tape.step("size({})", self, kind="number", dtype=None)

    def all(self) -> "Symbol":
        return self._then("{}.all()", "scalar")

    def eq(self, other: Any) -> "Symbol":
        return self._combine("{} == {}", [self, other])

    def masked_fill(self, mask: "Symbol", value: float) -> "Symbol":
        def rule(g: Any) -> "Symbol":
            return (g if _kind(g) != "number" else self.filled(g)).masked_fill(mask, 0)

        return self._combine("masked_fill({}, {}, {})", [self, mask, value], rule)

    def __getitem__(self, rows: slice) -> "Symbol":
        if self.pullback:
            raise TypeError("A recorded formula can slice only what it has detached.")
        return self._then(f"{{}}[{rows.start}:{rows.stop}]", self.kind)

    def __bool__(self) -> bool:
        raise TypeError("A recorded formula cannot branch on a value or a size. Use masked_fill, or pass a flag.")

    def __add__(self, other: Any) -> "Symbol":
        return self._combine("{} + {}", [self, other], _same, _same)

    def __sub__(self, other: Any) -> "Symbol":
        if other is self:
            return self._combine("{} - {}", [self, other])
        return self._combine("{} - {}", [self, other], _same, lambda g: -1 * other._gathered(g))

    def __mul__(self, other: Any) -> "Symbol":
        if isinstance(other, int) and other == 1:
            return self
        return self._combine("{} * {}", [self, other], lambda g: g * other, lambda g: g * self)

    def __truediv__(self, other: Any) -> "Symbol":
        return self._combine("{} / {}", [self, other], lambda g: g / other, lambda g: -1 * g * (self / other) / other)

    def __pow__(self, power: float) -> "Symbol":
        if power == 1:
            return self
        return self._combine("{} ** {}", [self, power], lambda g: g * power * self ** (power - 1))

    def __rsub__(self, other: float) -> "Symbol":
        return -1 * self + other

    def __rtruediv__(self, other: float) -> "Symbol":
        return other * self**-1.0

    def __le__(self, other: Any) -> "Symbol":
        return self._combine("{} <= {}", [self, other])

    def __or__(self, other: "Symbol") -> "Symbol":
        return self._combine("{} | {}", [self, other])

    def __and__(self, other: "Symbol") -> "Symbol":
        return self._combine("{} & {}", [self, other])

    __radd__, __rmul__, __ror__ = __add__, __mul__, __or__

    def _then(self, code: str, kind: Kind, rule: Callable[[Any], Any] | None = None) -> "Symbol":
        pullback = None if rule is None else lambda g: [(self, rule(g))]
        return self.tape.step(code, self, kind=kind, dtype=self.dtype, pullback=pullback)

    def _combine(self, code: str, inputs: list[Any], *rules: Callable[[Any], Any]) -> "Symbol":
        """An elementwise step, with a rule for the gradient in each of its first inputs."""
        kinds = [_kind(value) for value in inputs]
        kind: Kind = max(kinds, key=_KINDS.index)
        dtypes = [value.dtype for value in inputs if _kind(value) == kind != "number"]

        def pullback(g: Any) -> list[tuple[Any, Any]]:
            parts = [(value, rule(g)) for value, rule in zip(inputs, rules, strict=False) if is_moving(value)]
            may_broadcast = kinds.count("array") > 1
            return [(v, v._gathered(part) if may_broadcast or v.kind == "scalar" else part) for v, part in parts]

        dtype = max(dtypes, key=lambda dtype: dtype.itemsize, default=None)
        return self.tape.step(code, *inputs, kind=kind, dtype=dtype, pullback=pullback if rules else None)

    def _gathered(self, g: Any) -> Any:
        """The gradient, summed over the axes along which this symbol was broadcast."""
        if _kind(g) != "array":
            return g
        if self.kind == "scalar":
            return g.sum()
        return self.tape.step("sum_to({}, {}.shape)", g, self, kind="array", dtype=g.dtype)

    def _spread(self, g: "Symbol") -> "Symbol":
        return self.tape.step("broadcast_to({}, {}.shape)", g, self, kind="array", dtype=g.dtype)


def _kind(value: Any) -> Kind:
    return value.kind if isinstance(value, Symbol) else "number"


def _same(g: Any) -> Any:
    return g
