"""An orthonormal basis for the functions ``sum_j a_j k(z_j, .)`` on m landmarks z."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchkme.solvers._base import ConvergenceError, Matrix
from torchkme.solvers._cholesky import shifted_cholesky

# Directions of the landmarks' Gram matrix below this share of its largest eigenvalue are rounding.
_EIGENVALUE_FLOOR = {torch.float64: 1e-10, torch.float32: 1e-5}
_FLOAT32_EIGENVALUE = 0.03  # of the largest k(z, z); at 0.01, rounding moved some forecasts by more than 1e-4


@dataclass(frozen=True)
class LandmarkBasis:
    """Gram-Schmidt on the landmarks' kernels, so the first j functions span the first j kernels. It has gradients.

    Attributes:
        lower: The Cholesky factor of the kernels' inner products.
    """

    lower: Tensor

    @classmethod
    def of(cls, products: Tensor) -> "LandmarkBasis":
        """The basis that is orthonormal under the (m, m) inner products of the landmarks' kernels.

        ``k(z, z)`` gives that of the RKHS. The matrix of a ridge regression's normal equations turns the regression
        into a mean of products. Raises :class:`ConvergenceError` if they are singular or not finite.
        """
        lower, failure = torch.linalg.cholesky_ex(products)
        if failure:
            raise ConvergenceError("The regression on these landmarks is singular or not finite. Raise the ridge.")
        return cls(lower)

    def coordinates(self, products: Tensor) -> Tensor:
        """Those of c functions' projections, from their (m, c) inner products with the landmarks' kernels."""
        coordinates: Tensor = torch.linalg.solve_triangular(self.lower, products, upper=False)
        return coordinates

    def coefficients(self, coordinates: Tensor) -> Tensor:
        """The (m, c) coefficients on the landmarks' kernels of the functions with these coordinates."""
        coefficients: Tensor = torch.linalg.solve_triangular(self.lower.mT, coordinates, upper=True)
        return coefficients

    def features(self, cross: Matrix) -> Tensor:
        """The (n, m) values of the basis at n points, from ``k(points, z)``."""
        return self.coordinates(cross.to_dense().to(self.lower.dtype).mT).mT


def principal_axes(gram: Tensor) -> Tensor:
    """The (m, rank) coefficients of the orthonormal basis that is ordered by variance on the landmarks.

    This is the form that users see and states hold, as it may be cut short and allows dependent landmarks.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    kept = eigenvalues > _EIGENVALUE_FLOOR[eigenvalues.dtype] * eigenvalues[-1]
    axes: Tensor = (eigenvectors[:, kept] * eigenvalues[kept].rsqrt()).flip(1)
    return axes


def needs_float64(gram: Tensor) -> bool:
    """Whether ``k(x, z)`` must be evaluated in float64, as the landmarks' dense ``k(z, z)`` is nearly singular.

    Functions on such landmarks have large coefficients of opposite signs. In many dimensions, where evaluating the
    kernel is most of the work, that is rare.
    """
    gram = gram.detach().clone()
    return shifted_cholesky(gram, -_FLOAT32_EIGENVALUE * gram.diagonal().max()) is None
