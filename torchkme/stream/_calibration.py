"""The threshold that a window's statistic crosses at a given rate, found from the reference alone.

Independent rows are shuffled into as long a stream as the rate needs. A series cannot be: each join would break its
dependence. It is read once in its own order, and the tail of its peaks is extended to the rate.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchkme._out_of_core.rows import spans
from torchkme._progress import Advance
from torchkme.significance import Candidates, Ladder
from torchkme.stream._windows import alarm_rows, looked_up_pair_sums, window_pair_sums, window_sums

_SIMULATED_ALARMS = 400  # fixes their rate to 1 / sqrt(400), or 5%
_BATCH_ELEMENTS = 2**21
_POOL_ROWS, _POOL_WINDOWS, _MOST_TABLE_ENTRIES = 1000, 6, 2**24
_POOL_STREAM_ROWS = 2**17  # simulated from each pool
_FEWEST_PEAKS, _MOST_PEAKS = 4, 40
_LEAST_SPREAD, _TIE = 1e-4, 1e-2  # of a Gaussian's MMD^2; and the rounding of a score, in such spreads


class Calibration(NamedTuple):
    """The statistic is the largest of ``(MMD^2 - centres) / spreads`` over the kernels."""

    centres: Tensor
    spreads: Tensor
    threshold: float


def calibrated(
    candidates: Candidates,
    reference: Tensor,
    row_sums: Tensor,
    window: int,
    mean_time: float,
    random: np.random.Generator | None,
    advance: Advance,
) -> Calibration:
    """For one alarm in ``mean_time`` rows, on shuffles drawn by ``random``, or for None on the rows in order.

    ``row_sums`` are those of the reference's (kernels, n, n) Gram matrices without their diagonals.
    """
    if random is None:
        rows, traces = 0, iter([_trace_in_order(candidates, reference, row_sums, window)])
    else:
        rows = math.ceil(_SIMULATED_ALARMS * mean_time)
        traces = _shuffled_traces(candidates, reference, row_sums, window, rows, random)
    first = next(traces)
    centres, spreads, tie = first.new_zeros(len(first)), first.new_ones(len(first)), 0.0
    if isinstance(candidates, Ladder):
        centres, spreads, tie = (
            first.mean(1) if random is None else centres,
            first.std(1).clamp_min(_LEAST_SPREAD),
            _TIE,
        )
    scores = (((trace - centres[:, None]) / spreads[:, None]).amax(0).cpu().numpy() for trace in chain([first], traces))
    if random is None:
        threshold = _extrapolated_threshold(next(scores), window, mean_time)
        advance(1)
    else:
        threshold = _counted_threshold(scores, window, mean_time, rows, advance)
    return Calibration(centres, spreads, threshold + tie)


def _counted_threshold(
    traces: Iterator[np.ndarray], window: int, mean_time: float, total: int, advance: Advance
) -> float:
    rows, values, floor, seen = np.empty(0, np.int64), np.empty(0), -math.inf, 0
    needed = (_SIMULATED_ALARMS + 1) * window  # so many rows hold enough alarms, however they cluster
    for trace in traces:
        trace = trace[: total - seen]
        (high,) = (trace > floor).nonzero()
        rows, values = np.concatenate([rows, seen + high]), np.concatenate([values, trace[high]])
        if len(values) > needed:
            floor = np.partition(values, -needed)[-needed]
            rows, values = rows[values >= floor], values[values >= floor]
        seen += len(trace)
        advance(len(trace) / total)
    return _level(rows, values, window, round(seen / mean_time))


def _extrapolated_threshold(trace: np.ndarray, window: int, mean_time: float) -> float:
    """Peaks over a threshold: beyond the level that gives a few dozen alarms, their rate falls exponentially."""
    level, wanted = partial(_level, np.arange(len(trace)), trace, window), len(trace) / mean_time
    count = min(_MOST_PEAKS, max(_FEWEST_PEAKS, len(trace) // (5 * window)))
    if wanted >= count:
        return level(round(wanted))
    *peaks, base = [level(alarms) for alarms in range(count + 1)]
    # This is the exponential's logarithm, widened so that the rate is right on average though its scale is estimated.
    return base + float(np.mean(peaks) - base) * count * math.expm1(math.log((count + 1) / wanted) / count)


def _level(rows: np.ndarray, values: np.ndarray, window: int, alarms: int) -> float:
    """The lowest threshold at which these rows raise no more than so many alarms."""
    levels = np.unique(values)
    first = bisect_left(levels, True, key=lambda level: len(alarm_rows(rows[values > level], window)) <= alarms)
    return float(levels[first])


def _trace_in_order(candidates: Candidates, reference: Tensor, row_sums: Tensor, window: int) -> Tensor:
    n = len(reference)
    blocks = (torch.arange(-(-n // window) * window, device=reference.device) % n).view(-1, window)
    pair_sums = partial(_swept_pair_sums, candidates, reference)
    return _held_out_statistics(pair_sums, row_sums, blocks[:-1], blocks[1:], n)[:, : n - window]


def _shuffled_traces(
    candidates: Candidates, reference: Tensor, row_sums: Tensor, window: int, total: int, random: np.random.Generator
) -> Iterator[Tensor]:
    """(kernels, rows) statistics of shuffled rows, ``total`` or more in all.

    A ladder's kernels are evaluated once on a random pool of rows, which then stands for the reference.
    """
    n, size = len(reference), min(len(reference), max(_POOL_ROWS, _POOL_WINDOWS * window))
    is_tabled = isinstance(candidates, Ladder) and len(candidates) * size**2 <= _MOST_TABLE_ENTRIES
    pair_sums: Callable[[Tensor, Tensor], Tensor] = partial(_swept_pair_sums, candidates, reference)
    size, width = (size, window) if is_tabled else (n, max(8 * len(candidates), reference.shape[1]))
    used = size // window * window
    shuffles = math.ceil(min(_BATCH_ELEMENTS / width, total) / used)
    batches_a_pool = math.ceil(min(_POOL_STREAM_ROWS, total / 16) / (shuffles * used))
    for batch in range(math.ceil(total / (shuffles * used))):
        if is_tabled and (batch == 0 or (size < n and batch % batches_a_pool == 0)):
            table = _table(candidates, reference[torch.from_numpy(random.permutation(n)[:size])])
            pair_sums, row_sums = partial(looked_up_pair_sums, table), table.sum(1).T.double()
        orders = np.stack([random.permutation(size)[:used] for _ in range(shuffles)])
        own = torch.from_numpy(orders).to(reference.device).view(shuffles, -1, window)
        # Each shuffle is closed into a ring, so that no window holds a row twice.
        yield _held_out_statistics(pair_sums, row_sums, own.roll(1, 1).flatten(0, 1), own.flatten(0, 1), n)


def _table(candidates: Candidates, pool: Tensor) -> Tensor:
    """(n, n, kernels), with zeros on the diagonal."""
    table = pool.new_empty((len(pool), len(pool), len(candidates)), dtype=torch.float32)
    for rows in spans(len(pool), 256):
        table[rows] = candidates.dense(pool[rows], pool).permute(1, 2, 0)
    table.diagonal().zero_()
    return table


def _swept_pair_sums(candidates: Candidates, reference: Tensor, before: Tensor, own: Tensor) -> Tensor:
    return window_pair_sums(candidates, reference[before], reference[own])


def _held_out_statistics(
    pair_sums: Callable[[Tensor, Tensor], Tensor], row_sums: Tensor, before: Tensor, own: Tensor, n: int
) -> Tensor:
    """The unbiased MMD^2 of each window against the other rows, for (blocks, window) rows and the blocks before."""
    window, inside = own.shape[-1], pair_sums(before, own)
    rest, totals = row_sums.shape[1] - window, row_sums.sum(1)[:, None, None]
    # With s the window's row sums, the pairs across add up to s - inside, and those outside to totals - 2 s + inside.
    within, across, outside = 1 / (window * (window - 1)), 2 / (window * rest), 1 / (rest * (rest - 1))
    statistics = window_sums(row_sums[:, before], row_sums[:, own]).mul_(-across - 2 * outside)
    statistics.add_(inside, alpha=within + across + outside).add_(totals * outside)
    return statistics.flatten(1).mul_((1 / window + 1 / n) / (1 / window + 1 / rest))  # live windows meet all n rows
