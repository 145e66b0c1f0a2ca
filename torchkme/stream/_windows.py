"""Sums over sliding windows of rows.

A stream is cut into blocks as long as the window. The window that ends at row i of a block is then the rows
after i of the block before, and the rows up to i of its own, so no sum runs on and gathers rounding.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchkme._out_of_core.rows import spans
from torchkme.kernels import Kernel
from torchkme.significance import Candidates, Ladder

_TILE_ENTRIES = 2**20  # of all kernels together


def window_sums(before: Tensor, own: Tensor) -> Tensor:
    """For (..., window) values on both blocks: their float64 sum over the window that ends at each row of own."""
    return before.sum(-1, keepdim=True, dtype=torch.float64) + (own.double() - before).cumsum(-1)


def window_pair_sums(candidates: Candidates, before: Tensor, own: Tensor) -> Tensor:
    """For (blocks, window, d) points: the (kernels, blocks, window) sums over the distinct pairs in each window."""
    if isinstance(candidates, Ladder) and (at_once := _TILE_ENTRIES // (2 * len(candidates) * own.shape[1] ** 2)):
        return torch.cat(
            [_tiled_pair_sums(candidates, before[part], own[part]) for part in spans(len(own), at_once)], 1
        )
    if len(own) == 1:  # as most live updates are; vmap would double their cost
        return torch.stack([_pair_sums(kernel, before[0], own[0])[None] for kernel in candidates.kernels])
    return torch.stack([torch.vmap(partial(_pair_sums, kernel))(before, own) for kernel in candidates.kernels])


def looked_up_pair_sums(table: Tensor, before: Tensor, own: Tensor) -> Tensor:
    """:func:`window_pair_sums` for (blocks, window) rows of an (n, n, kernels) table whose diagonal is 0."""
    window, entries = own.shape[1], table.flatten(0, 1)
    rows = torch.cat([before, own], 1).int()
    between = rows.unfold(1, window - 1, 1)[:, 1 : window + 1]  # the rows after before[i] and ahead of own[i]

    def sums(ends: Tensor) -> Tensor:
        pairs = (between + ends[..., None] * len(table)).flatten(0, 1)
        return torch.nn.functional.embedding_bag(pairs, entries, mode="sum").T.unflatten(1, own.shape).double()

    leaving, entering = sums(rows[:, :window]), sums(rows[:, window:])
    first = (rows[:, :window, None] * len(table) + rows[:, None, :window]).flatten(0, 1)
    start = torch.nn.functional.embedding_bag(first, entries, mode="sum").T.unflatten(1, own.shape)
    return entering.sub_(leaving).cumsum_(2).mul_(2).add_(start.sum(2, keepdim=True, dtype=torch.float64))


def _pair_sums(kernel: Kernel, before: Tensor, own: Tensor) -> Tensor:
    early, across, late = [kernel(*pair).centrable().triu() for pair in ((before,), (own, before), (own,))]
    entering = late.sum(0).double() + across.sum(1) - across.sum(0)
    return 2 * window_sums(early.sum(1), entering)


def _tiled_pair_sums(ladder: Ladder, before: Tensor, own: Tensor) -> Tensor:
    window, points = own.shape[1], torch.cat([before, own], 1)
    pairs = ladder.dense(points, points).triu_(1).tril_(window - 1)
    start = pairs[..., :window, :window].sum(-1).sum(-1, keepdim=True, dtype=torch.float64)
    return 2 * (start + (pairs[..., window:].sum(-2).double() - pairs[..., :window, :].sum(-1)).cumsum(-1))


def alarm_rows(exceeding: np.ndarray, window: int, first: int = 0) -> list[int]:
    """Of sorted rows above the threshold, those from ``first`` on whose windows do not overlap an earlier alarm's."""
    alarms = []
    while (index := exceeding.searchsorted(first)) < len(exceeding):
        alarms.append(int(exceeding[index]))
        first = alarms[-1] + window
    return alarms
