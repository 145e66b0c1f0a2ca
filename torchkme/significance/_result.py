"""The outcome of a permutation test."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchkme.kernels import Kernel, RadialKernel

_TIE = 1e-4  # draws this close to the statistic, in standard deviations of the draws, count as equal to it


@dataclass(frozen=True, eq=False, repr=False)
class PermutationResult:
    """The outcome of :func:`two_sample_test` or :func:`independence_test`. It assumes independent rows.

    Attributes:
        name: What the statistic is, as a label.
        statistic: Its value on the data as given.
        pvalue: ``(1 + draws at or above the statistic) / (1 + permutations)``. Ties count, and it is never 0.
        null: The statistic after each permutation, as a float64 CPU tensor.
        bandwidth: A number, a list with one per feature, or None for a kernel that has no single one. An adaptive
            test gives the one that showed most; an independence test gives a pair, for x and y.
    """

    name: str
    statistic: float
    pvalue: float
    null: Tensor
    bandwidth: Any

    def __repr__(self) -> str:
        return (
            f"{self.name} = {self.statistic:.4g}, p = {self.pvalue:.3g} ({len(self.null)} permutations, "
            f"bandwidth {_brief(self.bandwidth)}; assumes independent rows)"
        )


def ranked(name: str, values: Tensor, rounding: float, bandwidth: Any) -> PermutationResult:
    """The result for the observed value followed by its null draws, which are known to within ``rounding``."""
    values = values.cpu().double()
    if not values.isfinite().all():
        raise ValueError(f"{name} overflowed on these points. Rescale them, or use float64.")
    statistic = values[0].item()
    as_large = values >= statistic - rounding - _TIE * values.std().item()
    return PermutationResult(name, statistic, int(as_large.sum()) / len(values), values[1:], bandwidth)


def bandwidth_of(kernel: Kernel) -> Any:
    if not isinstance(kernel, RadialKernel):
        return None
    return (kernel.bandwidth * (kernel.scales[0] if len(kernel.scales) == 1 else 1)).tolist()


def epsilon(dtype: torch.dtype) -> float:
    """The relative rounding of a long sum."""
    return 32 * torch.finfo(dtype).eps


def _brief(bandwidth: Any) -> str:
    if isinstance(bandwidth, tuple):
        return " and ".join(map(_brief, bandwidth))
    return "none" if bandwidth is None else "per feature" if isinstance(bandwidth, list) else f"{bandwidth:.4g}"
