"""A mixture of very different bandwidths, on several grids: only its narrowest part needs the finest."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, reduce

import numpy as np

from torchkme._backends import profiles
from torchkme._backends.routes import costs
from torchkme._backends.routes.base import Request, Route
from torchkme._backends.routes.grid import Grid
from torchkme._backends.routes.operands import Array, Operands
from torchkme._backends.routes.pieces import Cloud

_SPAN = 5  # of the rates on the finest grid, which is a little over an octave of bandwidths


def cheapest_grids(operands: Operands, request: Request, budget: float) -> Route:
    """One grid, unless its nodes cost more than going over the points again would."""
    whole = Grid(operands, request, budget)
    if (
        whole.point_cost >= 2 * costs.SEARCH_SHARE * budget
        or whole.cost < 2 * whole.point_cost
        or len(request.radials) > 1
    ):
        return whole
    if not (parts := _narrow_and_wide(request.radials[0].profile)):
        return whole
    budget = min(budget, whole.cost)
    narrow = Grid(operands, _with_profile(request, parts[0]), budget - whole.point_cost)
    if not narrow.cost < budget:
        return whole
    levels = Levels(narrow, cheapest_grids(operands, _with_profile(request, parts[1]), budget - narrow.cost), request)
    return levels if levels.cost < whole.cost else whole


class Levels(Route):
    """The sum of the fields of two routes."""

    def __init__(self, narrow: Route, wide: Route, request: Request) -> None:
        self.operands, self.request, self.parts = narrow.operands, request, (narrow, wide)
        self.cost = narrow.cost + wide.cost
        self.numbers_per_column = narrow.numbers_per_column + wide.numbers_per_column

    def load(self, sources: Sequence[Cloud]) -> None:
        for part in self.parts:
            part.load(sources)

    def total(self, left: Cloud, right: Cloud) -> Array:
        return reduce(np.add, [part.total(left, right) for part in self.parts])

    def read(
        self, target: Cloud, shares: Mapping[Cloud, Array], values: bool, slopes: bool
    ) -> tuple[Array | None, Array | None]:
        results, others = [part.read(target, shares, values, slopes) for part in self.parts]
        for result, other in zip(results, others, strict=True):
            if result is not None:
                result += other
        return results


@lru_cache(maxsize=1024)
def _narrow_and_wide(text: str) -> tuple[str, ...]:
    """Two profiles that add up to this one, or nothing if its bandwidths are alike."""
    profile = profiles.decode(text)
    components, limit = list(zip(profile.weights, profile.rates, strict=True)), max(profile.rates) / _SPAN
    parts = [[own for own in components if (own[1] >= limit) == is_narrow] for is_narrow in (True, False)]
    if not parts[1]:
        return ()
    return tuple([profiles.Profile(*profile[:3], *zip(*part, strict=True)).encode() for part in parts])


def _with_profile(request: Request, profile: str) -> Request:
    radials = (request.radials[0]._replace(profile=profile),)
    return replace(request, pieces=[piece._replace(radials=radials) for piece in request.pieces])
