"""Scalars in order: running sums give the field of one profile, and a Fenwick tree that of two Energy kernels."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate

import numpy as np

from torchkme._backends import profiles
from torchkme._backends.routes import costs
from torchkme._backends.routes.base import MOST_NUMBERS, Request, Route
from torchkme._backends.routes.operands import Array, Operands, joined
from torchkme._backends.routes.pieces import Cloud

Component = tuple[tuple[float, ...], float, bool]  # as csrc/sorted.h's LineComponent


class Sorted(Route):
    """All sites are pooled and sorted once. A source is a row of weights that is 0 on the other sites."""

    def __init__(self, operands: Operands, request: Request, budget: float) -> None:
        super().__init__(operands, request, budget)
        self.sites, self.components = request.sites, [_components(radial.profile) for radial in request.radials]
        if not request.radials or not all(self.components):
            return
        if any(operands.width(slot) > 1 for site in self.sites for slot in site.points):
            return
        is_energy = all(len(parts) == 1 and not parts[0][2] for parts in self.components)
        if len(request.radials) > 1 and not (len(request.radials) == 2 and is_energy and not self.sites[0].labels):
            return
        ends = [0, *accumulate(operands.rows(site.points[0]) for site in self.sites)]
        self.spans = {site: slice(*ends[index : index + 2]) for index, site in enumerate(self.sites)}
        self.numbers_per_column, columns = operands.batch * ends[-1], sum(map(operands.columns, request.sources))
        if columns <= 4 or columns * self.numbers_per_column <= MOST_NUMBERS:  # a few are no more than the input
            labelled = bool(self.sites[0].labels)
            self.cost = costs.sorted_sums(
                operands.batch, ends[-1], columns * request.columns, self.components, labelled
            )

    def load(self, sources: Sequence[Cloud]) -> None:
        operands, ends = self.operands, [0, *accumulate(map(self.operands.columns, sources))]
        self.rows = {source: slice(*ends[index : index + 2]) for index, source in enumerate(sources)}
        given = [operands.weights(source.weights) for source in sources]
        batch = max([len(own) for own in given if own is not None], default=1)
        weights = np.zeros((batch, ends[-1], self.numbers_per_column // operands.batch))
        for source, own in zip(sources, given, strict=True):
            weights[:, self.rows[source], self.spans[source.site]] = 1 if own is None else own.swapaxes(1, 2)
        scales = [np.sqrt(operands.metric(radial)) for radial in self.request.radials]
        if len(scales) == 1:
            self.gain = np.ones(1)
            arguments: tuple[object, ...] = (self.components[0], *self._ordered[0], scales[0], self._classes, weights)
            self.fields = operands.core.line_sums(operands.batch, *arguments, self.request.has_slopes)
        else:
            slopes = [polynomial[1] * rate for ((polynomial, rate, _),) in self.components]
            self.gain = math.prod(slopes) * (scales[0] * scales[1])[:, 0]
            arguments = (*self._ordered[0], *self._ordered[1], weights)
            self.fields = operands.core.plane_sums(operands.batch, *arguments, self.request.has_slopes)

    def read(
        self, target: Cloud, shares: Mapping[Cloud, Array], values: bool, slopes: bool
    ) -> tuple[Array | None, Array | None]:
        def mixed(field: Array) -> Array:
            parts = [
                field[:, self.rows[source], self.spans[target.site]] * (share * self.gain)[:, None, None]
                for source, share in shares.items()
            ]
            return sum(parts[1:], parts[0]).swapaxes(1, 2)

        def under_weights(field: Array) -> Array:
            return field if weights is None else (field * weights).sum(2, keepdims=True)

        weights = self.operands.weights(target.weights) if slopes else None
        gradient = joined([under_weights(mixed(field)) for field in self.fields[1:]], 2) if slopes else None
        return mixed(self.fields[0]) if values else None, gradient

    @cached_property
    def _classes(self) -> Array | None:
        classes = [self.operands.classes(site) for site in self.sites]
        return joined([own[..., 0] for own in classes if own is not None], 1) if self.sites[0].labels else None

    @cached_property
    def _ordered(self) -> list[tuple[Array, Array]]:
        """For each variable, the pooled (batch, n) positions and their order."""
        results = []
        for index in range(len(self.request.radials)):
            positions, order = self.operands.in_order(tuple([site.points[index] for site in self.sites]))
            if self._classes is not None:
                order = np.broadcast_to(order, (max(len(order), len(self._classes)), order.shape[1]))
                by_class = np.take_along_axis(self._classes, order, 1).argsort(kind="stable")
                order = np.take_along_axis(order, by_class, 1)
            results.append((positions, order))
        return results


@lru_cache(maxsize=1024)
def _components(text: str) -> list[Component]:
    """The profile as a function of ``|x - y|``, or nothing if running sums cannot follow it."""
    profile = profiles.decode(text)
    polynomial, pole = profile.matern_form()
    if profile.family == "power" and (profile.power, profile.offset) == (0.5, 0):
        polynomial = (0.0, 1.0)
    elif profile.family != "matern" or pole or len(polynomial) > 3:
        return []
    padded, decays = (*polynomial, 0.0, 0.0)[:3], profile.family == "matern"
    return [
        (tuple([weight * coefficient for coefficient in padded]), math.sqrt(rate), decays)
        for weight, rate in zip(profile.weights, profile.rates, strict=True)
    ]
