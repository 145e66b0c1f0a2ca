"""The ``keops`` backend: each term becomes a sum over a KeOps LazyTensor, which KeOps compiles on first use."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchkme._autograd import without_autocast
from torchkme._backends.formulas.evaluation import broadcastable
from torchkme._backends.formulas.expressions import Expression, variable
from torchkme._backends.formulas.factors import with_variables
from torchkme._backends.keops import runtime
from torchkme._backends.keops.expressions import INDEX, INDEX_BASE, value_and_gradients
from torchkme._backends.keops.sums import is_compilable, row_sums
from torchkme._backends.terms import X_SIDE, Y_SIDE, Plan, Term, term_shape
from torchkme._backends.tiled import TiledBackend, nan_unless_finite

# KeOps compiles anew for each number of columns, so products are padded to one of these. With more columns a
# product is mostly matrix multiplication, at which tiles are better.
_COLUMN_COUNTS = (1, 4, 16)


class KeOpsBackend(TiledBackend):
    """Leaves to the tiles what KeOps cannot do: explicit matrices, as results or as factors, and huge formulas."""

    def describe(self) -> str:
        return f"available, KeOps {runtime.pykeops.__version__}"

    @without_autocast
    def product(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> Tensor:
        columns = vectors.shape[-1]
        if columns > _COLUMN_COUNTS[-1] or not _suits_keops(plan, operands, ()):
            return super().product(plan, operands, vectors, dtype)
        padded = next(count for count in _COLUMN_COUNTS if count >= columns)
        extended, right = [*operands, pad(vectors, (0, padded - columns))], variable("y", len(operands), padded)
        total = vectors.new_zeros((*vectors.shape[:-2], plan.matrix_shape(operands)[0], columns), dtype=torch.float64)
        for term in plan.terms:
            sums, _ = _sweep(term, extended, (), dtype, right)
            total += sums[..., :columns] * _multiplier(term, operands)
        return total.to(dtype)

    @without_autocast
    def form(self, plan: Plan, operands: Sequence[Tensor], wanted: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        if not _suits_keops(plan, operands, wanted):
            return super().form(plan, operands, wanted, dtype)
        total = nan_unless_finite(plan, operands).double()
        gradients = {slot: operands[slot].new_zeros(operands[slot].shape, dtype=torch.float64) for slot in wanted}
        for term in plan.terms:
            total += _add_gradients(term, operands, gradients, dtype)
        return [total.to(dtype), *[gradients[slot].to(dtype) for slot in wanted]]


def load(device: torch.device) -> KeOpsBackend:
    runtime.check_available(device)
    return KeOpsBackend()


def _suits_keops(plan: Plan, operands: Sequence[Tensor], wanted: Sequence[int]) -> bool:
    def sweep(term: Term) -> Expression:
        factors = with_variables(term.factors, operands, len(plan.batch_shape(operands)))
        return value_and_gradients(factors, term.pairs, tuple(wanted), None)[0]

    terms = [*plan.terms, *[term.transposed() for term in plan.terms if wanted and not term.is_symmetric()]]
    return "matrix" not in plan.arguments and all(is_compilable(sweep(term)) for term in terms)


def _add_gradients(term: Term, operands: Sequence[Tensor], gradients: dict[int, Tensor], dtype: torch.dtype) -> Tensor:
    """Returns the term's sum. One sweep gives it with the gradients of the rows; the columns may need a second."""

    def wanted(*roles: str) -> list[int]:
        return [slot for factor in term.factors for role, slot in factor.roles() if role in roles and slot in gradients]

    symmetric, multiplier = term.is_symmetric(), _multiplier(term, operands)
    sweeps = [(term, wanted(*X_SIDE)), (term.transposed(), [] if symmetric else wanted(*Y_SIDE))]
    shared = wanted("metric")
    for oriented, slots in [sweep for sweep in sweeps if sweep[1]] or sweeps[:1]:
        values, shares = _sweep(oriented, operands, slots + shared, dtype)
        for (side, slot, _), share in shares:
            if side == "x":
                gradients[slot].add_(share * multiplier, alpha=2 if symmetric else 1)
            else:
                summed = share.sum(-2, keepdim=True, dtype=torch.float64) * multiplier
                gradients[slot] += summed.view_as(gradients[slot])
        shared = []
    total = values.sum((-2, -1), dtype=torch.float64)
    if term.gain in gradients:
        gradients[term.gain] += total * term.scale(*term_shape(term, operands))
    return total * multiplier[..., 0, 0]


def _sweep(
    term: Term, operands: Sequence[Tensor], wanted: Sequence[int], dtype: torch.dtype, right: Expression | None = None
) -> tuple[Tensor, list[tuple[tuple, Tensor]]]:
    """The unscaled row sums of a term (times ``right``) and of its gradients, each with its (side, slot, width)."""
    points = operands[term.factors[0].x]
    batch, (n, m) = points.shape[:-2], term_shape(term, operands)
    factors = with_variables(term.factors, operands, len(batch))
    output, moving = value_and_gradients(factors, term.pairs, tuple(wanted), right)
    variables = {part for factor in factors for _, part in factor.roles()} | ({right} if right else set())
    known = {part: broadcastable(operands[part.settings[1]].to(dtype), part.settings[0], batch) for part in variables}
    if term.pairs != "all":
        indices = torch.arange(max(n, m), device=points.device)
        digits = torch.stack([indices // INDEX_BASE, indices % INDEX_BASE], -1).to(dtype).expand(*batch, -1, -1)
        known[INDEX["x"]], known[INDEX["y"]] = digits[..., :n, None, :], digits[..., None, :m, :]
    widths = [right.width if right else 1, *[part.width for part in moving]]
    values, *shares = row_sums(output, known, (*batch, n, m)).split(widths, -1)
    return values, [(part.settings, share) for part, share in zip(moving, shares, strict=True)]


def _multiplier(term: Term, operands: Sequence[Tensor]) -> Tensor:
    """The term's scale times its gain, with shape (..., 1, 1)."""
    gain = operands[0].new_ones(()) if term.gain is None else operands[term.gain]
    return gain.double()[..., None, None] * term.scale(*term_shape(term, operands))
