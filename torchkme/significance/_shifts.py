"""HSIC under every circular shift of y, for every pair of kernels, at the cost of a few passes.

With the rows in a ring, ``sum_ij K[i, j] L[i + t, j + t]`` is the sum over the lags h of the cross-correlation of the
diagonals ``K[i, i + h]`` and ``L[i, i + h]``, so Fourier transforms give all n shifts t at once. Shifts form a group,
so on shuffled independent rows the test is exact; on rows in their own order they keep the dependence of a series.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchkme._out_of_core.rows import spans
from torchkme._progress import Advance, part_of
from torchkme.significance._candidates import Candidates
from torchkme.significance._shuffles import block_orders, some_shifts

_MOST_STORED_ENTRIES, _BAND_ENTRIES = 2**23, 2**22
_TILE_ROWS = 128


class CentredGrams:
    """The doubly centred Gram matrices of one variable, read by circular diagonals."""

    def __init__(self, candidates: Candidates, points: Tensor) -> None:
        self.candidates, self.points, self.stored = candidates, points, None
        is_small = len(candidates) * len(points) ** 2 <= _MOST_STORED_ENTRIES
        dense = candidates.dense(points, points) if is_small else None
        means = candidates.means(points, points) if dense is None else dense.mean(2)
        self.offsets = means - means.mean(1, keepdim=True) / 2
        if dense is not None:
            self.stored = dense.sub_(self.offsets[:, :, None]).sub_(self.offsets[:, None]).flatten(1)

    def diagonals(self, orders: Tensor, lags: slice) -> Tensor:
        """(kernels, orders, lags, n): ``K[order[i], order[i + lag]]``."""
        n, width = orders.shape[1], lags.stop - lags.start
        ahead = torch.cat([orders, orders], 1)[:, lags.start : lags.stop + n - 1]
        if self.stored is not None:
            entries = orders[:, None] * len(self.points) + ahead.unfold(1, n, 1)
            return self.stored.gather(1, entries.reshape(1, -1).expand(len(self.stored), -1)).unflatten(
                1, entries.shape
            )
        bands = []
        for order, later in zip(orders, ahead, strict=True):
            parts = []
            for rows in spans(n, _TILE_ROWS):
                tile = self.candidates.dense(
                    self.points[order[rows]], self.points[later[rows.start :][: _TILE_ROWS + width - 1]]
                )
                parts.append(tile.unfold(2, width, 1).diagonal(0, 1, 2))
            band = torch.cat(parts, 2)
            offsets = self.offsets.to(band.dtype)
            bands.append(band.sub_(offsets[:, None, order]).sub_(offsets[:, later].unfold(1, n, 1)))
        return torch.stack(bands, 1) if len(bands) > 1 else bands[0][:, None]


def shifted_hsic_draws(
    left: CentredGrams,
    right: CentredGrams,
    block: int | None,
    draws: int,
    random: np.random.Generator,
    advance: Advance,
) -> Tensor:
    """(pairs of kernels, draws): the HSIC as observed, and then under the null.

    With a ``block``, the blocks are shuffled and shifted whole. The first ring pairs the rows as observed and the
    others pair them at random, so all draws are exchangeable. With None there is one ring, in the rows' own order.
    """
    n, device = len(left.points), left.points.device
    if block is None:
        x_orders = y_orders = torch.arange(n, device=device)[None]
    else:
        rings = math.ceil(draws / (n // block))
        x_orders, y_orders = [block_orders(rings, n, block, random, device) for _ in range(2)]
        y_orders[0] = x_orders[0]
    kernels = len(left.candidates) + len(right.candidates)
    batches = spans(len(x_orders), max(1, _BAND_ENTRIES // (kernels * n**2)))
    step = part_of(advance, 1 / len(batches))
    sums = torch.cat(
        [_all_shifts(left, right, x_orders[rings], y_orders[rings], block is None, step) for rings in batches], 1
    )
    values = sums[..., :: block or 1].flatten(1) / n**2
    return values[:, some_shifts(values.shape[1], draws, random)]


def _all_shifts(
    left: CentredGrams, right: CentredGrams, x_orders: Tensor, y_orders: Tensor, has_seam: bool, advance: Advance
) -> Tensor:
    """(pairs of kernels, rings, n)."""
    n, kernels = x_orders.shape[1], len(left.candidates) + len(right.candidates)
    # Lags h and n - h hold the same pairs.
    counts = torch.full((n // 2 + 1, 1), 2.0, device=x_orders.device)
    counts[0], counts[-1] = 1, 1 + (n % 2 and n > 1)
    total = torch.zeros((), dtype=torch.complex128, device=x_orders.device)
    constant = counts.new_zeros((), dtype=torch.float64)
    for lags in spans(len(counts), max(1, min(2 * _TILE_ROWS, _BAND_ENTRIES // (kernels * x_orders.numel())))):
        K, L = left.diagonals(x_orders, lags).mul_(counts[lags]), right.diagonals(y_orders, lags)
        dtype = torch.promote_types(K.dtype, L.dtype)
        K, L = K.to(dtype), L.to(dtype)
        if has_seam:
            constant = constant + _remove_seam(K, lags) @ _remove_seam(L, lags).T
        K, L = [torch.fft.rfft(band).permute(1, 3, 0, 2).contiguous() for band in (K, L)]
        total = total + K.conj() @ L.mT  # (rings, frequencies, left kernels, right kernels)
        advance((lags.stop - lags.start) / len(counts))
    sums: Tensor = torch.fft.irfft(total.flatten(2).permute(2, 0, 1), n)
    return sums + constant.reshape(-1, 1, 1)


def _remove_seam(band: Tensor, lags: slice) -> Tensor:
    """Takes from each diagonal its mean before and its mean across the seam, and returns those as (kernels, 2 lags).

    Neighbours in a series are alike, except where the ring joins its ends. The two seams meet only at shift 0, which
    would favour the observed value. So this part of the sum is given its observed value at every shift.
    """
    n = band.shape[-1]
    crosses = (
        torch.arange(n, device=band.device) >= n - torch.arange(lags.start, lags.stop, device=band.device)[:, None]
    )
    parts = []
    for inside in (crosses, ~crosses):
        unit = inside / inside.sum(1, keepdim=True).clamp_min(1).to(band.dtype).sqrt()
        parts.append((band * unit).sum(-1, keepdim=True))
        band.addcmul_(parts[-1], unit, value=-1)
    return torch.cat(parts, 2).flatten(1).double()
