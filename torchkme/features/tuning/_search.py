"""The search for the bandwidths and the noise with the greatest marginal likelihood.

Most steps are taken on a few hundred rows, where they cost little. Larger subsamples then refine the result.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise, product

import torch
from torch import Tensor

from torchkme._progress import Advance
from torchkme.features.tuning._bandwidths import Stretchable
from torchkme.features.tuning._descent import Minimum, minimise
from torchkme.features.tuning._evidence import Memory, Sites, covariance, fit_and_volume, is_white, left_out_errors
from torchkme.gram import spread_rows

MOST_SITES = 1500
_STAGES = ((320, 60), (700, 15), (MOST_SITES, 10))  # rows, and the most steps on them
_TOLERANCE = 1e-3  # of the log likelihood, for each row
_PRIOR_DEVIATION = 3.0  # of each logarithm: it only settles what the data leave open
_MOST_COLUMNS = 128  # that can each have a bandwidth
_ROWS_PER_COLUMN = 25  # with so many, separate bandwidths cannot overfit much
_MEMORY_GAIN = 6.0  # the log likelihood that lasting noise must add
_MOST_RAISES = 4
_RUN = 4  # the consecutive rows in which a subsample of a series sees it
_GRID = 32  # steps for each factor e. On a grid a choice is locally constant, so gradients around it are derivatives.


@dataclass(frozen=True)
class Model:
    """What is searched. A point holds the logarithms of the stretches and of the shift, then the noise's memory.

    Of the shift, the gain and the noise, which is their product, at most one is given.
    """

    family: Stretchable
    center: bool
    size: float  # the mean of k(x, x)
    least_shift: float
    shift: float | None = None
    gain: float | None = None
    noise: float | None = None
    stretches: int = 1
    has_memory: bool = False

    def parts(self, point: Tensor) -> tuple[Tensor, Tensor, Memory | None]:
        """The stretch, the shift and the memory."""
        stretch = point[: self.stretches].exp()
        shift = self.size * (point[self.stretches].exp() + self.least_shift)
        if self.shift is not None:
            shift = 0 * shift + max(self.shift, self.size * self.least_shift)
        memory = Memory(point[-2].sigmoid(), point[-1].exp()) if self.has_memory else None
        return stretch.squeeze(0), shift, memory

    def covariance(self, sites: Sites, point: Tensor) -> tuple[Tensor, Tensor]:
        stretch, shift, memory = self.parts(point)
        gram = self.family.stretched(stretch)(sites.x).widened()
        return covariance((gram if self.family.parts else gram.detach()).to_dense(), sites, shift, memory)

    def loss_and_gains(self, sites: Sites, point: Tensor) -> tuple[Tensor, Tensor]:
        """The negative log likelihood of a typical column, and the gain that suits each column."""
        shift, repeats = self.parts(point)[1], sites.repeats.sum()
        fits, volume = fit_and_volume(*self.covariance(sites, point), sites.y, self.center)
        count = (len(sites.y) + repeats - int(self.center)).clamp_min(1)
        gains = (fits + sites.scatter.sum(0) / shift) / count + 1e-12 / self.size  # for constant targets
        gain = gains.mean() if self.noise is None else self.noise / shift
        gain = gain if self.gain is None else gain.new_tensor(self.gain)
        return (count * (gains.mean() / gain + gain.log()) + volume + repeats * shift.log()) / 2, gains

    def loss(self, sites: Sites, point: Tensor) -> Tensor:
        spread = point[: self.stretches].square().sum() + point[self.stretches :].square().sum() / 9
        return self.loss_and_gains(sites, point)[0] + spread / (2 * _PRIOR_DEVIATION**2)

    def best_of(self, sites: Sites, points: list[Tensor]) -> Minimum:
        with torch.no_grad():
            losses = torch.stack([self.loss(sites, point) for point in points]).nan_to_num(torch.inf)
        return Minimum(points[int(losses.argmin())], float(losses.min()))

    def start(self, sites: Sites) -> Minimum:
        """The best of a coarse grid, as the likelihood is flat around a kernel that is far too wide."""
        stretches = (0.0, -1.4, -2.8) if self.family.parts else (0.0,)
        shifts = [-4.0, -0.5] if self.shift is None else [0.0]
        if (given := self.gain or self.noise) is not None:  # the targets, of variance 1, may be far from it
            shifts += [math.log(given / self.size) * (-1 if self.noise is None else 1)]
        memory = (1.0, 1.5) if self.has_memory else ()
        return self.best_of(sites, [sites.y.new_tensor([*pair, *memory]) for pair in product(stretches, shifts)])

    def descend(self, sites: Sites, start: Minimum, most_steps: int) -> Minimum:
        return minimise(lambda point: self.loss(sites, point), start, _TOLERANCE * len(sites.y), most_steps)


def search(models: list[Model], sites: Sites, per_column: bool, slow: bool, advance: Advance) -> tuple[Model, Tensor]:
    """The best model and its point.

    Args:
        models: The same model on each family of kernels, with one stretch.
        sites: At most ``MOST_SITES``, from :func:`subsample`.
        per_column: Whether each column may have its own stretch.
        slow: Whether the inputs are those of a series, so that the noise may last.
        advance: Takes the shares of the work as they are done.
    """
    n, columns = sites.x.shape
    stages = [(rows, steps) for rows, steps in _STAGES if 1.5 * rows <= n] + [(n, _STAGES[-1][1])]
    stages[0] = (stages[0][0], _STAGES[0][1])
    few = sites.take(subsample(n, stages[0][0], slow, sites.y.device))
    per_column = per_column and 1 < columns <= min(_MOST_COLUMNS, n / 3)
    is_ample = per_column and _ROWS_PER_COLUMN * columns <= n
    model, best = _first_stage(models, few, is_ample)
    if slow:
        lasting, rival = _first_stage([replace(option, has_memory=True) for option in models], few, is_ample)
        with torch.no_grad():
            if rival.value < best.value - _MEMORY_GAIN and is_white(*lasting.covariance(few, rival.point), few.y):
                model, best = lasting, rival
    for (before, _), (rows, steps) in pairwise(stages):
        part = sites.take(subsample(n, rows, slow, sites.y.device))
        best = model.descend(part, _carried_over(model, part, best, before / rows), steps)
        advance(0.5 * (rows**3 - before**3) / n**3)
    if per_column and not is_ample:
        separate, start = _separated(model, best, columns)
        rival = separate.descend(sites, start, 2 * _STAGES[-1][1])
        if rival.value < best.value - columns:  # Akaike's criterion
            model, best = separate, rival
    point = best.point
    if columns > _MOST_COLUMNS and model.shift is None and model.noise is None and not model.has_memory:
        point = _with_more_noise(model, sites, point)
    return model, (point * _GRID).round() / _GRID


def subsample(n: int, count: int, in_runs: bool, device: torch.device) -> Tensor:
    """At most ``count`` of n rows, from all over the data, and in order."""
    run = _RUN if in_runs and count < n else 1
    starts = spread_rows(min(count, n) // run, n // run, device) * run
    return (starts[:, None] + torch.arange(run, device=device)).flatten()


def _first_stage(models: list[Model], sites: Sites, per_column: bool) -> tuple[Model, Minimum]:
    if per_column:  # the families differ only in their columns' bandwidths, which will part anyway
        model, start = _separated(models[0], models[0].start(sites), sites.x.shape[1])
        return model, model.descend(sites, start, _STAGES[0][1])
    found = [(model, model.descend(sites, model.start(sites), _STAGES[0][1])) for model in models]
    return min(found, key=lambda pair: pair[1].value)


@torch.no_grad()
def _with_more_noise(model: Model, sites: Sites, point: Tensor) -> Tensor:
    """Raises the shift, then widens the kernel, for as long as the leave-one-out error falls.

    In many columns a narrow kernel can stand in for noise, so the likelihood finds too little.
    """

    def error(point: Tensor) -> float:
        return float(left_out_errors(*model.covariance(sites, point), sites.y, model.center)[0].square().mean())

    least = error(point)
    for step in point.new_tensor([[0.0, 1.0], [0.2, 0.0]][: 1 + bool(model.family.parts)]):
        for _ in range(_MOST_RAISES):
            if not (reached := error(point + step)) < least:
                break
            point, least = point + step, reached
    return point


def _separated(model: Model, start: Minimum, columns: int) -> tuple[Model, Minimum]:
    point = torch.cat([start.point[:1].expand(columns), start.point[1:]])
    return replace(model, stretches=columns), Minimum(point, start.value)


def _carried_over(model: Model, sites: Sites, best: Minimum, share: float) -> Minimum:
    """The start on more rows. In few columns, those may resolve detail that had passed for noise."""
    point, lengths = best.point, best.point[: model.stretches]
    if model.family.parts and (sites.x.shape[1] if model.stretches == 1 else (lengths < lengths.min() + 2).sum()) <= 2:
        is_stretch = torch.arange(len(point), device=point.device) < model.stretches
        point = model.best_of(sites, [point, point - 1.4 * is_stretch, point - 2.8 * is_stretch]).point
    if point is not best.point or best.inverse_hessian is None:
        return Minimum(point, best.value)
    return best._replace(inverse_hessian=best.inverse_hessian * share)
