"""Mercer's decomposition and kernel PCA: the leading eigenpairs of ``sqrt(w) K sqrt(w)``, plain and centred."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._columns import named_copy
from torchkme._inputs import ArrayLike, as_sample, check_finite, check_fits, check_rank, to_widest, working_dtype
from torchkme._numerics import safe_sqrt
from torchkme.embedding._embedding import Embedding
from torchkme.embedding._fitness import probabilities
from torchkme.features import pivoted_cholesky
from torchkme.gram import LazyGram, spread_rows
from torchkme.kernels import Kernel
from torchkme.solvers import block_size, eigenpairs, falling_eigh, krylov_eigenpairs, random_columns

_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}  # on each residual, relative to its eigenvalue
_FLOAT32_RANGE = 1e-3  # eigenvalues below this share of the largest need float64
_ROUNDING = 256  # in units of eps times the trace; smaller eigenvalues are 0
_DENSE_ROWS = 256
_ANCHORS = 256


class Mercer(NamedTuple):
    """``k(x, y) = sum_j eigenvalues[j] e_j(x) e_j(y)``, to the rank that was asked for.

    Attributes:
        eigenvalues: (rank,), falling. Beyond the kernel's numerical rank they are 0, and so are their functions.
        eigenfunctions: The batch of the e_j, which are orthonormal under the measure. At (m, d) points it gives
            (rank, m) values. Its weights are float64 where float32 would lose the smallest eigenvalue.
    """

    eigenvalues: Tensor
    eigenfunctions: Embedding


class KernelPCA(NamedTuple):
    """The directions in the RKHS along which a sample varies most.

    Attributes:
        eigenvalues: (rank,), the variances along them, falling. scikit-learn's are n times these.
        components: The batch of those directions, orthonormal in the RKHS. ``components.inner(mu - nu)`` gives the
            coordinates of a difference of embeddings.
        scores: (n, rank), the centred coordinates of the sample.
        offsets: (rank,), the coordinates of its mean embedding.
    """

    eigenvalues: Tensor
    components: Embedding
    scores: Tensor
    offsets: Tensor

    def transform(self, points: ArrayLike) -> Tensor:
        """The (m, rank) centred coordinates of (m, d) points."""
        points = as_sample(points, "points", 0)
        return (self.components(points).T - self.offsets).to(working_dtype(points, self.scores))


def mercer(kernel: Kernel | None, x: ArrayLike, rank: int, weights: ArrayLike | None = None) -> Mercer:
    """The leading eigenvalues and eigenfunctions of a kernel under the distribution of a sample.

    It takes memory linear in n, checks each pair's residual, and is differentiable in reverse mode.

    Args:
        kernel: A positive definite kernel. None means ``Gaussian("median")``.
        x: The sample, or the nodes of a quadrature rule, of shape (n, d).
        rank: The number of eigenpairs.
        weights: One per row, none negative, scaled to sum to 1. Rows of weight 0 are left out.

    Returns:
        A :class:`Mercer`, with the eigenvalues and eigenfunctions.

    Raises:
        ValueError: If the kernel is not positive definite, or the weights are not one for each row.

    Example:
        >>> mercer(Gaussian(1.0), torch.randn(50_000), rank=3).eigenvalues.round(decimals=2)
        tensor([0.6200, 0.2400, 0.0900])
    """
    measure = Embedding(kernel, named_copy(as_sample(x, "x")), weights)
    if measure.batch_shape or not measure.kernel.is_positive_definite:
        raise ValueError(f"mercer needs a positive definite kernel and one weight per row, got {measure}.")
    if weights is not None and not (present := measure.weights != 0).all() and present.any():
        measure = Embedding(measure.kernel, measure.atoms[present], measure.weights[present])
    values, vectors, roots = _weighted_eigenpairs(measure, rank, centred=False)
    coefficients = (roots * vectors / values.masked_fill(values == 0, torch.inf)).T
    return Mercer(values.to(measure.weights.dtype), measure.with_weights(coefficients))


def kernel_pca(kernel: Kernel | None, x: ArrayLike, rank: int) -> KernelPCA:
    """Principal component analysis in the kernel's feature space. For the arguments, see :func:`mercer`.

    Returns:
        A :class:`KernelPCA`, with the variances and their directions.

    Raises:
        ValueError: If the kernel is neither positive definite nor ``Energy()``.

    Example:
        >>> kernel_pca(Gaussian(1.0), torch.randn(1000, 3), rank=2).transform(torch.randn(5, 3)).shape
        torch.Size([5, 2])
    """
    sample = Embedding(kernel, named_copy(as_sample(x, "x")))
    if not sample.kernel.is_conditionally_positive:
        raise ValueError(f"kernel_pca needs a positive definite kernel, or Energy(), got {kernel}.")
    values, vectors, roots = _weighted_eigenpairs(sample, rank, centred=True)
    deviations, n, dtype = safe_sqrt(values), len(roots), sample.weights.dtype
    scores = vectors * deviations / roots
    components = sample.with_weights((roots * vectors / deviations.masked_fill(values == 0, torch.inf)).T)
    # Every row's score is its value less the offset, so a few rows spare a whole sweep.
    rows = spread_rows(min(n, _ANCHORS), n, scores.device)
    offsets = (components(sample.atoms[rows]).T - scores[rows]).mean(0)
    return KernelPCA(values.to(dtype), components, scores.to(dtype), offsets)


def _weighted_eigenpairs(measure: Embedding, rank: int, centred: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The eigenvalues, (n, rank) unit eigenvectors and (n, 1) roots of the weights, in the precision that they need."""
    check_finite(x=measure.atoms)
    gram, roots = measure.kernel(measure.atoms), probabilities(to_widest(measure.weights)).sqrt()[:, None]
    problem = _Problem(gram, check_rank(rank, "rank", len(roots)), centred, measure.weights.dtype)
    values, vectors = eigenpairs(problem.find, problem.multiply, [roots, *gram.operands()])
    return values, vectors, roots.to(values.dtype)


@dataclass
class _Problem:
    """Of ``gram`` only the formula is used. The operands arrive as arguments, so that they can be differentiated."""

    gram: LazyGram
    rank: int
    centred: bool
    dtype: torch.dtype

    def multiply(self, columns: Tensor, roots: Tensor, *operands: Tensor) -> Tensor:
        """The matrix times the columns, with the Gram product in the columns' precision."""
        weighted = (roots * self._centre(columns.to(roots.dtype), roots)).to(columns.dtype)
        return self._centre(roots * (self.gram.with_operands(operands) @ weighted), roots).to(columns.dtype)

    def find(self, roots: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor]:
        gram, n = self.gram.with_operands(operands).widened(), len(roots)
        if n <= max(_DENSE_ROWS, 3 * block_size(self.rank)):
            check_fits("A dense spectrum", (n, 3 * n), roots.dtype, "Ask for a lower rank, which is found matrix-free.")
            matrix = roots * gram.to_dense() * roots.T
            values, vectors = falling_eigh(self._centre(self._centre(matrix, roots).T, roots))
            size = float(torch.linalg.matrix_norm(matrix))
        else:
            values, vectors, size = self._matrix_free(gram, roots, operands)
        values, vectors = values[: self.rank], vectors[:, : self.rank]
        values = values.where(values > _ROUNDING * torch.finfo(values.dtype).eps * size, 0)
        dtype = self._precision(values, size, roots)
        return values.to(dtype), vectors.to(dtype)

    def _matrix_free(self, gram: LazyGram, roots: Tensor, operands: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, float]:
        """Starts from a low-rank factor. If its remainder is negligible, that is the answer, without any sweep."""
        n, width, tolerance = len(roots), block_size(self.rank), _TOLERANCE[self.dtype]
        if gram.positive_definite:
            factor, _, residual = pivoted_cholesky(gram, 2 * width + int(1.5 * math.sqrt(n)))
            factor, remainder = factor.mul_(roots), float(residual @ roots.square()[:, 0])
            mean = roots.T @ factor
            centred = factor.addmm_(roots, mean, alpha=-1) if self.centred else factor
            values, mixtures = falling_eigh(centred.T @ centred)
            size = float(values[:1].sum() + self.centred * mean.square().sum())
            rounding = _ROUNDING * torch.finfo(roots.dtype).eps * size
            values = values[:width][values[:width] > rounding]
            start = centred @ (mixtures[:, : len(values)] * values.rsqrt())
            values = torch.nn.functional.pad(values, (0, width - len(values)))
            if remainder <= tolerance * values[self.rank - 1] + rounding:
                return values, torch.nn.functional.pad(start, (0, width - start.shape[1])), size
            dtype = self._precision(values[: self.rank], size, roots) if values[self.rank - 1] else roots.dtype
        else:
            start, size, dtype = roots[:, :0], float(gram[:1].mean().abs()), roots.dtype
        start = start[:, : width - 2]  # random columns can reach what the factor missed
        start = torch.cat([start, self._centre(random_columns(n, width - start.shape[1], roots), roots)], 1)
        values, vectors = krylov_eigenpairs(
            lambda columns: self.multiply(columns.to(dtype), roots, *operands).to(roots.dtype),
            start,
            self.rank,
            tolerance,
            noise=(2 if dtype == torch.float32 else _ROUNDING) * torch.finfo(dtype).eps * size,
        )
        return values, vectors, size

    def _precision(self, values: Tensor, size: float, roots: Tensor) -> torch.dtype:
        return roots.dtype if ((values > 0) & (values < _FLOAT32_RANGE * size)).any() else self.dtype

    def _centre(self, columns: Tensor, roots: Tensor) -> Tensor:
        return columns - roots * (roots * columns).sum(0) if self.centred else columns
