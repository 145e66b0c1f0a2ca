"""The median distance between points, without a host sync."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchkme._autograd import batch_first, is_plain, is_transformed, without_autocast
from torchkme._backends import choice, get_backend
from torchkme._backends.profiles import IDENTITY
from torchkme._backends.terms import Factor, Term, encode, plan_of
from torchkme._inputs import working_dtype
from torchkme.gram._ops import define, library

EXACT_ROWS = 384
_PROBLEMS_AT_ONCE = 64  # bounds the scratch of a batch

_ALL_PAIRS = plan_of(encode([Term((Factor("distance", IDENTITY, 0, 0),), pairs="upper")]))
_FROM_FIRST = plan_of(encode([Term((Factor("distance", IDENTITY, 0, 1),))]))


def median_distance(samples: Sequence[Tensor]) -> Tensor:
    """The lower median of the non-zero distances within the pooled (..., n, d) samples, detached.

    Above ``EXACT_ROWS`` rows it comes from a fixed subsample. If that is constant, it is the largest distance
    from the first row, and 1 if all rows coincide.
    """
    points = [sample.detach() for sample in samples]
    median: Tensor = (_median if not is_transformed() and is_plain(points) else _median_op.registered)(
        choice.name, points
    )
    return median


def spread_rows(count: int, n: int, device: torch.device) -> Tensor:
    """One pseudo-random row from each of ``count`` equal runs of n rows; sorted or periodic data cannot fool it."""
    runs = torch.arange(count + 1, device=device)
    edges = runs * n // count
    jitter = (runs[:-1] * 2654435761 % 2147483647).square_() % 2147483629
    return edges[:-1] + jitter % edges.diff()


@without_autocast
def _median(backend: str, samples: list[Tensor]) -> Tensor:
    pooled = torch.cat(samples, -2) if len(samples) > 1 else samples[0]
    if pooled.ndim == 2:
        return _median_of(backend, pooled)
    chunks = pooled.flatten(0, -3).split(_PROBLEMS_AT_ONCE)
    return torch.cat([_median_of(backend, chunk) for chunk in chunks]).reshape(pooled.shape[:-2])


def _median_of(backend: str, points: Tensor) -> Tensor:
    engine, dtype, n = get_backend(backend, points.device), working_dtype(points), points.shape[-2]
    rows = points if n <= EXACT_ROWS else points.index_select(-2, _subsample(n, points.device))
    squared = engine.positive_median(engine.dense(_ALL_PAIRS, [rows], dtype).flatten(-2))
    if points.is_cpu and squared.all():  # looking costs no sync here
        return squared.sqrt_()
    farthest = engine.dense(_FROM_FIRST, [points[..., :1, :], points], dtype).amax((-2, -1))
    squared = torch.where(squared > 0, squared, farthest)
    return torch.where(squared > 0, squared, 1).sqrt_()


def _subsample(n: int, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return _cached_rows(n, device, None)
    if torch.cuda.is_current_stream_capturing():  # a graph must own what it reads, and fills it only when replayed
        return spread_rows(EXACT_ROWS, n, device)
    return _cached_rows(n, device, torch.cuda.current_stream(device))


@lru_cache(maxsize=64)
def _cached_rows(n: int, device: torch.device, stream: torch.cuda.Stream | None) -> Tensor:
    """Each stream has its own, as it would not wait for another's."""
    return spread_rows(EXACT_ROWS, n, device)


def _fake_median(backend: str, samples: list[Tensor]) -> Tensor:
    return samples[0].new_empty(samples[0].shape[:-2], dtype=working_dtype(*samples))


def _batched_median(info: Any, axes: Any, backend: str, samples: list[Tensor]) -> tuple[Tensor, int]:
    return _median_op.registered(backend, batch_first(info, axes[1], samples)), 0


_median_op = define("median_distance(str backend, Tensor[] samples) -> Tensor", _median, _fake_median)
torch.library.register_vmap(_median_op.registered, _batched_median, lib=library)
