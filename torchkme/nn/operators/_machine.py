"""The representer theorem: a convex loss plus an RKHS penalty is least at some ``sum_i a_i k(x_i, .)``."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated, Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from torchkme._autograd import differentiating
from torchkme._inputs import ArrayLike, to_widest, working_dtype
from torchkme._progress import progress_bar
from torchkme._state import reusable
from torchkme.embedding import Embedding
from torchkme.features import KernelExpansion
from torchkme.features.tuning import choose_for_loss, is_default
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import resolved, solvable
from torchkme.nn._fitted import FittedModule, as_row_weights, as_scalar, ridge_or_rule
from torchkme.nn.operators._regression import for_gradients
from torchkme.nn.operators._ridge import RidgeState
from torchkme.solvers import Loss, Newton, SoftmaxNewton, Solver, exact_solver


def _logistic(scores: Tensor, signs: Tensor) -> Tensor:
    return -functional.logsigmoid(scores * signs)


def _huber(predictions: Tensor, y: Tensor) -> Tensor:
    return functional.huber_loss(predictions, y, reduction="none")


def _classes_of(labels: Tensor, weights: Tensor | None) -> Tensor | None:
    """The distinct labels in order, or None for two that are 0 and 1, or -1 and 1."""
    classes = (labels if weights is None else labels[weights > 0]).detach().unique()
    if len(classes) <= 2 and set(classes.tolist()) <= {1, -1 if classes[0] < 0 else 0}:
        return None
    if classes.is_floating_point() and (classes != classes.round()).any():
        raise ValueError(
            f"The logistic loss needs y to be whole numbers that name classes, got {classes[:5].tolist()}."
        )
    return classes if classes.is_floating_point() else classes.long()


def _without_outliers(y: Tensor) -> Tensor:
    """(n, e) targets, within the range of their middle 80% and as much again on either side."""
    columns = to_widest(y.detach().reshape(len(y), -1))
    low, high = columns.sort(0).values[[len(y) // 10, -1 - len(y) // 10]]
    return columns.clamp(low - (high - low), high + (high - low)).where(high > low, columns)


_LOSSES: dict[str, Loss] = {"logistic": _logistic, "huber": _huber}


class MachineState(RidgeState):
    classes: Annotated[Tensor | None, "*e"]


class KernelMachine(FittedModule[MachineState]):
    """The function that minimises ``mean(loss(f(x), y)) + ridge |f|^2 / 2``, for a smooth convex loss.

    Args:
        loss: ``"logistic"``, whose predictions are logits; ``"huber"``, which turns linear at an error of 1; or any
            function of (n,) predictions and y that gives one loss for each row, such as
            ``torch.nn.HuberLoss(reduction="none", delta=0.1)``. Labels 0 and 1, or -1 and 1, have one logit. Any
            other whole numbers have one for each class, under the cross-entropy.
        kernel: A positive definite kernel. For the default, see :class:`KernelRidge`.
        ridge: A positive number, or a scalar tensor or parameter, which gets gradients. ``"auto"`` takes the one with
            the least loss on left-out rows, and tunes a median bandwidth too.
        center: Fits an intercept, without penalty.
        solver: An exact solver from :mod:`torchkme.solvers`, for Newton's steps. Its tolerance also applies to the
            optimality condition, and its ``report`` then counts the steps.

    Attributes:
        fitted: As for :class:`KernelRidge`. With several classes, ``classes`` has the label of each logit, in order.

    Shape:
        x is (n, d), y is (n,), or (n, e) if your loss takes that, and x_new is (q, d). The result is (q,), or (q, C)
        for C classes.

    Example:
        >>> x = torch.randn(300, 2)
        >>> probabilities = KernelMachine("logistic").fit(x, x.norm(dim=1) > 1)(x).sigmoid()
    """

    state_type = MachineState

    def __init__(
        self,
        loss: Literal["logistic", "huber"] | Loss,
        kernel: Kernel | None = None,
        *,
        ridge: Tensor | float | Literal["auto"] = "auto",
        center: bool = True,
        solver: Solver | None = None,
    ) -> None:
        super().__init__()
        if not (callable(loss) or loss in _LOSSES):
            raise ValueError(f"loss must be 'logistic', 'huber' or a function of (predictions, y), got {loss!r}.")
        self.loss = _LOSSES[loss] if isinstance(loss, str) else loss
        self.kernel, self.ridge, self.center = solvable(kernel), ridge_or_rule(ridge, ["auto"]), center
        self.solver = exact_solver(solver)

    def fit(self, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None) -> "KernelMachine":
        """Solves and stores the result, detached; see :meth:`KernelRidge.fit`."""
        return self._fit(x, y, weights=weights, stored=True)

    def forward(self, x_new: ArrayLike, context: Sequence[ArrayLike] | None = None) -> Tensor:
        """The function's values. Through ``context=(x, y)``, derivatives are implicit, and right to third order."""
        predictions: Tensor = self._state(context)(x_new)
        return predictions

    def function(self, context: Sequence[ArrayLike] | None = None) -> Embedding:
        """The fit less ``fitted.intercept``, as an RKHS function."""
        return self._state(context).embedding()

    def _solve(self, x: Tensor, y: Tensor, weights: ArrayLike | None = None, stored: bool = False) -> MachineState:
        dtype, weights, classes = working_dtype(x, y), as_row_weights(weights, x), None
        y = y.squeeze(1) if y.ndim == 2 else y
        if y.ndim > 1 and self.loss in (_logistic, _huber):
            raise ValueError(f"This loss takes one y per row, got shape {tuple(y.shape)}. Fit each column on its own.")
        if self.loss is _logistic:
            classes = _classes_of(y, weights)
            y = torch.where(y > 0, 1, -1) if classes is None else (y[:, None] == classes).long()
        kernel, ridge = self._choose(x, y, weights, stored)
        kernel, x = for_gradients(kernel, x, len(x) * ridge)
        with reusable(torch.is_grad_enabled()):  # the loss is differentiated in any mode
            gram: Any = kernel(x)
            shift, importance = len(x) * ridge, None if weights is None else weights / weights.mean()
            problem = gram, y.clone(), shift, self.center, self.solver, importance
            newton = Newton(self.loss, *problem) if classes is None else SoftmaxNewton(*problem)
            with torch.no_grad(), progress_bar("Newton's method", None) if stored else nullcontext() as bar:
                optimum = newton.minimise(
                    torch.promote_types(dtype, working_dtype(x)), advance=None if bar is None else bar.update
                )
        coefficients, intercept = (part.detach() for part in optimum)
        if differentiating():
            coefficients, intercept = newton.attach(coefficients, intercept)
        function = KernelExpansion(kernel, x, coefficients, intercept)
        return MachineState.of(function, coefficients.shape[1:], dtype, ridge=ridge, classes=classes)

    def _choose(self, x: Tensor, y: Tensor, weights: Tensor | None, stored: bool) -> tuple[Kernel, Tensor]:
        given = None if isinstance(self.ridge, str) else as_scalar(self.ridge)
        if given is not None and not given > 0:
            raise ValueError(f"ridge must be positive, or the loss may have no minimum; got {float(given)}.")
        if given is not None and not (stored and is_default(self.kernel)):
            return resolved(self.kernel, x, present=None if weights is None else weights > 0), given
        stand_in, problems = y.reshape(len(y), -1), y[None]
        if self.loss is not _logistic:
            stand_in = _without_outliers(y)
        elif y.ndim == 2:  # each class against the rest, the largest first
            sizes = y.sum(0) if weights is None else weights @ y.to(weights.dtype)
            problems = (2 * y - 1).mT[sizes.argsort(descending=True, stable=True)]
        held = None if given is None else float(given)
        kernel, ridge = choose_for_loss(
            self.kernel, x, stand_in, self.loss, problems, center=self.center, weights=weights, ridge=held
        )
        return kernel, as_scalar(ridge) if given is None else given
