"""A low-rank preconditioner, by randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022) in blocks."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchkme._inputs import widest_dtype
from torchkme.solvers._base import Matrix
from torchkme.solvers._cholesky import cholesky_solve, row_products, shifted_cholesky

_BLOCK = 64  # pivots drawn at once
_LIFT = 32  # roundings of the identity, without which cancellation could turn the largest directions negative


def nystrom_preconditioner(matrix: Matrix, shift: float, rank: int) -> Callable[[Tensor], Tensor] | None:
    """A multiple of ``(F'F + level I)^-1``, where ``F'F`` approximates the matrix and level is near the shift.

    Returns None where float32 would lose the shift against the largest eigenvalue, and float64 is to be had.
    """
    n, diagonal = matrix.shape[0], matrix.diagonal()
    rounding = 8 * torch.finfo(matrix.dtype).eps * float(diagonal.sum())
    if rounding > 4 * shift and matrix.dtype != widest_dtype(matrix.device):
        return None
    factor, unexplained = _pivoted_cholesky(matrix, diagonal, min(rank, n), max(shift, rounding))
    lower = shifted_cholesky(row_products(factor), max(shift + unexplained / n, rounding))
    if lower is None:
        return None
    lift = 1 + _LIFT * torch.finfo(matrix.dtype).eps
    return lambda vectors: vectors.addmm(factor.mT, cholesky_solve(lower, factor @ vectors), beta=lift, alpha=-1)


def _pivoted_cholesky(matrix: Matrix, diagonal: Tensor, rank: int, shift: float) -> tuple[Tensor, float]:
    """F of at most ``rank`` rows, and the trace of ``matrix - F'F``. Rows are drawn by their share in that trace."""
    factor, remaining, done = diagonal.new_empty(rank, len(diagonal)), diagonal.clone(), 0
    generator = torch.Generator(diagonal.device).manual_seed(0)
    jitter = 4 * _BLOCK * torch.finfo(diagonal.dtype).eps * diagonal + torch.finfo(diagonal.dtype).tiny
    while (unexplained := float(remaining.sum())) > shift * _enough(done, len(diagonal)) and done < rank:
        pivots = torch.multinomial(remaining + jitter, min(_BLOCK, rank - done), generator=generator)
        block = matrix[pivots].to_dense().addmm_(factor[:done, pivots].mT, factor[:done], alpha=-1)
        lower = shifted_cholesky(block[:, pivots], jitter[pivots])
        if lower is None:  # only rounding is left
            break
        rows = factor[done : done + len(pivots)]
        torch.linalg.solve_triangular(lower, block, upper=False, out=rows)
        remaining.sub_(rows.square().sum(0)).clamp_min_(0)
        done += len(pivots)
    return factor[:done], unexplained


def _enough(rank: int, n: int) -> float:
    """The unexplained trace, in shifts, below which more rank costs more than the iterations that it saves.

    Building costs about ``rank^2 / (14 n)`` Gram products. Iterations go roughly as the cube root of that trace,
    so twice the rank halves them.
    """
    return max(1.0, (rank**2 / (3 * n)) ** 3)
