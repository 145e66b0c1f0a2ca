"""Conditional distributions that are valid ones, where the signed weights of a regression are not.

A number is its regression's mean, plus a spread times a residual of a row that the regressions had not seen. The
spread is the regression's own uncertainty, times a second regression on the size of the residuals.
The residuals come from all rows, or from a query's neighbours if their shape changes with x. A label has the
probabilities of a regression on indicators.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchkme._inputs import as_floating, as_points, check_fits, to_widest, working_dtype
from torchkme._progress import Advance, progress_bar
from torchkme._text import check_not_text, is_text
from torchkme.features._function import KernelExpansion
from torchkme.features._held_out import SmallRegression
from torchkme.features.tuning import choose, is_default, label_numbers, observations
from torchkme.gram import spread_rows
from torchkme.kernels import Delta, Kernel

# (a resolved kernel, x, targets, a ridge) -> the fit, with an intercept
Regress: TypeAlias = Callable[[Kernel, Tensor, Tensor, float], KernelExpansion]

_MOST_RESIDUALS, _FEWEST_NEIGHBOURS, _PROBES = 2000, 40, 400
_FEWEST_ROWS, _MOST_LABELS = 3, 32
_FEWEST_PARTS = 10  # that are held out in turn
_SLACK = 2.0  # in log likelihood
_CUSHION = 0.1  # of the mean residual, added before the logarithm so that near misses of 0 are no outliers
_CHUNK_ENTRIES = 2**21


@dataclass(frozen=True)
class Atoms:
    """For each of q queries, k outputs ``centres + spreads * values``. Where queries share a part, its size is 1."""

    values: Tensor  # (q, k, e)
    probabilities: Tensor | None = None  # (q, k); None if the values are a sample of a continuous distribution
    centres: Tensor | None = None  # (q, e)
    spreads: Tensor | None = None  # (q, e)

    def __len__(self) -> int:
        return next(len(part) for part in (self.probabilities, self.centres) if part is not None)

    def variance(self) -> Tensor:
        """(q, e)."""
        values = to_widest(check_not_text(self.values, "y"))
        if self.probabilities is None:
            assert self.spreads is not None
            return self.spreads.square() * values.var(1)
        chances = self.probabilities[..., None]
        return (chances * (values - (chances * values).sum(1, keepdim=True)).square()).sum(1)

    def quantiles(self, levels: Tensor) -> Tensor:
        """(q, L, e), for L levels."""
        ordered, order = to_widest(check_not_text(self.values, "y")).sort(1)
        count = ordered.shape[1]
        if self.probabilities is None:  # a new value falls below the j-th of k with the chance j / (k + 1)
            places = (levels * (count + 1) - 1).clamp(0, count - 1)
            below, above = ordered[:, places.floor().long()], ordered[:, places.ceil().long()]
            return self._placed(below.lerp(above, places.frac()[:, None]))
        totals = self.probabilities[:, order[0]].cumsum(1).mT.contiguous()  # (q, e, k)
        marks = levels.clamp(1e-9, 1 - 1e-9).expand(*totals.shape[:2], -1).contiguous()
        places = torch.searchsorted(totals, marks).clamp_max(count - 1).mT
        return ordered.expand(len(places), -1, -1).gather(1, places)

    def draws(self, uniform: Tensor) -> Tensor:
        """(q, count, e), from (q, count) numbers in [0, 1). The first column rises with them."""
        count = self.values.shape[1]
        if self.probabilities is not None:
            totals = self.probabilities.cumsum(1)
            return self.values[0][torch.searchsorted(totals, uniform * totals[:, -1:], right=True).clamp_max(count - 1)]
        places = self.values[..., 0].argsort(1).expand(len(uniform), -1).gather(1, (uniform * count).long())
        return self._placed(self.values.expand(len(uniform), -1, -1).take_along_dim(places[..., None], 1))

    def _placed(self, values: Tensor) -> Tensor:
        assert self.centres is not None and self.spreads is not None
        return self.centres[:, None] + self.spreads[:, None] * values


class Distribution(NamedTuple):
    """Calling ``atoms`` on at most ``chunk`` queries takes bounded memory."""

    atoms: Callable[[Tensor], Atoms]
    chunk: int


def conditional_distribution(
    kernel: Kernel, similarity: Kernel, x: Tensor, y: Tensor, are_labels: bool, regress: Regress
) -> Distribution:
    """Of the (n, e) outputs y given x. Outputs with few distinct values are labels, whatever the caller says.

    Args:
        kernel: From which the regressions choose theirs; see :func:`~torchkme.features.tuning.choose`.
        similarity: A resolved kernel, which says what a query's neighbours are.
        x: (n, d).
        y: (n, e).
        are_labels: Whether y is known to hold labels.
        regress: For regressions on many rows.
    """
    labels, first = label_numbers(y)
    if are_labels or is_text(y) or len(first) < _FEWEST_ROWS or len(first) <= min(_MOST_LABELS, len(y) / 8):
        return _of_labels(kernel, x, labels, y[first], regress)
    with progress_bar("Calibrating", None) as bar:
        return _of_numbers(kernel, similarity, x, as_floating(y), regress, bar.update)


def _of_labels(kernel: Kernel, x: Tensor, labels: Tensor, values: Tensor, regress: Regress) -> Distribution:
    check_fits("The indicators of the labels", (len(x), len(values)), torch.float64, "Merge the rare labels of y.")
    choice = choose(kernel, x, labels[:, None], kernel_y=Delta())
    function = regress(choice.kernel, x, torch.nn.functional.one_hot(labels).to(working_dtype(x)), choice.ridge)

    def atoms(queries: Tensor) -> Atoms:
        scores = to_widest(function(queries))  # the nearest probabilities are these less a level, or else 0
        counts = torch.arange(1, len(values) + 1, device=scores.device)
        level = ((scores.sort(1, descending=True).values.cumsum(1) - 1) / counts).amax(1, keepdim=True)
        return Atoms(values[None], (scores - level).clamp_min(0))

    return Distribution(atoms, max(_CHUNK_ENTRIES // values.numel(), 1))


def _of_numbers(
    kernel: Kernel, similarity: Kernel, x: Tensor, y: Tensor, regress: Regress, advance: Advance
) -> Distribution:
    choice, found = choose(kernel, x, y), observations(x, y)
    shift = choice.ridge * len(x) / found.copies
    if found.copies > 1:
        x, y = x[found.rows], y[found.rows]
    mean: KernelExpansion | Callable[[Tensor], Tensor]
    if len(x) <= _MOST_RESIDUALS:
        nearby, block = SmallRegression(choice.kernel, x, y, shift), _block(choice.block, len(x))
        mean, (residuals, uncertainties) = nearby.means, nearby.held_out(block)
    else:
        mean, block = regress(choice.kernel, x, y, shift / len(x)), _block(choice.block, _MOST_RESIDUALS)
        rows, residuals = _refitted_residuals(regress, choice.kernel, shift, x, y, block, advance)
        x, y = x[rows], y[rows]
        nearby = SmallRegression(choice.kernel, x, y, shift)  # which knows only where the rows are dense
        uncertainties = nearby.held_out(block)[1]

    def with_means(queries: Tensor, means: Tensor) -> Tensor:
        """Noise often grows with the mean, which the default kernel can take as more columns."""
        if not is_default(kernel) or is_text(queries):
            return queries
        return torch.cat([to_widest(as_points([x, queries])[1]), means], 1)

    # The held-out means would not do here, as where the fit is flat they give each residual away.
    inputs, residuals = with_means(x, to_widest(mean(x))), residuals / uncertainties
    spread, standardised = _spread(kernel, inputs, residuals, block)
    neighbours = _neighbour_count(similarity, x.detach(), standardised.detach(), block)

    def atoms(queries: Tensor) -> Atoms:
        centres = to_widest(mean(queries))
        spreads = spread(with_means(queries, centres)) * nearby.uncertainties(queries)
        if neighbours == len(x):
            return Atoms(standardised[None], None, centres, spreads)
        return Atoms(standardised[_nearness(similarity, queries, x).topk(neighbours).indices], None, centres, spreads)

    return Distribution(atoms, max(_CHUNK_ENTRIES // standardised.numel(), 1))


def _block(wanted: int, rows: int) -> int:
    return max(1, min(wanted, rows // _FEWEST_PARTS))


def _refitted_residuals(
    regress: Regress, kernel: Kernel, shift: float, x: Tensor, y: Tensor, block: int, advance: Advance
) -> tuple[Tensor, Tensor]:
    """At most 2,000 rows, in runs of ``block``, and their residuals from fits that each lack a tenth at most."""
    starts = spread_rows(_MOST_RESIDUALS // block, len(x) // block, x.device) * block
    runs, count = starts[:, None] + torch.arange(block, device=x.device), _FEWEST_PARTS * _MOST_RESIDUALS / len(x)
    residuals, count = to_widest(y[runs]), min(math.ceil(count), len(runs))
    for part in range(count):
        rows = runs[part::count].flatten()
        kept = torch.ones(len(x), dtype=torch.bool, device=x.device).index_fill_(0, rows, False)
        predictions = regress(kernel, x[kept], y[kept], shift / (len(x) - len(rows)))(x[rows])
        residuals[part::count] -= predictions.unflatten(0, (-1, block))
        advance(1 / count)
    return runs.flatten(), residuals.flatten(0, 1)


def _spread(kernel: Kernel, x: Tensor, residuals: Tensor, block: int) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """The residuals' size as a function of x, and the residuals over its values when they are left out."""
    sizes = residuals.abs()
    logarithms = (sizes + _CUSHION * sizes.mean(0) + torch.finfo(sizes.dtype).tiny).log()
    logarithms = logarithms - logarithms.mean(0)
    choice = choose(kernel, x, logarithms)
    regression = SmallRegression(choice.kernel, x, logarithms, choice.ridge * len(x))
    least, most = logarithms.amin(0), logarithms.amax(0)  # a regression can overshoot away from its rows
    held = (logarithms - regression.held_out(block)[0]).clamp(least, most)
    power = _best_power(sizes.detach(), held.detach())
    return lambda queries: (power * regression.means(queries).clamp(least, most)).exp(), residuals / (
        power * held
    ).exp()


def _best_power(sizes: Tensor, log_spreads: Tensor) -> Tensor:
    """For each column, the least power of the spreads that the sizes do not reject. The cushion had flattened them."""
    powers = torch.linspace(0.5, 2, 31, dtype=sizes.dtype, device=sizes.device)
    centred = log_spreads - log_spreads.mean(0)
    scales = torch.stack([(sizes / (power * centred).exp()).mean(0) for power in powers])
    is_likely = scales <= scales.amin(0) * math.exp(_SLACK / len(sizes))  # under Laplace noise
    return powers[is_likely.int().argmax(0)]


@torch.no_grad()
def _nearness(kernel: Kernel, queries: Tensor, points: Tensor) -> Tensor:
    """(q, m): minus the squared distance between features, up to a constant for each query."""
    lengths = kernel(points).widened().diagonal()
    nearness: Tensor = 2 * kernel(queries, points).widened().to_dense() - (lengths - lengths.max())
    return nearness


def _neighbour_count(kernel: Kernel, points: Tensor, residuals: Tensor, block: int) -> int:
    """All rows, unless the quantiles of fewer predict left-out residuals clearly better, by the pinball loss."""
    total = len(points)
    counts = [total >> halvings for halvings in range(2, 12) if total >> halvings >= _FEWEST_NEIGHBOURS]
    if not counts:
        return total
    probes = spread_rows(min(total, _PROBES, max(_CHUNK_ENTRIES // residuals.numel(), 50)), total, points.device)
    parts = torch.arange(total, device=points.device) // block
    nearness = _nearness(kernel, points[probes], points).masked_fill_(parts[probes, None] == parts, -torch.inf)
    nearest, levels = nearness.topk(counts[0]).indices, residuals.new_tensor([0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95])

    def losses(values: Tensor) -> Tensor:
        zero = residuals.new_zeros(1, 1)
        errors = residuals[probes, None] - Atoms(values, None, zero, zero + 1).quantiles(levels)
        return (errors * (levels[:, None] - (errors < 0).to(errors.dtype))).sum((1, 2))

    gains = losses(residuals[None]) - torch.stack([losses(residuals[nearest[:, :count]]) for count in counts])
    clear_gains = gains.mean(1) - 2 * gains.std(1) / len(probes) ** 0.5
    return counts[int(clear_gains.argmax())] if clear_gains.max() > 0 else total
