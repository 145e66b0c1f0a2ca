"""Ridge regression as a linear map from targets to a function, and its transpose. Every layer is built on it."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, working_dtype
from torchkme._numerics import safe_sqrt
from torchkme._text import check_not_text
from torchkme.embedding import Embedding
from torchkme.features import Function
from torchkme.kernels import Kernel
from torchkme.nn._fitted import State
from torchkme.solvers import Inverse, Solver

_Self = TypeVar("_Self", bound="FunctionState")


class FunctionState(State):
    """A fitted function. For scalar targets the coefficients are (p,) and the intercept is a scalar."""

    kernel: Annotated[Kernel, "points"]
    points: Annotated[Tensor, "n d"]
    coefficients: Annotated[Tensor, "n *e"]
    intercept: Annotated[Tensor, "*e"]

    @classmethod
    def of(cls: type[_Self], function: Function, shape: Sequence[int], **settings: Tensor) -> _Self:
        kernel, points, coefficients, intercept = function
        coefficients, intercept = coefficients.reshape(-1, *shape), intercept.reshape(shape)
        return cls(kernel=kernel, points=points, coefficients=coefficients, intercept=intercept, **settings)

    def forward(self, x_new: ArrayLike) -> Tensor:
        return Function(self.kernel, self.points, self.coefficients, self.intercept)(x_new)

    def embedding(self) -> Embedding:
        return Embedding(self.kernel, self.points, self.coefficients.t())


class ExactRegression:
    """Solves ``(K + shift / importance) a + intercept = y``, with ``sum(a) = 0`` if there is an intercept.

    That is the centred form, without its extra sweep for the row means of K.
    """

    def __init__(
        self, kernel: Kernel, x: Tensor, shift: Tensor, center: bool, solver: Solver, importance: Tensor | None = None
    ) -> None:
        self.kernel, self.points, self.center = kernel, x, center
        gram, self.roots = kernel(x), None if importance is None else safe_sqrt(importance)[:, None]
        self.dtype = gram.dtype
        if self.roots is not None:
            gram = gram.weighted(self.roots)
        self.inverse = Inverse(gram, shift, solver, keep_wide=True)

    def fit(self, targets: Tensor) -> Function:
        targets = check_not_text(targets, "y").to(torch.promote_types(self.dtype, working_dtype(targets)))
        if not self.center:
            return Function(self.kernel, self.points, self._solve(targets), targets.new_zeros(targets.shape[1]))
        mean = self._mean(targets)  # taken out first, so that the tolerance applies to what varies
        coefficients, level = self._solve_with_sum(targets - mean, 0)
        return Function(self.kernel, self.points, coefficients, mean + level.to(mean.dtype))

    def weights(self, values: Tensor, mass: Tensor) -> Tensor:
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
