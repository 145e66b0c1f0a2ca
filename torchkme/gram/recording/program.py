"""Recorded steps as a plain Python function."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchkme.gram._ops import run_form, run_product, run_row_sums
from torchkme.gram.recording.symbols import Symbol, Tape

_NAMES = {"torch": torch, "inf": math.inf, "form": run_form, "product": run_product, "row_sums": run_row_sums}
_ON_DEVICE = {"as_array": lambda tensor: tensor, "as_tensor": lambda tensor: tensor, "where": torch.where}
_ON_CPU = {
    "as_array": Tensor.numpy,
    "as_tensor": lambda array: torch.from_numpy(np.asarray(array)),
    "where": lambda mask, *choices: (torch if isinstance(mask, Tensor) else np).where(mask, *choices),
}


class Program(NamedTuple):
    run: Callable[..., Sequence[Tensor]]  # (the backend's name, *operands) -> the results
    source: str


def write(tape: Tape, operands: Sequence[Symbol], results: Sequence[Symbol]) -> Program:
    """The steps that the results need, in order."""
    needed = set(results)
    for symbol in reversed(tape.steps.values()):
        if symbol in needed:
            needed.update(value for value in symbol.inputs if isinstance(value, Symbol))
    names: dict[Any, str] = {symbol: symbol.code for symbol in operands}
    lines = [f"def program(backend, {', '.join(names.values())}):"]
    for symbol in tape.steps.values():
        if symbol in needed and symbol not in names:
            names[symbol] = f"{symbol.kind}_{len(lines)}"
            inputs = [names[value] if isinstance(value, Symbol) else f"({value})" for value in symbol.inputs]
            lines.append(f"    {names[symbol]} = {symbol.code.format(*inputs)}")
    source = "\n".join([*lines, f"    return [{', '.join(names[symbol] for symbol in results)}]"])
    namespace: dict[str, Any] = _NAMES | (_ON_CPU if tape.device.type == "cpu" else _ON_DEVICE)
    exec(compile(source, "<torchkme program>", "exec"), namespace)

    def run(*arguments: Any) -> Any:
        with np.errstate(all="ignore"):  # NaN and inf pass silently, as they do in torch
            return namespace["program"](*arguments)

    return Program(run, source)
