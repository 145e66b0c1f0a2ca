"""Gaussian processes. The posterior mean is ridge regression with the noise variance for its shift."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated, Any

import torch
from torch import Tensor

from torchkme._columns import columns_of, named
from torchkme._inputs import (
    ArrayLike,
    Randomness,
    as_generator,
    as_sample,
    check_count,
    check_fits,
    to_widest,
    widest_dtype,
    working_dtype,
)
from torchkme._progress import progress_bar
from torchkme._state import Saved, check_shapes
from torchkme.features import as_query, cross_gram
from torchkme.features.tuning import choose, is_default
from torchkme.gram import LazyGram
from torchkme.kernels import Kernel, Multiple
from torchkme.kernels.arguments import as_of_now, resolved, solvable
from torchkme.nn._fitted import FittedModule, as_row_weights, as_scalar, check_ridge
from torchkme.nn.operators._regression import ExactRegression, FunctionState, for_gradients
from torchkme.solvers import ConvergenceError, QuadraticForms, Solver, exact_solver, log_determinant

_CHUNK_ENTRIES = 2**21  # of k(x, x_new) at a time
_JITTERS = (1e-10, 1e-8, 1e-6, 1e-4)  # as shares of the prior variance


class _State(FunctionState):
    """Row i has the noise ``noise / importance[i]``. Output j has ``scales[j]`` times the kernel; the first has 1."""

    noise: Annotated[Tensor, "*s"]
    scales: Annotated[Tensor | None, "*s"]
    importance: Annotated[Tensor | None, "n"]

    def shift(self) -> Tensor:
        return self.noise if self.scales is None else self.noise[0]

    def _check(self) -> None:
        super()._check()
        check_shapes(
            {"fitted.noise": (self.noise, "*e")}, **{"*e": () if self.scales is None else self.intercept.shape}
        )

    def weighted(self, gram: LazyGram) -> Any:
        """``k(points)`` in float64, scaled on both sides so that all rows have the same noise."""
        return gram.widened() if self.importance is None else gram.widened().weighted(to_widest(self.importance).sqrt())

    def cross(self, x_new: Tensor) -> Tensor:
        """The (n, q) ``k(points, x_new)``, likewise. Float64, as its forms all but cancel the prior."""
        cross = cross_gram(self.kernel, x_new, self.points, "x_new").widened().to_dense().mT
        return cross if self.importance is None else cross * to_widest(self.importance).sqrt()[:, None]


class ProcessValues:
    """The joint normal distribution of a process's values at q points, without the observation noise.

    Each part is computed when asked for. Several outputs are independent. Under a given noise they share one
    covariance. Under a learnt one each has its own scale, so the variance and the covariance end in an axis for them.
    """

    def __init__(
        self, kernel: Kernel, x_new: Tensor, state: _State | None, solver: Solver, dtype: torch.dtype, prior: bool
    ) -> None:
        self._kernel, self._fit, self._solver, self._dtype = kernel, state, solver, dtype
        self._state = None if prior else state
        self._x_new = x_new.clone()  # the caller may reuse its buffer

    @property
    def mean(self) -> Tensor:
        """(q,), or (q, e) for several outputs."""
        if self._state is not None:
            return self._state.forward(self._x_new).to(self._dtype)
        level = self._x_new.new_zeros((), dtype=self._dtype) if self._fit is None else self._fit.intercept
        return level.to(self._dtype).expand(len(self._x_new), *level.shape).clone()

    @property
    def variance(self) -> Tensor:
        """(q,), never negative, in memory linear in n + q. Add ``fitted.noise`` for that of a new observation."""
        variance = self._prior().diagonal()
        if (state := self._state) is not None:
            forms, size = self._forms(state), max(_CHUNK_ENTRIES // len(state.points), 1)
            accuracy, explained = self._solver.goal_and_limit(self._dtype)[0], []
            with progress_bar("Variances", None) if len(variance) > size else nullcontext() as bar:
                for chunk, priors in zip(self._x_new.split(size), variance.split(size), strict=True):
                    explained.append(forms.diagonal(state.cross(chunk), priors, accuracy))
                    if bar is not None:
                        bar.update(len(chunk) / len(variance))
            variance = variance - torch.cat(explained)
        return self._for_outputs(variance.clamp_min(0))

    @property
    def covariance(self) -> Tensor:
        """(q, q)."""
        return self._for_outputs(self._covariance())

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
        draws = torch.tensordot(lower, normal.to(lower), 1).transpose(0, 1)
        if self._fit is not None and self._fit.scales is not None:
            draws = draws * self._fit.scales.sqrt()
        return mean + draws.to(mean.dtype)

    def _for_outputs(self, shared: Tensor) -> Tensor:
        scales = None if self._fit is None else self._fit.scales
        return (shared if scales is None else shared[..., None] * scales).to(self._dtype)

    def _prior(self) -> LazyGram:
        return self._kernel(self._x_new).widened()

    def _covariance(self) -> Tensor:
        q, n = len(self._x_new), 0 if self._state is None else len(self._state.points)
        wide = widest_dtype(self._x_new.device)
        check_fits("A covariance's factor", (max(n, q), q), wide, "Use the variance, or fewer points.")
        if self._state is None:
            return self._prior().to_dense()
        covariance = self._prior().to_dense() - self._forms(self._state).pairs(self._state.cross(self._x_new))
        return (covariance + covariance.mT) / 2

    def _forms(self, state: _State) -> QuadraticForms:
        forms = state.cached(
            "forms", lambda: QuadraticForms(state.weighted(state.kernel(state.points)), state.shift(), self._solver)
        )
        return forms.ready_for(len(self._x_new))


class GaussianProcess(FittedModule[_State]):
    """A process with a constant mean and the kernel for its covariance, observed with normal noise.

    Args:
        kernel: A positive definite kernel. By default a Gaussian, with a fitted gain, and a fitted bandwidth for each
            column where that helps. Where the noise is learnt, a median is tuned too, and so is a gain unless the
            kernel has one, as ``2 * Gaussian()`` does.
        noise: The variance of the noise: a number, or a scalar tensor or parameter, which gets gradients. None learns
            it, by the marginal likelihood.
        center: Fits the mean. With False it is 0.
        solver: An exact solver from :mod:`torchkme.solvers`.

    Attributes:
        fitted: After a fit, its ``kernel`` with the gain, its ``noise``, and its mean as ``intercept``.

    Shape:
        x is (n, d), y is (n,) or (n, e), and x_new is (q, d). The result is a :class:`ProcessValues`.

    Example:
        >>> x = torch.randn(100, 1)
        >>> posterior = GaussianProcess().fit(x, x[:, 0].sin() + 0.1 * torch.randn(100))([0.0, 5.0])
        >>> posterior.mean.shape, posterior.variance.shape, posterior.sample(3).shape
        (torch.Size([2]), torch.Size([2]), torch.Size([3, 2]))
    """

    state_type = _State
    has_lazy_results = True

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        noise: Tensor | float | None = None,
        center: bool = True,
        solver: Solver | None = None,
    ) -> None:
        super().__init__()
        self.kernel, self.center, self.solver = solvable(kernel), center, exact_solver(solver)
        self.noise = None if noise is None else check_ridge(noise, "noise")

    def fit(self, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None) -> "GaussianProcess":
        """Solves and stores the result, detached; see :meth:`KernelRidge.fit`. A weight divides its row's noise."""
        return self._fit(x, y, weights=weights, stored=True)

    def forward(self, x_new: ArrayLike, context: Sequence[ArrayLike] | None = None) -> ProcessValues:
        """The posterior at these points, from the stored fit or from ``context=(x, y)``."""
        state = self._state(context)
        x_new = state.kernel.ordered(x_new, "x_new", 0)
        dtype = working_dtype(x_new, state.intercept)
        x_new = as_query(state.kernel, x_new, state.points, "x_new")
        return ProcessValues(state.kernel, x_new, state, self.solver, dtype, prior=False)

    def prior(self, x_new: ArrayLike) -> ProcessValues:
        """The process before any data. After a fit it has the fit's kernel and mean; before, a median is on x_new."""
        x_new = as_sample(x_new, "x_new")
        kernel = as_of_now(resolved(self.kernel, x_new)) if self.fitted is None else self.fitted.kernel
        dtype = working_dtype(x_new) if self.fitted is None else working_dtype(x_new, self.fitted.intercept)
        return ProcessValues(kernel, kernel.ordered(x_new, "x_new"), self.fitted, self.solver, dtype, prior=True)

    def log_marginal_likelihood(self, context: Sequence[ArrayLike] | None = None) -> Tensor:
        """The log density of the targets under the prior, summed over outputs: a scalar.

        Through ``context=(x, y)`` it is differentiable in the data, the kernel's parameters and the noise. It is exact
        up to 2,896 rows. Beyond, it takes linear memory, and estimates a small part of the determinant from fixed
        random vectors.

        Raises:
            ConvergenceError: If the noise is too small for the covariance to be factorised.
        """
        state = self._state(context)
        n, gram = len(state.points), state.weighted(state.kernel(state.points))
        shift, coefficients = state.shift().to(gram.device), to_widest(state.coefficients).reshape(n, -1)
        volume = log_determinant(gram, shift) + n * math.log(2 * math.pi)
        if state.importance is not None:
            importance = to_widest(state.importance)
            coefficients, volume = coefficients / importance.sqrt()[:, None], volume - importance.log().sum()
        volume = volume * coefficients.shape[1]
        if state.scales is not None:
            coefficients, volume = coefficients / state.scales.sqrt(), volume + n * state.scales.log().sum()
        misfit = gram.bilinear(coefficients) + shift * coefficients.square().sum()  # as y - mean = (K + noise I) a
        likelihood: Tensor = -(misfit + volume) / 2
        return likelihood.to(state.intercept.dtype)

    def _solve(self, x: Tensor, y: Tensor, weights: ArrayLike | None = None, stored: bool = False) -> _State:
        if (importance := as_row_weights(weights, x)) is not None:
            present = importance > 0
            x, y, importance = named(x[present], columns_of(x)), y[present], importance[present]
        targets, scales = y.reshape(len(y), -1), None
        noise = None if self.noise is None else as_scalar(self.noise)
        if noise is not None and not (stored and is_default(self.kernel) and noise > 0):
            kernel = resolved(self.kernel, x)
        else:
            gain, held = 1.0 if self._has_gain() else None, None if noise is None else float(noise)
            choice = choose(
                self.kernel,
                x,
                targets,
                center=self.center,
                weights=importance,
                gain=gain,
                noise=held,
                for_intervals=True,
            )
            kernel = choice.kernel if gain else _multiple(choice.kernel, choice.gains[0])
            if noise is None:
                noise = choice.noises[0]
                if gain is None and targets.shape[1] > 1:
                    noise, scales = choice.noises, choice.gains / choice.gains[0]
                if choice.redundancy != 1:
                    importance = (noise.new_ones(len(x)) if importance is None else importance) / choice.redundancy
        importance = None if importance is None else importance.to(working_dtype(x))
        shift, dtype = noise if scales is None else noise[0], working_dtype(x, y)
        kernel, x = for_gradients(kernel, x, shift)
        function = ExactRegression(kernel, x, shift, self.center, self.solver, importance).fit(targets)
        return _State.of(function, y.shape[1:], dtype, noise=noise, scales=scales, importance=importance)

    def _has_gain(self) -> bool:
        return any(isinstance(part, Multiple) for part in self.kernel.modules())

    def _kernel_to_restore(self, name: str, saved: Saved) -> Kernel:
        if saved.get("gain") is None or self._has_gain():
            return super()._kernel_to_restore(name, saved)
        return _multiple(super()._kernel_to_restore(name, saved.of("kernel")), saved.tensors[saved.path + "gain"])


def _multiple(kernel: Kernel, gain: Tensor) -> Kernel:
    result = Multiple(kernel, gain)
    result.columns = kernel.columns
    return result
