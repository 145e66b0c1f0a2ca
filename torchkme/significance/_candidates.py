"""The kernels among which a test chooses: a ladder of bandwidths taken from the data, or those that it was given."""

import math
import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchkme._inputs import to_widest, working_dtype
from torchkme._out_of_core.rows import Rows, check_cells, pooled_rows, random_rows, spans
from torchkme._text import is_text
from torchkme.features import is_stationary
from torchkme.gram import median_distance, spread_rows
from torchkme.kernels import Delta, Gaussian, Kernel
from torchkme.kernels.arguments import kernel_or_default

_UNIT_ROWS, _DISTANCE_ROWS = 1024, 320
_OUTLYING = 20  # in median deviations; a value further out counts as that far in its column's unit
_LIKE_UNITS = 1.5  # columns whose deviations are within this ratio are not standardised
_FINEST_SHARE, _NEIGHBOURS = 0.01, 4  # the finest bandwidth reaches this share of the rows, and so many
_FARTHEST = 1e6  # in medians; points are held within it, so that their squared distances keep their digits
_LOWEST_EXPONENT = -40.0  # below it, exp and the products after it would crawl through subnormal numbers
_TILE_ENTRIES = 2**19
_BLIND = 1e-6  # of k(x, x)


class Candidates:
    """Resolved kernels that are evaluated together."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.kernels = kernels

    def __len__(self) -> int:
        return len(self.kernels)

    def dense(self, x: Tensor, y: Tensor) -> Tensor:
        """(kernels, n, m): one tile of each Gram matrix, in a dtype that survives centring."""
        return torch.stack([kernel(x, y).widened().to_dense() for kernel in self.kernels])

    def means(self, x: Tensor, y: Tensor) -> Tensor:
        """(kernels, n): the float64 mean of each kernel between a row of x and the rows of y."""
        return torch.stack([kernel(x, y).centrable().mean(1).double() for kernel in self.kernels])


class Ladder(Candidates):
    """Gaussians that share their distances. Each view has a bandwidth for each column, and multiples of it.

    Args:
        origin: (d,), a point amid the data.
        units: (views, d), the bandwidths at scale 1.
        scales: (views, rungs), the multiples. Zeros fill the shorter rows.
    """

    def __init__(self, origin: Tensor, units: Tensor, scales: Tensor) -> None:
        self.origin, self.units, self.scales = origin, units, scales
        self._rates = [-0.5 / rungs[rungs > 0].square() for rungs in scales]

    def __len__(self) -> int:
        return sum(map(len, self._rates))

    @cached_property
    def kernels(self) -> Sequence[Kernel]:  # type: ignore[override]
        units = [unit[0] if (unit == unit[0]).all() else unit for unit in self.units]
        return [Gaussian(unit * s) for unit, rungs in zip(units, self.scales.tolist(), strict=True) for s in rungs if s]

    def dense(self, x: Tensor, y: Tensor) -> Tensor:
        """Also for batches: (..., n, d) and (..., m, d) give (kernels, ..., n, m)."""
        tiles = x.new_empty((len(self), *x.shape[:-1], y.shape[-2]), dtype=working_dtype(x, y))
        for unit, rates, part in zip(self.units, self._rates, tiles.split([*map(len, self._rates)]), strict=True):
            points = [((to_widest(side) - self.origin) / unit).clamp_(-_FARTHEST, _FARTHEST) for side in (x, y)]
            squared = _squared_distances(*points).to(tiles.dtype)
            torch.mul(rates.to(tiles.dtype).view(-1, *[1] * x.ndim), squared, out=part)
        return tiles.clamp_(_LOWEST_EXPONENT, 0).exp_()

    def means(self, x: Tensor, y: Tensor) -> Tensor:
        if len(x) * len(y) > _TILE_ENTRIES // 8 and x.shape[1] <= 128:  # a fused sweep then beats shared distances
            return super().means(x, y)
        side = math.isqrt(_TILE_ENTRIES)
        columns = spans(len(y), max(side // 2, _TILE_ENTRIES // max(len(x), x.shape[1])))
        sums = [sum(self.dense(rows, y[part]).sum(2).double() for part in columns) for rows in x.split(side)]
        return torch.cat(sums, 1) / len(y)  # type: ignore[arg-type]


def given_kernel(kernel: Kernel | None, sample: Rows, name: str = "kernel") -> Kernel | None:
    """None if the test is to adapt. Text has no scale to adapt to. A frame takes the kernel's order of columns."""
    if kernel is None:
        return Delta() if is_text(sample.head) else None
    sample.order_as(kernel_or_default(kernel, name).columns, name)
    return kernel


def ladder_for(samples: Sequence[Rows], random: np.random.Generator, rungs: int, widest: float = 2) -> Ladder:
    """At most so many bandwidths for the columns as given, and for standardised ones, from ``widest`` medians down.

    It reads random rows of the pooled samples and not their labels, so a permutation test stays exact.
    """
    points = random_points(samples, random)
    origin, deviations = column_units(points)
    views = [torch.ones_like(deviations)]
    if deviations.max() > _LIKE_UNITS * deviations.min():
        views.append(deviations)
    units, scales = [], origin.new_zeros(len(views), rungs)
    share = min(0.25, max(_FINEST_SHARE, _NEIGHBOURS / sum(map(len, samples))))
    for view, row in zip(views, scales, strict=True):
        median, multiples = _rungs((points[:_DISTANCE_ROWS] - origin) / view, share, rungs, widest)
        units.append(view * median)
        row[: len(multiples)] = row.new_tensor(multiples)
    return Ladder(origin, torch.stack(units), scales)


def random_points(samples: Sequence[Rows], random: np.random.Generator) -> Tensor:
    """Rows of the pooled samples in a random order, in the widest dtype."""
    rows = np.sort(random_rows(samples, _UNIT_ROWS, random))
    points = to_widest(pooled_rows(samples, rows))
    if not points.isfinite().all():
        check_cells(*samples)
    return points[torch.from_numpy(random.permutation(len(points)))]


def column_units(points: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's median, and its standard deviation with outliers drawn in. Constants take the smallest."""
    columns = np.ascontiguousarray(points.T.cpu().numpy())
    origin, typical = medians_and_deviations(columns)
    deviations = ((columns - origin) / typical).clip(-_OUTLYING, _OUTLYING).std(1) * typical[:, 0]
    deviations[deviations == 0] = deviations[deviations > 0].min() if deviations.any() else 1
    return points.new_tensor(origin[:, 0]), points.new_tensor(deviations)


def medians_and_deviations(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For (d, n) values: the (d, 1) medians, and the medians of the non-zero distances from them, or 1."""
    n = columns.shape[1]
    medians = np.sort(columns)[:, n // 2, None]
    distances = np.sort(np.abs(columns - medians))
    middle = (n + (distances == 0).sum(1, keepdims=True) - 1) // 2
    typical = np.take_along_axis(distances, middle, 1)
    return medians, np.where(typical > 0, typical, 1)


def warn_if_blind(kernel: Kernel, samples: Sequence[Rows], name: str = "kernel", stacklevel: int = 4) -> None:
    """Warns of a bandwidth so small that the Gram matrix is the identity, or so large that it is constant."""
    total = sum(map(len, samples))
    if not is_stationary(kernel) or total < 2:
        return
    points = pooled_rows(samples, spread_rows(min(total, _UNIT_ROWS), total, torch.device("cpu")).numpy())
    probes = spread_rows(min(len(points), 32), len(points), points.device)
    entries = kernel(points[probes], points).widened().to_dense()
    entries = entries / entries[0, probes[0]]
    is_constant = entries.min() > 1 - 1e-14 and (points != points[0]).any()
    if is_constant or entries.scatter_(1, probes[:, None], 0).max() < _BLIND:
        warnings.warn(
            f"{name}={kernel} sees nothing: it is {'the same' if is_constant else 'about 0'} between all rows, whose "
            f"median distance is {median_distance([to_widest(points)]).item():.4g}. Use a bandwidth near that, or "
            f"{name}=None.",
            stacklevel=stacklevel,
        )


def _squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """``|x|^2 + |y|^2 - 2 x.y`` as one product."""
    x_norms, y_norms = x.square().sum(-1, keepdim=True), y.square().sum(-1, keepdim=True)
    left = torch.cat([-2 * x, x_norms, torch.ones_like(x_norms)], -1)
    return left @ torch.cat([y, torch.ones_like(y_norms), y_norms], -1).mT


def _rungs(points: Tensor, share: float, most: int, widest: float) -> tuple[float, list[float]]:
    """The median distance, and its multiples from half the ``share`` quantile of the distances up; 1 comes first."""
    distances = torch.pdist(points).cpu().numpy() if len(points) > 1 else np.empty(0)
    distances = np.sort(distances[distances > 0])
    if not len(distances):
        return 1.0, [1.0]
    low, median, high = distances[(np.array([share, 0.5, 0.9]) * (len(distances) - 1)).astype(int)]
    lowest = max(math.ceil(math.log2(low / median)) - 1, -16)
    highest = min(math.floor(math.log2(max(widest, high / median / 2))), 16)
    step = 1
    while len(powers := [power for power in range(lowest, highest + 1) if power % step == 0]) > most:
        step += 1
    return float(median), [2.0**power for power in sorted(powers, key=abs)]
