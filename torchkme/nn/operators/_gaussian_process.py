"""Gaussian processes. The posterior mean is ridge regression with the noise variance for its shift."""

from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor

from torchkme._inputs import (
    ArrayLike,
    Randomness,
    as_generator,
    as_sample,
    check_count,
    check_fits,
    widest_dtype,
    working_dtype,
)
from torchkme.features import as_query, cross_gram
from torchkme.gram import LazyGram
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import as_of_now, resolved, solvable
from torchkme.nn._fitted import FittedModule, as_scalar, check_ridge
from torchkme.nn.operators._regression import ExactRegression, FunctionState
from torchkme.solvers import Cholesky, ConvergenceError, Inverse, Solver, exact_solver

_CHUNK_ENTRIES = 2**21  # of k(x, x_new) at a time
_JITTERS = (1e-10, 1e-8, 1e-6, 1e-4)  # as shares of the prior variance


class _State(FunctionState):
    noise: Annotated[Tensor, ""]


class _Evidence:
    """``k(z, x) (K + noise I)^-1 k(x, z)``, in float64, as it nearly cancels the prior near the data."""

    def __init__(self, state: _State, solver: Solver, queries: int) -> None:
        self.kernel, self.points = state.kernel, state.points
        gram = self.kernel(self.points).widened()
        self.lower, self.inverse = None, Inverse(gram, state.noise, solver)
        if isinstance(solver.choose(gram, queries), Cholesky):  # half of a solve then suffices
            dense = gram.to_dense()
            dense.diagonal().add_(state.noise.to(dense))
            lower, failure = torch.linalg.cholesky_ex(dense)
            self.lower = None if failure else lower

    def halves(self, x_new: Tensor) -> tuple[Tensor, Tensor]:
        """Two (n, q) matrices, whose product ``left.T @ right`` it is."""
        cross = cross_gram(self.kernel, x_new, self.points, "x_new").widened().to_dense().mT
        if self.lower is None:
            return cross, self.inverse(cross)
        half = torch.linalg.solve_triangular(self.lower, cross, upper=False)
        return half, half


class ProcessValues:
    """The joint normal distribution of a process's values at q points, without the observation noise.

    Each part is computed when asked for. Several outputs are independent, and share one covariance.
    """

    def __init__(self, kernel: Kernel, x_new: Tensor, state: _State | None, solver: Solver) -> None:
        self._kernel, self._state, self._solver = kernel, state, solver
        self._x_new = x_new.clone()  # the caller may reuse its buffer
        self._dtype = working_dtype(x_new) if state is None else working_dtype(x_new, state.intercept)

    @property
    def mean(self) -> Tensor:
        """(q,), or (q, e) for several outputs."""
        if (state := self._state) is None:
            return self._x_new.new_zeros(len(self._x_new), dtype=self._dtype)
        return state.forward(self._x_new)

    @property
    def variance(self) -> Tensor:
        """(q,), never negative, in memory linear in n + q."""
        variance = self._prior().diagonal()
        if self._state is not None:
            chunks = self._x_new.split(max(_CHUNK_ENTRIES // len(self._state.points), 1))
            variance = variance - torch.cat([torch.mul(*self._halves(self._state, chunk)).sum(0) for chunk in chunks])
        return variance.clamp_min(0).to(self._dtype)

    @property
    def covariance(self) -> Tensor:
        """(q, q)."""
        return self._covariance().to(self._dtype)

    def sample(self, count: int, generator: Randomness = None) -> Tensor:
        """``count`` joint draws, (count, q) or (count, q, e). Gradients pass through them."""
        covariance, mean, generator = self._covariance(), self.mean, as_generator(generator)
        level = self._prior().diagonal().detach() + torch.finfo(covariance.dtype).tiny
        for jitter in _JITTERS:  # a covariance on close points is singular up to rounding
            lower, failure = torch.linalg.cholesky_ex(
                covariance.diagonal_scatter(covariance.diagonal() + jitter * level)
            )
            if not failure:
                break
        else:
            raise ConvergenceError("The covariance is not positive definite. Check x_new for NaN, or raise the noise.")
        shape = (len(mean), check_count(count, "count"), *mean.shape[1:])
        normal = torch.randn(shape, generator=generator, device=mean.device if generator is None else generator.device)
        return mean + torch.tensordot(lower, normal.to(lower), 1).transpose(0, 1).to(mean.dtype)

    def _prior(self) -> LazyGram:
        return self._kernel(self._x_new).widened()

    def _covariance(self) -> Tensor:
        q, n = len(self._x_new), 0 if self._state is None else len(self._state.points)
        wide = widest_dtype(self._x_new.device)
        check_fits("A covariance's factor", (max(n, q), q), wide, "Use the variance, or fewer points.")
        if self._state is None:
            return self._prior().to_dense()
        left, right = self._halves(self._state, self._x_new)
        covariance = torch.addmm(self._prior().to_dense(), left.mT, right, alpha=-1)
        return (covariance + covariance.mT) / 2

    def _halves(self, state: _State, x_new: Tensor) -> tuple[Tensor, Tensor]:
        return state.cached("evidence", lambda: _Evidence(state, self._solver, len(self._x_new))).halves(x_new)


class GaussianProcess(FittedModule[_State]):
    """A process with mean 0 and the kernel for its covariance, observed with normal noise.

    Args:
        kernel: A positive definite kernel; multiply it by the variance of the signal. By default a Gaussian with
            the median bandwidth.
        noise: The variance of the noise: a number, or a scalar tensor or parameter, which gets gradients.
        solver: An exact solver from :mod:`torchkme.solvers`.

    Shape:
        x is (n, d), y is (n,) or (n, e), and x_new is (q, d). The result is a :class:`ProcessValues`.

    Example:
        >>> x = torch.randn(100, 1)
        >>> posterior = GaussianProcess(Gaussian(1.0), noise=0.01).fit(x, x[:, 0].sin())([0.0, 5.0])
        >>> posterior.mean.shape, posterior.variance.shape, posterior.sample(3).shape
        (torch.Size([2]), torch.Size([2]), torch.Size([3, 2]))
    """

    state_type = _State
    has_lazy_results = True

    def __init__(self, kernel: Kernel | None = None, *, noise: Tensor | float, solver: Solver | None = None) -> None:
        super().__init__()
        self.kernel, self.noise, self.solver = solvable(kernel), check_ridge(noise, "noise"), exact_solver(solver)

    def fit(self, x: ArrayLike, y: ArrayLike) -> "GaussianProcess":
        """Solves and stores the result, detached. To train through the solve, use ``context=``."""
        return self._fit(x, y)

    def forward(self, x_new: ArrayLike, context: Sequence[ArrayLike] | None = None) -> ProcessValues:
        """The posterior at these points, from the stored fit or from ``context=(x, y)``."""
        state = self._state(context)
        x_new = as_query(state.kernel, x_new, state.points, "x_new")
        return ProcessValues(state.kernel, x_new, state, self.solver)

    def prior(self, x_new: ArrayLike) -> ProcessValues:
        """The process before any data. After a fit it has the fit's kernel; before, a median is taken on x_new."""
        x_new = as_sample(x_new, "x_new")
        kernel = as_of_now(resolved(self.kernel, x_new)) if self.fitted is None else self.fitted.kernel
        return ProcessValues(kernel, kernel.ordered(x_new, "x_new"), None, self.solver)

    def _solve(self, x: Tensor, y: Tensor) -> _State:
        kernel, noise = resolved(self.kernel, x), as_scalar(self.noise)
        function = ExactRegression(kernel, x, noise, False, self.solver).fit(y.reshape(len(y), -1))
        return _State.of(function, y.shape[1:], noise=noise)
