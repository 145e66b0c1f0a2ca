"""Statistics made of several reductions, as one node of autograd.

Differentiating the reductions one by one repeats sweeps and costs a node each. A statistic that knows its own
first derivative offers it as a *shortcut*. Its plain *formula* still serves all else: higher derivatives,
``torch.func`` and compilers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchkme._autograd import Function, by_problem, is_plain, is_transformed, tracked
from torchkme._backends import choice, use_backend
from torchkme._backends.terms import Terms, encode, pack, plan_of, to_tensors
from torchkme.gram._ops import run_form

# (*inputs) -> value
Formula: TypeAlias = Callable[..., Tensor]
# (wanted tensors, *inputs) -> the value, then its gradient in each wanted tensor
Shortcut: TypeAlias = Callable[..., Sequence[Tensor]]
# (operands, their known gradients) -> the same gradients, differentiable
Lift: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def with_shortcut(formula: Formula, shortcut: Shortcut, *matrices: Terms) -> Tensor:
    """``formula(*matrices)``. Both functions may reach tensors that need gradients only through the matrices."""
    if is_transformed():
        return formula(*matrices)
    rows, operands = pack([term for matrix in matrices for term in matrix])

    def of_operands(*operands: Tensor) -> Tensor:
        terms = iter(to_tensors(plan_of(encode(rows)).terms, operands))
        return formula(*[tuple([next(terms) for _ in range(length)]) for length in lengths])

    lengths = [len(matrix) for matrix in matrices]
    return with_tensor_shortcut(of_operands, lambda wanted, *_: shortcut(wanted, *matrices), *operands)


def with_tensor_shortcut(formula: Formula, shortcut: Shortcut, *operands: Tensor) -> Tensor:
    """``formula(*operands)``, for operands that are different tensors."""
    if is_transformed() or not is_plain(operands):
        return formula(*operands)
    wanted, backend = tracked(operands), choice.name
    compute = partial(shortcut, [operands[slot] for slot in wanted], *operands)

    def lift(operands: Sequence[Tensor], known: Sequence[Tensor]) -> Sequence[Tensor]:
        # One operand may descend from another. Fresh aliases keep autograd from following that path here too.
        aliases = [operand.view_as(operand) for operand in operands]
        with use_backend(backend):
            return torch.autograd.grad(formula(*aliases), [aliases[slot] for slot in wanted], create_graph=True)

    value: Tensor = KnownGradients.call_plain((compute, wanted, lift), *operands) if wanted else compute()[0]
    return value


def value_and_gradients(terms: Terms, wanted: Sequence[Tensor], nonnegative: bool = False) -> list[Tensor]:
    """For shortcuts: the form of the terms, then its gradient in each wanted operand, from one sweep."""
    rows, operands = pack(terms)
    slots = {id(operand): slot for slot, operand in enumerate(operands)}
    for tensor in wanted:
        if slots.setdefault(id(tensor), len(operands)) == len(operands):
            operands.append(tensor)
    return run_form(encode(rows), choice.name, [slots[id(tensor)] for tensor in wanted], nonnegative, operands)


class KnownGradients(Function):
    """A value computed together with its gradients in the wanted operands. Only second derivatives call ``lift``.

    One output and a short backward pass save an eighth of a small loss.
    """

    @staticmethod
    def forward(
        ctx: Any, known: tuple[Callable[[], Sequence[Tensor]], Sequence[int], Lift], *operands: Tensor
    ) -> Tensor:
        compute, ctx.wanted, ctx.lift = known
        value, *gradients = compute()
        ctx.save_for_backward(*gradients, *operands)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.wanted)
        gradients = ctx.lift(saved[count:], saved[:count]) if torch.is_grad_enabled() else saved
        results: list[Tensor | None] = [None] * (1 + len(saved) - count)
        for slot, gradient in zip(ctx.wanted, gradients, strict=False):
            results[1 + slot] = by_problem(gradient, upstream)
        return tuple(results)
