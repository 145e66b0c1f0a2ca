"""Stand-ins for tensors, which remember how they were computed and how gradients flow back through that."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch

# A number is Python's. A scalar or (n, 1) column came from a reduction, and on the CPU it is NumPy's, whose small
# operations cost a quarter of torch's. A tensor is torch's, and of any shape.
Kind: TypeAlias = Literal["number", "scalar", "column", "tensor"]
_KINDS: tuple[Kind, ...] = ("number", "scalar", "column", "tensor")

# The gradient in a step's result -> the gradient in each of its inputs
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
    """Has the few methods of a tensor that formulas and ``LazyGram`` use."""

    def __init__(
        self, tape: Tape, code: str, inputs: tuple[Any, ...], kind: Kind, dtype: Any, pullback: Pullback | None
    ) -> None:
        self.tape, self.code, self.inputs, self.kind, self.pullback = tape, code, inputs, kind, pullback
        self.dtype, self.device = dtype, tape.device

    @property
    def shape(self) -> tuple["Symbol", ...]:
        return tuple(self.tape.step("{}.shape[{}]", self, axis, kind="number", dtype=None) for axis in (0, 1))

    def as_tensor(self) -> "Symbol":
        return self if self.kind in ("number", "tensor") else self._then("as_tensor({})", "tensor", _same)

    def as_array(self, kind: Kind) -> "Symbol":
        return self._then("as_array({})", kind, _same)

    def to(self, dtype: torch.dtype) -> "Symbol":
        if dtype == self.dtype:
            return self
        source = self.as_tensor()
        return self.tape.step("{}.to({})", source, dtype, kind="tensor", dtype=dtype, pullback=lambda g: [(source, g)])

    def new_zeros(self, *size: Any) -> "Symbol":
        return self.tape.step("{}.new_zeros({}, {})", self.as_tensor(), *size, kind="tensor", dtype=self.dtype)

    def new_ones(self, *size: Any) -> "Symbol":
        return self.tape.step("{}.new_ones({}, {})", self.as_tensor(), *size, kind="tensor", dtype=self.dtype)

    def sum(self, dim: int | None = None, keepdim: bool = False) -> "Symbol":
        if dim is not None:
            return self.as_tensor()._then(f"{{}}.sum({dim}, keepdim={keepdim})", "tensor", self._spread)
        total = self._then("{}.sum()", "tensor" if self.kind == "tensor" else "scalar", self._spread)
        return total.as_array("scalar") if self.kind == "tensor" else total

    def mean(self) -> "Symbol":
        return self.sum() / (self.shape[0] * self.shape[1])

    def all(self) -> "Symbol":
        return self.as_tensor()._then("{}.all()", "tensor").as_array("scalar")

    def eq(self, other: Any) -> "Symbol":
        return self._combine("{} == {}", [self, other])

    def masked_fill(self, mask: "Symbol", value: float) -> "Symbol":
        return self._combine("where({1}, {2}, {0})", [self, mask, value], lambda g: self._like(g).masked_fill(mask, 0))

    def __getitem__(self, rows: slice) -> "Symbol":
        if self.pullback:
            raise TypeError("A recorded formula can slice only what it has detached.")
        return self._then(f"{{}}[{rows}]", self.kind)

    def detach(self) -> "Symbol":
        return self._then("{}", self.kind)

    def __bool__(self) -> bool:
        raise TypeError("A recorded formula cannot branch on a value or a size. Use masked_fill, or pass a flag.")

    def __add__(self, other: Any) -> "Symbol":
        return self._combine("{} + {}", [self, other], _same, _same)

    def __sub__(self, other: Any) -> "Symbol":
        return self._combine("{} - {}", [self, other], _same, lambda g: -1 * g)

    def __mul__(self, other: Any) -> "Symbol":
        if isinstance(other, int) and other == 1:
            return self
        return self._combine("{} * {}", [self, other], lambda g: g * other, lambda g: g * self)

    def __truediv__(self, other: Any) -> "Symbol":
        return self._combine("{} / {}", [self, other], lambda g: g / other, lambda g: -1 * g * (self / other) / other)

    def __pow__(self, power: float) -> "Symbol":
        return (
            self if power == 1 else self._combine("{} ** {}", [self, power], lambda g: g * power * self ** (power - 1))
        )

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

    __radd__, __rmul__ = __add__, __mul__

    def _then(self, code: str, kind: Kind, rule: Callable[[Any], Any] | None = None) -> "Symbol":
        pullback = None if rule is None else lambda g: [(self, rule(g))]
        return self.tape.step(code, self, kind=kind, dtype=self.dtype, pullback=pullback)

    def _combine(self, code: str, inputs: list[Any], *rules: Callable[[Any], Any]) -> "Symbol":
        """An elementwise step, with a rule for the gradient in each of its first inputs."""
        symbols = [value for value in inputs if isinstance(value, Symbol) and value.kind != "number"]
        kind: Kind = max([symbol.kind for symbol in symbols], key=_KINDS.index, default="number")
        dtype = max([s.dtype for s in symbols if s.kind == kind], key=lambda dtype: dtype.itemsize, default=None)
        is_broadcast = sum(symbol.kind != "scalar" for symbol in symbols) > 1

        def pullback(g: Any) -> list[tuple[Any, Any]]:
            moving = [(value, rule) for value, rule in zip(inputs, rules, strict=False) if is_moving(value)]
            return [(value, value._gathered(rule(g), is_broadcast)) for value, rule in moving]

        given = [value.as_tensor() if kind == "tensor" and isinstance(value, Symbol) else value for value in inputs]
        return self.tape.step(code, *given, kind=kind, dtype=dtype, pullback=pullback if rules else None)

    def _gathered(self, g: Any, is_broadcast: bool) -> Any:
        """The gradient, summed over the axes along which this symbol was broadcast."""
        if not isinstance(g, Symbol) or g.kind in ("number", "scalar"):
            return g
        if self.kind == "scalar":
            return g.sum()
        if is_broadcast and g.kind == "tensor":
            return self.tape.step("{}.sum_to_size({}.shape)", g, self, kind="tensor", dtype=g.dtype)
        return g

    def _spread(self, g: Any) -> "Symbol":
        """The gradient in a sum, for each entry of this symbol."""
        if self.kind == "tensor" and isinstance(g, Symbol) and g.kind != "number":
            return self.tape.step("{}.expand({}.shape)", g.as_tensor(), self, kind="tensor", dtype=g.dtype)
        return self._like(g, always=True)

    def _like(self, g: Any, always: bool = False) -> "Symbol":
        """A gradient that may be a mere number, in the form of this symbol."""
        return g if isinstance(g, Symbol) and g.kind != "number" and not always else self * 0 + g


def _same(g: Any) -> Any:
    return g
