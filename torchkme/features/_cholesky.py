"""Pivoted Cholesky factorisation of a lazy Gram matrix, a block of pivots at a time."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchkme._inputs import check_count, check_fits
from torchkme.gram import LazyGram

_CANDIDATES = 64  # in one round
_WEAKEST_PIVOT = 0.003  # as a share of the largest residual; weaker ones would magnify rounding
_ROUNDING = 64  # in units of eps times the largest diagonal entry


class PivotedCholesky(NamedTuple):
    """``K = factor @ factor.T`` plus a positive semi-definite remainder.

    Attributes:
        factor: (n, r). Its rows at the pivots are the lower Cholesky factor of ``K[pivots, pivots]``.
        pivots: (r,) row numbers, in the order of the columns.
        residual: (n,), the diagonal of the remainder.
    """

    factor: Tensor
    pivots: Tensor
    residual: Tensor


@torch.no_grad()
def pivoted_cholesky(gram: LazyGram, rank: int, atol: float = 0.0) -> PivotedCholesky:
    """A low-rank factor of ``k(x)`` from ``rank`` of its columns: deterministic, float64 and detached.

    Args:
        gram: The symmetric matrix of a positive definite kernel.
        rank: The most columns to take. Time is ``n rank^2`` and memory ``n rank``.
        atol: Stops early once no entry of the remainder exceeds this, or only rounding is left.

    Example:
        >>> factor, pivots, residual = pivoted_cholesky(Gaussian(1.0)(torch.randn(1000, 1)), rank=50)
    """
    if not (gram.is_symmetric and gram.positive_definite):
        raise ValueError(f"gram must be k(x) for a positive definite kernel k, got another {gram}.")
    gram, n = gram.widened(), gram.shape[0]
    rank = min(check_count(rank, "rank"), n)
    check_fits("A Cholesky factor", (n, rank), gram.dtype, "Lower the rank, or factor a subsample.")
    residual = gram.diagonal()
    if not residual.isfinite().all():
        raise ValueError("gram holds NaN or infinite values. Drop or impute those rows.")
    floor = max(atol, _ROUNDING * torch.finfo(gram.dtype).eps * residual.max().item())
    columns, pivots = residual.new_empty(rank, n), residual.new_empty(rank, dtype=torch.long)
    done = 0
    while done < rank and (largest := residual.max().item()) > floor:
        candidates = _candidates(residual)
        known = columns[:done, candidates]
        remainder = torch.addmm(gram[candidates, candidates].to_dense(), known.T, known, alpha=-1)
        order, triangle = _greedy(remainder.cpu().numpy(), rank - done, max(floor, _WEAKEST_PIVOT * largest))
        if not order:
            break
        new, chosen = slice(done, done + len(order)), candidates[order]
        block = gram[chosen].to_dense().addmm_(known[:, order].T, columns[:done], alpha=-1)
        # Solving from the right suits the row-major block, which is then not transposed.
        upper = torch.from_numpy(triangle).to(block.device)
        columns[new] = torch.linalg.solve_triangular(upper, block.T, upper=True, left=False).T
        pivots[new], done = chosen, new.stop
        residual.sub_(columns[new].square().sum(0)).clamp_min_(0).index_fill_(0, chosen, 0)
    return PivotedCholesky(columns[:done].T, pivots[:done], residual)


def _candidates(residual: Tensor) -> Tensor:
    """The row that is worst explained, and rows spread evenly over the remainder's trace.

    Taking only the worst rows would spend the rank on the tails, and leave several times the trace.
    """
    totals = residual.cumsum(0)
    marks = torch.arange(0.5, _CANDIDATES, dtype=totals.dtype, device=totals.device) * (totals[-1] / _CANDIDATES)
    return torch.cat([residual.argmax()[None], torch.searchsorted(totals, marks)]).unique()


def _greedy(matrix: np.ndarray, rank: int, floor: float) -> tuple[list[int], np.ndarray]:
    """The pivots of a small matrix that exceed ``floor``, largest first, and their upper Cholesky factor."""
    residual, columns = matrix.diagonal().copy(), np.empty_like(matrix)
    order: list[int] = []
    for step in range(min(rank, len(matrix))):
        pivot = int(residual.argmax())
        if not residual[pivot] > floor:
            break
        columns[step] = (matrix[pivot] - columns[:step, pivot] @ columns[:step]) / np.sqrt(residual[pivot])
        residual -= columns[step] ** 2
        residual[pivot] = 0
        order.append(pivot)
    return order, np.triu(columns[: len(order), order])
