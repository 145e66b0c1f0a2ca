"""Products and forms of a bundle, from the fields of its pieces. Each gives None where the sweep is the better way."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from torchkme._backends.routes import costs
from torchkme._backends.routes.base import MOST_NUMBERS, Request, Route, summed, value_at_zero
from torchkme._backends.routes.classes import ClassTotals
from torchkme._backends.routes.levels import cheapest_grids
from torchkme._backends.routes.operands import Array, Operands
from torchkme._backends.routes.pieces import Bundle, Cloud, Piece, Radial, clouds_of
from torchkme._backends.routes.sorting import Sorted

ROUTES: tuple[Callable[[Operands, Request, float], Route], ...] = (ClassTotals, Sorted, cheapest_grids)


def product(operands: Operands, vectors: Array | None, is_half: bool) -> Array | None:
    """The (batch, n, c) product with (batch, m, c) vectors, or with ones; or half of it, which is half a sweep."""
    columns = 1 if vectors is None else vectors.shape[2]
    requests = _product_requests(operands.bundle, columns)
    routes = (
        cheapest_routes(operands, requests, False, columns // 2 if is_half else columns)
        if _is_narrow(operands)
        else None
    )
    if routes is None:
        return None
    points = {slot for cloud in operands.bundle.clouds for slot in cloud.points}
    if any(isinstance(route, Sorted) for route in routes) and not operands.are_finite(points).all():
        return None  # running sums would carry one bad row into the others
    blocks, gain = [], 0.5 if is_half else 1
    for block in _blocks(operands, routes, vectors):
        parts = []
        for route in routes:
            route.load([source.times(block) for source in route.request.sources])
            parts += [_piece_product(route, piece, piece.right.times(block), gain) for piece in route.request.pieces]
        blocks.append(sum(parts[1:], parts[0]))
    return np.concatenate(blocks, 2) if len(blocks) > 1 else blocks[0]


def is_far_cheaper(operands: Operands) -> bool:
    """Whether a product with one column would take a route, at a small part of the sweep's cost."""
    routes = (
        cheapest_routes(operands, _product_requests(operands.bundle, 1), False, 1) if _is_narrow(operands) else None
    )
    sweep = sum(costs.sweep(operands, term, False, 1) for term in operands.bundle.terms)
    return routes is not None and 100 * sum(route.cost for route in routes) < sweep


def form(operands: Operands, wanted: tuple[int, ...]) -> dict[int | None, Array] | None:
    """The (batch,) value under None, and the gradient in each wanted slot that has one."""
    requests = _form_requests(operands.bundle, wanted)
    if any(radial.metric in wanted for request in requests for radial in request.radials):
        operands.dtype = np.float64  # as the slopes cancel in that gradient
    routes = cheapest_routes(operands, requests, bool(wanted), 0)
    if routes is None:
        return None
    results = _Results(operands, wanted)
    while routes:
        results.add(routes.pop())  # which frees its fields
    return results.finish()


@lru_cache(maxsize=1024)
def _product_requests(bundle: Bundle, columns: int) -> list[Request]:
    requests = []
    for pieces in bundle.groups:
        targets = {piece.left.site: [False] * len(piece.radials) for piece in pieces}
        requests.append(Request(pieces, list(dict.fromkeys([piece.right for piece in pieces])), targets, columns))
    return requests


@lru_cache(maxsize=1024)
def _form_requests(bundle: Bundle, wanted: tuple[int, ...]) -> list[Request]:
    requests = []
    for pieces in bundle.groups:
        targets, radials, clouds = {}, pieces[0].radials, clouds_of(pieces)
        for cloud in clouds:
            slopes = [slot in wanted or own.metric in wanted for slot, own in zip(cloud.points, radials, strict=True)]
            if any(slopes) or any(slot in wanted for slot in cloud.weights):
                targets[cloud] = slopes
        requests.append(Request(pieces, clouds, targets, metrics=wanted))
    return requests


def _is_narrow(operands: Operands, most: int = 0) -> bool:
    """Whether no side of a piece has more than so many weights of several columns."""
    return all(sum(operands.width(slot) > 1 for slot in cloud.weights) <= most for cloud in operands.bundle.clouds)


def cheapest_routes(
    operands: Operands, requests: Sequence[Request], gradients: bool, columns: int
) -> list[Route] | None:
    """The cheapest route for each request, if together they cost less than the sweep."""
    terms = operands.bundle.terms
    if not _is_narrow(operands, 1) or not all(array.size for array in operands.arrays):
        return None
    budget, routes = sum(costs.sweep(operands, term, gradients, columns) for term in terms), []
    for request in requests:
        route = min([make(operands, request, budget) for make in ROUTES], key=lambda route: route.cost)
        if not route.cost < budget:
            return None
        budget -= route.cost
        routes.append(route)
    labels = {slot for cloud in operands.bundle.clouds for slot in cloud.labels}
    return routes if not labels or operands.are_finite(labels).all() else None


def _blocks(operands: Operands, routes: Sequence[Route], vectors: Array | None) -> Iterator[Cloud]:
    """As many columns of the vectors at a time as the fields have room for, each block as a weight."""
    if vectors is None:
        yield Cloud()
        return
    step = max(1, MOST_NUMBERS // sum(route.numbers_per_column * len(route.request.sources) for route in routes))
    for start in range(0, vectors.shape[2], step):
        operands.arrays.append(vectors[..., start : start + step])
        yield Cloud(weights=(len(operands.arrays) - 1,))


def _piece_product(route: Route, piece: Piece, source: Cloud, gain: float) -> Array:
    operands = route.operands
    share = gain * piece.sign * operands.multiplier(piece.term)
    values = route.multiply(piece.left.site, source, share)
    if piece.term.pairs == "distinct":
        values -= _diagonal_field(operands, piece, source, share)
    weights = operands.weights(piece.left.weights)
    return values if weights is None else values * weights


def _diagonal_field(operands: Operands, piece: Piece, source: Cloud, share: Array) -> Array:
    """What each point of a square piece adds to the field at itself. It adds nothing to the slopes."""
    weights, own = operands.weights(source.weights), (share * value_at_zero(piece.radials))[:, None, None]
    return np.broadcast_to(own, (len(own), operands.shape(piece.term)[0], 1)) if weights is None else weights * own


def _piece_total(route: Route, piece: Piece) -> Array:
    """(batch, columns), without the term's multiplier."""
    total = route.total(piece.left, piece.right)
    if piece.term.pairs == "distinct":
        diagonal = _diagonal_field(route.operands, piece, piece.right, np.ones(1))
        total = total - summed(diagonal, route.operands.weights(piece.left.weights))
    return piece.sign * total


class _Results:
    """The value and gradients of a form, summed over its routes."""

    def __init__(self, operands: Operands, wanted: Sequence[int]) -> None:
        self.operands, self.wanted = operands, wanted
        self.sums: dict[int | None, Array] = {}
        self.slopes: dict[tuple[int, Radial], Array] = {}  # by the slot of the points, and their factor

    def add(self, route: Route) -> None:
        operands, request = self.operands, route.request
        route.load(request.sources)
        shares: dict[Cloud, dict[Cloud, Array]] = {cloud: {} for cloud in request.sources}
        for piece in request.pieces:
            term, total = piece.term, _piece_total(route, piece).sum(1)
            multiplier = operands.multiplier(term)
            _add(self.sums, None, total * multiplier)
            if term.gain in self.wanted:
                _add(self.sums, term.gain, total * term.scale(*operands.shape(term)))
            for own, other in ((piece.left, piece.right), (piece.right, piece.left)):
                _add(shares[own], other, piece.sign * multiplier)
                if term.pairs == "distinct" and any(slot in self.wanted for slot in own.weights):
                    self._add_to_weights(own, _diagonal_field(operands, piece, other, -piece.sign * multiplier))
        for target, sloped in request.targets.items():
            has_weights = any(slot in self.wanted for slot in target.weights)
            values, slopes = route.read(target, shares[target], has_weights, any(sloped))
            if values is not None:
                self._add_to_weights(target, values)
            start = 0
            for slot, radial, is_wanted in zip(target.points, request.radials, sloped, strict=True):
                if slopes is not None and is_wanted:
                    _add(self.slopes, (slot, radial), slopes[..., start : start + operands.width(slot)])
                start += operands.width(slot)

    def finish(self) -> dict[int | None, Array]:
        middles: dict[tuple[Radial, int], Array] = {}
        for (slot, radial), slopes in self.slopes.items():
            if slot in self.wanted:
                _add(self.sums, slot, slopes)
            if (metric := radial.metric) is not None and metric in self.wanted:
                sample = np.sort(self.operands.sample((slot,)), 1)
                middle = middles.setdefault((radial, sample.shape[2]), sample[:, sample.shape[1] // 2, None])
                _add(self.sums, metric, self._in_metric(metric, self.operands.arrays[slot] - middle, slopes))
        points = {cloud.points for cloud in self.operands.bundle.clouds if cloud.points}
        flags = sum(self.operands.bounds(slots).sum((1, 2)) for slots in points)
        self.sums[None] = self.sums[None] + (self.sums[None] + flags) * 0  # NaN, if anything is not finite
        return self.sums

    def _in_metric(self, slot: int, points: Array, slopes: Array) -> Array:
        """Multiplying the metric by c^2 is the same as multiplying the points by c, about any one middle."""
        metric, moments = self.operands.arrays[slot], np.einsum("...nd,...nd->...d", points, slopes)
        moments = moments if metric[0].size > 1 else moments.sum(1)
        gradient: Array = moments.reshape(-1, *metric.shape[1:]) / (2 * metric)
        return gradient

    def _add_to_weights(self, cloud: Cloud, values: Array) -> None:
        for index, slot in enumerate(cloud.weights):
            if slot in self.wanted:
                others = self.operands.weights(cloud.weights[:index] + cloud.weights[index + 1 :])
                gradient = values if others is None else values * others
                _add(self.sums, slot, gradient.sum(2, keepdims=True) if self.operands.width(slot) == 1 else gradient)


def _add(sums: dict[Any, Array], key: object, part: Array) -> None:
    sums[key] = sums[key] + part if key in sums else part
