"""The reductions as steps on a tape, with their pullbacks."""

from collections.abc import Sequence
from typing import Any

import torch

from torchkme._backends.terms import Term, Terms, encode, pack, plan_of
from torchkme.gram._algebra import mapped, offset_factor, repeated, weighted
from torchkme.gram._reductions import Reducer
from torchkme.gram.recording.symbols import Symbol, Tape, is_moving


class Recorder(Reducer):
    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    def form(self, terms: Terms, nonnegative: bool = False, stationary: Sequence[Any] = ()) -> Any:
        results, wanted = self._form_and_gradients(terms, nonnegative, stationary)

        def pullback(g: Any) -> list[tuple[Any, Any]]:
            return [(operand, gradient * g) for operand, gradient in wanted]

        operands = [operand for operand, _ in wanted]  # named as inputs so that the value moves with them
        value = self.tape.step("{}[0]", results, *operands, kind="tensor", dtype=results.dtype, pullback=pullback)
        return value.as_array("scalar")

    def row_sums(self, terms: Terms, weights: Any = None) -> Any:
        if weights is not None:
            return self.product(terms, weights)
        spec, operands, dtype = _packed(terms)

        def pullback(g: Any) -> list[tuple[Any, Any]]:
            halves = _halves(terms)
            if halves is None:
                return self._gradients(weighted(terms, g, g.new_ones(terms[0].factors[0].y.shape[0], 1)), g)
            # In a symmetric matrix, the weight of row i may go half to it and half to column i.
            offsets = (g * -0.5).detach()
            return self._gradients(tuple([term.times(offset_factor(offsets, offsets)) for term in halves]), g)

        code = f"row_sums({_literal(spec)}, backend, {dtype}, {_list(operands)})"
        return self.tape.step(code, *operands, kind="tensor", dtype=dtype, pullback=pullback).as_array("column")

    def product(self, terms: Terms, vectors: Any) -> Any:
        spec, operands, dtype = _packed(terms)
        dtype = torch.promote_types(dtype, vectors.dtype)

        def pullback(g: Any) -> list[tuple[Any, Any]]:
            return self._gradients(weighted(terms, g.detach(), vectors), g)

        code = f"product({_literal(spec)}, backend, {{}}, {_list(operands)})"
        return self.tape.step(code, vectors.as_tensor(), *operands, kind="tensor", dtype=dtype, pullback=pullback)

    def _gradients(self, terms: Terms, upstream: Symbol) -> list[tuple[Symbol, Symbol]]:
        """Those of the form of the terms, in which the upstream gradient is a constant."""
        terms = mapped(terms, lambda operand: operand.detach() if operand is upstream else operand)
        terms = tuple([term for term in terms if any(map(is_moving, pack([term])[1]))])
        return self._form_and_gradients(terms, False, ())[1]

    def _form_and_gradients(
        self, terms: Terms, nonnegative: bool, stationary: Sequence[Symbol]
    ) -> tuple[Symbol, list[tuple[Symbol, Symbol]]]:
        spec, operands, dtype = _packed(terms)
        still = [symbol.as_tensor() for symbol in stationary]
        wanted = tuple([slot for slot, operand in enumerate(operands) if is_moving(operand) and operand not in still])
        code = f"form({_literal(spec)}, backend, {wanted}, {nonnegative}, {_list(operands)})"
        results = self.tape.step(code, *operands, kind="tensor", dtype=dtype)
        items = [self.tape.step("{}[{}]", results, 1 + i, kind="tensor", dtype=dtype) for i in range(len(wanted))]
        return results, [(operands[slot], item) for slot, item in zip(wanted, items, strict=True)]


def _packed(terms: Terms) -> tuple[str, list[Any], torch.dtype]:
    rows, operands, _ = pack(mapped(terms, lambda operand: operand.as_tensor()))  # type: ignore[attr-defined]
    return encode(rows), operands, plan_of(encode(rows)).dtype(operands)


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


def _literal(text: str) -> str:
    return repr(text).replace("{", "{{").replace("}", "}}")


def _list(operands: Sequence[Symbol]) -> str:
    return f"[{', '.join(['{}'] * len(operands))}]"
