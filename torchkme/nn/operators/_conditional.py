"""The conditional mean embedding, and the sum and chain rules."""

from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any

import torch
from torch import Tensor

from torchkme._inputs import (
    ArrayLike,
    Randomness,
    as_generator,
    as_points,
    as_sample,
    as_tensor,
    beside,
    check_count,
    check_fits,
    to_widest,
    working_dtype,
)
from torchkme._text import check_not_text, is_text
from torchkme.embedding import Embedding, joint
from torchkme.embedding.values import Observable, values_at
from torchkme.features import (
    Atoms,
    Distribution,
    KernelExpansion,
    LandmarkRegression,
    Regression,
    as_query,
    conditional_distribution,
    cross_gram,
)
from torchkme.features.tuning import is_default, spreads
from torchkme.kernels import Delta, Gaussian, Kernel
from torchkme.kernels.arguments import default_kernel, kernel_or_default, resolved, solvable
from torchkme.nn._fitted import State, as_scalar
from torchkme.nn.operators._regression import ExactRegression, for_gradients
from torchkme.nn.operators._ridge import Ridge, RidgeLayer
from torchkme.solvers import Nystrom, Solver

Context = tuple[ArrayLike, ArrayLike] | None


class Conditional(Embedding):
    """A regression's answer at some points, or averaged under an embedding. Its weights are solved for when read.

    An expectation takes one solve instead, however large the batch.
    """

    def __init__(
        self,
        kernel: Kernel,
        atoms: Tensor,
        regression: Regression,
        given: Tensor | Embedding,
        divisor: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """The ``dtype`` is that of the regression's data, if it has widened them."""
        self.kernel, self.atoms = kernel, atoms
        self._regression, self._divisor = regression, divisor
        self._given = _own_copy(given)
        self._dtype = torch.promote_types(
            dtype or working_dtype(regression.points),
            working_dtype(given if isinstance(given, Tensor) else given.atoms),
        )
        self._differentiable = torch.is_grad_enabled()

    @cached_property
    def weights(self) -> Tensor:
        regression, given = self._regression, self._given
        inputs = given if isinstance(given, Tensor) else given.atoms
        dtype = torch.promote_types(self._dtype, working_dtype(self.atoms))
        check_fits("The weights", (*self.batch_shape, len(self.atoms)), dtype, "Use expect(), or fewer queries.")
        with torch.set_grad_enabled(self._differentiable):  # not the mode of whoever happens to read them first
            gram = cross_gram(regression.kernel, inputs, regression.points, "x_new")
            if dtype == torch.float64 or _magnifies_rounding(regression, inputs):
                gram = gram.widened()
            if isinstance(given, Tensor):
                values = gram.T.to_dense()
                weights = regression.weights(values, values.new_ones(len(given)))
            else:
                columns = torch.atleast_2d(given.weights).mT
                weights = regression.weights(gram.T @ columns, columns.sum(0))
            weights = weights if self._divisor is None else weights / self._divisor
            return weights.mT.reshape(*self.batch_shape, len(self.atoms)).to(dtype)

    @property
    def batch_shape(self) -> torch.Size:
        return self._given.shape[:1] if isinstance(self._given, Tensor) else self._given.batch_shape

    @property
    def mass(self) -> Tensor:
        return self.expect(torch.ones_like(self.atoms[:, 0], dtype=working_dtype(self.atoms)))

    def __getitem__(self, index: Any) -> Embedding:
        if self._is_solved() or not isinstance(self._given, Tensor):
            return super().__getitem__(index)
        rows = torch.arange(len(self), device=self.atoms.device)[index]
        flat = rows.reshape(-1)
        divisor = None if self._divisor is None else self._divisor[flat]
        part = Conditional(self.kernel, self.atoms, self._regression, self._given[flat], divisor, self._dtype)
        return part if rows.ndim else part.with_weights(part.weights[0])

    def __iter__(self) -> Any:
        return iter(self.with_weights(self.weights))  # one solve for all

    def expect(self, g: Observable | None = None) -> Tensor:
        values = values_at(self.atoms, g, "g")
        if values.is_complex():
            return torch.complex(self.expect(values.real), self.expect(values.imag))
        if self._is_solved():
            means = super().expect(values)
        else:
            means = averaged(self._regression.fit(values.reshape(len(values), -1)), self._given)
            means = means if self._divisor is None else means / self._divisor[:, None]
            means = means.reshape((*self.batch_shape, *values.shape[1:]))
            if self._dtype != working_dtype(self._regression.points):
                means = means.to(torch.promote_types(self._dtype, working_dtype(values)))
        return self._as_probabilities(means) if values.dtype is torch.bool else means

    def _as_probabilities(self, means: Tensor) -> Tensor:
        """Signed weights can stray from [0, 1], and the truth cannot, unless the query is no distribution."""
        if isinstance(self._given, Tensor | Conditional):
            return means.clamp(0, 1)
        is_distribution = (self._given.mass - 1).abs() < 1e-3
        return means.clamp(0, 1).where(is_distribution[(..., *[None] * (means.ndim - is_distribution.ndim))], means)

    def _is_solved(self) -> bool:
        return "weights" in vars(self)


def _magnifies_rounding(regression: Regression, inputs: Tensor) -> bool:
    """Whether the weights need the kernel's values at the queries in float64."""
    if isinstance(regression, ExactRegression):
        return regression.magnifies_rounding(inputs)
    return isinstance(regression, LandmarkRegression)


def _own_copy(given: Tensor | Embedding) -> Tensor | Embedding:
    """The caller may reuse its buffers. A conditional has copies already."""
    if isinstance(given, Tensor):
        return given.clone()
    return (
        given if isinstance(given, Conditional) else Embedding(given.kernel, given.atoms.clone(), given.weights.clone())
    )


def averaged(function: KernelExpansion, given: Tensor | Embedding) -> Tensor:
    return function(given) if isinstance(given, Tensor) else given.expect(function)


class _State(State):
    kernel_x: Annotated[Kernel, "x"]
    kernel_y: Annotated[Kernel, "y"]
    x: Annotated[Tensor, "n d"]
    y: Annotated[Tensor, "n e"]
    ridge: Annotated[Tensor, ""]
    center: Annotated[Tensor, ""]
    landmarks: Annotated[Tensor | None, "m d"]


class ConditionalMeanEmbedding(RidgeLayer[_State]):
    """The distribution of Y given x, as signed weights on the training outputs.

    Calling it on points gives their conditionals. Calling it on an :class:`~torchkme.Embedding` of X gives the
    marginal of Y (the sum rule), so layers compose: ``second(first(x_new))``.

    Args:
        kernel_x: A positive definite kernel on the inputs. For the default, see :class:`KernelRidge`.
        kernel_y: The kernel of the resulting embeddings. The other settings are chosen to predict its features.
        ridge: As for :class:`KernelRidge`.
        center: Gives weights that sum to 1 everywhere. Without it their sum falls to 0 away from the data.
        solver: As for :class:`KernelRidge`. It factorises at the first query, for all later ones.

    Attributes:
        fitted: After a fit, its ``kernel_x``, ``kernel_y``, ``ridge``, ``x`` and ``y``.

    Shape:
        x is (n, d), y is (n, e), and x_new is (q, d). The result is a batch of q embeddings on the rows of y.

    Example:
        >>> x = torch.randn(500, 1)
        >>> conditional = ConditionalMeanEmbedding().fit(x, 0.8 * x + 0.6 * torch.randn(500, 1))
        >>> conditional.expect([0.0, 1.0], torch.square).shape
        torch.Size([2, 1])
    """

    state_type = _State
    takes_text_values = has_lazy_results = True

    def __init__(
        self,
        kernel_x: Kernel | None = None,
        kernel_y: Kernel | None = None,
        *,
        ridge: Ridge = "auto",
        center: bool = True,
        solver: Solver | Nystrom | None = None,
    ) -> None:
        super().__init__(ridge, center, solver)
        self.kernel_x = solvable(kernel_x, "kernel_x")
        self.kernel_y = kernel_or_default(kernel_y, "kernel_y", own=True)
        if isinstance(self.ridge, str) and not self.kernel_y.is_positive_definite:
            raise ValueError(
                f"ridge={ridge!r} needs a positive definite kernel_y, got {kernel_y}. Give ridge a number."
            )

    def fit(self, x: ArrayLike, y: ArrayLike) -> "ConditionalMeanEmbedding":
        """Chooses the settings and stores the pairs, detached. To train through the solve, use ``context=``."""
        return self._fit(x, y, stored=True)

    def forward(self, x_new: ArrayLike | Embedding, context: Context = None) -> Embedding:
        """The conditional at each point, or the marginal of Y where X follows an embedding's atoms and weights."""
        return self._conditional(self._state(context), x_new)

    def expect(self, x_new: ArrayLike | Embedding, g: Observable | None = None, context: Context = None) -> Tensor:
        """``E[g(Y) | x]`` of shape (q, ...), for a function of the (n, e) outputs or its values. None is Y.

        A boolean g gives a probability, which lies in [0, 1].
        """
        if g is not None or context is not None:
            return self(x_new, context).expect(g)
        state = self._state()
        check_not_text(state.y, "y")
        return averaged(state.cached("mean", lambda: self._regression_of(state).fit(state.y)), _given(state, x_new))

    def variance(self, x_new: ArrayLike, context: Context = None) -> Tensor:
        """The variance of each column of Y at each point, (q, e). It is never negative.

        This, :meth:`quantile` and :meth:`sample` do not use the signed weights. They fit a mean and a spread, and
        calibrate them on held-out rows, once for all later calls.
        """
        state = self._state(context)
        return self._summary(state, x_new, lambda atoms: atoms.variance()).to(working_dtype(state.x, state.y))

    def quantile(self, x_new: ArrayLike, level: ArrayLike | float, context: Context = None) -> Tensor:
        """The value that each column of Y falls below with this probability: (q, e), or (L, q, e) for L levels.

        Raises:
            ValueError: If a level is outside [0, 1].
        """
        state, levels = self._state(context), as_tensor(level, "level")
        if levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"level must be one or several probabilities in [0, 1], got {levels.tolist()}.")
        marks = to_widest(levels.to(state.x.device)).reshape(-1)
        quantiles = self._summary(state, x_new, lambda atoms: atoms.quantiles(marks)).transpose(0, 1)
        return (quantiles if levels.ndim else quantiles[0]).to(working_dtype(state.x, state.y))

    def sample(
        self,
        x_new: ArrayLike | Embedding,
        count: int,
        candidates: ArrayLike | None = None,
        context: Context = None,
        *,
        generator: Randomness = None,
    ) -> Tensor:
        """``count`` random outputs for each query, (q, count, e), from the distribution that :meth:`quantile` has.

        A query's draws are stratified: one falls in each of ``count`` equally likely ranges, in a random order. For an
        embedding as the query, or among ``candidates``, they come from :meth:`~torchkme.Embedding.herd` instead.
        """
        if isinstance(x_new, Embedding) or candidates is not None:
            return self.forward(x_new, context).herd(count, candidates).points
        state, count, generator = self._state(context), check_count(count, "count"), as_generator(generator)
        device = state.x.device if generator is None else generator.device

        def draws(atoms: Atoms) -> Tensor:
            keys, offsets = torch.rand(2, len(atoms), count, generator=generator, device=device).to(state.x.device)
            return atoms.draws(((keys.argsort(1) + to_widest(offsets)) / count).clamp_max(1 - 1e-7))

        outputs = self._summary(state, x_new, draws)
        if not outputs.is_floating_point():
            return outputs
        return outputs.to(working_dtype(state.y)) if state.y.is_floating_point() else outputs.round().long()

    def joint(self, prior: ArrayLike | Embedding, context: Context = None) -> Embedding:
        """The chain rule: the embedding of (X, Y) where X follows ``prior``, a sample or an embedding."""
        state = self._state(context)
        if not isinstance(prior, Embedding):
            prior = Embedding(state.kernel_x, beside(as_sample(prior, "prior"), state.x, ("prior", "the fit")))
        return joint(state.x, state.y, state.kernel_x, state.kernel_y, self._conditional(state, prior).weights)

    def _solve(self, x: Tensor, y: Tensor, stored: bool = False) -> _State:
        y = as_sample(y, "y")
        kernel_y = resolved(self.kernel_y, y)
        kernel_x, ridge = self._choose(self.kernel_x, x, y, stored, self._judge(kernel_y, y))
        center, landmarks = torch.tensor(self.center), self._landmarks(x)
        return _State(kernel_x=kernel_x, kernel_y=kernel_y, x=x, y=y, ridge=ridge, center=center, landmarks=landmarks)

    def _judge(self, kernel_y: Kernel, y: Tensor) -> Kernel:
        """The kernel whose features the search predicts. A median would slight a skewed y, or a small column."""
        if is_default(self.kernel_y) and not is_text(y) and isinstance(self.ridge, str) and self.ridge == "auto":
            return Gaussian((1.5 * spreads(as_points([y.detach()])[0])).nan_to_num(1, 1))
        return kernel_y

    def _regression_of(self, state: _State) -> Regression:
        def build() -> Regression:
            kernel, x = for_gradients(state.kernel_x, state.x, len(state.x) * state.ridge, state.landmarks is not None)
            landmarks = state.landmarks if state.landmarks is None or x is state.x else self._landmarks(x)
            return self._regression(kernel, x, state.ridge, bool(state.center), landmarks)

        return state.cached("regression", build)

    def _summary(self, state: _State, x_new: ArrayLike, summarise: Callable[[Atoms], Tensor]) -> Tensor:
        if isinstance(x_new, Embedding):
            raise TypeError("x_new must be points here. For an embedding, take the statistics of sample(x_new, count).")
        queries = as_query(state.kernel_x, x_new, state.x, "x_new")
        atoms, chunk = state.cached("distribution", lambda: self._distribution(state))
        return torch.cat([summarise(atoms(part)) for part in queries.split(chunk)])

    def _distribution(self, state: _State) -> Distribution:
        def regress(kernel: Kernel, x: Tensor, targets: Tensor, ridge: float) -> KernelExpansion:
            return self._regression(kernel, x, as_scalar(ridge), True, state.landmarks).fit(targets)

        kernel = default_kernel() if getattr(state.kernel_x, "is_default", False) else state.kernel_x
        are_labels = isinstance(state.kernel_y, Delta)
        return conditional_distribution(kernel, state.kernel_x, state.x, state.y, are_labels, regress)

    def _conditional(self, state: _State, x_new: ArrayLike | Embedding) -> Conditional:
        return Conditional(
            state.kernel_y, state.y, self._regression_of(state), _given(state, x_new), dtype=working_dtype(state.x)
        )


def _given(state: _State, x_new: ArrayLike | Embedding) -> Tensor | Embedding:
    """The query, checked now although it is used later."""
    if not isinstance(x_new, Embedding):
        return as_query(state.kernel_x, x_new, state.x, "x_new")
    x_new = x_new.ordered_as(state.kernel_x, "x_new")
    as_query(state.kernel_x, x_new.atoms, state.x, "x_new")
    return x_new
