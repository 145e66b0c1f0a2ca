"""Ridge regression on few rows, with its predictions for rows that it had not seen in closed form.

With P the inverse of ``K + shift I``, less its part along the constant, leaving out the rows B gives them the residuals
``P_BB^-1 (P y)_B``. Under a Gaussian process, ``P_BB^-1`` is their covariance.
"""

import torch
from torch import Tensor

from torchkme._inputs import to_widest
from torchkme.kernels import Kernel
from torchkme.solvers import ConvergenceError


class SmallRegression:
    """Dense, float64 and differentiable, with an intercept.

    An *uncertainty* is the deviation of a residual over that of the noise: 1 amid the rows, and more away from them.
    """

    def __init__(self, kernel: Kernel, x: Tensor, y: Tensor, shift: float) -> None:
        self.kernel, self.x, self.shift = kernel, x, shift
        gram = kernel(x).widened().to_dense()
        lower, failure = torch.linalg.cholesky_ex(gram.diagonal_scatter(gram.diagonal() + shift))
        if failure:
            raise ConvergenceError("The regression's Gram matrix is not positive definite. Check the kernel.")
        identity = torch.eye(len(x), dtype=gram.dtype, device=gram.device)
        self.whitening = torch.linalg.solve_triangular(lower, identity, upper=False)
        self.ones = self.whitening.sum(1)
        origin = to_widest(y).mean(0)
        whitened = self.whitening @ (y - origin)
        level = self.ones @ whitened / self.ones.square().sum()
        self.coefficients, self.intercept = self.whitening.mT @ (whitened - self.ones.outer(level)), origin + level

    def means(self, queries: Tensor) -> Tensor:
        """(q, c)."""
        means: Tensor = self.kernel(queries, self.x) @ self.coefficients + self.intercept
        return means

    def uncertainties(self, queries: Tensor) -> Tensor:
        """(q, 1)."""
        whitened = self.kernel(queries, self.x).widened().to_dense() @ self.whitening.mT
        of_intercept = (1 - whitened @ self.ones).square() / self.ones.square().sum()
        variances: Tensor = self.kernel(queries).widened().diagonal() - whitened.square().sum(1) + of_intercept
        return (1 + variances.clamp_min(0) / self.shift).sqrt()[:, None]

    def held_out(self, block: int) -> tuple[Tensor, Tensor]:
        """The (n, c) residuals and (n, 1) uncertainties, when each run of ``block`` rows is left out in turn."""
        direction, n = self.ones / self.ones.norm(), len(self.x)
        roots = (self.whitening - direction.outer(direction @ self.whitening)).mT  # P is their row products
        spare = -n % block  # rows of the identity fill the last run
        runs, coefficients = (
            torch.nn.functional.pad(part, (0, 0, 0, spare)).unflatten(0, (-1, block))
            for part in (roots, self.coefficients)
        )
        filling = (torch.arange(n + spare, device=roots.device) >= n).view(-1, block).diag_embed()
        covariances = torch.linalg.inv(runs @ runs.mT + filling)
        variances = covariances.diagonal(dim1=1, dim2=2).reshape(-1, 1)[:n]
        return (covariances @ coefficients).flatten(0, 1)[:n], (variances / self.shift).clamp_min(1).sqrt()
