"""An orthonormal basis for the functions ``sum_j a_j k(z_j, .)`` on m landmarks z."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchkme.solvers._base import ConvergenceError, Matrix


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
        return self.coordinates(cross.to_dense().mT).mT
