"""The stand-ins for tensors on which a formula's function runs, and which record what it does."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from torchkme._backends.formulas.expressions import Expression, variable
from torchkme._inputs import ArrayLike, as_tensor
from torchkme._state import off_meta
from torchkme.kernels._vocabulary import VOCABULARY


def as_parameter(value: ArrayLike | float) -> Tensor:
    """Tensors pass through; numbers keep all their digits."""
    with off_meta():
        return as_tensor(value if isinstance(value, Tensor) else np.array(value, dtype=np.float64))


class Recording:
    """Lays the tensors that a function uses end to end in one shared variable."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.captured: dict[int, tuple[Any, Expression]] = {}  # by id; holding the value keeps its id its own

    def parameter(self, tensor: Tensor) -> "Symbol":
        start = sum([known.numel() for known in self.tensors])
        self.tensors.append(tensor)
        return Symbol(variable("shared")[start : start + tensor.numel()], self)

    def call(self, name: str, *args: Any, **kwargs: Any) -> "Symbol":
        options = {key: self.unwrap(value) for key, value in kwargs.items()}
        return Symbol(VOCABULARY[name](*map(self.unwrap, args), **options), self)

    def unwrap(self, value: Any) -> Any:
        if isinstance(value, Symbol):
            return value.expression
        if isinstance(value, list | tuple) and any(isinstance(item, Symbol) for item in value):
            return [self.unwrap(item) for item in value]
        if not isinstance(value, Tensor | np.ndarray | list):
            return value.item() if isinstance(value, np.generic) else value
        if id(value) not in self.captured:
            self.captured[id(value)] = value, self._capture(as_parameter(value))
        return self.captured[id(value)][1]

    def _capture(self, tensor: Tensor) -> Expression:
        if not tensor.is_leaf:
            raise ValueError(
                "The formula uses a tensor from outside that was computed from learnable ones. The function runs "
                "only once, so that value would go stale. Pass the learnable tensor by name and compute inside: "
                "Formula(lambda x, y, log_scale: ... log_scale.exp() ..., log_scale=log_scale)."
            )
        return self.parameter(tensor).expression


class Symbol:
    """One vector for each pair of points. It answers to the methods and torch functions of the vocabulary."""

    __array_ufunc__ = None  # so that NumPy leaves `array * symbol` to the symbol

    def __init__(self, expression: Expression, recording: Recording) -> None:
        self.expression, self.recording = expression, recording

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name not in VOCABULARY:
            raise AttributeError(_unknown(name))
        return partial(self.recording.call, name, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> "Symbol":
        name, kwargs = function.__name__.strip("_"), kwargs or {}
        if name not in VOCABULARY:
            raise AttributeError(_unknown(name))
        groups = [value if isinstance(value, list | tuple) else [value] for value in (*args, *kwargs.values())]
        symbol = next(value for group in groups for value in group if isinstance(value, Symbol))
        return symbol.recording.call(name, *args, **kwargs)

    def __bool__(self) -> NoReturn:
        raise TypeError("A formula cannot branch on its values. Use torch.where(condition, a, b).")

    def __iter__(self) -> NoReturn:
        raise TypeError("A formula cannot loop over features. Use .sum(-1), or x[..., k] for one of them.")


def _unknown(name: str) -> str:
    return f"A formula cannot use {name!r}. It can use: {', '.join(sorted(VOCABULARY))}."


def _operator(name: str, reflected: bool = False) -> Callable[..., Symbol]:
    return lambda symbol, *others: symbol.recording.call(name, *([*others, symbol] if reflected else [symbol, *others]))


for _name in ("add", "sub", "mul", "truediv", "pow", "or", "matmul"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
    setattr(Symbol, f"__r{_name}__", _operator(_name, reflected=True))
for _name in ("neg", "abs", "getitem", "eq", "ne", "lt", "gt", "le", "ge"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
