"""What a route does for the pieces that share their radial factors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch

from torchkme._backends import profiles
from torchkme._backends.routes.operands import Array, Operands
from torchkme._backends.routes.pieces import Cloud, Piece, Radials, clouds_of
from torchkme._backends.tiled_profiles import evaluate

# The float64 numbers that the fields of one route may hold. Its other arrays take up to three times as much.
MOST_NUMBERS = 2**23


@dataclass(frozen=True, eq=False)
class Request:
    """What one call asks of a route. The field of a source is ``F(x) = sum_j b_j R(x, y_j)``."""

    pieces: Sequence[Piece]
    sources: Sequence[Cloud]
    targets: Mapping[Cloud, Sequence[bool]]  # where fields are read, and for each radial factor, whether with slopes
    columns: int = 1  # of the vectors in a product, by which each source is multiplied, a block at a time
    metrics: Container[int | None] = ()  # the slots of those whose gradients follow from the slopes

    @cached_property
    def radials(self) -> Radials:
        return self.pieces[0].radials

    @cached_property
    def sites(self) -> list[Cloud]:
        return list(dict.fromkeys([cloud.site for cloud in clouds_of(self.pieces)]))

    @cached_property
    def has_slopes(self) -> bool:
        return any(map(any, self.targets.values()))


class Route(ABC):
    """``cost`` is the estimated time in nanoseconds, and infinite where the route cannot meet the accuracy contract.

    Making a route is cheap. It reads no data if its cost is sure to exceed ``budget``.
    """

    cost = math.inf
    numbers_per_column = 1  # that a source's field holds

    def __init__(self, operands: Operands, request: Request, budget: float) -> None:
        self.operands, self.request = operands, request

    @abstractmethod
    def load(self, sources: Sequence[Cloud]) -> None:
        """Computes the fields of these sources, in place of any before."""

    @abstractmethod
    def read(
        self, target: Cloud, shares: Mapping[Cloud, Array], values: bool, slopes: bool
    ) -> tuple[Array | None, Array | None]:
        """The sum of some fields, each times its (batch,) share, at the target's points.

        Returns:
            If asked for, its (batch, n, columns) values, and its (batch, n, d) gradient under the target's weights.
        """

    def total(self, left: Cloud, right: Cloud) -> Array:
        """(batch, columns): the field of ``right``, summed under the weights of ``left``."""
        values, _ = self.read(left, {right: np.ones(1)}, True, False)
        assert values is not None
        return summed(values, self.operands.weights(left.weights))

    def multiply(self, target: Cloud, source: Cloud, share: Array) -> Array:
        """The values of one field, as the result of a product."""
        values, _ = self.read(target, {source: share}, True, False)
        assert values is not None
        return values


def summed(values: Array, weights: Array | None) -> Array:
    """Over the rows of (batch, n, columns) arrays, in float64."""
    total: Array = (values if weights is None else values * weights).sum(1, np.float64)
    return total


@lru_cache(maxsize=1024)
def value_at_zero(radials: Radials) -> float:
    zero = torch.zeros((), dtype=torch.float64, device="cpu")
    return math.prod([evaluate(profiles.decode(radial.profile), zero).item() for radial in radials])
