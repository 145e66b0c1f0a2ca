"""Kernel ridge regression."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, TypeAlias, TypeVar

from torch import Tensor

from torchkme._autograd import differentiating
from torchkme._inputs import ArrayLike, working_dtype
from torchkme.embedding import Embedding
from torchkme.features import LandmarkRegression, fit_chunks
from torchkme.features.tuning import choose, choose_on_grid, is_default
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import check_resolved, resolved, solvable
from torchkme.nn._fitted import FittedModule, State, as_row_weights, as_scalar, ridge_or_rule
from torchkme.nn.operators._regression import ExactRegression, FunctionState, for_gradients
from torchkme.solvers import Nystrom, Solver, exact_solver

Ridge: TypeAlias = Tensor | float | Literal["auto", "loo"]
_State = TypeVar("_State", bound=State)


class RidgeLayer(FittedModule[_State]):
    """The settings of a ridge regression, whatever its targets."""

    def __init__(self, ridge: Ridge, center: bool, solver: Solver | Nystrom | None) -> None:
        super().__init__()
        self.ridge, self.center = ridge_or_rule(ridge), center
        self.solver = solver if isinstance(solver, Nystrom) else exact_solver(solver)

    def _choose(
        self,
        kernel: Kernel,
        x: Tensor,
        y: Tensor,
        stored: bool,
        kernel_y: Kernel | None = None,
        weights: Tensor | None = None,
    ) -> tuple[Kernel, Tensor]:
        """With a given ridge, only a ``stored`` fit searches for a kernel: a step of training must stay cheap."""
        given = None if isinstance(self.ridge, str) else as_scalar(self.ridge)
        if given is not None and not (stored and is_default(kernel) and given > 0):
            return resolved(kernel, x, present=None if weights is None else weights > 0), given
        if given is None and self.ridge == "loo":
            if weights is not None:
                raise ValueError("ridge='loo' takes no weights. Use ridge='auto', or give it a number.")
            kernel, ridge = choose_on_grid(kernel, x, y, self.center, kernel_y)
            return kernel, as_scalar(ridge)
        held = None if given is None else float(given)
        choice = choose(kernel, x, y, center=self.center, kernel_y=kernel_y, weights=weights, ridge=held)
        return choice.kernel, as_scalar(choice.ridge) if given is None else given

    def _regression(
        self,
        kernel: Kernel,
        x: Tensor,
        ridge: Tensor,
        center: bool,
        landmarks: Tensor | None,
        weights: Tensor | None = None,
    ) -> ExactRegression | LandmarkRegression:
        if landmarks is None:
            solver = exact_solver(None) if isinstance(self.solver, Nystrom) else self.solver
            importance = None if weights is None else (weights / weights.mean()).to(working_dtype(x))
            return ExactRegression(kernel, x, len(x) * ridge, center, solver, importance)
        if weights is not None:
            raise ValueError("The Nystrom solver takes no weights. Use an exact solver, or repeat the rows.")
        approximation = self.solver if isinstance(self.solver, Nystrom) else Nystrom()
        return LandmarkRegression(kernel, x, landmarks, ridge, center, approximation)

    def _landmarks(self, x: Tensor) -> Tensor | None:
        return self.solver.landmarks_for(x) if isinstance(self.solver, Nystrom) else None

    def extra_repr(self) -> str:
        ridge = self.ridge.item() if isinstance(self.ridge, Tensor) else self.ridge
        return f"ridge={ridge!r}, center={self.center}, solver={self.solver}"


class RidgeState(FunctionState):
    ridge: Annotated[Tensor, ""]


class KernelRidge(RidgeLayer[RidgeState]):
    """The function that minimises ``mean((y - f(x))^2) + ridge |f|^2``, from the system ``K + n ridge I``.

    Args:
        kernel: A positive definite kernel. By default a Gaussian, with a fitted bandwidth for each column where
            that helps.
        ridge: A number, or a scalar tensor or parameter, which gets gradients. ``"auto"`` takes the one with the
            greatest marginal likelihood, and tunes a median bandwidth too. ``"loo"`` takes the least leave-one-out
            error on a grid of ridges and multiples of the median.
        center: Fits an intercept, without penalty. False gives the textbook form, which is scikit-learn's.
        solver: One of :mod:`torchkme.solvers`. The default is exact; ``Nystrom`` serves millions of rows.

    Attributes:
        fitted: After a fit, its ``kernel``, ``ridge``, ``points``, ``coefficients`` and ``intercept``.

    Shape:
        x is (n, d), y is (n,) or (n, e), and x_new is (q, d). The result is (q,) or (q, e).

    Example:
        >>> x = torch.randn(500, 2)
        >>> KernelRidge().fit(x, x[:, 0].sin())(torch.randn(7, 2)).shape
        torch.Size([7])
    """

    state_type = RidgeState

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        ridge: Ridge = "auto",
        center: bool = True,
        solver: Solver | Nystrom | None = None,
    ) -> None:
        super().__init__(ridge, center, solver)
        self.kernel = solvable(kernel)

    def fit(self, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None) -> "KernelRidge":
        """Solves and stores the result, detached. To train through the solve, use ``context=``.

        A row of weight 2 counts as that row given twice. NaN or inf raises ``ValueError``, and keeps the earlier fit.
        """
        return self._fit(x, y, weights=weights, stored=True)

    def fit_stream(self, chunks: Iterable[Sequence[ArrayLike]]) -> "KernelRidge":
        """Fits in one pass over ``(x, y)`` chunks, such as a ``DataLoader``'s, and keeps none of them.

        Nothing may depend on the chunking, so it needs a fixed bandwidth and ridge, and ``Nystrom(points)``.
        """
        solver, kernel = self.solver, check_resolved(self.kernel)
        if isinstance(self.ridge, str) or not (isinstance(solver, Nystrom) and isinstance(solver.landmarks, Tensor)):
            raise ValueError(
                "fit_stream needs a number for ridge, and solver=Nystrom(points) with points from all over the data; "
                f"got ridge={self.ridge!r} and solver={solver}."
            )
        with self._fitting():
            ridge = as_scalar(self.ridge)
            function, shape = fit_chunks(kernel, chunks, ridge, self.center, solver)
            self._store(RidgeState.of(function, shape, function.intercept.dtype, ridge=ridge))
        return self

    def forward(self, x_new: ArrayLike, context: tuple[ArrayLike, ArrayLike] | None = None) -> Tensor:
        """The predictions, from the stored fit or from a fresh one on ``context=(x, y)``."""
        predictions: Tensor = self._state(context)(x_new)
        return predictions

    def function(self, context: tuple[ArrayLike, ArrayLike] | None = None) -> Embedding:
        """The fit less its intercept, as an RKHS function; a batch of them for several outputs."""
        return self._state(context).embedding()

    def _solve(self, x: Tensor, y: Tensor, weights: ArrayLike | None = None, stored: bool = False) -> RidgeState:
        targets, weights = y.reshape(len(y), -1), as_row_weights(weights, x)
        kernel, ridge = self._choose(self.kernel, x, targets, stored, weights=weights)
        dtype = working_dtype(x, y)
        kernel, x = for_gradients(kernel, x, len(x) * ridge, isinstance(self.solver, Nystrom))
        regression = self._regression(kernel, x, ridge, self.center, self._landmarks(x), weights)
        is_last = isinstance(regression, LandmarkRegression) and not differentiating()
        function = regression.fit(targets, once=True) if is_last else regression.fit(targets)  # type: ignore[call-arg]
        return RidgeState.of(function, y.shape[1:], dtype, ridge=ridge)
