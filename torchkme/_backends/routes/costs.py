"""Estimated times, in nanoseconds. They read shapes and the thread count only, so a choice never depends on the load.

The figures were fitted to ``benchmarks/studies/routes.py`` on two cores with AVX-512.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from torchkme._backends import profiles
from torchkme._backends.routes.base import Request
from torchkme._backends.routes.operands import Operands
from torchkme._backends.terms import Term

# No route can beat a sweep of fewer float32 pairs under one Gaussian.
FEWEST_PAIRS = 1.3e6
# The share of the sweep's time that may go into a search for something better.
SEARCH_SHARE = 0.12
_GRID_CALLS = (2.2e5, 2.8e5, 3.6e5, 1.2e6)  # by the count of axes, with the smallest grid


@cache
def _slowness() -> float:
    """Of vector code, against AVX-512."""
    return {"AVX512": 1, "AVX2": 2}.get(torch.backends.cpu.get_cpu_capability(), 4)


def _threaded(work: float) -> float:
    return work / torch.get_num_threads()


@lru_cache(maxsize=1024)
def _profile(text: str) -> float:
    profile = profiles.decode(text)
    if profiles.is_affine(text):
        return 0
    return len(profile.rates) * {"exp": 0.08, "power": 0.12, "matern": 0.15}[profile.family]


def _pairs(count: float, texts: Sequence[str], width: int, gradients: bool, is_double: bool) -> float:
    each = sum(map(_profile, texts)) + 0.02 * len(texts) + 0.014 * width
    return _threaded(count * each * (1.2 if gradients else 0.9) * (2.6 if is_double else 1) * _slowness())


def dearness(term: Term) -> float:
    """Of a pair, against one under one Gaussian."""
    return max(1, sum(_profile(factor.profile) for factor in term.factors) / 0.11)


def sweep(operands: Operands, term: Term, gradients: bool, columns: int) -> float:
    pairs, share = operands.batch * math.prod(operands.shape(term)), 0.5 if term.is_symmetric() else 1
    width = sum(operands.width(factor.x) for factor in term.factors)
    texts = [factor.profile for factor in term.factors]
    return _pairs(pairs * share, texts, width + int(0.6 * columns / share), gradients, operands.is_double)


def class_totals(entries: int, labelled: int) -> float:
    return 6e4 + 4 * entries + 30 * labelled


def sorted_sums(batch: int, n: int, columns: int, components: Sequence[Sequence[Any]], labelled: bool) -> float:
    each = 8 * math.log2(n + 1) if len(components) == 2 else 6 + sum(4 + 5 * decays for *_, decays in components[0])
    return 1.3e5 + batch * n * (len(components) * (12 + 60 * labelled) + columns * (3 + _threaded(each)))


def _point(axes: int, order: int) -> tuple[float, float]:
    """Placing one point, and moving one column between it and the grid."""
    return (1 + order * axes / 4) * (axes > 1), (1.2 + order**axes / 24) * _slowness()


def grid_points(operands: Operands, request: Request, axes: int, order: int) -> float:
    placing, moving = _point(axes, order)
    work = 0.0
    for cloud in (*request.sources, *request.targets):
        work += operands.rows(cloud.points[0]) * (placing + moving * operands.columns(cloud) * request.columns)
    fixed = _GRID_CALLS[axes - 1]
    if axes > 1 and any(profiles.decode(radial.profile).family != "exp" for radial in request.radials):
        fixed += len(request.sources) * fft(
            100.0 ** max(map(operands.width, request.sources[0].points))
        )  # its least padding
    return fixed + _threaded(operands.batch * work)


def grid_nodes(count: int, per_node: float) -> float:
    return count * (3 + per_node)


def matrices(components: int, nodes: Sequence[int]) -> float:
    """For each node."""
    return components * sum(0.5 + _threaded(0.03 * _slowness() * count) for count in nodes)


def fft(growth: float) -> float:
    """For each node, if padding makes the grid so many times larger."""
    return growth * (8 + _threaded(16))


def tails(points: int) -> float:
    """Of looking for outliers."""
    return 6e5 + 20 * points


def grid_outliers(operands: Operands, request: Request, outside: Mapping[tuple[int, ...], int]) -> float:
    total, texts = 0.0, [radial.profile for radial in request.radials]
    for piece in request.pieces:
        left, right = piece.left.points, piece.right.points
        width = sum(map(operands.width, left)) + operands.columns(piece.right) * request.columns
        for far, other in ((outside[left], right), (outside[right], left)):
            pairs = (far + 48 * (far > 0)) * operands.rows(other[0]) * (2 if request.has_slopes else 1)
            total += _pairs(pairs, texts, width, True, operands.is_double or operands.bundle.cancels)
    return total
