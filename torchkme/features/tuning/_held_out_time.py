"""Chooses the bandwidths and the ridge of a Koopman operator, by the VAMP score on held-out stretches of time."""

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
from torchkme.features.tuning._bandwidths import Stretchable, by_columns, by_medians, is_default_on_numbers, spreads
from torchkme.features.tuning._vamp import LaggedMoments, held_out_scores
from torchkme.gram import spread_rows
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import frozen, resolved
from torchkme.solvers import LandmarkBasis, PivotedCholesky

_MODES = 4  # that are scored, with the constant
_MOST_PAIRS, _FEWEST_PAIRS, _STRETCHES_OF_TIME = 8192, 8, 16
_FAR_PAIRS = 1024  # are all read: a few far states can make a spurious mode, and a subsample would miss them
_POOL_ROWS, _SEARCH_CENTRES, _MOST_CENTRES = 4096, 128, 512
_PAIRS_PER_CENTRE = 32  # with so many, directions that the search did not see cannot overfit much
_RIDGES = [10.0**-power for power in range(1, 10)]  # times the mean of k(x, x)
_UNBOUNDED_RIDGES = [10.0**-power for power in range(1, 13)]  # one large column can make most of that mean
_UNSEARCHED_RIDGE = 1e-4
_SLACK = 0.02  # of the score: the largest ridge within it is taken, as the safest away from the data
_HALVINGS, _DOUBLINGS = 8, 2  # of the bandwidth; a wider kernel would leave little but the modes that are scored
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
    """The resolved kernel, the ridge and the centres of the estimate.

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
        found = search.families[best.family].stretched(best.stretch)
        freedom = max(count // _PAIRS_PER_CENTRE, _SEARCH_CENTRES)
        _, pivots, residual = _spanning(found, pool.detach(), best.ridge, min(freedom, _MOST_CENTRES))
    if ridge is None:
        ridge = best.ridge
        if centres is not None and len(centres) > freedom:
            # The directions that the search left out then add at most so many degrees of freedom.
            ridge = max(ridge, float(residual.mean()) / freedom)
    chosen = _families(kernel, sample)[best.family].stretched(best.stretch)  # anew, in the caller's graph
    return chosen, ridge, pool[pivots] if centres is None else centres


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
        is_far = torch.zeros_like(starts, dtype=torch.bool)
        is_far[_farthest(states[starts], _FAR_PAIRS if self.count > _MOST_PAIRS else 0)] = True
        far, near = starts[is_far], starts[~is_far]
        read = near[spread_rows(min(len(near), _MOST_PAIRS), len(near), starts.device)]
        self.read_for_all = len(read) * self.count / len(near)  # so many pairs would stand for the whole run
        is_odd = torch.arange(len(read), device=read.device) * _STRETCHES_OF_TIME // len(read) % 2 == 1
        rows = torch.cat([read[is_odd], read[~is_odd], far])
        self.x, self.y = states[rows], states[rows + pairs.lag]
        self.sizes = [int(is_odd.sum()), int((~is_odd).sum()), len(far)]
        self.targets = _standardised(self.y)

    def run(self, per_column: bool, progress: bool | None) -> _Trial:
        if self.count < _FEWEST_PAIRS:
            return _Trial(0.0, 0, 1.0, _UNSEARCHED_RIDGE if self.ridge is None else self.ridge)
        starts: list[tuple[int, Tensor | float]] = [(family, 1.0) for family in range(len(self.families))]
        starts += [(0, stretch) for stretch in _by_slowness(self.x, self.y)] if per_column else []
        with progress_bar("Choosing a model", progress) as bar:

            def trial(family: int, stretch: Tensor | float) -> _Trial:
                bar.update(1 / (len(starts) + _HALVINGS + _DOUBLINGS + 1))
                return self._trial(family, stretch)

            first = max([trial(*start) for start in starts], key=lambda found: found.score)
            if not self.families[first.family].parts:
                return first
            best = _climb(trial, first, 0.5, _HALVINGS)
            best = _climb(trial, first, 2.0, _DOUBLINGS) if best is first else best
            return _climb(trial, best, 0.5**0.5, 1)  # of two near ties the narrower has less bias

    def _trial(self, family: int, stretch: Tensor | float) -> _Trial:
        """With the best ridge for that kernel."""
        kernel = self.families[family].stretched(stretch)
        size = float(kernel(self.pool).diagonal().mean())
        grid = _RIDGES if kernel.is_bounded else _UNBOUNDED_RIDGES
        ridges = [size * ridge for ridge in grid] if self.ridge is None else [self.ridge]
        factor, pivots, _ = _spanning(kernel, self.pool, min(ridges), _SEARCH_CENTRES)
        basis, centres = LandmarkBasis(factor[pivots]), self.pool[pivots]
        features = [basis.features(kernel(states, centres).widened()) for states in (self.x, self.y)]
        odd, even, far = map(LaggedMoments.summed, *[table.split(self.sizes) for table in (*features, self.targets)])
        half = (self.sizes[0] + self.sizes[1]) / 2
        halves = LaggedMoments.mean([(odd, half)]), LaggedMoments.mean([(even, half)])
        whole = LaggedMoments.mean([(odd, self.read_for_all), (even, self.read_for_all), (far, self.count)])
        positive = factor.new_tensor(ridges).clamp_min(_UNBOUNDED_RIDGES[-1] * size)
        scores = held_out_scores(halves, whole, positive, self.count / half, self.modes, kernel.is_bounded)
        step = int((scores >= scores.max() - _SLACK).nonzero()[0])
        return _Trial(float(scores.max()), family, stretch, ridges[step])


def _farthest(states: Tensor, count: int) -> Tensor:
    """The rows that lie farthest from the bulk, in units of each column's spread."""
    if not count or is_text(states):
        return states.new_empty(0, dtype=torch.long)
    (points,) = as_points([states])
    bulk = _spread(points)
    distances: Tensor = torch.linalg.vector_norm((points - bulk.mean(0)) / spreads(bulk).to(points.dtype), dim=1)
    return distances.topk(count).indices


def _standardised(states: Tensor) -> Tensor:
    """Text has no forecast, so it gives no columns."""
    if is_text(states):
        return to_widest(states[:, :0])
    points = to_widest(as_points([states])[0])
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
