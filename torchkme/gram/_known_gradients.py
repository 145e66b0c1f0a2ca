"""The one autograd node of a loss in eager mode."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchkme._autograd import Function, by_problem

# (operands, their known gradients) -> the same gradients, differentiable
Differentiable: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


class KnownGradients(Function):
    """A value computed together with its gradients in the wanted operands.

    Only higher derivatives call ``differentiable``. One output and a short backward pass save an eighth of a
    small loss.
    """

    @staticmethod
    def forward(
        ctx: Any, known: tuple[Callable[[], Sequence[Tensor]], Sequence[int], Differentiable], *operands: Tensor
    ) -> Tensor:
        compute, ctx.wanted, ctx.differentiable = known
        value, *gradients = compute()
        ctx.save_for_backward(*gradients, *operands)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.wanted)
        gradients = ctx.differentiable(saved[count:], saved[:count]) if torch.is_grad_enabled() else saved
        results: list[Tensor | None] = [None] * (1 + len(saved) - count)
        for slot, gradient in zip(ctx.wanted, gradients, strict=False):
            results[1 + slot] = by_problem(gradient, upstream)
        return tuple(results)
