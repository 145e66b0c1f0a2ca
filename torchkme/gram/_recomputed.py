"""Functions that keep only their arguments for their derivatives, to any order and under every transform."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchkme._autograd import Function, saved_primals
from torchkme._backends import choice, use_backend

TensorFunction: TypeAlias = Callable[..., tuple[Tensor, ...]]


def recomputed(function: TensorFunction, *tensors: Tensor) -> tuple[Tensor, ...]:
    """``function(*tensors)``, which runs again for each derivative. It must use no other tensor that has one.

    Torch's own checkpoint does not work under ``torch.func``, and keeps what a second derivative needs.
    """
    if torch.compiler.is_compiling():
        return tuple(checkpoint(function, *tensors, use_reentrant=False))
    return tuple(_Recomputed.on(tensors, function, choice.name))


def _pulled_back(function: TensorFunction, count: int, moving: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
    """The gradients in the ``moving`` ones of the first ``count`` tensors. The others are the upstream gradients."""

    def of_moving(*values: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(moving, values, strict=True))
        return function(*[given.get(slot, tensors[slot]) for slot in range(count)])

    gradients: tuple[Tensor, ...] = torch.func.vjp(of_moving, *[tensors[slot] for slot in moving])[1](tensors[count:])
    return gradients


class _Recomputed(Function):
    @staticmethod
    def forward(function: TensorFunction, backend: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        with use_backend(backend):
            return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.function, ctx.backend, *tensors = inputs
        ctx.results = [(result.shape, result.dtype) for result in output]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        moving = [slot for slot, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        pullback = partial(_pulled_back, ctx.function, len(tensors), moving)
        gradients = dict(zip(moving, _Recomputed.on([*tensors, *upstream], pullback, ctx.backend), strict=True))
        return None, None, *[gradients.get(slot) for slot in range(len(tensors))]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        # Forward mode cannot start anew inside its own rule. The transpose of the pullback is the same map.
        with saved_primals(ctx) as tensors:
            moving = [slot for slot, tangent in enumerate(tangents[2:]) if tangent is not None]
            zeros = [torch.zeros(shape, dtype=dtype, device=tensors[0].device) for shape, dtype in ctx.results]
            arguments = [*tensors, *zeros]
            pullback = partial(_pulled_back, ctx.function, len(tensors), moving)
            transpose = partial(_pulled_back, pullback, len(arguments), list(range(len(tensors), len(arguments))))
            return tuple(_Recomputed.on([*arguments, *[tangents[2 + s] for s in moving]], transpose, ctx.backend))

    @staticmethod
    def vmap(info: Any, axes: Any, function: TensorFunction, backend: str, *tensors: Tensor) -> tuple[Any, int]:
        return _Recomputed.on(tensors, torch.vmap(function, tuple(axes[2:])), backend), 0
