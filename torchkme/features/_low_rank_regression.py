"""Many importance-weighted regressions on one sample, as Bayesian updates need."""

from torch import Tensor

from torchkme._inputs import working_dtype
from torchkme._numerics import safe_sqrt
from torchkme.features._cholesky import pivoted_cholesky
from torchkme.features._function import KernelExpansion
from torchkme.gram import LazyGram
from torchkme.kernels import Kernel
from torchkme.solvers import Report, Solver, Woodbury

_LARGEST_RANK = 512
_FACTOR_ENTRIES = 2**25  # 256 MiB


def thin_factor(gram: LazyGram, shift: float, solver: Solver) -> Tensor | None:
    """A detached F that may stand for the matrix in solves with importances of mean 1, or None if it is not thin.

    In a few dimensions a smooth kernel has ``K = F F' + E`` with no entry of E above some tiny e. Ignoring E leaves a
    relative residual of at most ``n e / shift``, which must meet the solver's tolerance and becomes its report.
    """
    n = gram.shape[0]
    negligible = solver.goal_and_limit(gram.dtype)[1] * shift / n
    factor, _, remainder = pivoted_cholesky(gram, max(min(n // 2, _LARGEST_RANK, _FACTOR_ENTRIES // n), 1), negligible)
    if remainder.max() > negligible:
        return None
    solver.report = Report(float(remainder.max() * n / shift), 0)
    return factor


class LowRankRegression:
    """Solves ``(F F' + shift / importance) a = y`` in linear time, for the :func:`thin_factor` F of ``k(x)``."""

    def __init__(self, kernel: Kernel, x: Tensor, shift: float, factor: Tensor, importance: Tensor | None) -> None:
        self.kernel, self.points, self.shift = kernel, x, shift
        self.roots = factor.new_ones(len(x), 1) if importance is None else safe_sqrt(importance.to(factor))[:, None]
        self.inverse = Woodbury(factor if importance is None else factor * self.roots, shift)

    def fit(self, targets: Tensor) -> KernelExpansion:
        intercept = targets.new_zeros(targets.shape[1], dtype=working_dtype(targets, self.points))
        return KernelExpansion(self.kernel, self.points, self._solve(targets), intercept)

    def weights(self, values: Tensor, mass: Tensor) -> Tensor:
        return self._solve(values)

    def _solve(self, right: Tensor) -> Tensor:
        return self.inverse(self.roots * right) * (self.roots / self.shift)
