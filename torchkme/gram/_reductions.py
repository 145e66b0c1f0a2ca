"""The differentiable reductions, on terms of tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchkme._backends import backend_for, choice
from torchkme._backends.terms import Terms, as_text, encode, pack, plan_of, points_of
from torchkme._inputs import working_dtype
from torchkme.gram import _rules
from torchkme.gram._algebra import weighted
from torchkme.gram._ops import run_form


@dataclass(frozen=True, eq=False)  # as LazyGram is, so that torch.compile can pass it to `K @ v`
class Reducer:
    """Where the reductions of a matrix run. This one does them at once, in the calling process."""

    def gather(self, **paired: Any) -> Sequence[Any]:
        """The whole batch of each argument. They have one row per example, or are None."""
        return tuple(paired.values())

    def product(self, terms: Terms, vectors: Tensor) -> Tensor:
        """The sum of the terms times an (m, c) matrix."""
        spec, operands, _ = _pack(terms)
        return _rules.product(spec, choice.name, vectors, *operands)

    def softmax(self, terms: Terms, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """:meth:`product` with the rows scaled to sum to 1; and the (n, 1) logarithms of the row sums, in float64."""
        spec, operands, _ = _pack(terms)
        return _rules.softmax(spec, choice.name, vectors, *operands)

    def row_sums(self, terms: Terms, weights: Tensor | None = None) -> Tensor:
        """The (n, 1) row sums of the sum of the terms, under any (m, 1) weights."""
        if weights is None:
            dtype = working_dtype(*points_of(terms))
            points = terms[0].factors[0].y
            weights = points.new_ones((points.shape[0], 1), dtype=dtype)
        return self.product(terms, weights)

    def form(self, terms: Terms, nonnegative: bool = False, stationary: Sequence[Tensor] = ()) -> Tensor:
        """The sum of all entries of all terms, which may differ in shape. Its gradients come from the same sweep.

        ``nonnegative`` says that only rounding could make the sum negative, and raises it to 0 if so. It is
        ignored for terms with a formula, which nothing has shown to be positive. The first derivative in the
        ``stationary`` operands is known to be 0.
        """
        spec, operands, slots = _pack(terms, stationary)
        return _rules.form(spec, choice.name, nonnegative, slots, *operands)


LOCAL = Reducer()


def dense(terms: Terms, backend: str | None = None) -> Tensor:
    """The sum of the terms as an explicit matrix."""
    spec, operands, _ = _pack(terms)
    return _rules.dense(spec, backend or choice.name, *operands)


def margins(terms: Terms, ones: tuple[Tensor, Tensor]) -> list[Tensor]:
    """The row and column sums from one sweep, without derivatives: the gradients of ``u' K v`` at these ones."""
    spec, operands, slots = _pack(weighted(terms, *ones), ones)
    return run_form(spec, choice.name, slots, False, operands)[1:]


def half_product(terms: Terms, vectors: Tensor) -> Tensor:
    """For symmetric terms on the distinct pairs, without derivatives; see :meth:`LazyGram.half_product`."""
    spec, operands, _ = _pack(terms)
    plan, vectors, operands = plan_of(spec), vectors.detach(), [operand.detach() for operand in operands]
    backend = backend_for(plan, choice.name, vectors.device)
    return backend.half_product(plan, operands, vectors, plan.dtype(operands, vectors))


def has_cheap_products(terms: Terms) -> bool:
    spec, operands, _ = _pack(terms)
    plan, operands = plan_of(spec), [operand.detach() for operand in operands]
    return backend_for(plan, choice.name, operands[0].device).has_cheap_products(plan, operands, plan.dtype(operands))


def _pack(terms: Terms, others: Sequence[Tensor] = ()) -> tuple[str, list[Tensor], tuple[int, ...]]:
    rows, operands, slots = pack(terms, others)
    if not torch.compiler.is_compiling():
        return encode(rows), operands, slots
    from torchkme.gram import _traceable  # noqa: F401

    return as_text(rows), operands, slots
