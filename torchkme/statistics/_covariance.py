"""HSIC under linear kernels is the squared norm of a cross-covariance: n d e operations instead of n^2 (d + e)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchkme._inputs import as_floating, widest_dtype, working_dtype


def linear_hsic(samples: Sequence[Tensor], pairs: Sequence[tuple[int, int]], unbiased: bool) -> list[Tensor]:
    """The HSIC between ``samples[i]`` and ``samples[j]`` for each pair (i, j)."""
    samples = [as_floating(sample) for sample in samples]
    device, dtype = samples[0].device, working_dtype(*samples)
    if not torch.is_autocast_enabled(device.type):
        return _squared_covariances([sample.to(dtype) for sample in samples], pairs, unbiased)
    # A compiled backward pass is autocast whatever this block says, but never in float64.
    with torch.autocast(device.type, enabled=False):
        values = _squared_covariances([sample.to(widest_dtype(device)) for sample in samples], pairs, unbiased)
    return [value.to(dtype) for value in values]


def _squared_covariances(samples: list[Tensor], pairs: Sequence[tuple[int, int]], unbiased: bool) -> list[Tensor]:
    n = samples[0].shape[0]
    centred = [sample - sample.mean(0) for sample in samples]
    totals = [(centred[i].T @ centred[j]).square().sum() for i, j in pairs]
    if not unbiased:
        return [total / n**2 for total in totals]
    # Rows of a centred Gram matrix sum to 0, so without the diagonal they sum to minus the squared norms.
    norms = [sample.square().sum(1) for sample in centred]
    return [
        (total - n / (n - 2) * (norms[i] * norms[j]).sum() + norms[i].sum() * norms[j].sum() / ((n - 1) * (n - 2)))
        / (n * (n - 3))
        for total, (i, j) in zip(totals, pairs, strict=True)
    ]
