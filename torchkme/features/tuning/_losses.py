"""The bandwidths and the ridge for a convex loss other than squares.

Least squares on a stand-in for the targets gives the bandwidths' proportions, and a first ridge. A walk from there
minimises the loss on left-out rows, whose predictions one Newton step from the full fit approximates (Rad and Maleki,
2020): with g and h the loss's derivatives and V the inverse Hessian in the predictions, ``f + V (I - h V)^-1 g``.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from torchkme._columns import columns_of, named
from torchkme._inputs import to_widest
from torchkme._progress import progress_bar
from torchkme._state import reusable
from torchkme.features.tuning._bandwidths import Stretchable, by_medians
from torchkme.features.tuning._choice import choose, least_shift
from torchkme.features.tuning._observations import observations
from torchkme.gram import LazyGram, spread_rows
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import frozen
from torchkme.solvers import Cholesky, ConvergenceError, Loss, Newton, shifted_cholesky

_ROWS = 800
_MOST_PROBLEMS = 4
_STRETCH, _SHIFT = 1.6, 4.0  # the factors of one step of the walk
_MOST_STRETCHES, _MOST_SHIFTS = 3, 10
_LEAST_GAIN = 2e-3  # the share of the loss that a step must save


def choose_for_loss(
    kernel: Kernel,
    x: Tensor,
    stand_in: Tensor,
    loss: Loss,
    problems: Tensor,
    *,
    center: bool,
    weights: Tensor | None = None,
    ridge: float | None = None,
) -> tuple[Kernel, float]:
    """The resolved kernel and the ridge with the least loss on left-out rows, out of at most 800.

    Args:
        kernel: See :func:`choose`.
        x: (n, d).
        stand_in: (n, c) targets, on which least squares finds functions like those that the loss will.
        loss: Of scalar predictions and their y.
        problems: (p, n, ...), the y of one or more problems that share the choice, such as each class against the rest.
        center: Whether there is an intercept.
        weights: (n,), not negative.
        ridge: Holds the ridge at this value.
    """
    choice = choose(kernel, x, stand_in, center=center, weights=weights)
    found = observations(x, problems.transpose(0, 1).reshape(len(x), -1), weights)
    n, count = len(found.rows), float(found.counts.sum())
    kept = spread_rows(min(n, _ROWS), n, x.device)
    block = max(1, min(round(choice.block * len(kept) / n), len(kept) // 8))
    thinning = min(choice.redundancy / found.copies, n / len(kept))  # which hides that the noise lasts
    with reusable(False), progress_bar("Choosing a ridge", None) as bar:
        rows, family = found.rows[kept], by_medians(kernel, frozen(choice.kernel))
        inputs, importance, shares = named(x.detach()[rows], columns_of(x)), found.weights[kept], 1 / found.counts[kept]
        size = float(family.kernel(inputs).diagonal().mean()) or 1.0
        floor = size * max(least_shift(n), 1e-5)
        first = max(choice.ridge * count / (4 * thinning), floor) if ridge is None else ridge * count
        targets = list(problems.detach()[:_MOST_PROBLEMS, rows])
        optima: list[tuple[Tensor, Tensor] | None] = [None] * len(targets)

        @cache
        def score(stretches: int, shifts: int) -> float:
            shift, total = importance.new_tensor(first * _SHIFT**shifts), 0.0
            if shifts < 0 and shift < floor:
                return math.inf
            gram = family.stretched(_STRETCH**stretches)(inputs).widened()
            for index, y in enumerate(targets):
                newton = Newton(loss, gram, y, shift, center, Cholesky(1e-3), importance)
                try:
                    optima[index] = optimum = newton.minimise(gram.dtype, optima[index])
                except ConvergenceError:
                    return math.inf
                total += _left_out_loss(newton, gram, *optimum, shares, block)
            bar.update((1 - bar.n) / 8)  # the length of the walk is not known
            return total

        def best_shift(stretches: int, start: int) -> int:
            return _walk(lambda shifts: score(stretches, shifts), start, _MOST_SHIFTS * (ridge is None))

        shifts = {0: best_shift(0, 0)}

        def best_score(stretches: int) -> float:
            if stretches not in shifts:
                shifts[stretches] = best_shift(stretches, shifts[stretches - (1 if stretches > 0 else -1)])
            return score(stretches, shifts[stretches])

        stretches = _walk(best_score, 0, _MOST_STRETCHES * bool(family.parts), toward=1)
    chosen: Stretchable = by_medians(kernel, choice.kernel)
    ridge = first * _SHIFT ** shifts[stretches] * thinning / count if ridge is None else ridge
    return chosen.stretched(_STRETCH**stretches), ridge


def _walk(score: Callable[[int], float], start: int, reach: int, toward: int = -1) -> int:
    """Goes one way from the start while that gains, or else the other way."""
    place = start
    for step in (toward, -toward):
        while abs(place + step) <= reach and _gains(score(place), score(place + step)):
            place += step
        if place != start:
            break
    return place


def _gains(before: float, after: float) -> bool:
    return after < before and before - after > _LEAST_GAIN * min(abs(after), 1e300)


def _left_out_loss(
    newton: Newton, gram: LazyGram, coefficients: Tensor, intercept: Tensor, shares: Tensor, block: int
) -> float:
    """The loss when each block of rows in turn loses these shares of its weight."""
    dense = gram.to_dense()
    predictions = dense @ coefficients + intercept
    slopes, curvatures = (part.detach() for part in newton.derivatives(predictions))
    dense += 1e3 * newton.center * (dense.diagonal().mean() + newton.shift)  # an intercept is all but free
    roots = curvatures.clamp_min(0).sqrt()[:, None]
    lower = shifted_cholesky(roots * dense * roots.mT, newton.shift)
    if lower is None:
        return math.inf
    half, count = torch.linalg.solve_triangular(lower, roots * dense, upper=False), len(dense) // block * block
    blocks = torch.arange(count, device=dense.device).view(-1, block)
    explained = half.mT[blocks]
    inverse = (dense[blocks[:, :, None], blocks[:, None]] - explained @ explained.mT) / newton.shift
    system = torch.eye(block, device=dense.device) - (shares * curvatures)[blocks, None] * inverse
    moves = inverse @ torch.linalg.solve_ex(system, (shares * slopes)[blocks, None]).result
    predictions[:count] += moves.flatten()
    return float(to_widest(newton.losses(predictions)).sum().nan_to_num(math.inf, math.inf))
