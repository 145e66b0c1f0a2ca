"""What a regression gives, whichever method solves it."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_comparable
from torchkme.gram import LazyGram
from torchkme.kernels import Kernel


class KernelExpansion(NamedTuple):
    """``intercept + sum_i coefficients[i] k(points[i], .)``, with c outputs.

    The (p, c) coefficients may be wider than the data. The (c,) intercept has the dtype of the values.
    """

    kernel: Kernel
    points: Tensor
    coefficients: Tensor
    intercept: Tensor

    def __call__(self, x: ArrayLike, name: str = "x_new") -> Tensor:
        return expanded(cross_gram(self.kernel, x, self.points, name), self.coefficients, self.intercept)


def expanded(gram: LazyGram, coefficients: Tensor, intercept: Tensor) -> Tensor:
    """An expansion's values at the rows of the matrix."""
    values: Tensor = gram @ coefficients + intercept
    return values.to(torch.promote_types(gram.dtype, intercept.dtype))


def as_query(kernel: Kernel, x: ArrayLike, points: Tensor, name: str) -> Tensor:
    """Any number of rows from the space of the training points, with their columns in the same order."""
    return as_comparable(kernel.ordered(x, name, 0), points[:1], (name, "a training row"), min_rows=0)[0]


def cross_gram(kernel: Kernel, x: ArrayLike, points: Tensor, name: str) -> LazyGram:
    gram: LazyGram = kernel(as_query(kernel, x, points, name), points)
    return gram


class Regression(Protocol):
    kernel: Kernel
    points: Tensor  # on which the fitted functions are expanded

    def fit(self, targets: Tensor) -> KernelExpansion:
        """The fit to (n, c) targets."""

    def weights(self, values: Tensor, mass: Tensor) -> Tensor:
        """The (n, q) weight of each target in the fit's mean under q measures.

        A measure is given by its embedding's ``values`` at the points, (p, q), and its ``mass``, (q,).
        """
