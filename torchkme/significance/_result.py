"""The outcome of a test, from its statistic and null draws."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkme.kernels import Kernel, RadialKernel

_TIE = 1e-4  # draws this close to the statistic, in standard deviations of the draws, count as equal to it
WORST_ROUNDING = 0.01  # in standard deviations of the null


class Null(NamedTuple):
    """How the null was drawn."""

    method: str
    block: int


@dataclass(frozen=True, eq=False, repr=False)
class PermutationResult:
    """The outcome of a test.

    Attributes:
        name: What the statistic is, as a label.
        statistic: Its value on the data as given.
        pvalue: ``(1 + draws at or above the statistic) / (1 + draws)``. Ties count, and it is never 0.
        null: The statistic in each null draw, as a float64 CPU tensor.
        bandwidth: A number, a list with one per column, or None for a kernel that has no single one. An adaptive
            test gives the one with the strongest evidence; a test of independence gives a pair, for x and y.
        block: 1 if the rows were taken as independent. Otherwise the number of consecutive rows that the null kept
            together, or for circular shifts the span of the dependence.
        method: What made the null draws: "permutations", "circular shifts" or "wild bootstraps".
    """

    name: str
    statistic: float
    pvalue: float
    null: Tensor
    bandwidth: Any
    block: int = 1
    method: str = "permutations"

    def __repr__(self) -> str:
        rows = "independent rows" if self.block == 1 else f"dependent rows, block {self.block}"
        return (
            f"{self.name} = {self.statistic:.4g}, p = {self.pvalue:.3g} ({len(self.null)} {self.method}, "
            f"bandwidth {_brief(self.bandwidth)}; {rows})"
        )


def ranked(
    name: str, values: Tensor, rounding: Tensor, bandwidth: Callable[[int], Any], null: Null, lead: float = 1
) -> PermutationResult:
    """The result for (kernels, 1 + draws) values, the observed first, each kernel's known to within its rounding.

    Several kernels make one statistic: the soft maximum of their standardised values, in which the first counts
    ``lead`` times.
    """
    values, rounding, best = values.cpu().double(), rounding.cpu().double(), 0
    if not values.isfinite().all():
        raise ValueError(f"{name} overflowed on these points. Rescale them, or use float64.")
    if len(values) > 1:
        # The observed value is standardised along with the draws, so that they stay exchangeable.
        spread = values.std(1).maximum(rounding / WORST_ROUNDING).clamp_min(torch.finfo(values.dtype).tiny)
        scores = (values - values.mean(1, keepdim=True)) / spread[:, None]
        name, best = f"Fused {name.removesuffix('^2')} score", int(scores[:, 0].argmax())
        scores[0] += math.log(lead)
        values, rounding = scores.logsumexp(0, keepdim=True) - math.log(len(scores) - 1 + lead), rounding / spread
    statistic = values[0, 0].item()
    as_large = values >= statistic - rounding.max().item() - _TIE * values.std().item()
    pvalue = int(as_large.sum()) / values.numel()
    return PermutationResult(name, statistic, pvalue, values[0, 1:], bandwidth(best), null.block, null.method)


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
