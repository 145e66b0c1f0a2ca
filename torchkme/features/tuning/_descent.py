"""BFGS on a few numbers. Torch's own would spend seconds on importing Dynamo, and forgets between problems."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_LONGEST_STEP, _SHORTEST_SHARE = 1.5, 1e-3


class Minimum(NamedTuple):
    point: Tensor
    value: float
    inverse_hessian: Tensor | None = None  # which gives a similar problem a head start


def minimise(objective: Callable[[Tensor], Tensor], start: Minimum, tolerance: float, most_steps: int) -> Minimum:
    """Descends until two steps in a row promise less than ``tolerance``. The objective may be infinite in places."""

    def evaluated(point: Tensor) -> tuple[Tensor, Tensor]:
        point = point.detach().requires_grad_()
        return point, objective(point)

    point, value = evaluated(start.point)
    if not value.isfinite():
        return start._replace(value=torch.inf)
    (gradient,), inverse, was_small = torch.autograd.grad(value, point), start.inverse_hessian, False
    identity = torch.eye(len(point), dtype=point.dtype, device=point.device)
    for _ in range(most_steps):
        step = -gradient / gradient.norm().clamp_min(1) if inverse is None else -inverse @ gradient
        step = step / (step.abs().max() / _LONGEST_STEP).clamp_min(1)
        promise, share = -float(step @ gradient), 1.0
        if not promise > 0 or (was_small and promise < tolerance):
            break
        while share > _SHORTEST_SHARE:
            trial, reached = evaluated(point + share * step)
            if reached <= value - 1e-4 * share * promise:
                break
            share /= 3
        else:
            break
        (new_gradient,) = torch.autograd.grad(reached, trial)
        step, change = share * step, new_gradient - gradient
        if (curvature := step @ change) > 1e-8 * step.norm() * change.norm():
            inverse = identity * (step.norm() / change.norm()) if inverse is None else inverse
            projection = identity - step.outer(change) / curvature
            inverse = projection @ inverse @ projection.mT + step.outer(step) / curvature
        elif inverse is not None:  # the slope has not eased, so longer steps are in order
            inverse = 2 * inverse
        was_small = float((value - reached).detach()) < tolerance
        point, value, gradient = trial, reached, new_gradient
    return Minimum(point.detach(), float(value.detach()), inverse)
