"""The reductions as steps on a tape, with their pullbacks."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from torchkme._backends.terms import Plan, Term, Terms, encode, pack, plan_of
from torchkme.gram._algebra import offset_factor, repeated, weighted
from torchkme.gram._reductions import Reducer
from torchkme.gram.recording.symbols import Symbol, Tape, is_moving

FORM_VALUE = "{}[0][()]"


class Reduction(NamedTuple):
    """The first input of a step that calls a backend. The others are the operands, and last any vectors."""

    name: Literal["form", "product", "row_sums"]
    plan: Plan
    dtype: torch.dtype
    wanted: tuple[int, ...] = ()


class Recorder(Reducer):
    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    def form(self, terms: Terms, nonnegative: bool = False, stationary: Sequence[Any] = ()) -> Any:
        results, wanted = self._form_and_gradients(terms, stationary)

        def pullback(g: Any) -> list[tuple[Any, Any]]:
            return [(operand, gradient * g) for operand, gradient in wanted]

        operands = [operand for operand, _ in wanted]  # named as inputs so that the value moves with them
        return self.tape.step(FORM_VALUE, results, *operands, kind="scalar", dtype=results.dtype, pullback=pullback)

    def row_sums(self, terms: Terms, weights: Any = None) -> Any:
        if weights is not None:
            return self.product(terms, weights)

        def pullback(g: Any) -> list[tuple[Any, Any]]:
            halves = _halves(terms)
            if halves is None:
                return self._gradients(weighted(terms, g.detach(), g.new_ones(terms[0].factors[0].y.shape[0], 1)))
            # In a symmetric matrix, the weight of row i may go half to it and half to column i.
            offsets = g.detach() * -0.5
            return self._gradients(tuple([term.times(offset_factor(offsets, offsets)) for term in halves]))

        plan, operands = _packed(terms)
        return self._call(Reduction("row_sums", plan, plan.dtype(operands)), operands, pullback)

    def product(self, terms: Terms, vectors: Any) -> Any:
        plan, operands = _packed(terms)
        reduction = Reduction("product", plan, plan.dtype(operands, vectors))
        return self._call(
            reduction, [*operands, vectors], lambda g: self._gradients(weighted(terms, g.detach(), vectors))
        )

    def _gradients(self, terms: Terms) -> list[tuple[Symbol, Symbol]]:
        moving = tuple([term for term in terms if any(map(is_moving, pack([term])[1]))])
        return self._form_and_gradients(moving, ())[1]

    def _form_and_gradients(
        self, terms: Terms, stationary: Sequence[Any]
    ) -> tuple[Symbol, list[tuple[Symbol, Symbol]]]:
        plan, operands = _packed(terms)
        wanted = tuple(
            [slot for slot, operand in enumerate(operands) if is_moving(operand) and operand not in stationary]
        )
        results = self._call(Reduction("form", plan, plan.dtype(operands), wanted), operands)
        return results, [
            (operands[slot], self.tape.step("{}[{}]", results, place, kind=operands[slot].kind, dtype=results.dtype))
            for place, slot in enumerate(wanted, 1)
        ]

    def _call(self, reduction: Reduction, operands: Sequence[Symbol], pullback: Any = None) -> Symbol:
        code = f"{{}}([{', '.join(['{}'] * len(operands))}])"
        return self.tape.step(code, reduction, *operands, kind="array", dtype=reduction.dtype, pullback=pullback)


def _packed(terms: Terms) -> tuple[Plan, list[Any]]:
    rows, operands, _ = pack(terms)
    return plan_of(encode(rows)), operands


def _halves(terms: Terms) -> Terms | None:
    """For a symmetric sum, terms with the same form under symmetric weights: one of each two transposes, doubled."""
    remaining, halves = list(terms), list[Term]()
    while remaining:
        term = remaining.pop(0)
        if term.is_symmetric():
            halves.append(term)
        elif term.transposed() in remaining:
            remaining.remove(term.transposed())
            halves += repeated((term,), 2)
        else:
            return None
    return tuple(halves)
