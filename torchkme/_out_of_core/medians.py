"""Median bandwidths of samples that are read in parts. They equal those of the same samples in memory."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchkme._out_of_core.rows import Rows, pooled_rows, spans
from torchkme._text import is_text
from torchkme.gram import projections, subsample_ranks, subsample_size
from torchkme.kernels import Kernel, RadialKernel, View, copied

_COLUMN_ENTRIES = 2**24  # held at once, for a median of each feature


@torch.no_grad()
def resolved_in_parts(kernel: Kernel, samples: Sequence[Rows], device: torch.device) -> Kernel:
    """``kernel.resolve(*samples)`` on that device, holding one number for each row."""
    for sample in samples:
        sample.order_as(kernel.columns)
    if is_text(samples[0].head):
        kernel = kernel.for_text()
    if kernel.is_resolved:
        return kernel
    kernel = copied(kernel, torch.clone, lambda shared: shared)
    for part, view in kernel.unresolved_parts():
        take = _median_per_feature if part.rule == "median_per_feature" else _median
        part.fix(take(part, view, samples, device))
    return kernel


def _median(kernel: RadialKernel, view: View, samples: Sequence[Rows], device: torch.device) -> Tensor:
    keys = torch.cat([projections(points) for points in _parts(view, samples, device)]).cpu()
    count = torch.tensor([len(keys)], device="cpu")
    rows = keys.argsort()[subsample_ranks(count, int(subsample_size(count)))]
    return kernel.median(view([pooled_rows(samples, rows.numpy()).to(device)]), every_row=True)


def _median_per_feature(kernel: RadialKernel, view: View, samples: Sequence[Rows], device: torch.device) -> Tensor:
    width, medians = next(_parts(view, samples, device)).shape[1], []
    for columns in spans(width, max(1, _COLUMN_ENTRIES // sum(map(len, samples)))):
        parts = [points[:, columns].clone() for points in _parts(view, samples, device)]
        medians.append(kernel.median([torch.cat(parts)]))
    return torch.cat(medians)


def _parts(view: View, samples: Sequence[Rows], device: torch.device) -> Iterator[Tensor]:
    return (view([chunk])[0] for sample in samples for chunk in sample.chunks(device))
