"""Smooth profiles in few dimensions: ``K = W G W'``, where W interpolates from a uniform grid and G is K on its nodes.

A field is therefore the weights spread onto the grid, convolved there, and gathered at the points. Its gradient is
gathered from the same field. Points far from the rest would blow up the grid, so they are swept pair by pair.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from itertools import accumulate

import numpy as np
import torch

from torchkme._backends import profiles
from torchkme._backends.routes import costs
from torchkme._backends.routes.base import MOST_NUMBERS, Request, Route, value_at_zero
from torchkme._backends.routes.convolution import convolution_for, is_smooth, length_of, widest_spacing
from torchkme._backends.routes.layout import Tails, cells_of, occupied_cells
from torchkme._backends.routes.operands import Array, Operands, joined
from torchkme._backends.routes.pairwise import Sums, pairwise
from torchkme._backends.routes.pieces import Cloud, Radials

MOST_AXES = 4
# A sum of positive entries below this share of its bound is too faint for a grid, which could make it negative.
_FAINT = 1e-9


class Grid(Route):
    point_cost = math.inf  # the part of the cost that no layout can avoid

    def __init__(self, operands: Operands, request: Request, budget: float) -> None:
        super().__init__(operands, request, budget)
        self.sites = list(dict.fromkeys([site.points for site in request.sites]))
        self.order, widths = 16 if operands.is_double else 8, [operands.width(slot) for slot in self.sites[0]]
        self.profiles = [profiles.decode(radial.profile) for radial in request.radials]
        if not 0 < sum(widths) <= MOST_AXES or not all(map(is_smooth, self.profiles)):
            return
        if any(list(map(operands.width, site)) != widths for site in self.sites):
            return
        ends = [0, *accumulate(widths)]
        self.axes = [slice(*ends[index : index + 2]) for index in range(len(widths))]
        self.point_cost = costs.grid_points(operands, request, ends[-1], self.order)
        if self.point_cost < (1 - costs.SEARCH_SHARE) * budget:
            self.cost = self._lay_out(widths, budget)

    # Choosing the grid.

    def _lay_out(self, widths: Sequence[int], budget: float) -> float:
        operands, radials = self.operands, self.request.radials
        self.roots = joined([np.sqrt(operands.metric(r)) * np.ones(w) for r, w in zip(radials, widths, strict=True)], 1)
        if not 0 < self.roots.min() <= self.roots.max() < math.inf:
            return math.inf
        self.widest, self.lengths = _scales_of(radials, tuple(widths), self.order)
        self.class_count = operands.class_count(self.request.sources[0])
        self.far: dict[tuple[int, ...], Array] = {}
        low, high = _union([operands.bounds(site) for site in self.sites])
        cost = self._cover(low, high)
        search = costs.tails(sum(operands.rows(site[0]) for site in self.sites))
        if operands.batch == 1 and 2 * search < cost and search < costs.SEARCH_SHARE * budget:
            cost = self._trim(low[0], high[0], budget)
        cost += self.point_cost
        return cost if cost < budget and self._resolves() else math.inf

    def _cover(self, low: Array, high: Array) -> float:
        """Lays the grid over these (batch, d) bounds, and returns the cost of its nodes."""
        self.spacings = self._spacings(((high - low) * self.roots).max(0) / self.widest)
        self.scale = self.roots / self.spacings
        # Nodes at whole multiples give a variable the same errors on every grid, so that they cancel in HSIC.
        self.origin = low - low * self.scale % 1 / self.scale
        extents = ((high - self.origin) * self.scale).max(0).tolist()
        if not all(0 <= extent < MOST_NUMBERS for extent in extents):
            return math.inf
        self.nodes = tuple([int(extent) + 1 + self.order for extent in extents])
        self.convolutions = [
            convolution_for(radial.profile, self.order, tuple(self.spacings[axes].tolist()), self.nodes[axes])
            for radial, axes in zip(self.request.radials[::-1], self.axes[::-1], strict=True)
        ]
        size = self.operands.batch * self.class_count * math.prod(self.nodes)
        self.numbers_per_column = math.ceil(size * max(convolution.growth for convolution in self.convolutions))
        columns = list(map(self.operands.columns, self.request.sources))
        if max(size * sum(columns), self.numbers_per_column * max(columns)) > MOST_NUMBERS:
            return math.inf
        per_node = sum(convolution.cost_per_node for convolution in self.convolutions)
        return costs.grid_nodes(size * sum(columns) * self.request.columns, per_node)

    def _spacings(self, extents: Array) -> Array:
        """For the extent of each axis, in its widest spacing."""
        self.is_close = extents < 2  # then the slopes are small, and need a finer grid
        spacings = np.where(self.is_close, self.widest / 4, self.widest)
        for radial, axes in zip(self.request.radials, self.axes, strict=True):
            if radial.metric in self.request.metrics:  # that gradient multiplies the slopes' errors by the positions
                spacings[axes] /= 2 ** (np.ceil(np.log2(np.maximum(extents[axes] / 8, 1))) / (self.order - 1))
        return spacings

    def _trim(self, low: Array, high: Array, budget: float) -> float:
        """Covers the box that costs least, counting the sweeps of the points outside it."""
        operands, sites = self.operands, {site: self.operands.points(site)[0] for site in self.sites}
        sample = np.sort(joined([operands.sample(site) for site in self.sites], 1)[0], 0)
        middle, scale = sample[len(sample) // 2], self.roots[0] / self.widest
        tails, least, best = Tails(sites, middle, scale), budget, None
        for level, radius, outside in tails.boxes():
            swept = costs.grid_outliers(operands, self.request, outside)
            if swept >= least:
                break
            box = np.fmax(low, middle - radius / scale)[None], np.fmin(high, middle + radius / scale)[None]
            if (cost := swept + self._cover(*box)) < least:
                least, best, best_swept = cost, level, swept
        if best is None:
            return math.inf
        self.far = {site: far for site, far in tails.outside(best).items() if far.any()}
        near = [points[~self.far[site]] if site in self.far else points for site, points in sites.items()]
        return best_swept + self._cover(
            *_union([operands.core.bounds(1, points[None]) for points in near if len(points)])
        )

    def _resolves(self) -> bool:
        """Whether the results will be large enough beside the grid's errors, which do not shrink with them.

        Values need some pair within a length or so. Slopes need such pairs that do not coincide.
        """
        request, operands = self.request, self.operands
        if all(piece.left.points != piece.right.points for piece in request.pieces):
            sides = [
                sorted({piece.left.points for piece in request.pieces}),
                sorted({piece.right.points for piece in request.pieces}),
            ]
            for rows in (operands.sample, operands.points):
                left, right = [joined(list(map(rows, sites)), 1) for sites in sides]
                scale = self.roots / (1.5 * self.lengths)
                if np.intersect1d(cells_of(left, left[:, :1], scale), cells_of(right, left[:, :1], scale)).size:
                    break
            else:
                return False
        edges = np.array([[3.0] * len(self.is_close), [3e-4 if is_close else 0.03 for is_close in self.is_close]])
        scales = self.roots / (edges * self.lengths)[:, None]
        for index, axes in enumerate(self.axes):
            if any(slopes[index] for slopes in request.targets.values()):
                for rows in (operands.sample, operands.points):
                    coarse, fine = occupied_cells(joined(list(map(rows, self.sites)), 1)[..., axes], scales[..., axes])
                    if fine > 1.05 * coarse:
                        break
                else:
                    return False
        return True

    # Using it.

    def load(self, sources: Sequence[Cloud]) -> None:
        self.grids, self.fields = {}, {}
        self.swept: dict[tuple[Cloud, Cloud], Sums] = {}
        for source in sources:
            self.grids[source] = grids = self.operands.core.spread(*self._placed(source, True))
            fields = torch.from_numpy(grids.reshape(-1, math.prod(self.nodes)))
            for convolution in self.convolutions:
                fields = convolution(fields)
            self.fields[source] = fields.numpy().reshape(grids.shape)

    def total(self, left: Cloud, right: Cloud) -> Array:
        total: Array = np.einsum("bck,bck->bc", self.grids[left], self.fields[right])
        if self.far:
            values, weights = self._swept(left, right).values, self.operands.weights(left.weights)
            total += (values if weights is None else values * weights[0]).sum(0, np.float64)
        return total

    def read(
        self, target: Cloud, shares: Mapping[Cloud, Array], values: bool, slopes: bool
    ) -> tuple[Array | None, Array | None]:
        field = reduce(np.ndarray.__iadd__, (self.fields[s] * share[:, None, None] for s, share in shares.items()))
        results = self.operands.core.gather(*self._placed(target, slopes), field, values, slopes)
        for source, share in shares.items() if self.far else ():
            for result, swept in zip(results, self._swept(target, source), strict=True):
                if result is not None:
                    result += swept * share
        return results[0], results[1]

    def multiply(self, target: Cloud, source: Cloud, share: Array) -> Array:
        values, weights = super().multiply(target, source, share), self.operands.weights(source.weights)
        if min(min(profile.weights) for profile in self.profiles) < 0 or (
            weights is not None and not weights.min() >= 0
        ):
            return values
        values *= np.sign(share)[:, None, None]
        np.maximum(values, 0, out=values)
        if weights is not None or target.site != source.site:  # or each row holds its own diagonal entry
            mass = self.operands.rows(source.points[0]) if weights is None else weights.sum((1, 2))
            faint = (
                np.einsum("bnc->bn", values)
                < (_FAINT * value_at_zero(self.request.radials) * mass * abs(share))[:, None]
            )
            for problem in np.flatnonzero(faint.any(1)).tolist():
                present = slice(None) if weights is None else weights[problem % len(weights)].any(1)
                exact = pairwise(self.operands, self.request.radials, problem, target, faint[problem], source, present)
                values[problem, faint[problem]] = exact.values * abs(share[problem % len(share)])
        values *= np.sign(share)[:, None, None]
        return values

    def _placed(self, cloud: Cloud, weighted: bool) -> tuple[object, ...]:
        """The arguments that tell the core where a cloud's points fall. Class -1 keeps one off the grid."""
        operands, classes = self.operands, self.operands.classes(cloud)
        if cloud.points in self.far:
            classes = np.where(self.far[cloud.points][None, :, None], -1.0, 0.0 if classes is None else classes)
        weights = operands.weights(cloud.weights) if weighted else None
        layout = (operands.batch, self.order, self.nodes, self.class_count, self.origin, self.scale)
        return layout, operands.points(cloud.points), classes, weights

    def _swept(self, target: Cloud, source: Cloud) -> Sums:
        """The share of a field that comes from pairs with a point off the grid."""
        key, operands, slopes = (target, source), self.operands, any(self.request.targets.get(target, ()))
        if key not in self.swept:
            far_rows, far_columns = [
                self.far.get(cloud.points, np.zeros(operands.rows(cloud.points[0]), bool)) for cloud in (target, source)
            ]
            sums = pairwise(operands, self.request.radials, 0, target, slice(None), source, far_columns, slopes)
            rest = pairwise(operands, self.request.radials, 0, target, far_rows, source, ~far_columns, slopes)
            for whole, part in zip(sums, rest, strict=True):
                if whole is not None:
                    whole[far_rows] += part
            self.swept[key] = sums
        return self.swept[key]


@lru_cache(maxsize=1024)
def _scales_of(radials: Radials, widths: tuple[int, ...], order: int) -> tuple[Array, Array]:
    """For each axis, the widest spacing and the length of its profile."""
    spacings = [widest_spacing(radial.profile, order) for radial in radials]
    return np.repeat(spacings, widths), np.repeat([length_of(profiles.decode(own.profile)) for own in radials], widths)


def _union(bounds: Sequence[Array]) -> tuple[Array, Array]:
    return reduce(np.minimum, [own[:, 0] for own in bounds]), reduce(np.maximum, [own[:, 1] for own in bounds])
