"""The conditional mean embedding, and the sum and chain rules."""

from functools import cached_property
from typing import Annotated, Any

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_sample, check_fits, working_dtype
from torchkme._text import check_not_text
from torchkme.embedding import Embedding, joint
from torchkme.embedding._values import Observable, values_at
from torchkme.features import Function, LandmarkRegression, Regression, as_query, cross_gram
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import kernel_or_default, resolved, solvable
from torchkme.nn._fitted import State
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
    ) -> None:
        self.kernel, self.atoms = kernel, atoms
        self._regression, self._divisor = regression, divisor
        self._given = _own_copy(given)
        self._differentiable = torch.is_grad_enabled()

    @cached_property
    def weights(self) -> Tensor:
        regression, given = self._regression, self._given
        inputs = given if isinstance(given, Tensor) else given.atoms
        dtype = working_dtype(self.atoms, inputs, regression.points)
        check_fits("The weights", (*self.batch_shape, len(self.atoms)), dtype, "Use expect(), or fewer queries.")
        with torch.set_grad_enabled(self._differentiable):  # not the mode of whoever happens to read them first
            gram = cross_gram(regression.kernel, inputs, regression.points, "x_new")
            if dtype == torch.float64 or isinstance(regression, LandmarkRegression):  # which magnifies rounding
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
        part = Conditional(self.kernel, self.atoms, self._regression, self._given[flat], divisor)
        return part if rows.ndim else part.with_weights(part.weights[0])

    def __iter__(self) -> Any:
        return iter(self.with_weights(self.weights))  # one solve for all

    def expect(self, g: Observable | None = None) -> Tensor:
        values = values_at(self.atoms, g, "g")
        if values.is_complex():
            return torch.complex(self.expect(values.real), self.expect(values.imag))
        if self._is_solved():
            return super().expect(values)
        means = averaged(self._regression.fit(values.reshape(len(values), -1)), self._given)
        means = means if self._divisor is None else means / self._divisor[:, None]
        return means.reshape((*self.batch_shape, *values.shape[1:]))

    def _is_solved(self) -> bool:
        return "weights" in vars(self)


def _own_copy(given: Tensor | Embedding) -> Tensor | Embedding:
    """The caller may reuse its buffers. A conditional has copies already."""
    if isinstance(given, Tensor):
        return given.clone()
    return (
        given if isinstance(given, Conditional) else Embedding(given.kernel, given.atoms.clone(), given.weights.clone())
    )


def averaged(function: Function, given: Tensor | Embedding) -> Tensor:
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
        """``E[g(Y) | x]`` of shape (q, ...), for a function of the (n, e) outputs or its values. None is Y."""
        if g is not None or context is not None:
            return self(x_new, context).expect(g)
        state = self._state()
        check_not_text(state.y, "y")
        return averaged(state.cached("mean", lambda: self._regression_of(state).fit(state.y)), _given(state, x_new))

    def sample(
        self, x_new: ArrayLike | Embedding, count: int, candidates: ArrayLike | None = None, context: Context = None
    ) -> Tensor:
        """``count`` outputs for each query, (q, count, e), by :meth:`~torchkme.Embedding.herd`. They are not random."""
        return self.forward(x_new, context).herd(count, candidates).points

    def joint(self, prior: ArrayLike | Embedding, context: Context = None) -> Embedding:
        """The chain rule: the embedding of (X, Y) where X follows ``prior``, a sample or an embedding."""
        state = self._state(context)
        prior = prior if isinstance(prior, Embedding) else Embedding(state.kernel_x, as_sample(prior, "prior"))
        return joint(state.x, state.y, state.kernel_x, state.kernel_y, self._conditional(state, prior).weights)

    def _solve(self, x: Tensor, y: Tensor, stored: bool = False) -> _State:
        y = as_sample(y, "y")
        kernel_y = resolved(self.kernel_y, y)
        kernel_x, ridge = self._choose(self.kernel_x, x, y, stored, kernel_y)
        center, landmarks = torch.tensor(self.center), self._landmarks(x)
        return _State(kernel_x=kernel_x, kernel_y=kernel_y, x=x, y=y, ridge=ridge, center=center, landmarks=landmarks)

    def _regression_of(self, state: _State) -> Regression:
        return state.cached(
            "regression",
            lambda: self._regression(state.kernel_x, state.x, state.ridge, bool(state.center), state.landmarks),
        )

    def _conditional(self, state: _State, x_new: ArrayLike | Embedding) -> Conditional:
        return Conditional(state.kernel_y, state.y, self._regression_of(state), _given(state, x_new))


def _given(state: _State, x_new: ArrayLike | Embedding) -> Tensor | Embedding:
    """The query, checked now although it is used later."""
    if not isinstance(x_new, Embedding):
        return as_query(state.kernel_x, x_new, state.x, "x_new")
    x_new = x_new.ordered_as(state.kernel_x, "x_new")
    as_query(state.kernel_x, x_new.atoms, state.x, "x_new")
    return x_new
