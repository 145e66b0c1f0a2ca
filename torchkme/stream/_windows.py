"""Sums over sliding windows of rows, and the threshold that such a statistic crosses at a given rate.

A stream is cut into blocks as long as the window. The window that ends at row i of a block is then the rows
after i of the block before, and the rows up to i of its own, so no sum runs on and gathers rounding.
"""

import math
from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchkme.kernels import Kernel

_SIMULATED_ALARMS = 400  # fixes their rate to 1 / sqrt(400), or 5%
_BATCH_ELEMENTS = 2**21


def window_sums(before: Tensor, own: Tensor) -> Tensor:
    """For (..., window) values on both blocks: their float64 sum over the window that ends at each row of own."""
    return before.sum(-1, keepdim=True, dtype=torch.float64) + (own.double() - before).cumsum(-1)


def window_pair_sums(kernel: Kernel, before: Tensor, own: Tensor) -> Tensor:
    """For (blocks, window, d) points: the sum of the kernel over the distinct pairs in each such window."""
    if len(own) == 1:  # as most live updates are; vmap would double their cost
        return _pair_sums(kernel, before[0], own[0])[None]
    sums: Tensor = torch.vmap(partial(_pair_sums, kernel))(before, own)
    return sums


def _pair_sums(kernel: Kernel, before: Tensor, own: Tensor) -> Tensor:
    early, across, late = [kernel(*pair).centrable().triu() for pair in ((before,), (own, before), (own,))]
    entering = late.sum(0).double() + across.sum(1) - across.sum(0)
    return 2 * window_sums(early.sum(1), entering)


def alarm_rows(exceeding: np.ndarray, window: int, first: int = 0) -> list[int]:
    """Of sorted rows above the threshold, those from ``first`` on whose windows do not overlap an earlier alarm's."""
    alarms = []
    while (index := exceeding.searchsorted(first)) < len(exceeding):
        alarms.append(int(exceeding[index]))
        first = alarms[-1] + window
    return alarms


def calibrated_threshold(
    kernel: Kernel, reference: Tensor, row_sums: Tensor, window: int, mean_time: float, seed: int, progress: bool
) -> float:
    """The threshold at which streams of shuffled reference rows raise one alarm in ``mean_time`` rows.

    ``row_sums`` are those of the reference's Gram matrix without its diagonal.
    """
    random, blocks = np.random.default_rng(seed), len(reference) // window
    simulated_rows = _SIMULATED_ALARMS * mean_time
    shuffles = math.ceil(min(_BATCH_ELEMENTS / max(8, reference.shape[1]), simulated_rows) / len(reference))
    batch_rows = shuffles * blocks * window
    batches = math.ceil(simulated_rows / batch_rows)
    alarms = round(batches * batch_rows / mean_time)
    rows, values, floor = np.empty(0, np.int64), np.empty(0), -math.inf
    for batch in tqdm(range(batches), "Calibrating", disable=not progress):
        orders = np.stack([random.permutation(len(reference))[: blocks * window] for _ in range(shuffles)])
        own = torch.from_numpy(orders).to(reference.device).view(shuffles, blocks, window)
        trace = _held_out_statistics(kernel, reference, row_sums, own).cpu().numpy()
        (high,) = (trace > floor).nonzero()
        rows, values = np.concatenate([rows, batch * batch_rows + high]), np.concatenate([values, trace[high]])
        if len(values) > (needed := (alarms + 1) * window):  # so many rows hold enough alarms, however they cluster
            floor = np.partition(values, -needed)[-needed]
            rows, values = rows[values >= floor], values[values >= floor]
    levels = np.unique(values)
    first = bisect_left(levels, True, key=lambda level: len(alarm_rows(rows[values > level], window)) <= alarms)
    return float(levels[first])


def _held_out_statistics(kernel: Kernel, reference: Tensor, row_sums: Tensor, own: Tensor) -> Tensor:
    """The unbiased MMD^2 of each window against the rest of the reference, for (shuffles, blocks, window) rows.

    Each shuffle is closed into a ring, so that no window holds a row twice.
    """
    n, window = len(reference), own.shape[-1]
    before, own, rest = own.roll(1, 1).flatten(0, 1), own.flatten(0, 1), n - window
    inside = window_pair_sums(kernel, reference[before], reference[own])
    across = window_sums(row_sums[before], row_sums[own]) - inside
    outside = row_sums.sum() - 2 * across - inside
    statistics = inside / (window * (window - 1)) - 2 * across / (window * rest) + outside / (rest * (rest - 1))
    return statistics.flatten() * ((1 / window + 1 / n) / (1 / window + 1 / rest))  # live windows meet all n rows
