"""Expressions in plain torch, on tensors that broadcast to (..., n, m, width)."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from torchkme._backends.formulas.expressions import Expression, Side, ordered

FUNCTIONS = ("abs", "sign", "square", "sqrt", "exp", "log", "sin", "cos", "asin", "acos", "atan")

PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in (*FUNCTIONS, "add", "multiply", "reciprocal", "log1p", "tanh")},
    "negate": torch.neg,
    "rsqrt": lambda a: a.rsqrt().masked_fill_(a == 0, 0),
    "maximum": torch.maximum,
    "less": lambda a, b: (a < b).to(a.dtype),
    "equal": lambda a, b: (a == b).to(a.dtype),
    "where": lambda mask, a, b: torch.where(mask != 0, a, b),
    "sum": lambda a: a.sum(-1, keepdim=True),
    "max": lambda a: a.amax(-1, keepdim=True),
    "slice": lambda a, start, stop: a[..., start:stop],
    "concat": lambda a, b: torch.cat([_for_pairs_of(a, b), _for_pairs_of(b, a)], -1),
    # Matrices are vectors that hold one row after another.
    "outer": lambda a, b: (a[..., None] * b[..., None, :]).flatten(-2),
    "matvec": lambda a, b: torch.einsum("...kl,...l->...k", a.unflatten(-1, (-1, b.shape[-1])), b),
    "vecmat": lambda a, b: torch.einsum("...kl,...k->...l", a.unflatten(-1, (b.shape[-1], -1)), b),
}


def evaluate(output: Expression, known: dict[Expression, Tensor]) -> Tensor:
    """``known`` holds the variables, and gains every result, for later calls to reuse."""
    like = next(iter(known.values()))
    for part in _steps(output):
        if part in known:
            continue
        if part.operation == "constant":
            known[part] = like.new_full((1,) * (like.ndim - 1) + (part.width,), part.settings[0])
        else:
            known[part] = PRIMITIVES[part.operation](*[known[source] for source in part.inputs], *part.settings)
    return known[output]


def broadcastable(operand: Tensor, side: Side, batch: torch.Size) -> Tensor:
    """An operand with the axes of an expression: (..., n, 1, width), (..., 1, m, width) or (..., 1, 1, width)."""
    if side == "shared":
        return operand.reshape(*batch, 1, 1, operand.shape[len(batch) :].numel())
    return operand.unsqueeze(-2 if side == "x" else -3)


def _for_pairs_of(values: Tensor, other: Tensor) -> Tensor:
    return values.expand(*torch.broadcast_shapes(values.shape[:-1], other.shape[:-1]), -1)


_steps = lru_cache(maxsize=1024)(ordered)
