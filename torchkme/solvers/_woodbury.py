"""Solves with a shifted low-rank matrix, in time linear in its size."""

import torch
from torch import Tensor

from torchkme.solvers._cholesky import cholesky_solve, row_products

_JITTER = 32  # roundings of the identity


class Woodbury:
    """``shift (F F' + shift I)^-1 = I - F (F'F + shift I)^-1 F'``, for an (n, r) factor F. It has gradients.

    Args:
        factor: F. A column-major one is quicker.
        shift: A positive number.
        jittered: Adds a few roundings of the identity. A preconditioner must stay positive definite, and cancellation
            could turn its largest directions negative.

    Attributes:
        is_singular: Whether the factor's dtype loses the shift. Solves are then meaningless.
    """

    def __init__(self, factor: Tensor, shift: float, jittered: bool = False) -> None:
        products = row_products(factor.mT)
        products.diagonal().add_(shift)
        self.factor, self.identity = factor, 1 + _JITTER * torch.finfo(factor.dtype).eps if jittered else 1
        self.lower, self._failure = torch.linalg.cholesky_ex(products)

    @property
    def is_singular(self) -> bool:
        return bool(self._failure)

    def __call__(self, right: Tensor) -> Tensor:
        """The solution for (n, c) right-hand sides, times the shift."""
        explained = cholesky_solve(self.lower, self.factor.mT @ right)
        return torch.addmm(right, self.factor, explained, beta=self.identity, alpha=-1)
