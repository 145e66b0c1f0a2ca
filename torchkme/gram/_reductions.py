"""The three differentiable reductions, on terms of tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchkme._backends import choice
from torchkme._backends.terms import Term, as_text, encode, pack
from torchkme.gram import _rules


def product(terms: Sequence[Term], vectors: Tensor) -> Tensor:
    """The sum of the terms times an (m, c) matrix."""
    spec, operands = _pack(terms)
    return _rules.product(spec, choice.name, vectors, *operands)


def form(terms: Sequence[Term], nonnegative: bool = False) -> Tensor:
    """The sum of all entries of all terms, which may differ in shape. Its gradients come from the same sweep.

    ``nonnegative`` says that only rounding could make the sum negative, and lifts it to 0 if so. It is
    ignored for terms with a formula, which nothing has shown to be positive.
    """
    spec, operands = _pack(terms)
    return _rules.form(spec, choice.name, nonnegative, *operands)


def dense(terms: Sequence[Term], backend: str | None = None) -> Tensor:
    """The sum of the terms as an explicit matrix."""
    spec, operands = _pack(terms)
    return _rules.dense(spec, backend or choice.name, *operands)


def _pack(terms: Sequence[Term]) -> tuple[str, list[Tensor]]:
    rows, operands = pack(terms)
    if not torch.compiler.is_compiling():
        return encode(rows), operands
    from torchkme.gram import _traceable  # noqa: F401

    return as_text(rows), operands
