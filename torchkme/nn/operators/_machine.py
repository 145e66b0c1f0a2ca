"""The representer theorem: a convex loss plus an RKHS penalty is least at some ``sum_i a_i k(x_i, .)``."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from torchkme._autograd import differentiating
from torchkme._inputs import ArrayLike, working_dtype
from torchkme._state import reusable
from torchkme.embedding import Embedding
from torchkme.features import Function
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import resolved, solvable
from torchkme.nn._fitted import FittedModule, as_scalar, check_ridge
from torchkme.nn.operators._newton import Loss, Newton
from torchkme.nn.operators._ridge import RidgeState
from torchkme.solvers import Solver, exact_solver


def _logistic(scores: Tensor, signs: Tensor) -> Tensor:
    return -functional.logsigmoid(scores * signs)


def _huber(predictions: Tensor, y: Tensor) -> Tensor:
    return functional.huber_loss(predictions, y, reduction="none")


def _as_signs(labels: Tensor) -> Tensor:
    if not ((labels == 1) | (labels == (-1 if labels.min() < 0 else 0))).all():
        raise ValueError(f"The logistic loss needs y in {{0, 1}} or {{-1, 1}}, got {labels.unique()[:5].tolist()}.")
    return torch.where(labels > 0, 1, -1)


_LOSSES: dict[str, Loss] = {"logistic": _logistic, "huber": _huber}


class KernelMachine(FittedModule[RidgeState]):
    """The function that minimises ``mean(loss(f(x), y)) + ridge |f|^2 / 2``, for a smooth convex loss.

    Args:
        loss: ``"logistic"``, whose predictions are logits, for labels 0 and 1 or -1 and 1; ``"huber"``, which turns
            linear at an error of 1; or any function of (n,) predictions and y that gives one loss for each row,
            such as ``torch.nn.HuberLoss(reduction="none", delta=0.1)``.
        kernel: A positive definite kernel; by default a Gaussian with the median bandwidth.
        ridge: A positive number, or a scalar tensor or parameter, which gets gradients.
        center: Fits an intercept, without penalty.
        solver: An exact solver from :mod:`torchkme.solvers`, for Newton's steps. Its tolerance also applies to the
            optimality condition, and its ``report`` then counts the steps.

    Shape:
        x is (n, d), y is (n,), or (n, e) if your loss takes that, and x_new is (q, d). The result is (q,).

    Example:
        >>> x = torch.randn(300, 2)
        >>> probabilities = KernelMachine("logistic").fit(x, x.norm(dim=1) > 1)(x).sigmoid()
    """

    state_type = RidgeState

    def __init__(
        self,
        loss: Literal["logistic", "huber"] | Loss,
        kernel: Kernel | None = None,
        *,
        ridge: Tensor | float = 1e-3,
        center: bool = True,
        solver: Solver | None = None,
    ) -> None:
        super().__init__()
        if not (callable(loss) or loss in _LOSSES):
            raise ValueError(f"loss must be 'logistic', 'huber' or a function of (predictions, y), got {loss!r}.")
        self.loss = _LOSSES[loss] if isinstance(loss, str) else loss
        self.kernel, self.ridge, self.center = solvable(kernel), check_ridge(ridge), center
        self.solver = exact_solver(solver)

    def fit(self, x: ArrayLike, y: ArrayLike) -> "KernelMachine":
        """Solves and stores the result, detached. To train through the solve, use ``context=``."""
        return self._fit(x, y)

    def forward(self, x_new: ArrayLike, context: Sequence[ArrayLike] | None = None) -> Tensor:
        """The function's values. Through ``context=(x, y)``, derivatives are implicit, and right to third order."""
        predictions: Tensor = self._state(context)(x_new)
        return predictions

    def function(self, context: Sequence[ArrayLike] | None = None) -> Embedding:
        """The fit less ``fitted.intercept``, as an RKHS function."""
        return self._state(context).embedding()

    def _solve(self, x: Tensor, y: Tensor) -> RidgeState:
        kernel, ridge, dtype = resolved(self.kernel, x), as_scalar(self.ridge), working_dtype(x, y)
        if not ridge > 0:
            raise ValueError(f"ridge must be positive, or the loss may have no minimum; got {float(ridge)}.")
        y = y.squeeze(1) if y.ndim == 2 else y
        if y.ndim > 1 and self.loss in (_logistic, _huber):
            raise ValueError(f"This loss takes one y per row, got shape {tuple(y.shape)}. Fit each column on its own.")
        y = _as_signs(y.detach().to(dtype)) if self.loss is _logistic else y
        with reusable(torch.is_grad_enabled()):  # the loss is differentiated in any mode
            newton = Newton(self.loss, kernel, x, y.clone(), len(x) * ridge, self.center, self.solver)
            with torch.no_grad():
                coefficients, intercept = (part.detach() for part in newton.minimise(dtype))
        if differentiating():
            coefficients, intercept = newton.attach(coefficients, intercept)
        return RidgeState.of(Function(kernel, x, coefficients, intercept.to(dtype)), (), ridge=ridge)
