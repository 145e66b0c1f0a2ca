"""The one model selection: from a table and a layer's settings, the bandwidths, the ridge and the noise."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._columns import columns_of, named
from torchkme._inputs import as_floating, check_finite, to_widest
from torchkme._numerics import safe_sqrt
from torchkme._progress import progress_bar
from torchkme._state import reusable
from torchkme.features._cholesky import pivoted_cholesky
from torchkme.features.tuning._bandwidths import Stretchable, by_columns, by_medians, is_default_on_numbers
from torchkme.features.tuning._evidence import Memory, Sites, left_out_errors
from torchkme.features.tuning._observations import Observations, moves_slowly, observations
from torchkme.features.tuning._search import MOST_SITES, Model, search, subsample
from torchkme.gram import spread_rows
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import frozen, resolved

_MOST_MEMBERS = 20_000  # the observations that are read, where many share each input
_OUTPUT_RANK = 128


class Choice(NamedTuple):
    """What :func:`choose` found.

    Attributes:
        kernel: The resolved kernel. Gradients reach the data through its bandwidths, as through a median.
        ridge: For the mean loss over all rows.
        gains: (c,), by which the kernel is the covariance of each column of y.
        noises: (c,), the variance of the noise in one observation of each.
        redundancy: The weight of rows that is worth one independent observation, for copies and lasting noise.
        block: So many consecutive rows must be held out together; 1 unless the noise lasts.
    """

    kernel: Kernel
    ridge: float
    gains: Tensor
    noises: Tensor
    redundancy: float
    block: int


def choose(
    kernel: Kernel,
    x: Tensor,
    y: Tensor,
    *,
    center: bool = True,
    kernel_y: Kernel | None = None,
    weights: Tensor | None = None,
    ridge: float | None = None,
    gain: float | None = None,
    noise: float | None = None,
    for_intervals: bool = False,
) -> Choice:
    """The bandwidths and the ridge under which the data are likeliest, taken as a Gaussian process with noise.

    It reads at most 1,500 distinct inputs. Repeated rows count once, and on a series the noise may be correlated.

    Args:
        kernel: A layer's default kernel gets a bandwidth for each column, where that helps. In any other the medians
            are stretched together, and numbers are kept.
        x: (n, d).
        y: (n, c). Each column counts alike, whatever its units.
        center: Whether the regression has an intercept.
        kernel_y: A resolved, positive definite kernel, whose features of y are then the targets.
        weights: (n,), not negative. A weight of 2 is a row given twice.
        ridge: Holds the ridge at this value. Give at most one of this and the next two.
        gain: Holds the gains.
        noise: Holds the noises.
        for_intervals: Raises the gains and the noises together, where 95% intervals would clearly miss too many of
            the rows when those are left out. That leaves the means as they are.

    Raises:
        ValueError: If x or y holds NaN or inf.
    """
    check_finite(x=x, y=y)
    found = observations(x, y, weights)
    slow = moves_slowly(x.detach()[found.rows] if len(found.rows) < len(x) else x.detach())
    members, first, places = _members(found, slow)
    inputs = named(x[found.rows[first]], columns_of(x))
    targets, units = _targets(y[found.rows[members]], kernel_y, center, gain is None and noise is None)
    with reusable(True), torch.autocast(x.device.type, enabled=False), progress_bar("Choosing a model", None) as bar:
        # Copies, as tensors from inference mode cannot enter a graph.
        sites = Sites(*[part.detach().clone() for part in _sites(found, members, first, places, inputs, targets)])
        families = _families(frozen(kernel), named(sites.x, columns_of(x)))
        size = float(families[0].stretched(1.0)(sites.x).diagonal().mean()) or 1.0
        count, unit = float(found.counts.sum()), float(units.detach().mean())
        held = ridge and ridge * count, gain and gain / unit, noise and noise / unit
        models = [Model(family, center, size, least_shift(len(found.rows)), *held) for family in families]
        model, point = search(models, sites, is_default_on_numbers(kernel, x), slow, bar.update)
        with torch.no_grad():
            stretch, shift, memory = model.parts(point)
            gains = model.loss_and_gains(sites, point)[1]
            if for_intervals and gain is None and noise is None:
                errors, variances = left_out_errors(*model.covariance(sites, point), sites.y, center)
                gains = gains * _inflation((errors / (variances * gains).sqrt()).nan_to_num(0, 0, 0))
            gains = (gains.log() * 64).round().div(64).exp()
            lasting = _lasting(model.family.stretched(stretch), x.detach(), memory)
    index = next(index for index, family in enumerate(families) if family is model.family)
    chosen = _families(kernel, inputs)[index].stretched(stretch)  # anew, in the caller's graph
    gains = gains * units if noise is None else torch.full_like(gains, noise / float(shift))
    gains = gains if gain is None else torch.full_like(gains, gain)
    block = 1 if memory is None else math.ceil(8 * float(memory.time))
    ridge = float(shift) * lasting / count if ridge is None else ridge
    return Choice(chosen, ridge, gains, gains * float(shift), found.copies * lasting, block)


def least_shift(rows: int) -> float:
    """In units of k(x, x). Many rows are solved by iterating, which a tiny shift would keep from converging."""
    return min(max(1e-7, 1e-7 * (rows / 1500) ** 4), 1e-6 * rows)


def _inflation(scores: Tensor) -> Tensor:
    """The factor on each column's variance that puts 95% of its scores within 1.96; 1 if chance explains the gap."""
    ratios, error = scores.abs().quantile(0.95, 0) / 1.96, len(scores) ** -0.5
    # One standard error more, as the bandwidths were fitted to these very rows.
    return (ratios * (1 + error)).square().where(ratios.log() > 1.4 * error, 1)


def _families(kernel: Kernel, x: Tensor) -> list[Stretchable]:
    """A default kernel is tried on standardised columns, and on the columns as they are, which suits pixels."""
    as_given = by_medians(kernel, resolved(kernel, x))
    if not is_default_on_numbers(kernel, x) or x.shape[1] == 1:
        return [as_given]
    return [by_columns(resolved(kernel, x), x), as_given]


def _members(found: Observations, slow: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The observations that the search reads, the first of them at each input, and the input of each."""
    total, device = int(found.sites.max()) + 1, found.sites.device
    (members,) = torch.isin(found.sites, subsample(total, MOST_SITES, slow, device)).nonzero(as_tuple=True)
    members = members[spread_rows(min(len(members), _MOST_MEMBERS), len(members), device)]
    distinct, places = found.sites[members].unique(return_inverse=True)
    return members, distinct.scatter_reduce(0, places, members, "amin", include_self=False), places


def _targets(y: Tensor, kernel_y: Kernel | None, center: bool, each_column: bool) -> tuple[Tensor, Tensor]:
    """Columns of mean square 1, each or on average, and the (c,) mean squares that they had."""
    if kernel_y is None:
        targets = to_widest(as_floating(y))
    else:
        outputs = kernel_y(y).detach()
        targets = pivoted_cholesky(outputs, _OUTPUT_RANK, 1e-9 * float(outputs.diagonal().mean())).factor
        targets = targets if targets.shape[1] else targets.new_zeros(len(y), 1)
    if center:
        targets = targets - targets[:1]  # so that a constant leaves exact zeros
        targets = targets - targets.mean(0)
    squares = targets.square().mean(0)
    squares = squares if each_column and kernel_y is None else squares.mean().expand_as(squares)
    squares = squares.where(squares > 0, 1)
    return targets / safe_sqrt(squares), squares


def _sites(found: Observations, members: Tensor, first: Tensor, places: Tensor, x: Tensor, y: Tensor) -> Sites:
    def totals(values: Tensor) -> Tensor:
        return values.new_zeros(len(first), *values.shape[1:]).index_add_(0, places, values)

    y, weights = y.detach(), found.weights[members, None]
    means = totals(weights * y) / totals(weights)
    scatter, repeats = totals(weights * (y - means[places]).square()), totals(found.counts[members]) - 1
    return Sites(x, means, totals(weights)[:, 0], first.to(y.dtype), scatter, repeats)


def _lasting(kernel: Kernel, x: Tensor, memory: Memory | None) -> float:
    """How many rows are worth one: the noise's correlation, summed over the lags at which inputs are still alike."""
    if memory is None:
        return 1.0
    starts = spread_rows(min(len(x) - 1, MOST_SITES), len(x) - 1, x.device)
    likeness = kernel(x[starts], x[starts + 1]).diagonal().mean() / kernel(x[starts]).diagonal().mean()
    decay = float((-1 / memory.time).exp() * likeness.clamp(0, 1))
    return min(1 + 2 * float(memory.share) * decay / max(1 - decay, 1e-12), len(x))
