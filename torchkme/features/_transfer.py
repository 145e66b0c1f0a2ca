"""Estimates of the Koopman operator from pairs (x, y) of a state and its successor.

The ridge estimate takes an observable g to ``sum_i (A g(y))_i k(x_i, .)``, with ``A = (K + n ridge I)^-1``. Its
eigenproblem is n by n, but smooth kernels span far fewer dimensions to within rounding, and there it is small.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._autograd import differentiating
from torchkme._inputs import widest_dtype
from torchkme._progress import progress_bar
from torchkme.features._cholesky import pivoted_cholesky
from torchkme.gram import LazyGram
from torchkme.kernels import Kernel
from torchkme.solvers import (
    DENSE_ROWS,
    Inverse,
    LandmarkBasis,
    PivotedCholesky,
    Solver,
    block_size,
    dense_eigenpairs,
    krylov_eigenpairs,
    needs_float64,
    random_columns,
    row_products,
)

_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-9}  # on the eigenvalues, by the dtype of the data
_WEAKEST_PIVOT = 1e4  # in units of eps k(x, x); weaker ones could be lost when the pivots are factorised again
_CHUNK_ENTRIES = 2**21
_WIDE_COLUMNS = 32


class Transitions(NamedTuple):
    """Trajectories laid end to end. Each row that ``is_start`` has its successor ``lag`` rows on."""

    states: Tensor
    is_start: Tensor
    lag: int

    @property
    def x(self) -> Tensor:
        return self.states[self.is_start]

    @property
    def y(self) -> Tensor:
        return self.states[self.is_start.roll(self.lag)]


@dataclass
class FiniteEstimate:
    """An estimate within the span of the r functions ``k(., centres) @ basis``.

    They are orthonormal under ``mean f(x) g(x) + ridge <f, g>``, so a regression on them is a mean of products.
    """

    gram: LazyGram  # k(x, centres), in the precision that products with the coefficients need
    centres: Tensor
    basis: Tensor
    transition: Tensor  # (r, r): the mean of f_i(x) f_j(y)

    def pull_back(self, values: Tensor, steps: int) -> Tensor:
        """The coefficients on the centres of an observable's forecast, from its (n, c) values on y."""
        products = (self.gram.T @ values).to(self.basis.dtype) / len(values)
        coefficients = self.basis @ (self._power(steps) @ (self.basis.T @ products))
        return coefficients.to(torch.promote_types(self.gram.dtype, values.dtype))

    def push_forward(self, values: Tensor, steps: int) -> Tensor:
        """Its transpose: the later weights on y of a measure, from its embedding's values on the centres."""
        coefficients = self.basis @ (self._power(steps).T @ (self.basis.T @ values))
        weights: Tensor = self.gram @ coefficients.to(self.gram.dtype)
        return weights / len(weights)

    def eigenpairs(self, count: int) -> tuple[Tensor, Tensor]:
        """By falling modulus, with the functions' coefficients on the centres. Beyond the rank both are 0."""
        values, vectors = self._spectrum
        missing = (0, max(count - len(values), 0))
        coefficients = self.basis.to(vectors.dtype) @ vectors[:, :count].detach()
        return torch.nn.functional.pad(values[:count], missing), torch.nn.functional.pad(coefficients, missing)

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        return _falling_eig(self.transition)

    def _power(self, steps: int) -> Tensor:
        power: Tensor = torch.linalg.matrix_power(self.transition, steps - 1)
        return power


class GramEstimate:
    """The ridge estimate by solves and Gram products, at any rank of the kernel. Its methods are as above."""

    def __init__(
        self,
        kernel: Kernel,
        pairs: Transitions,
        ridge: Tensor,
        solver: Solver | None,
        wide: bool,
        progress: bool | None,
    ) -> None:
        self.kernel, self.centres, self.y, self.ridge = kernel, pairs.x, pairs.y, ridge
        self.gram, self.successors = kernel(self.centres), kernel(self.y, self.centres)
        self.tolerance, self.progress = _TOLERANCE[self.gram.dtype], progress
        if wide:
            self.gram, self.successors = self.gram.widened(), self.successors.widened()
        self.inverse = Inverse(self.gram, len(self.y) * ridge, solver)

    def pull_back(self, values: Tensor, steps: int) -> Tensor:
        return self._advance(self.successors, values, steps)

    def push_forward(self, values: Tensor, steps: int) -> Tensor:
        return self._advance(self.successors.T, values, steps)

    def eigenpairs(self, count: int) -> tuple[Tensor, Tensor]:
        # On the functions' values at y the matrix is near to normal, so a small residual means a small error.
        successors = self._for_many_products(self.successors)
        values, vectors = self._leading(lambda values: successors @ self.inverse.again(values), count)
        coefficients = self.inverse(torch.view_as_real(vectors).flatten(1))
        return values, torch.view_as_complex(coefficients.unflatten(1, (-1, 2)).contiguous())

    def reduced(self, rank: int) -> FiniteEstimate:
        """The best estimate of this rank, from the leading solutions of ``L K u = n sigma^2 (K + n ridge I) u``."""
        n, later = len(self.y), self._for_many_products(self.kernel(self.y).widened())
        _, vectors = self._leading(lambda v: later @ (v - n * self.ridge * self.inverse.again(v)) / n, min(rank, n))
        basis = self.inverse(vectors.real + vectors.imag)  # rounding can turn a double root into a conjugate pair
        before, after = self.gram @ basis, self.successors @ basis
        whitening = _whitening(before.T @ (before / n + self.ridge * basis))
        transition = (before @ whitening).T @ (after @ whitening) / n
        return FiniteEstimate(self.gram, self.centres, basis @ whitening, transition)

    def _advance(self, cross: LazyGram, values: Tensor, steps: int) -> Tensor:
        solution = self.inverse(values)
        for _ in range(steps - 1):
            solution = self.inverse(cross @ solution)
        return solution

    def _for_many_products(self, gram: LazyGram) -> LazyGram | Tensor:
        """On wide points, reading a stored entry is much quicker than evaluating it."""
        is_worth_storing = self.y.shape[1] >= _WIDE_COLUMNS and len(self.y) <= DENSE_ROWS
        return gram.to_dense() if is_worth_storing else gram

    def _leading(self, multiply: Callable[[Tensor], Tensor], count: int) -> tuple[Tensor, Tensor]:
        like = self.y.new_empty(0, dtype=self.gram.dtype)
        start = random_columns(len(self.y), min(block_size(count), len(self.y)), like)
        with progress_bar("Finding the modes", self.progress) as bar:
            noise = self.tolerance / 100
            return krylov_eigenpairs(multiply, start, count, self.tolerance, noise, _falling_eig, bar.update)


def finite_estimate(
    kernel: Kernel,
    pairs: Transitions,
    ridge: Tensor,
    rank: int | None,
    centres: Tensor | int,
    progress: bool | None = None,
) -> FiniteEstimate | None:
    """The ridge or reduced-rank estimate among the kernels of some centres, in one pass over the states.

    ``centres`` holds the landmarks. A number asks for the exact estimate, on at most so many of the states; the result
    is None if those do not span the rest.
    """
    points, most = (centres, len(centres)) if isinstance(centres, Tensor) else (pairs.states, max(centres, 1))
    if (spanning := _spanning_factor(kernel(points).detach(), ridge, most)) is None:
        return None
    factor, pivots, _ = spanning
    centres = points[pivots]
    products = kernel(centres).widened().to_dense()
    span, widens = LandmarkBasis.of(products), centres.dtype == products.dtype or needs_float64(products)

    def cross(states: Tensor) -> LazyGram:
        gram: LazyGram = kernel(states, centres)
        return gram.widened() if widens else gram

    def features(rows: slice) -> Tensor:
        """Orthonormal in the RKHS. A factor of all the states holds them already, but has no gradient."""
        is_known = points is pairs.states and not differentiating()
        return factor[rows] if is_known else span.features(cross(pairs.states[rows]))

    same, across = _lagged_moments(features, pairs, len(centres), progress)
    basis = _whitening(same + ridge * _identity(same))
    if rank is not None and rank < len(centres):
        regressed = basis.T @ across
        basis = basis @ dense_eigenpairs(regressed @ regressed.T, rank)[1]
    return FiniteEstimate(cross(pairs.x), centres, span.coefficients(basis), basis.T @ across @ basis)


def spanning_tolerance(gram: LazyGram, ridge: float) -> float:
    """The remainder that the centres may leave. One with diagonal e moves the eigenvalues by ``mean(e) / ridge``."""
    largest = float(gram.diagonal().max())
    if largest == 0:
        raise ValueError("The kernel is 0 on all these states, so there is nothing to learn from. Use Gaussian().")
    rounding = _WEAKEST_PIVOT * torch.finfo(widest_dtype(gram.device)).eps * largest
    return max(_TOLERANCE[gram.dtype] * min(ridge, largest), rounding)


def _spanning_factor(gram: LazyGram, ridge: Tensor, most: int) -> PivotedCholesky | None:
    negligible = spanning_tolerance(gram, float(ridge.detach()))
    found = pivoted_cholesky(gram, most, negligible)
    return found if found.residual.mean() <= negligible else None


def _lagged_moments(
    features: Callable[[slice], Tensor], pairs: Transitions, width: int, progress: bool | None
) -> tuple[Tensor, Tensor]:
    """The means of ``f(x) f(x)'`` and of ``f(x) f(y)'``, for features that are given for a run of the states."""
    states, is_start, lag = pairs
    same = across = states.new_zeros((), dtype=widest_dtype(states.device))
    step, end = max(_CHUNK_ENTRIES // width, lag), len(states) - lag
    with progress_bar("Fitting", progress) as bar:
        for first in range(0, end, step):
            block = features(slice(first, first + step + lag))
            before, after, kept = block[:-lag], block[lag:], is_start[first : first + len(block) - lag]
            if not kept.all():
                before, after = before[kept], after[kept]
            same, across = same + row_products(before.T), across + before.T @ after
            bar.update(len(kept) / end)
    count = is_start.sum()
    return same / count, across / count


def _whitening(moments: Tensor) -> Tensor:
    """W with ``W' moments W = I``."""
    return LandmarkBasis.of(moments).coefficients(_identity(moments))


def _identity(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=like.dtype, device=like.device)


def _falling_eig(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eig(matrix)
    order = values.abs().argsort(descending=True, stable=True)
    return values[order], vectors[:, order]
