"""The one autograd node of a loss in eager mode."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkme._autograd import Function, by_problem


class Recipe(NamedTuple):
    compute: Callable[[Sequence[Tensor]], Sequence[Tensor]]  # operands -> the value, then the wanted gradients
    wanted: Sequence[int]
    # (operands, their known gradients) -> the same gradients, differentiable
    differentiable: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


class KnownGradients(Function):
    """A value computed together with its gradients in the wanted operands.

    Only higher derivatives call ``differentiable``. One output and a short backward pass save an eighth of a
    small loss.
    """

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *operands: Tensor) -> Tensor:
        ctx.recipe = recipe
        value, *gradients = recipe.compute(operands)
        ctx.save_for_backward(*gradients, *operands)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        _, wanted, differentiable = ctx.recipe
        saved, count = ctx.saved_tensors, len(wanted)
        gradients = differentiable(saved[count:], saved[:count]) if torch.is_grad_enabled() else saved
        results: list[Tensor | None] = [None] * (1 + len(saved) - count)
        for slot, gradient in zip(wanted, gradients, strict=False):
            results[1 + slot] = by_problem(gradient, upstream)
        return tuple(results)
