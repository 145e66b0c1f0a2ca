"""Recorded steps as a plain Python function.

Small problems on the C++ core run in NumPy, whose operations start four times as fast as torch's.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchkme._backends import backend_for, get_backend
from torchkme.gram.recording.recorder import Reduction
from torchkme.gram.recording.symbols import Symbol, Tape

Program: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # the operands -> the results


def write(tape: Tape, operands: Sequence[Symbol], results: Sequence[Symbol], backend: str, is_small: bool) -> Program:
    """The steps that the results need, in order. Those on no result's way are dropped."""
    host: Any = get_backend(backend, tape.device)
    in_numpy = is_small and host.takes_arrays
    namespace: dict[str, Any] = (
        dict(_NUMPY, array_of=host.array_of) if in_numpy else dict(_TORCH, zeros=partial(_zeros, tape.device))
    )
    names: dict[Any, str] = {symbol: symbol.code for symbol in operands}

    def name_of(value: Any) -> str:
        if isinstance(value, Reduction) and value not in names:
            names[value] = f"{value.name}_{len(namespace)}"
            namespace[names[value]] = _bound(value, backend, tape.device, in_numpy)
        if isinstance(value, torch.dtype):
            return str(value).removeprefix("torch.")
        return names[value] if isinstance(value, Symbol | Reduction) else f"({value})"

    needed = set(results)
    for symbol in reversed(tape.steps.values()):
        if symbol in needed:
            needed.update(value for value in symbol.inputs if isinstance(value, Symbol))
    lines = [f"{', '.join(names.values())}, = map(array_of, operands)"]
    for symbol in tape.steps.values():
        if symbol in needed and symbol not in names:
            names[symbol] = f"{symbol.kind}_{len(lines)}"
            lines.append(f"{names[symbol]} = {symbol.code.format(*map(name_of, symbol.inputs))}")
    returned = [f"tensor_of_{symbol.kind}({names[symbol]})" for symbol in results]
    source = "\n    ".join(["def program(operands):", *lines, f"return [{', '.join(returned)}]"])
    exec(compile(source, "<torchkme program>", "exec"), namespace)
    # In arithmetic, NaN and inf must pass silently, as they do in torch.
    has_arithmetic = any(f" {operator} " in source for operator in ("+", "-", "*", "/", "**"))
    run: Program = namespace["program"]
    return partial(_quietly, run) if in_numpy and has_arithmetic else run


def _quietly(run: Program, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    with np.errstate(all="ignore"):
        return run(operands)


def _bound(reduction: Reduction, backend: str, device: torch.device, in_numpy: bool) -> Callable[[list[Any]], Any]:
    name, plan, dtype, wanted = reduction
    engine: Any = backend_for(plan, backend, device)
    if in_numpy and engine.takes_arrays:
        return engine.on_arrays(name, plan, dtype, wanted)

    def call(operands: list[Any]) -> Any:
        operands = list(map(_tensor_of, operands)) if in_numpy else operands
        if name == "form":
            results = engine.form(plan, operands, wanted, dtype)
            return [result.numpy() for result in results] if in_numpy else results
        if name == "product":
            result = engine.product(plan, operands[:-1], operands[-1], dtype)
        else:
            result = engine.row_sums(plan, operands, dtype)
        return result.numpy() if in_numpy else result

    return call


def _tensor_of(array: Any) -> Tensor:
    return torch.from_numpy(np.asarray(array))


def _zeros(device: torch.device, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def _filled(like: Any, value: Any) -> np.ndarray:
    result = np.empty(like.shape, like.dtype)
    result.fill(value)
    return result


def _masked_fill(values: Any, mask: Any, value: float) -> Any:
    if mask is np.False_:
        return values
    return np.where(mask, values.dtype.type(value), values)


def _sum_to(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return values if values.shape == shape else torch.from_numpy(values).sum_to_size(shape).numpy()


_NUMPY = {
    "inf": math.inf,
    "float32": np.float32,
    "float64": np.float64,
    "tensor_of_scalar": _tensor_of,
    "tensor_of_array": torch.from_numpy,
    "cast": lambda values, dtype: values.astype(dtype, copy=False),
    "zeros": np.zeros,
    "filled": _filled,
    "total": partial(np.add.reduce, axis=None),
    "size": lambda values: values.size,
    "masked_fill": _masked_fill,
    "sum_to": _sum_to,
    "broadcast_to": lambda values, shape: torch.from_numpy(values).expand(shape).numpy(),
}
_TORCH = {
    "inf": math.inf,
    "float32": torch.float32,
    "float64": torch.float64,
    "array_of": lambda tensor: tensor,
    "tensor_of_scalar": lambda tensor: tensor,
    "tensor_of_array": lambda tensor: tensor,
    "cast": Tensor.to,
    "filled": lambda like, value: torch.zeros_like(like).add_(value),
    "total": torch.sum,
    "size": torch.numel,
    "masked_fill": torch.masked_fill,
    "sum_to": Tensor.sum_to_size,
    "broadcast_to": Tensor.expand,
}
