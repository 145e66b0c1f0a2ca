"""A guaranteed interval around MMD^2, from a low-rank part of the Gram matrix.

With ``L L' = K[pivots, pivots] + jitter I`` and features ``f_i = L^-1 K[pivots, i]``, the remainder ``K - F F'`` is
positive semi-definite with diagonal r. So for signed weights w,

    |F'w|^2 <= w'Kw <= |F'w|^2 + (sum_i |w_i| sqrt(r_i))^2.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_comparable, check_finite, check_positive
from torchkme._out_of_core.rows import spans
from torchkme.features import pivoted_cholesky
from torchkme.gram import LazyGram, spread_rows
from torchkme.kernels import Kernel, RadialKernel
from torchkme.kernels.arguments import kernel_or_default
from torchkme.solvers import LandmarkBasis

_EPS = torch.finfo(torch.float64).eps
_ENTRY_ROUNDING = 256  # of a kernel value, in units of eps times the largest; each column adds one more
_CONTRACT = 4e-10  # the error that any float64 reduction may have, for weights whose sizes sum to 2
_RANKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_FACTOR_ELEMENTS, _CHUNK_ELEMENTS = 2**24, 2**20
_PROBE_ROWS = 16381  # a prime, so that they differ from the rows that the pivots come from
_HARDEST_ROWS = 256
_TRIAL_OVERHEAD, _CHEAP_TRIAL = 3e8, 0.01  # in operations; as a share of the exact sum
_QUICKENING = 1.5  # of the fall in log width, with each doubling of the rank; a Gaussian's in 2 dimensions is 1.4
_MARGIN = 0.7  # the share of atol to aim for, as the probe only estimates the width


@dataclass(frozen=True)
class Bounds:
    """An interval that holds the biased MMD^2.

    Attributes:
        lower: At most the true value, rounding included.
        upper: At least the true value.
        rank: The number of features used, or None if the exact sum was cheaper.
    """

    lower: float
    upper: float
    rank: int | None


@torch.no_grad()
def mmd2_bounds(x: ArrayLike, y: ArrayLike, kernel: Kernel | None = None, atol: float = 1e-6) -> Bounds:
    """An interval no wider than ``atol`` that is certain to hold the biased :func:`mmd2` of these samples.

    Time is linear where the Gram matrix is numerically of low rank: for smooth kernels on points that lie near a
    space of about 3 dimensions or fewer. Elsewhere it is that of the exact float64 sum, to which it falls back. The
    interval covers the computation, not the sampling of the rows; for that, use :func:`two_sample_test`.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars.
        y: A sample of shape (m, d).
        kernel: A positive definite kernel; by default a Gaussian with the pooled median as its bandwidth.
        atol: The largest width to accept.

    Returns:
        The :class:`Bounds`.

    Raises:
        ValueError: If the kernel is not positive definite, a cell is not finite, or atol is below rounding.

    Example:
        >>> bounds = mmd2_bounds(torch.randn(100_000, 2), torch.randn(100_000, 2) + 0.1)
        >>> bounds.upper - bounds.lower <= 1e-6
        True
    """
    (x, y), kernel, atol = as_comparable(x, y), kernel_or_default(kernel), check_positive(atol, "atol")
    if not kernel.is_positive_definite:
        raise ValueError(f"kernel must be positive definite, such as Gaussian(); got {kernel}. Use mmd2 instead.")
    check_finite(x=x, y=y)
    pooled = torch.cat([x, y])
    if not pooled.is_floating_point() and 2**23 <= pooled.double().abs().max() < 2**53:
        pooled = pooled.double()  # float32 would round these integers
    problem = _Problem(kernel(pooled).widened(), len(x), pooled.shape[1])
    if not (finest := 3 * problem.exact_error) <= atol:
        raise ValueError(f"atol={atol:g} is below the rounding of float64 for this kernel. Use at least {finest:.2g}.")
    is_narrow = isinstance(kernel, RadialKernel) and pooled.is_cpu and pooled.shape[1] <= 3
    if is_narrow and 3 * (allowance := problem.exact_error + _CONTRACT * problem.largest) <= atol:
        return _around(problem.gram.bilinear(problem.weights).item(), allowance)  # which takes linear time
    aim, hardest = _MARGIN * atol, pooled.new_empty(0, dtype=torch.long)
    for rank in _RANKS:
        if not problem.is_worth_trying(rank):
            break
        pivots = problem.pivots(rank, hardest)
        widths, missed = problem.probe(pivots)
        if len(enough := (widths <= aim).nonzero()):
            bounds, missed = problem.bounds(pivots[: int(enough[0]) + 1])
            if bounds.upper - bounds.lower <= atol:
                return bounds
            aim /= 2
        elif problem.is_hopeless(widths, aim):
            break
        hardest = torch.cat([hardest, missed])  # rare rows escape subsamples, so those found may be pivots next time
    return problem.exact()


def _around(value: float, error: float) -> Bounds:
    return Bounds(max(0.0, value - error), value + error, None)


class _Problem:
    """``w'Kw`` for a float64 K, with weights ``1 / n`` on the first n rows and ``-1 / m`` on the other m."""

    def __init__(self, gram: LazyGram, n: int, dimension: int) -> None:
        self.gram, self.n, self.rows, self.dimension = gram, n, gram.shape[0], dimension
        parts = spans(self.rows, max(1, _CHUNK_ELEMENTS // dimension))
        self.diagonal = torch.cat([gram[part, part].diagonal() for part in parts])
        self.weights = torch.full_like(self.diagonal, 1 / n)
        self.weights[n:] = -1 / (self.rows - n)
        self.largest = max(self.diagonal.max().item(), math.sqrt(torch.finfo(torch.float64).tiny))
        self.entry_error = (_ENTRY_ROUNDING + dimension) * _EPS * self.largest
        self.exact_error = 4 * self.entry_error + self.rows * _EPS * self.largest  # of the plain sum

    def is_worth_trying(self, rank: int) -> bool:
        return self._trial_cost(rank) < self._exact_cost()

    def is_hopeless(self, widths: Tensor, aim: float) -> bool:
        """Whether no rank worth trying would reach the aim, even if the widths fell ever faster from here."""
        rank, width = len(widths), widths[-1].item() if len(widths) else 0.0
        if not width or self._trial_cost(2 * rank) < _CHEAP_TRIAL * self._exact_cost():
            return False
        drop = math.log(widths[rank // 2].item() / width)
        while self.is_worth_trying(rank := 2 * rank):
            drop *= _QUICKENING
            width *= math.exp(-drop)
        return width > aim

    def _exact_cost(self) -> float:
        """In floating-point operations, at 40 for a kernel's profile."""
        return self.rows**2 / 2 * (2 * self.dimension + 40)

    def _trial_cost(self, rank: int) -> float:
        visited = self.rows + self._pool_size(rank) + min(self.rows, _PROBE_ROWS)
        return visited * rank * (rank + 2 * self.dimension + 100) + _TRIAL_OVERHEAD

    def pivots(self, rank: int, hardest: Tensor) -> Tensor:
        pool = torch.cat([spread_rows(self._pool_size(rank), self.rows, self.gram.device), hardest])
        # Pivots below the jitter would add nothing.
        return pool[pivoted_cholesky(self.gram[pool, pool], rank, atol=self._rounding(rank)).pivots]

    def probe(self, pivots: Tensor) -> tuple[Tensor, Tensor]:
        """On a subsample: the width that each leading part of the pivots would give, and the rows worst explained."""
        basis, totals = self._basis(pivots), self.weights.new_zeros(len(pivots))
        residuals = torch.zeros_like(self.diagonal)
        for start, count in ((0, self.n), (self.n, self.rows - self.n)):
            probe = start + spread_rows(min(count, _PROBE_ROWS // 2), count, self.gram.device)
            for part in probe.split(_CHUNK_ELEMENTS // max(1, len(pivots))):
                explained = basis.features(self.gram[part, pivots]).square_().cumsum_(1)
                roots = (self.diagonal[part, None] - explained).clamp_min_(0).sqrt_()
                totals += roots.sum(0) / len(probe)
                residuals[part] = roots[:, -1:].square().sum(1)
        return totals.square(), self._worst(residuals)

    def bounds(self, pivots: Tensor) -> tuple[Bounds, Tensor]:
        """The interval from one pass over the rows, and the rows worst explained.

        The computed features solve ``L f = K[pivots, i] + e`` with each ``|e_j| <= rounding``, and the jitter keeps
        ``|L^-1 e|^2 <= rounding``. The allowances below follow from these two facts.
        """
        rank, basis = len(pivots), self._basis(pivots)
        rounding, residuals, sums = self._rounding(rank), self.diagonal.clone(), []
        for part in spans(self.rows, min(4096, _CHUNK_ELEMENTS // rank)):
            features = basis.features(self.gram[part, pivots])
            sums.append(self.weights[part] @ features)
            residuals[part] -= torch.linalg.vector_norm(features, dim=1).square_()
        projection = torch.stack(sums).sum(0)
        coefficients = basis.coefficients(projection[:, None])
        value = projection.square().sum().item()
        summing = 4 * (4096 + len(sums)) * _EPS * math.sqrt(value * self.largest)
        slack = 4 * rounding * (coefficients.abs().sum().item() + 2) + summing
        roots = (residuals.clamp_min(0) + 3 * rounding).sqrt_().add_(math.sqrt(rounding))
        remainder = (self.weights.abs() @ roots).item() ** 2
        return Bounds(max(0.0, value - slack), value + slack + remainder, rank), self._worst(residuals)

    def exact(self) -> Bounds:
        """A triangle is always summed pair by pair, and so has no error but rounding."""
        value = 2 * self.gram.triu().bilinear(self.weights) + self.diagonal @ self.weights.square()
        return _around(value.item(), self.exact_error)

    def _worst(self, residuals: Tensor) -> Tensor:
        return residuals.topk(min(_HARDEST_ROWS, self.rows)).indices

    def _pool_size(self, rank: int) -> int:
        return min(self.rows, 128 * rank, max(2 * rank, _FACTOR_ELEMENTS // rank))

    def _rounding(self, rank: int) -> float:
        """Of one entry: the kernel's own, and the backward error of a Cholesky step or a triangular solve."""
        return self.entry_error + rank * _EPS * self.largest

    def _basis(self, pivots: Tensor) -> LandmarkBasis:
        """Half of the jitter outweighs all rounding in the block, so the remainder is truly semi-definite."""
        block = self.gram[pivots, pivots].to_dense()
        block.diagonal().add_(2 * len(pivots) * self._rounding(len(pivots)))
        return LandmarkBasis.of(block)
