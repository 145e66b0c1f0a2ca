"""The three differentiable reductions, on terms of tensors."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchkme._autograd import is_plain, is_transformed, tracked
from torchkme._backends import backend_for, choice
from torchkme._backends.terms import Term, Terms, as_text, encode, pack, plan_of
from torchkme._inputs import working_dtype
from torchkme.gram import _rules


def product(terms: Sequence[Term], vectors: Tensor) -> Tensor:
    """The sum of the terms times an (m, c) matrix."""
    spec, operands = _pack(terms)
    return _rules.product(spec, choice.name, vectors, *operands)


def row_sums(terms: Sequence[Term], weights: Tensor | None = None) -> Tensor:
    """Those of each term apart, under any (m, 1) weights, as (terms, n, 1). Without derivatives it is one call."""
    spec, operands = _pack(terms)
    given = [] if weights is None else [weights]
    if is_transformed() or tracked(operands + given) or not is_plain(operands + given):
        return torch.stack([product([term], weights_or_ones(term, weights)) for term in terms])
    plan = plan_of(spec)
    backend = backend_for(plan, choice.name, operands[0].device)
    return backend.row_sums(plan, operands, weights, plan.dtype(operands, *given))


def weights_or_ones(term: Term, weights: Tensor | None) -> Tensor:
    points = term.factors[0].y
    return points.new_ones((points.shape[0], 1), dtype=working_dtype(points)) if weights is None else weights


def form(terms: Sequence[Term], nonnegative: bool = False) -> Tensor:
    """The sum of all entries of all terms, which may differ in shape. Its gradients come from the same sweep.

    ``nonnegative`` says that only rounding could make the sum negative, and lifts it to 0 if so. It is
    ignored for terms with a formula, which nothing has shown to be positive.
    """
    spec, operands = _pack(terms)
    return _rules.form(spec, choice.name, nonnegative, *operands)


def rewritten_form(
    rewrite: Callable[[Terms, Any], Terms], setting: Hashable, terms: Terms, nonnegative: bool
) -> Tensor:
    """``form(rewrite(terms, setting))`` outside ``torch.compile``. The rewrite runs once, on slots, and is cached."""
    rows, operands = pack(terms)
    return _rules.form(_rewritten(rewrite, setting, rows), choice.name, nonnegative, *operands)


@lru_cache(maxsize=1024)
def _rewritten(rewrite: Callable[[Terms, Any], Terms], setting: Hashable, rows: tuple[Any, ...]) -> str:
    return encode(rewrite(plan_of(encode(rows)).terms, setting))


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
