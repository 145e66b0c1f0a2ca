"""The preconditioner of conjugate gradients: the inverse of a pivoted Cholesky factor's matrix, shifted."""

import torch

from torchkme._inputs import widest_dtype
from torchkme.solvers._base import Matrix
from torchkme.solvers._pivoting import pivoted_factor
from torchkme.solvers._woodbury import Woodbury


def low_rank_preconditioner(matrix: Matrix, shift: float, rank: int) -> Woodbury | None:
    """A multiple of ``(F F' + level I)^-1``, where ``F F'`` approximates the matrix and level is near the shift.

    Returns None where float32 would lose the shift against the largest eigenvalue, and float64 is to be had.
    """
    n, diagonal = matrix.shape[0], matrix.diagonal()
    rounding = 8 * torch.finfo(matrix.dtype).eps * float(diagonal.sum())
    if rounding > 4 * shift and matrix.dtype != widest_dtype(matrix.device):
        return None
    factor, _, residual = pivoted_factor(
        matrix, diagonal, min(rank, n), enough=lambda done: max(shift, rounding) * _enough(done, n), ranked=False
    )
    inverse = Woodbury(factor, max(shift + float(residual.mean()), rounding), jittered=True)
    return None if inverse.is_singular else inverse


def _enough(rank: int, n: int) -> float:
    """The unexplained trace, in shifts, below which more rank costs more than the iterations that it saves.

    Building costs about ``rank^2 / (14 n)`` Gram products. Iterations go roughly as the cube root of that trace,
    so twice the rank halves them.
    """
    return max(1.0, (rank**2 / (3 * n)) ** 3)
