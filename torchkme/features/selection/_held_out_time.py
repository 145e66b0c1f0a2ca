"""Chooses the bandwidths and the ridge of a Koopman operator, by the VAMP score on held-out stretches of time.

Half of the stretches give the few functions of a state that best predict, and are best predicted one lag later. The
other half gives their canonical correlations s, with the ridge in both covariances, so that its bias counts. The
halves then swap. The score is the sum of ``-log(1 - s^2)``. Unlike VAMP-2's sum of ``s^2`` it changes by the relative
error of each timescale, so the slowest modes are not drowned by the faster ones. The same measure
of the state's own forecast, averaged over its columns, is added, or a model could buy its modes with wild values.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._columns import columns_of, named
from torchkme._inputs import as_points, check_finite, to_widest
from torchkme._progress import progress_bar
from torchkme._text import is_text
from torchkme.features._cholesky import pivoted_cholesky
from torchkme.features._transfer import Transitions, spanning_tolerance
from torchkme.features.selection._bandwidths import Stretchable, by_columns, by_medians, is_default_on_numbers, spreads
from torchkme.gram import spread_rows
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import frozen, resolved
from torchkme.solvers import LandmarkBasis, PivotedCholesky, row_products

_MODES = 4  # that are scored, with the constant
_MOST_PAIRS, _FEWEST_PAIRS, _STRETCHES_OF_TIME = 8192, 8, 16
_POOL_ROWS, _SEARCH_CENTRES, _MOST_CENTRES = 4096, 128, 512
_PAIRS_PER_CENTRE = 32  # with so many, directions that the search did not see cannot overfit much
_RIDGES = [10.0**-power for power in range(1, 10)]  # times the mean of k(x, x)
_UNSEARCHED_RIDGE = 1e-4
# Added to each 1 - s^2. The constant would otherwise ask for ever smaller ridges, as would a system without noise.
_GAP, _CONSTANT_GAP = 1e-6, 1e-2
_SLACK = 0.02  # of the score: the largest ridge within it is taken, as the safest away from the data
_HALVINGS, _DOUBLINGS = 8, 4  # of the bandwidth
_WEAKEST_COLUMN = 1 / 512  # the least weight of one, against the slowest
_LIKE_UNITS_COLUMNS = 32  # so many may be pixels or an embedding, which suit one shared bandwidth


class _Trial(NamedTuple):
    score: float
    family: int
    stretch: Tensor | float
    ridge: float


def choose_on_held_out_time(
    kernel: Kernel,
    pairs: Transitions,
    ridge: float | None,
    rank: int | None,
    centres: Tensor | None,
    progress: bool | None,
) -> tuple[Kernel, float, Tensor]:
    """The resolved kernel, the ridge and the centres of the estimate. The cost is the same however long the run.

    Args:
        kernel: A layer's default gets a bandwidth for each column. In any other the medians are stretched together.
        pairs: The transitions, in order of time.
        ridge: Holds the ridge at this value.
        rank: The number of modes to score, if the estimate will have no more.
        centres: Those of the estimate. None chooses some of the states.
        progress: Shows a progress bar; None after a few seconds.
    """
    check_finite(trajectory=pairs.states)
    states, count = pairs.states, int(pairs.is_start.sum())
    sample, pool = _spread(states), _spread(states if centres is None else centres)
    with torch.no_grad(), torch.autocast(states.device.type, enabled=False):
        search = _Search(_families(frozen(kernel), sample), pairs, pool.detach(), ridge, rank or _MODES)
        best = search.run(is_default_on_numbers(kernel, sample), progress)
        found, affordable = search.families[best.family].stretched(best.stretch), max(count // _PAIRS_PER_CENTRE, 1)
        affordable = min(max(affordable, _SEARCH_CENTRES), _MOST_CENTRES)
        _, pivots, residual = _spanning(found, pool.detach(), best.ridge, affordable)
    if ridge is None:
        ridge = best.ridge
        if centres is not None and len(centres) > max(affordable, count / _PAIRS_PER_CENTRE):
            # The directions that the search left out then add at most so many degrees of freedom.
            ridge = max(ridge, float(residual.mean()) / max(affordable, count / _PAIRS_PER_CENTRE))
    chosen = _families(kernel, sample)[best.family].stretched(best.stretch)  # anew, in the caller's graph
    return chosen, ridge, pool[pivots] if centres is None else centres


def vamp2(before: Tensor, after: Tensor) -> Tensor:
    """The sum of the squared canonical correlations, uncentred, of real or complex (n, c) values at two times."""
    left, right = [torch.linalg.pinv(values.mH @ values, hermitian=True, rtol=1e-10) for values in (before, after)]
    across = before.mH @ after
    score: Tensor = (left @ across @ right @ across.mH).trace().real
    return score


def _spread(rows: Tensor) -> Tensor:
    return named(rows[spread_rows(min(len(rows), _POOL_ROWS), len(rows), rows.device)], columns_of(rows))


def _families(kernel: Kernel, x: Tensor) -> list[Stretchable]:
    is_default = is_default_on_numbers(kernel, x)
    standardised = [by_columns(resolved(kernel, x), x)] if is_default else []
    may_share = not is_default or x.shape[1] >= _LIKE_UNITS_COLUMNS
    return standardised + ([by_medians(kernel, resolved(kernel, x))] if may_share else [])


def _spanning(kernel: Kernel, pool: Tensor, ridge: float, most: int) -> PivotedCholesky:
    gram = kernel(pool)
    return pivoted_cholesky(gram, most, spanning_tolerance(gram, ridge))


class _Search:
    def __init__(
        self, families: list[Stretchable], pairs: Transitions, pool: Tensor, ridge: float | None, modes: int
    ) -> None:
        self.families, self.pool, self.ridge, self.modes = families, pool, ridge, modes
        (starts,) = pairs.is_start.nonzero(as_tuple=True)
        self.count, states = len(starts), pairs.states.detach()
        starts = starts[spread_rows(min(self.count, _MOST_PAIRS), self.count, starts.device)]
        self.x, self.y = states[starts], states[starts + pairs.lag]
        self.targets = _standardised(self.y)
        self.is_odd = torch.arange(len(starts), device=starts.device) * _STRETCHES_OF_TIME // len(starts) % 2 == 1

    def run(self, per_column: bool, progress: bool | None) -> _Trial:
        if self.count < _FEWEST_PAIRS:
            return _Trial(0.0, 0, 1.0, _UNSEARCHED_RIDGE if self.ridge is None else self.ridge)
        starts: list[tuple[int, Tensor | float]] = [(family, 1.0) for family in range(len(self.families))]
        starts += [(0, stretch) for stretch in _by_slowness(self.x, self.y)] if per_column else []
        with progress_bar("Choosing a model", progress) as bar:

            def trial(family: int, stretch: Tensor | float) -> _Trial:
                bar.update(1 / (len(starts) + _HALVINGS + _DOUBLINGS))
                return self._trial(family, stretch)

            first = max([trial(*start) for start in starts], key=lambda found: found.score)
            if not self.families[first.family].parts:
                return first
            best = _climb(trial, first, 0.5, _HALVINGS)
            return _climb(trial, first, 2.0, _DOUBLINGS) if best is first else best

    def _trial(self, family: int, stretch: Tensor | float) -> _Trial:
        """With the best ridge for that kernel."""
        kernel = self.families[family].stretched(stretch)
        size = float(kernel(self.pool).diagonal().mean())
        ridges = [size * ridge for ridge in _RIDGES] if self.ridge is None else [self.ridge]
        factor, pivots, _ = _spanning(kernel, self.pool, min(ridges), _SEARCH_CENTRES)
        basis, centres = LandmarkBasis(factor[pivots]), self.pool[pivots]
        halves = []
        for half in (self.is_odd, ~self.is_odd):
            before, after = [basis.features(kernel(states[half], centres).widened()) for states in (self.x, self.y)]
            moments = row_products(before.T), row_products(after.T), before.T @ after
            targets = self.targets[half]
            sums = *moments, before.T @ targets, targets.square().sum(0)
            halves.append(_Moments(*[total / len(before) for total in sums]))
        # Fewer pairs need a larger ridge to tame their noise, but it is the final one whose bias counts.
        final = factor.new_tensor(ridges).clamp_min(_RIDGES[-1] * size / 1000)
        trained = final * (self.count / (len(self.x) / 2))
        gaps = factor.new_full((min(self.modes, len(centres)),), _GAP)
        gaps[0] = _CONSTANT_GAP if kernel.is_bounded else _GAP
        scores = [_scores(train, test, trained, final, gaps) for train, test in (halves, halves[::-1])]
        mean = torch.stack(scores).mean(0).nan_to_num(-torch.inf)
        step = int((mean >= mean.max() - _SLACK).nonzero()[0])
        return _Trial(float(mean.max()), family, stretch, ridges[step])


def _standardised(states: Tensor) -> Tensor:
    """Text has no forecast, so it gives no columns."""
    points = to_widest(states[:, :0] if is_text(states) else as_points([states])[0])
    return (points - points.mean(0)) / spreads(points)


def _climb(trial: Callable[[int, Tensor | float], _Trial], best: _Trial, factor: float, most_steps: int) -> _Trial:
    """Stretches by the factor again and again, until two steps in a row bring nothing."""
    stretch, misses = best.stretch, 0
    for _ in range(most_steps):
        found = trial(best.family, stretch := stretch * factor)
        best, misses = (found, 0) if found.score > best.score else (best, misses + 1)
        if misses == 2:
            break
    return best


def _by_slowness(x: Tensor, y: Tensor) -> list[Tensor]:
    """Stretches that favour the slow columns, more and more. As powers of 2 they are locally constant."""
    before, after = [to_widest(points) - to_widest(points).mean(0) for points in as_points([x, y])]
    kept = torch.cosine_similarity(before, after, 0, eps=torch.finfo(before.dtype).tiny).square()
    odds = kept / (1 - kept).clamp_min(1 / len(x))  # of the variance that a column keeps over one lag
    found = [torch.ones_like(odds)]
    for power in (0.5, 1.0, 2.0):
        weights = (odds / odds.max()).nan_to_num(1).pow(power).clamp_min(_WEAKEST_COLUMN)
        stretch = (weights.square().mean().sqrt() / weights).log2().round().exp2()
        found += [] if stretch.equal(found[-1]) else [stretch]
    return found[1:]


class _Moments(NamedTuple):
    """The means of ``f(x) f(x)'``, ``f(y) f(y)'`` and ``f(x) f(y)'``, for f that are orthonormal in the RKHS."""

    before: Tensor
    after: Tensor
    across: Tensor
    with_targets: Tensor  # of f(x) times the standardised y
    squared_targets: Tensor


def _scores(train: _Moments, test: _Moments, trained: Tensor, final: Tensor, gaps: Tensor) -> Tensor:
    """One for each pair of ridges, of which the first finds the functions and the second scores them."""
    left, right = [_whitenings(moments, trained) for moments in (train.before, train.after)]
    forecasts = left @ (left.mT @ train.with_targets)
    errors = test.squared_targets + (forecasts * (test.before @ forecasts - 2 * test.with_targets)).sum(1)
    forecast_score = -errors.clamp_min(0).add(_GAP).log().sum(-1) / max(errors.shape[-1], 1)
    whitened = left.mT @ train.across @ right
    leading = torch.linalg.eigh(whitened @ whitened.mT).eigenvectors[..., -len(gaps) :]
    # Orthonormal in the RKHS, where the ridge is a multiple of the identity.
    left, right = torch.linalg.qr(left @ leading).Q, torch.linalg.qr(right @ (whitened.mT @ leading)).Q
    left = left @ _whitenings(left.mT @ test.before @ left, final)
    right = right @ _whitenings(right.mT @ test.after @ right, final)
    correlations = torch.linalg.svdvals(left.mT @ test.across @ right)
    score: Tensor = forecast_score - (1 - correlations.square()).clamp_min(0).add(gaps).log().sum(-1)
    return score


def _whitenings(moments: Tensor, ridges: Tensor) -> Tensor:
    """For each ridge, W with ``W' (moments + ridge I) W = I``."""
    values, vectors = torch.linalg.eigh(moments)
    whitenings: Tensor = vectors * (values.clamp_min(0) + ridges[:, None]).rsqrt()[:, None]
    return whitenings
