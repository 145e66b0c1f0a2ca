"""The kernels among which a search chooses: a layer's own with its medians stretched, or one for the columns."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._inputs import as_points, to_widest
from torchkme._numerics import safe_sqrt
from torchkme._text import is_text
from torchkme.kernels import Kernel, RadialKernel


class Stretchable(NamedTuple):
    """A private, resolved copy of a kernel, with the parts whose bandwidths may change and their first values."""

    kernel: Kernel
    parts: list[RadialKernel]
    bandwidths: list[Tensor]

    def stretched(self, stretch: Tensor | float) -> Kernel:
        """The kernel, changed in place. The stretch is one number, or one for each column."""
        for part, bandwidth in zip(self.parts, self.bandwidths, strict=True):
            part.base_bandwidth = bandwidth * stretch
        return self.kernel


def is_default(kernel: Kernel) -> bool:
    """Whether the user left the kernel to the layer."""
    return isinstance(kernel, RadialKernel) and kernel.is_default and not kernel.is_resolved


def is_default_on_numbers(kernel: Kernel, x: Tensor) -> bool:
    return is_default(kernel) and not is_text(x)


def by_medians(kernel: Kernel, resolved: Kernel) -> Stretchable:
    """The medians that ``resolved`` took. The numbers that the user gave stay as they are."""
    given = dict(kernel.named_modules(remove_duplicate=False))
    parts = [
        part
        for name, part in resolved.named_modules()
        if isinstance(part, RadialKernel) and not getattr(given[name], "is_resolved", True)
    ]
    return Stretchable(resolved, parts, [part.base_bandwidth for part in parts if part.base_bandwidth is not None])


def by_columns(resolved: Kernel, x: Tensor) -> Stretchable:
    """A default kernel, as the Gaussian of bandwidth ``sqrt(d)`` on standardised columns."""
    assert isinstance(resolved, RadialKernel)
    return Stretchable(resolved, [resolved], [spreads(as_points([x])[0]) * x.shape[1] ** 0.5])


def spreads(columns: Tensor) -> Tensor:
    """Each column's deviation, with its extremes pulled in so that a stray cell cannot decide it. Always positive."""
    columns, cut = to_widest(columns), (len(columns) + 90) // 100
    ordered = columns.sort(0).values
    centred = columns - ordered[len(ordered) // 2]
    pulled_in = centred.clamp(*(ordered[[cut, -1 - cut]] - ordered[len(ordered) // 2]))
    robust, plain = (safe_sqrt(values.var(0, correction=0)) for values in (pulled_in, centred))
    return torch.where(robust > 0, robust, torch.where(plain > 0, plain, ordered[0].detach().abs().clamp_min(1)))
