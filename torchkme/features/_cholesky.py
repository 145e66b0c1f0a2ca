"""The features of a sample that a pivoted Cholesky factor gives."""

import torch

from torchkme._inputs import check_count, check_fits
from torchkme.gram import LazyGram
from torchkme.solvers import PivotedCholesky, pivoted_factor


@torch.no_grad()
def pivoted_cholesky(gram: LazyGram, rank: int, atol: float = 0.0) -> PivotedCholesky:
    """A low-rank factor of ``k(x)`` from ``rank`` of its columns: deterministic, float64 and detached.

    Args:
        gram: The symmetric matrix of a positive definite kernel.
        rank: The most columns to take. Time is ``n rank^2`` and memory ``n rank``.
        atol: Stops early once no entry of the remainder exceeds this, or only rounding is left.

    Raises:
        ValueError: If the matrix is not such a one, is not finite, or its factor would not fit in memory.

    Example:
        >>> factor, pivots, residual = pivoted_cholesky(Gaussian(1.0)(torch.randn(1000, 1)), rank=50)
    """
    if not (gram.is_symmetric and gram.positive_definite):
        raise ValueError(f"gram must be k(x) for a positive definite kernel k, got another {gram}.")
    gram, n = gram.widened(), gram.shape[0]
    rank = min(check_count(rank, "rank"), n)
    check_fits("A Cholesky factor", (n, rank), gram.dtype, "Lower the rank, or factor a subsample.")
    diagonal = gram.diagonal()
    if not diagonal.isfinite().all():
        raise ValueError("gram holds NaN or infinite values. Drop or impute those rows.")
    return pivoted_factor(gram, diagonal, rank, atol)
