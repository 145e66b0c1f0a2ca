"""Ridge regression among the functions ``sum_j a_j k(z_j, .)`` on m landmarks z.

With C the (n, m) matrix ``k(x, z)``, whose columns are centred if there is an intercept, the normal equations are

    (C'C / n + ridge k(z, z)) a = C'y / n

Forming C'C takes one pass of n m^2 operations. On many rows it is quicker to form it on a subsample only, and let
that precondition a few fused products, much as Falkon does (Rudi, Carratino and Rosasco, 2017).
"""

from collections.abc import Callable
from functools import partial
from numbers import Integral

import torch
from torch import Tensor

from torchkme._columns import columns_of, in_order
from torchkme._inputs import ArrayLike, as_comparable, as_sample, check_finite, check_fits, widest_dtype
from torchkme._progress import progress_bar
from torchkme.solvers._base import ConvergenceError, Matrix, Method, Report
from torchkme.solvers._cholesky import row_products
from torchkme.solvers._conjugate_gradient import iterate
from torchkme.solvers._landmarks import LandmarkBasis, needs_float64

Gram = Callable[..., Matrix]  # a kernel with a fixed bandwidth

_CHUNK_ENTRIES = 2**21  # of C at a time
_SUBSAMPLE_PER_LANDMARK = 48
_MAX_ITERATIONS = 200


class Nystrom(Method):
    """An approximation for millions of rows, which looks for the answer among the kernels of a few landmarks.

    It serves ridge regression, conditional embeddings, their independence loss and Koopman operators. Time is linear
    in the rows, and a fit needs ``landmarks ** 2`` memory beside the data.

    Args:
        landmarks: How many rows to draw at random, or the (m, d) points themselves.
        tolerance: On the normal equations, in a norm where it is about the relative error of the fitted values.
            For its default, see :class:`Solver`.
        seed: Equal seeds draw equal rows.
        progress: Whether to show a bar. By default one appears after a few seconds, on a terminal or in a notebook.

    Example:
        >>> x = torch.randn(20_000, 2)
        >>> model = KernelRidge(Gaussian(1.0), ridge=1e-5, solver=Nystrom(100)).fit(x, x[:, 0].sin())
    """

    def __init__(
        self,
        landmarks: int | ArrayLike = 1000,
        tolerance: float | None = None,
        *,
        seed: int = 0,
        progress: bool | None = None,
    ) -> None:
        super().__init__(tolerance)
        self.landmarks: int | Tensor
        if isinstance(landmarks, Integral | float):
            if not isinstance(landmarks, Integral) or landmarks < 1:
                raise ValueError(f"landmarks must be a whole number of at least 1, or points; got {landmarks}.")
            self.landmarks = int(landmarks)
        else:
            self.landmarks = as_sample(landmarks, "landmarks")  # type: ignore[arg-type]
            check_finite(landmarks=self.landmarks)
        self.seed, self.progress = seed, progress

    def landmarks_for(self, x: Tensor) -> Tensor:
        """The given points, or random rows of x: all, if it has no more."""
        if isinstance(self.landmarks, Tensor):
            landmarks = in_order(self.landmarks, columns_of(x), "landmarks", "x")
            return as_comparable(landmarks.to(x.device), x[:1], ("landmarks", "x"))[0]
        return self.random_rows(x, self.landmarks)

    def random_rows(self, x: Tensor, count: int) -> Tensor:
        return x[torch.randperm(len(x), generator=torch.Generator().manual_seed(self.seed), device="cpu")[:count]]


class NormalEquations:
    """The matrix of the normal equations, summed in float64 over chunks of rows. Gradients pass through it."""

    def __init__(self, kernel: Gram, landmarks: Tensor, ridge: Tensor, center: bool, solver: Nystrom) -> None:
        self.wide = widest_dtype(landmarks.device)
        check_fits("The landmarks' Gram matrix", (len(landmarks),) * 2, self.wide, "Use fewer landmarks.")
        self.kernel, self.landmarks, self.center, self.solver = kernel, landmarks, center, solver
        gram = kernel(landmarks).widened().to_dense()
        self.widens = landmarks.dtype == self.wide or needs_float64(gram)
        self.penalty = ridge.to(gram) * gram
        self.origin = gram.detach().mean(1, keepdim=True)  # sums about it lose fewer digits
        self.count, self.sums, self.products = 0, torch.zeros_like(self.origin), torch.zeros_like(gram)

    def add(self, x: Tensor, progress: bool | None = False) -> "NormalEquations":
        with progress_bar("Landmarks", progress) as bar:
            for chunk in x.split(max(_CHUNK_ENTRIES // len(self.landmarks), 1)):
                cross = self.kernel(self.landmarks, chunk)
                rows = (cross.widened() if self.widens else cross).to_dense().to(self.wide).sub_(self.origin)
                self.sums = self.sums + rows.sum(1, keepdim=True)
                self.products = self.products + row_products(rows)
                bar.update(len(chunk) / max(len(x), 1))
        self.count += len(x)
        return self

    def means(self) -> Tensor:
        """The (m, 1) column means of C before centring."""
        return self.origin + self.sums / self.count

    def factorise(self) -> tuple[LandmarkBasis, Tensor]:
        """The basis that it makes orthonormal, and its penalty: raised above rounding, as landmarks may coincide."""
        drift = self.sums / self.count
        moments = self.products / self.count - drift * drift.mT
        if not self.center:
            moments = moments + self.means() * self.means().mT
        limits = torch.finfo(self.wide)
        rounding = 8 * limits.eps * (moments + self.penalty + drift.square()).trace().detach() + limits.tiny**0.5
        penalty = self.penalty + rounding * torch.eye(len(moments), dtype=self.wide, device=moments.device)
        return LandmarkBasis.of(moments + penalty), penalty


def solve_directly(basis: LandmarkBasis, right: Tensor, solver: Nystrom, dtype: torch.dtype) -> Tensor:
    """With the basis of the whole matrix."""
    whitened = basis.coordinates(right)
    solution = basis.coefficients(whitened)
    with torch.no_grad():
        residual = basis.coordinates(right - basis.lower @ (basis.lower.mT @ solution))
        _conclude(solver, _relative(residual, whitened), 0, dtype)
    return solution


def pays_to_iterate(rows: int, landmarks: int, columns: int) -> bool:
    """Whether some 25 fused float32 sweeps beat ``landmarks`` float64 multiply-adds for each entry of C."""
    return landmarks >= 600 + 100 * columns and rows >= 6 * _SUBSAMPLE_PER_LANDMARK * landmarks


def solve_iteratively(equations: NormalEquations, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The coefficients and the mean of ``C a`` before centring, from equations that hold no rows yet. No gradients."""
    solver, landmarks, wide = equations.solver, equations.landmarks, equations.wide
    basis, penalty = equations.add(solver.random_rows(x, _SUBSAMPLE_PER_LANDMARK * len(landmarks))).factorise()
    gram, transposed = equations.kernel(x, landmarks), equations.kernel(landmarks, x)

    def gradient(errors: Tensor, coefficients: Tensor) -> Tensor:
        errors = errors - errors.mean(0) if equations.center else errors
        return basis.coordinates((transposed @ errors).to(wide) / len(x) + penalty @ coefficients)

    def multiply(precision: torch.dtype, whitened: Tensor) -> Tensor:
        coefficients = basis.coefficients(whitened)
        return gradient(gram @ coefficients.to(precision), coefficients)

    goal, _ = solver.goal_and_limit(targets.dtype)
    coefficients = penalty.new_zeros(len(landmarks), targets.shape[1])
    residual = right = gradient(targets, coefficients)
    error, iterations = 1.0, 0
    for precision in (targets.dtype, wide, wide):
        product = partial(multiply, precision)
        step, spent = iterate(product, lambda same: same, _MAX_ITERATIONS, solver.progress, residual, goal / error)
        coefficients, iterations = coefficients + basis.coefficients(step), iterations + spent
        fitted = gram @ coefficients
        residual = -gradient(fitted - targets, coefficients)
        if (error := _relative(residual, right)) <= goal:
            break
    _conclude(solver, error, iterations, targets.dtype)
    return coefficients, fitted.mean(0)


def _relative(residual: Tensor, right: Tensor) -> float:
    return float((residual.norm(dim=0) / right.norm(dim=0).clamp_min(torch.finfo(right.dtype).tiny)).max())


def _conclude(solver: Nystrom, error: float, iterations: int, dtype: torch.dtype) -> None:
    solver.report = Report(error, iterations)
    _, limit = solver.goal_and_limit(dtype)
    if error > limit:
        raise ConvergenceError(
            f"The relative residual of the landmarks' normal equations is {error:.2g} after {iterations} iterations, "
            f"above the tolerance of {limit:.2g}. Raise the ridge, or give the solver a larger tolerance."
        )
