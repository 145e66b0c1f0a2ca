"""Statistics made of several reductions, as one node of autograd.

Differentiating the reductions one by one repeats sweeps and costs a node each. A statistic that knows its own
first derivative offers it as a *shortcut*. Its plain *formula* still serves all else: higher derivatives,
``torch.func`` and compilers.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchkme._autograd import is_plain, is_transformed
from torchkme._backends import choice, use_backend
from torchkme._backends.terms import Terms, encode, pack, plan_of, to_tensors
from torchkme.gram._ops import run_form

# (*matrices) -> value
Formula: TypeAlias = Callable[..., Tensor]
# (wanted operands, *matrices) -> the value, then its gradient in each wanted operand
Shortcut: TypeAlias = Callable[..., Sequence[Tensor]]


def with_shortcut(formula: Formula, shortcut: Shortcut, *matrices: Terms) -> Tensor:
    """``formula(*matrices)``. Both functions may reach tensors that need gradients only through the matrices."""
    if is_transformed():
        return formula(*matrices)
    rows, operands = pack([term for matrix in matrices for term in matrix])
    if not is_plain(operands):
        return formula(*matrices)
    if not torch.is_grad_enabled():
        return shortcut([], *matrices)[0]
    value: Tensor = _FirstOrder.apply(formula, shortcut, matrices, rows, *operands)
    return value


def value_and_gradients(terms: Terms, wanted: Sequence[Tensor], nonnegative: bool = False) -> list[Tensor]:
    """For shortcuts: the form of the terms, then its gradient in each wanted operand, from one sweep."""
    rows, operands = pack(terms)
    slots = {id(operand): slot for slot, operand in enumerate(operands)}
    for tensor in wanted:
        if slots.setdefault(id(tensor), len(operands)) == len(operands):
            operands.append(tensor)
    return run_form(encode(rows), choice.name, [slots[id(tensor)] for tensor in wanted], nonnegative, operands)


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, formula: Formula, shortcut: Shortcut, matrices: Sequence[Terms], rows: Any, *operands: Tensor
    ) -> Tensor:
        ctx.wanted = [slot for slot, needed in enumerate(ctx.needs_input_grad[4:]) if needed]
        value, *gradients = shortcut([operands[slot] for slot in ctx.wanted], *matrices)
        ctx.formula, ctx.rows, ctx.backend = formula, rows, choice.name
        ctx.lengths, ctx.count = [len(matrix) for matrix in matrices], len(operands)
        ctx.save_for_backward(*operands, *gradients)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            gradients = _differentiable_gradients(ctx, saved[: ctx.count], upstream)
        else:
            gradients = [gradient * upstream for gradient in saved[ctx.count :]]
        by_slot = dict(zip(ctx.wanted, gradients, strict=True))
        return None, None, None, None, *[by_slot.get(slot) for slot in range(ctx.count)]


def _differentiable_gradients(ctx: Any, operands: Sequence[Tensor], upstream: Tensor) -> Sequence[Tensor]:
    # One operand may descend from another. Fresh aliases keep autograd from following that path here too.
    aliases = [operand.view_as(operand) for operand in operands]
    terms = iter(to_tensors(plan_of(encode(ctx.rows)).terms, aliases))
    with use_backend(ctx.backend):
        value = ctx.formula(*[tuple([next(terms) for _ in range(length)]) for length in ctx.lengths])
    return torch.autograd.grad(value, [aliases[slot] for slot in ctx.wanted], upstream, create_graph=True)
