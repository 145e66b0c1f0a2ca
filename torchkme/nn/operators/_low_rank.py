"""Many importance-weighted regressions on one sample, as Bayesian updates need."""

import torch
from torch import Tensor

from torchkme._inputs import working_dtype
from torchkme._numerics import safe_sqrt
from torchkme.features import pivoted_cholesky
from torchkme.kernels import Kernel
from torchkme.nn.operators._regression import ExactRegression, Function, Regression
from torchkme.solvers import Automatic, Report, Solver
from torchkme.solvers._cholesky import cholesky_solve, row_products

_LARGEST_RANK = 512
_FACTOR_ENTRIES = 2**25  # 256 MiB


class Regressions:
    """Regressions without an intercept, for any importances of mean 1.

    In a few dimensions a smooth kernel has ``K = F F' + E`` with a thin F and no entry of E above some tiny e.
    Ignoring E leaves a relative residual of at most ``n e / shift``. Where that meets the tolerance, a solve takes
    linear time. F carries no gradient, so it serves ``stored`` data only, and only under the automatic solver.
    """

    def __init__(self, kernel: Kernel, x: Tensor, shift: Tensor, solver: Solver, stored: bool) -> None:
        self.kernel, self.x, self.shift, self.solver = kernel, x, shift, solver
        self.factor: Tensor | None = None
        if stored and isinstance(solver, Automatic) and shift > 0:
            gram, n = kernel(x), len(x)
            negligible = solver.goal_and_limit(gram.dtype)[1] * float(shift) / n
            rank = max(min(n // 2, _LARGEST_RANK, _FACTOR_ENTRIES // n), 1)
            factor, _, remainder = pivoted_cholesky(gram, rank, negligible)
            if remainder.max() <= negligible:
                self.factor, solver.report = factor, Report(float(remainder.max() * n / shift), 0)
        self.unweighted = self.weighted(None)

    def weighted(self, importance: Tensor | None) -> Regression:
        if self.factor is None:
            return ExactRegression(self.kernel, self.x, self.shift, False, self.solver, importance)
        return _LowRankRegression(self.kernel, self.x, float(self.shift), self.factor, importance)


class _LowRankRegression:
    """``(F F' + shift / r)^-1 = (r - r F (F' r F + shift I)^-1 F' r) / shift``, by Woodbury's identity."""

    def __init__(self, kernel: Kernel, x: Tensor, shift: float, factor: Tensor, importance: Tensor | None) -> None:
        self.kernel, self.points, self.shift = kernel, x, shift
        self.roots = torch.ones_like(factor[:, :1]) if importance is None else safe_sqrt(importance.to(factor))[:, None]
        self.factor = factor if importance is None else factor * self.roots
        products = row_products(self.factor.mT)
        products.diagonal().add_(shift)
        self.lower = torch.linalg.cholesky(products)

    def fit(self, targets: Tensor) -> Function:
        intercept = targets.new_zeros(targets.shape[1], dtype=working_dtype(targets, self.points))
        return Function(self.kernel, self.points, self._solve(targets), intercept)

    def weights(self, values: Tensor, mass: Tensor) -> Tensor:
        return self._solve(values)

    def _solve(self, right: Tensor) -> Tensor:
        right = self.roots * right
        explained = cholesky_solve(self.lower, self.factor.mT @ right)
        return torch.addmm(right, self.factor, explained, alpha=-1) * (self.roots / self.shift)
