"""Newton's method for ``sum(loss(K a + intercept, y)) + shift a'K a / 2``.

With g and h the loss's first two derivatives at the predictions, the optimum has ``g + shift a = 0``. A step is a
ridge regression with importances h on the targets ``-(g + shift a) / h``.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchkme._inputs import widest_dtype
from torchkme._progress import Advance
from torchkme.solvers._automatic import Automatic
from torchkme.solvers._base import ConvergenceError, Report, Solver
from torchkme.solvers._conjugate_gradient import ConjugateGradient
from torchkme.solvers._ridge_system import RidgeSystem, WeighableMatrix
from torchkme.solvers._softmax import softmax_step

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]

_MAX_STEPS = 200
_SHORTEST_STEP = 1e-18
_DENSE_UNKNOWNS, _ROUGH_TOLERANCE, _ROUGH_RANK = 600, 0.05, 384


class _Point(NamedTuple):
    coefficients: Tensor
    values: Tensor  # K a
    intercept: Tensor

    def moved(self, step: "_Point", length: float) -> "_Point":
        return _Point(*[mine + length * change for mine, change in zip(self, step, strict=True)])

    @property
    def predictions(self) -> Tensor:
        return self.values + self.intercept


class Newton:
    """For a loss of one prediction a row, whose rows may have ``weights``.

    The iterate is float64. The steps need only the data's precision, as later ones correct them.
    """

    def __init__(
        self,
        loss: Loss,
        gram: WeighableMatrix,
        y: Tensor,
        shift: Tensor,
        center: bool,
        solver: Solver,
        weights: Tensor | None = None,
    ) -> None:
        self.loss, self.gram, self.shift, self.center, self.solver = loss, gram, shift, center, solver
        self.y, self.weights = y.to(widest_dtype(y.device)), weights

    def minimise(
        self, dtype: torch.dtype, start: tuple[Tensor, Tensor] | None = None, advance: Advance | None = None
    ) -> tuple[Tensor, Tensor]:
        """The coefficients and the intercept, from 0 or from a like pair. Raises :class:`ConvergenceError`."""
        goal, limit = self.solver.goal_and_limit(dtype)
        zeros = self._zeros()
        point, damping, previous, done = _Point(zeros, zeros, zeros.sum(0)), 1.0, torch.inf, 0.0
        if start is not None:
            point = min(point, _Point(start[0], self.gram @ start[0], start[1]), key=self._objective)
        least = 1e-6 * self.derivatives(zeros)[0].norm() + torch.finfo(zeros.dtype).tiny  # for a fit without error
        for steps in range(_MAX_STEPS + 1):
            slopes, curvatures = self.derivatives(point.predictions)
            excess = slopes + self.shift * point.coefficients
            error = float(excess.norm() / (slopes.norm() + least))
            if not error > goal or previous <= error <= limit or steps == _MAX_STEPS:
                break
            if advance is not None and (share := math.log(error) / math.log(goal)) > done:
                advance(share - done)
                done = share
            # Where the loss is linear there is no curvature to bound the step, so a damping term stands in for it.
            spread = self.losses(point.predictions).std(correction=0).clamp_min(1)
            floor = torch.maximum(damping * excess.square().mean() / spread, 1e-6 * curvatures.max())
            step = self._step(excess, (curvatures + floor).to(dtype), self._step_solver())
            length = self._length(point, step, slopes)
            point, damping, previous = point.moved(step, length), damping * (0.25 if length == 1 else 1 / length), error
        self.solver.report = Report(error, steps)
        if not error <= limit:
            raise ConvergenceError(
                f"The optimality condition is off by {error:.2g} after {steps} Newton steps, above the tolerance of "
                f"{limit:.2g}. Check that the loss is finite, smooth and convex; or raise the ridge."
            )
        return point.coefficients, point.intercept

    def attach(self, coefficients: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        """Two more steps, in the graph. From the optimum, k steps get the first ``2^k - 1`` derivatives right."""
        point = _Point(coefficients, self.gram @ coefficients, intercept)
        for _ in range(2):
            slopes, curvatures = self.derivatives(point.predictions)
            floor = 1e-9 * (curvatures.max() + self.shift / len(self.y)).detach()
            point = point.moved(
                self._step(slopes + self.shift * point.coefficients, curvatures.maximum(floor), self.solver), 1
            )
        return point.coefficients, point.intercept

    def _zeros(self) -> Tensor:
        return self.y.new_zeros(len(self.y))

    def _step_solver(self) -> Solver:
        return self.solver

    def _step(self, excess: Tensor, importance: Tensor, solver: Solver) -> _Point:
        system = RidgeSystem(self.gram, self.shift, self.center, solver, importance)
        changes, level = system.fit((-excess / importance).to(importance.dtype)[:, None])
        change = changes[:, 0].to(excess.dtype)
        if self.center:  # no later step would mend a sum of coefficients that rounding had left
            change = change - importance * (change.sum() / importance.sum(dtype=change.dtype))
        return _Point(change, self.gram @ change, level[0].to(excess.dtype))

    def _length(self, point: _Point, step: _Point, slopes: Tensor) -> float:
        """The longest of 1, 1/2, 1/4, ... that lowers the objective, up to rounding. A tie could cycle for ever."""
        start, length = self._objective(point), 1.0
        descent = (slopes * step.predictions).sum() + self.shift * (point.coefficients * step.values).sum()
        ceiling, descent = start + 1e-12 * start.abs(), 1e-4 * descent.clamp_max(0)
        while length > _SHORTEST_STEP and not self._objective(point.moved(step, length)) <= ceiling + length * descent:
            length /= 2
        return length

    def _objective(self, point: _Point) -> Tensor:
        return self.losses(point.predictions).sum() + self.shift * (point.coefficients * point.values).sum() / 2

    def losses(self, predictions: Tensor) -> Tensor:
        losses = self.loss(predictions, self.y)
        if losses.shape != predictions.shape[:1]:
            raise ValueError(
                f"loss must give one value for each row, shape ({len(predictions)},), got {tuple(losses.shape)}. "
                "For torch's losses, pass reduction='none'."
            )
        return losses if self.weights is None else losses * self.weights

    def derivatives(self, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """Each loss depends on one prediction, so gradients of sums give all first and second derivatives."""
        with torch.enable_grad():
            probe = torch.zeros_like(predictions, requires_grad=True)
            (slopes,) = torch.autograd.grad(self.losses(predictions + probe).sum(), probe, create_graph=True)
            (curvatures,) = torch.autograd.grad((slopes + 0 * probe).sum(), probe, create_graph=True)
        if curvatures.min() < -1e-9 * curvatures.max():
            raise ValueError(f"loss must be convex, but its second derivative reaches {curvatures.min():.3g}.")
        return slopes, curvatures


class SoftmaxNewton(Newton):
    """For the cross-entropy of (n, C) logits, with one-hot rows in y."""

    def __init__(
        self, gram: WeighableMatrix, y: Tensor, shift: Tensor, center: bool, solver: Solver, weights: Tensor | None
    ) -> None:
        super().__init__(lambda logits, y: -(logits.log_softmax(1) * y).sum(1), gram, y, shift, center, solver, weights)

    def derivatives(self, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """The slopes, and the probabilities, which give the Hessian."""
        chances, weights = predictions.softmax(1), 1 if self.weights is None else self.weights[:, None]
        return (chances - self.y) * weights, chances * weights

    def _zeros(self) -> Tensor:
        return torch.zeros_like(self.y)

    def _step_solver(self) -> Solver:
        """This system is C times the size, so rough steps are quicker. The optimum is checked all the same."""
        if isinstance(self.solver, Automatic) and self.y.numel() > _DENSE_UNKNOWNS:
            return ConjugateGradient(_ROUGH_TOLERANCE, rank=_ROUGH_RANK, max_iterations=5000)
        return self.solver

    def _step(self, excess: Tensor, importance: Tensor, solver: Solver) -> _Point:
        change, level = softmax_step(self.gram, self.shift, self.center, solver, importance, excess)
        change = change - change.mean(1, keepdim=True)  # no later step would mend these sums, or the next
        if self.center:
            change = change - change.mean(0)
        return _Point(change, self.gram @ change, level)
