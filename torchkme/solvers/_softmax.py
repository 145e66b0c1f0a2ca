"""The system of a Newton step for several classes.

The cross-entropy of a row with probabilities p has the Hessian ``diag(p) - p p' / sum(p) = R R'``, where
``R = diag(sqrt(p)) - p sqrt(p)' / sum(p)``. A step is ``R u`` in each row, with ``(R' K R + shift I) u`` given.
That matrix has a row for each pair of a point and a class, yet a product with it is one sweep of K.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchkme._inputs import check_fits, to_widest
from torchkme.solvers._base import Matrix, Solver
from torchkme.solvers._inverse import Inverse


def softmax_step(
    gram: Matrix, shift: Tensor, center: bool, solver: Solver, chances: Tensor, excess: Tensor
) -> tuple[Tensor, Tensor]:
    """The changes of the (n, C) coefficients and the (C,) intercept that cancel ``excess``, whose rows sum to 0."""
    n, classes = chances.shape
    check_fits("Newton's system", (n * classes, classes), torch.float64, "Use fewer rows or classes.")
    matrix, right = _Coupled(gram, chances), (-excess / chances.sqrt()).to(chances.dtype).reshape(-1, 1)
    inverse, level = Inverse(matrix, shift, solver, keep_wide=True), excess.new_zeros(classes)
    if not center:
        return matrix.mixed(inverse(right).to(excess.dtype))[..., 0], level
    constants = matrix.unmixed(torch.eye(classes, dtype=chances.dtype, device=chances.device).expand(n, -1, -1))
    changes = matrix.mixed(inverse(torch.cat([right, constants], 1)).to(excess.dtype))
    sums = changes.sum(0)  # of the coefficients, which must stay 0
    level = torch.linalg.solve(sums[:, 1:] + sums[:, 1:].trace().detach() / classes**2, sums[:, 0])
    return changes[..., 0] - changes[..., 1:] @ level, level


class _Coupled:
    """``R' K R``, or the part of it at some rows and columns. Its entry is ``K[i, j] R_i[:, a] . R_j[:, b]``."""

    is_symmetric = positive_definite = True

    def __init__(self, gram: Matrix, chances: Tensor, rows: Tensor | None = None, columns: Tensor | None = None):
        self.gram, self.chances, self.rows, self.columns = gram, chances, rows, columns
        self.shape = (
            chances.numel() if rows is None else len(rows),
            chances.numel() if columns is None else len(columns),
        )
        self.dtype, self.device = gram.dtype, gram.device

    def mixed(self, vectors: Tensor) -> Tensor:
        """``R v``, from (n C, c) to (n, C, c)."""
        chances = self.chances.to(vectors.dtype)[..., None]
        scaled = chances.sqrt() * vectors.reshape(*self.chances.shape, -1)
        return scaled - chances * (scaled.sum(1, keepdim=True) / chances.sum(1, keepdim=True))

    def unmixed(self, values: Tensor) -> Tensor:
        """``R' v``, from (n, C, c) to (n C, c)."""
        chances = self.chances.to(values.dtype)[..., None]
        means = (chances * values).sum(1, keepdim=True) / chances.sum(1, keepdim=True)
        return (chances.sqrt() * (values - means)).flatten(0, 1)

    def __matmul__(self, vectors: Tensor) -> Tensor:
        mixed = self.mixed(vectors)
        return self.unmixed((self.gram @ mixed.flatten(1)).reshape(mixed.shape))

    def bilinear(self, left: Tensor, right: Tensor) -> Tensor:
        return self.gram.bilinear(self.mixed(left).flatten(1), self.mixed(right).flatten(1))

    def __getitem__(self, index: Any) -> "_Coupled":
        return _Coupled(self.gram, self.chances, *(index if isinstance(index, tuple) else (index,)))

    def has_cheap_products(self) -> bool:
        return False  # each has a column for every class

    def diagonal(self) -> Tensor:
        shares = self.chances / self.chances.sum(1, keepdim=True)
        lengths = 1 - 2 * shares + shares.square().sum(1, keepdim=True)
        return (self.gram.diagonal()[:, None] * self.chances * lengths.clamp_min(0)).flatten().to(self.dtype)

    def to_dense(self) -> Tensor:
        classes = self.chances.shape[1]
        rows = torch.arange(self.shape[0], device=self.device) if self.rows is None else self.rows
        entries = self._directions(rows) @ self._directions(self.columns).mT
        if self.columns is not None:
            return entries.mul_(self.gram[rows // classes, self.columns // classes].to_dense())
        entries.view(len(rows), -1, classes).mul_(self.gram[rows // classes].to_dense()[..., None])
        return entries

    def _directions(self, places: Tensor | None) -> Tensor:
        """The columns of R for these pairs of a point and a class, as rows."""
        chances, classes = self.chances.to(self.dtype), self.chances.shape[1]
        places = torch.arange(chances.numel(), device=self.device) if places is None else places
        shares = (chances / chances.sum(1, keepdim=True))[places // classes]
        return chances.flatten()[places, None].sqrt() * (
            torch.nn.functional.one_hot(places % classes, classes) - shares
        )

    def widened(self) -> "_Coupled":
        return _Coupled(self.gram.widened(), to_widest(self.chances))

    def operands(self) -> list[Tensor]:
        return [*self.gram.operands(), self.chances]

    def with_operands(self, operands: Sequence[Tensor]) -> "_Coupled":
        return _Coupled(self.gram.with_operands(operands[:-1]), operands[-1])
