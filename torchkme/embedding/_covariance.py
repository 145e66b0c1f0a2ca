"""Covariance operators, applied without being formed."""

import copy
from typing import TypeVar

from torch import Tensor

from torchkme._inputs import ArrayLike, as_paired, as_weights, widest_dtype, working_dtype
from torchkme._numerics import safe_sqrt
from torchkme.embedding._element import Element
from torchkme.embedding._embedding import Embedding
from torchkme.embedding.values import Observable, as_tensor_like, scalars_at
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import kernel_or_default
from torchkme.statistics import hsic

_Self = TypeVar("_Self", bound="SecondMoment")


class SecondMoment:
    """The uncentred operator ``f -> E[f(X) l(Y, .)]``, so that ``g.inner(C(f)) = E[f(X) g(Y)]``.

    Args:
        x: A sample of shape (n, d).
        y: A sample of shape (n, e), paired with x. By default x itself, and then ``kernel_y`` defaults to ``kernel_x``.
        kernel_x: By default a Gaussian whose bandwidth is the median distance in x.
        kernel_y: The same for y.
        weights: One per row, scaled to sum to 1. A negative weight makes every result NaN.

    Attributes:
        mean_x: The embedding of x. Its ``kernel`` is that of the functions which the operator takes.
        mean_y: The embedding of y, in the space of the results.
    """

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike | None = None,
        kernel_x: Kernel | None = None,
        kernel_y: Kernel | None = None,
        *,
        weights: ArrayLike | None = None,
    ) -> None:
        alone = y is None and kernel_y is None
        x, y = as_paired(x, x if y is None else y)
        self._is_uniform = weights is None
        if weights is not None:
            given = as_weights(as_tensor_like(weights, x), x, "weights")
            weights = given.or_nan(given.probabilities[:, 0])
        self.mean_x = Embedding(kernel_or_default(kernel_x, "kernel_x"), x, weights)
        self.mean_y = self.mean_x if alone else Embedding(kernel_or_default(kernel_y, "kernel_y"), y, weights)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.mean_x} -> {self.mean_y})"

    def __call__(self, f: Observable) -> Embedding:
        """Applies the operator to an RKHS function, a batch of them, any other function of x, or its values."""
        if isinstance(f, Element):
            self.mean_x._check_same_space(f)
            return self._image(f(self.mean_x.atoms))
        return self._image(scalars_at(self.mean_x.atoms, f, "f"))

    def adjoint(self: _Self) -> _Self:
        """The operator from functions of y to functions of x."""
        adjoint = copy.copy(self)
        adjoint.mean_x, adjoint.mean_y = self.mean_y, self.mean_x
        return adjoint

    def squared_hs_norm(self) -> Tensor:
        """The squared Hilbert-Schmidt norm."""
        x, y = self.mean_x, self.mean_y
        if not (x.kernel.is_positive_definite and y.kernel.is_positive_definite):
            raise ValueError(f"A second moment has a norm under positive definite kernels only, got {self}.")
        return (x.kernel(x.atoms) * y.kernel(y.atoms)).bilinear(x.weights)

    def hs_norm(self) -> Tensor:
        """The Hilbert-Schmidt norm, with gradient 0 at 0."""
        return safe_sqrt(self.squared_hs_norm())

    def _image(self, values: Tensor) -> Embedding:
        return self.mean_y.with_weights(self.mean_y.weights * values)


class Covariance(SecondMoment):
    """The centred operator, with ``g.inner(C(f)) = Cov(f(X), g(Y))``. For the arguments, see :class:`SecondMoment`.

    Example:
        >>> Covariance([0.0, 1.0], [0.0, 1.0], Gaussian(1.0), Gaussian(1.0)).squared_hs_norm()
        tensor(0.0387)
    """

    def squared_hs_norm(self) -> Tensor:
        """The squared Hilbert-Schmidt norm, which is the biased :func:`~torchkme.hsic`."""
        x, y = self.mean_x, self.mean_y
        return hsic(x.atoms, y.atoms, x.kernel, y.kernel, weights=None if self._is_uniform else x.weights)

    def _image(self, values: Tensor) -> Embedding:
        centred = values - (values * self._wide_weights()).sum(-1, keepdim=True)
        return super()._image(centred.to(working_dtype(values, self.mean_y.weights)))

    def _wide_weights(self) -> Tensor:
        weights = self.mean_x.weights.to(widest_dtype(self.mean_x.atoms.device))
        return weights / weights.sum()
