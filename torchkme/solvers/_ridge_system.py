"""The linear system of a ridge regression with an intercept and weighted rows."""

from typing import Protocol

import torch
from torch import Tensor

from torchkme._numerics import safe_sqrt
from torchkme.solvers._base import Matrix, Solver
from torchkme.solvers._inverse import Inverse


class WeighableMatrix(Matrix, Protocol):
    def weighted(self, left: Tensor, /) -> Matrix: ...


class RidgeSystem:
    """Solves ``(K + shift / importance) a + intercept = y``, with ``sum(a) = 0`` if there is an intercept.

    That is the centred form, without its extra sweep for the row means of K.
    """

    def __init__(
        self, gram: WeighableMatrix, shift: Tensor, center: bool, solver: Solver, importance: Tensor | None = None
    ) -> None:
        self.center, self.roots = center, None if importance is None else safe_sqrt(importance)[:, None]
        self.inverse = Inverse(gram if self.roots is None else gram.weighted(self.roots), shift, solver, keep_wide=True)

    def fit(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The (n, c) coefficients, which may be wider than the targets, and the (c,) intercept."""
        if not self.center:
            return self._solve(targets), targets.new_zeros(targets.shape[1])
        mean = self._mean(targets)  # taken out first, so that the tolerance applies to what varies
        coefficients, level = self._solve_with_sum(targets - mean, 0)
        return coefficients, mean + level.to(mean.dtype)

    def weights(self, values: Tensor, mass: Tensor) -> Tensor:
        """The transpose of :meth:`fit`: the weight of each target in ``values' a + mass intercept``."""
        return self._solve_with_sum(values, mass)[0] if self.center else self._solve(values)

    def _mean(self, targets: Tensor) -> Tensor:
        if self.roots is None:
            return targets.mean(0)
        return ((self.roots.square() * targets).sum(0) / self.roots.square().sum()).to(targets.dtype)

    def _solve(self, right: Tensor) -> Tensor:
        return self.inverse(right) if self.roots is None else self.roots * self.inverse(self.roots * right)

    def _solve_with_sum(self, right: Tensor, total: Tensor | float) -> tuple[Tensor, Tensor]:
        """The solution for ``right - level``, with the level that makes it sum to ``total``, and that level."""
        both = self._solve(torch.nn.functional.pad(right, (0, 1), value=1))
        sums = both.sum(0)
        level = (sums[:-1] - total) / sums[-1]
        return torch.addcmul(both[:, :-1], both[:, -1:], level, value=-1), level
