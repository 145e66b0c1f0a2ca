"""Estimates of the Koopman operator from pairs (x, y) of a state and its successor.

The ridge estimate takes an observable g to ``sum_i (A g(y))_i k(x_i, .)``, with ``A = (K + n ridge I)^-1``. Its
eigenproblem is n by n, but smooth kernels span far fewer dimensions to within rounding, and there it is small.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._inputs import widest_dtype
from torchkme.features._cholesky import pivoted_cholesky
from torchkme.gram import LazyGram
from torchkme.kernels import Kernel
from torchkme.solvers import (
    Inverse,
    LandmarkBasis,
    Solver,
    block_size,
    dense_eigenpairs,
    krylov_eigenpairs,
    random_columns,
)

_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-9}  # on the eigenvalues, by the dtype of the data
_WEAKEST_PIVOT = 1e4  # in units of eps k(x, x); weaker ones could be lost when the pivots are factorised again
_CHUNK_ENTRIES = 2**21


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


class FiniteEstimate:
    """An estimate within the span of the r functions ``k(., centres) @ basis``.

    They are orthonormal under ``mean f(x) g(x) + ridge <f, g>``, so a regression on them is a mean of products.
    """

    def __init__(self, kernel: Kernel, x: Tensor, centres: Tensor, basis: Tensor, transition: Tensor) -> None:
        self.gram, self.centres, self.basis = kernel(x, centres).widened(), centres, basis
        self.transition = transition  # (r, r): the mean of f_i(x) f_j(y)

    def pull_back(self, values: Tensor, steps: int) -> Tensor:
        """The coefficients on the centres of an observable's forecast, from its (n, c) values on y."""
        return self.basis @ (self._power(steps) @ (self.basis.T @ (self.gram.T @ values))) / len(values)

    def push_forward(self, values: Tensor, steps: int) -> Tensor:
        """Its transpose: the later weights on y of a measure, from its embedding's values on the centres."""
        weights: Tensor = self.gram @ (self.basis @ (self._power(steps).T @ (self.basis.T @ values)))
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

    def __init__(self, kernel: Kernel, pairs: Transitions, ridge: Tensor, solver: Solver | None, wide: bool) -> None:
        self.kernel, self.centres, self.y, self.ridge = kernel, pairs.x, pairs.y, ridge
        self.gram, self.successors = kernel(self.centres), kernel(self.y, self.centres)
        self.tolerance = _TOLERANCE[self.gram.dtype]
        if wide:
            self.gram, self.successors = self.gram.widened(), self.successors.widened()
        self.inverse = Inverse(self.gram, len(self.y) * ridge, solver)

    def pull_back(self, values: Tensor, steps: int) -> Tensor:
        return self._advance(self.successors, values, steps)

    def push_forward(self, values: Tensor, steps: int) -> Tensor:
        return self._advance(self.successors.T, values, steps)

    def eigenpairs(self, count: int) -> tuple[Tensor, Tensor]:
        # On the functions' values at y the matrix is near to normal, so a small residual means a small error.
        values, vectors = self._leading(lambda values: self.successors @ self.inverse(values), count)
        coefficients = self.inverse(torch.view_as_real(vectors).flatten(1))
        return values, torch.view_as_complex(coefficients.unflatten(1, (-1, 2)).contiguous())

    def reduced(self, rank: int) -> FiniteEstimate:
        """The best estimate of this rank, from the leading solutions of ``L K u = n sigma^2 (K + n ridge I) u``."""
        n, later = len(self.y), self.kernel(self.y).widened()
        _, vectors = self._leading(lambda v: later @ (v - n * self.ridge * self.inverse(v)) / n, min(rank, n))
        basis = self.inverse(vectors.real + vectors.imag)  # rounding can turn a double root into a conjugate pair
        before, after = self.gram @ basis, self.successors @ basis
        whitening = _whitening(before.T @ (before / n + self.ridge * basis))
        transition = (before @ whitening).T @ (after @ whitening) / n
        return FiniteEstimate(self.kernel, self.centres, self.centres, basis @ whitening, transition)

    def _advance(self, cross: LazyGram, values: Tensor, steps: int) -> Tensor:
        solution = self.inverse(values)
        for _ in range(steps - 1):
            solution = self.inverse(cross @ solution)
        return solution

    def _leading(self, multiply: Callable[[Tensor], Tensor], count: int) -> tuple[Tensor, Tensor]:
        like = self.y.new_empty(0, dtype=self.gram.dtype)
        start = random_columns(len(self.y), min(block_size(count), len(self.y)), like)
        return krylov_eigenpairs(multiply, start, count, self.tolerance, self.tolerance / 100, _falling_eig)


def spanning_rows(kernel: Kernel, points: Tensor, ridge: Tensor, most: int) -> Tensor | None:
    """Rows whose kernels span those of all the points, as far as the ridge lets it matter; None if ``most`` do not.

    Leaving out a remainder with diagonal e moves the eigenvalues by about ``mean(e) / ridge``.
    """
    gram = kernel(points).detach()
    largest = float(gram.diagonal().max())
    if largest == 0:
        raise ValueError(f"{kernel} is 0 on all these states, so there is nothing to learn from. Use Gaussian().")
    rounding = _WEAKEST_PIVOT * torch.finfo(widest_dtype(points.device)).eps * largest
    negligible = max(_TOLERANCE[gram.dtype] * min(float(ridge.detach()), largest), rounding)
    _, pivots, residual = pivoted_cholesky(gram, most, negligible)
    return points[pivots] if residual.mean() <= negligible else None


def on_centres(kernel: Kernel, pairs: Transitions, centres: Tensor, ridge: Tensor, rank: int | None) -> FiniteEstimate:
    """The ridge or reduced-rank estimate among the kernels of independent centres, in one pass over the states."""
    states, is_start, lag = pairs
    span = LandmarkBasis.of(kernel(centres).widened().to_dense())
    same = across = torch.zeros_like(span.lower)
    x, step = pairs.x, max(_CHUNK_ENTRIES // len(centres), lag)
    for first in range(0, len(states) - lag, step):
        features = span.features(kernel(states[first : first + step + lag], centres).widened())
        before = features[:-lag] * is_start[first : first + len(features) - lag, None]
        same, across = same.addmm(before.T, before), across.addmm(before.T, features[lag:])
    across = across / len(x)
    basis = _whitening(same / len(x) + ridge * _identity(same))
    if rank is not None and rank < len(centres):
        regressed = basis.T @ across
        basis = basis @ dense_eigenpairs(regressed @ regressed.T, rank)[1]
    return FiniteEstimate(kernel, x, centres, span.coefficients(basis), basis.T @ across @ basis)


def _whitening(moments: Tensor) -> Tensor:
    """W with ``W' moments W = I``."""
    return LandmarkBasis.of(moments).coefficients(_identity(moments))


def _identity(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=like.dtype, device=like.device)


def _falling_eig(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eig(matrix)
    order = values.abs().argsort(descending=True, stable=True)
    return values[order], vectors[:, order]
