"""The direct solver."""

import torch
from torch import Tensor

from torchkme._inputs import check_fits
from torchkme.solvers._base import Attempt, Matrix, Solver


class Cholesky(Solver):
    """A dense factorisation: n^2 memory and n^3 / 3 operations, however hard the system.

    For ``tolerance`` and ``report``, see :class:`Solver`.

    Example:
        >>> x, b = torch.randn(500, 2), torch.randn(500)
        >>> solution = Gaussian(1.0)(x).solve(b, shift=0.1, solver=Cholesky())
    """

    def prepare(self, matrix: Matrix, shift: float) -> Attempt | None:
        check_fits("A Cholesky factor", matrix.shape, matrix.dtype, "Use ConjugateGradient() or the default solver.")
        lower = shifted_cholesky(matrix.to_dense(), shift)
        return None if lower is None else lambda right, goal: (cholesky_solve(lower, right), 0)


def shifted_cholesky(symmetric: Tensor, shift: Tensor | float) -> Tensor | None:
    """The lower factor of ``symmetric + shift I``, which it overwrites; None if that is not positive definite."""
    symmetric.diagonal().add_(shift)
    lower = symmetric.mT  # column-major, so LAPACK works in place
    failure = torch.empty((), dtype=torch.int32, device=lower.device)
    torch.linalg.cholesky_ex(lower, out=(lower, failure))
    return None if failure else lower


def cholesky_solve(lower: Tensor, right: Tensor) -> Tensor:
    """``torch.cholesky_solve`` without its copy of the factor, which outweighs a solve for few columns."""
    half = torch.linalg.solve_triangular(lower, right, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(lower.mT, half, upper=True)
    return solution


def row_products(rows: Tensor) -> Tensor:
    """``rows @ rows.T`` from the blocks of one triangle, in little more than half the operations."""
    count, step = len(rows), 128
    upper = rows.new_zeros(count, count)
    for start in range(0, count, step):
        upper[start : start + step, start:] = rows[start : start + step] @ rows[start:].mT
    return upper.triu() + upper.triu(1).mT
