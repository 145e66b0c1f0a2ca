"""User-defined kernels."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor, nn

from torchkme._backends.formulas.expressions import variable
from torchkme._backends.formulas.factors import encode_formula
from torchkme._inputs import ArrayLike, as_all_floating, as_floating, on_device
from torchkme.gram import Factor, Term
from torchkme.kernels._base import Blocks, Kernel
from torchkme.kernels._symbols import Recording, Symbol, as_parameter


class Formula(Kernel):
    """A kernel given by its formula, which KeOps compiles on first use. See ``docs/formulas.md``.

    Solves take the formula to be positive definite, and check their residuals. Losses assume nothing of it, so a
    biased statistic can come out just below 0.

    Args:
        function: ``function(x, y, **parameters)`` gives the kernel's value for two points, written as for tensors
            or KeOps LazyTensors with the features along the last axis. It is called once, here, on symbols.
        **parameters: Numbers and tensors for the function. They become attributes and join the ``state_dict``;
            an ``nn.Parameter`` is learnt. Changing their values compiles nothing.

    Shape:
        Points are (n, d). A parameter is a scalar, a vector with one entry per feature, or a (d, k) matrix for ``@``.

    Example:
        >>> kernel = Formula(lambda x, y, rate: (-rate * (x - y).abs().sum(-1)).exp(), rate=0.5)
        >>> kernel([[0.0, 0.0]], [[1.0, 1.0]]).to_dense()
        tensor([[0.3679]])
    """

    def __init__(self, function: Callable[..., Any], /, **parameters: ArrayLike | float) -> None:
        super().__init__()
        if not callable(function):
            raise TypeError(f"function must be a function of x and y, such as lambda x, y: x | y; got {function!r}.")
        recording = Recording()
        symbols = {name: recording.parameter(self._register(name, value)) for name, value in parameters.items()}
        with torch.enable_grad():  # so that values computed from learnable tensors show as such
            result = function(Symbol(variable("x"), recording), Symbol(variable("y"), recording), **symbols)
        if not isinstance(result, Symbol):
            raise TypeError(f"function must return an expression in x and y, got {result!r}.")
        # Tensors from the function's closure stay shared with it, so that updates in place reach the kernel.
        captured = {f"captured_{index}": tensor for index, tensor in enumerate(recording.tensors[len(symbols) :])}
        for name, tensor in captured.items():
            self._store(name, tensor)
        self._sizes = {name: getattr(self, name).numel() for name in (*symbols, *captured)}
        self._profile = encode_formula(result.expression)

    def blocks(self, *samples: Tensor) -> Blocks:
        points = as_all_floating(samples)
        values = [self._flat(name, points[0].device) for name in self._sizes]
        shared = torch.cat(values) if values else None
        return lambda i, j: (Term((Factor("formula", self._profile, points[i], points[j], shared),)),)

    def _register(self, name: str, value: ArrayLike | float) -> Tensor:
        if hasattr(self, name):
            raise ValueError(f"A parameter cannot be named {name!r}, which every kernel has already. Rename it.")
        tensor = as_parameter(value)
        self._store(name, tensor if tensor.requires_grad or isinstance(tensor, nn.Parameter) else tensor.clone())
        return tensor

    def _store(self, name: str, tensor: Tensor) -> None:
        if tensor.is_complex() or not tensor.numel():
            raise ValueError(f"{name} must hold real numbers, got {tensor.dtype} of shape {tuple(tensor.shape)}.")
        if isinstance(tensor, nn.Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor)

    def _flat(self, name: str, device: torch.device) -> Tensor:
        tensor = getattr(self, name)
        if tensor.numel() != self._sizes[name]:
            raise ValueError(
                f"{name} had {self._sizes[name]} entries when the formula was made, and now has shape "
                f"{tuple(tensor.shape)}. Make a new Formula."
            )
        return on_device(as_floating(tensor), device).reshape(-1)

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"expression": sha256(self._profile[1:].encode()).hexdigest()[:16]}

    def extra_repr(self) -> str:
        return ", ".join(self._sizes)
