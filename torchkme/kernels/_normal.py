"""A Gaussian kernel between points and the standard normal distribution, in closed form.

Adding N(0, v I) to r turns ``exp(-r^2 / (2 w))`` into ``(w / (w + v))^(d / 2) exp(-r^2 / (2 (w + v)))`` on average: a
wider and lower Gaussian. v is 0 between two points, 1 between a point and the prior, and 2 for the prior with itself.
"""

from functools import lru_cache

import torch
from torch import Tensor

from torchkme._autograd import is_readable, is_transformed
from torchkme._inputs import on_device, to_widest, widest_dtype
from torchkme.gram import Factor, LazyGram, Profile, Reducer, Term, Terms
from torchkme.kernels._radial import Gaussian, gaussian_gram

_LEAST_GAIN = 1e-30  # a narrow kernel's would underflow in many dimensions, and backends divide by a profile's weights


def normal_grams(kernel: Gaussian, z: Tensor, reducer: Reducer) -> list[LazyGram]:
    """``kernel.grams(z, y)``, where the one row of y stands for all of N(0, I), and a median is that of N(0, I).

    z is floating, of shape (n, d), or (batch, n, d) for several samples.
    """
    batch, d = z.shape[:-2], z.shape[-1]
    origin, bandwidth = z.new_zeros(*batch, 1, d), _bandwidth(kernel, z)
    sides = (z, z), (z, origin), (origin, origin)
    if isinstance(bandwidth, float):  # profiles can hold every number, which leaves two operands
        profiles = _profiles(bandwidth, kernel.scales, d)
        return [LazyGram((Term((Factor("distance", profiles[v], *sides[v]),)),), True, reducer) for v in range(3)]

    def smoothed(variance: int) -> Terms:
        terms: Terms = ()
        for scale in kernel.scales:
            width = (bandwidth * scale).square()
            gain = ((variance / width).log1p().expand(d).sum() / -2).exp() / len(kernel.scales)
            precision = (width + variance).reciprocal().expand((*batch, *width.shape))
            terms += gaussian_gram(*sides[variance], precision, gain.expand(batch)).terms
        return terms

    within = Factor("distance", kernel.profile, z, z, bandwidth.pow(-2).expand((*batch, *bandwidth.shape)))
    return [LazyGram(terms, True, reducer) for terms in ((Term((within,)),), smoothed(1), smoothed(2))]


def _bandwidth(kernel: Gaussian, z: Tensor) -> Tensor | float:
    """A number if it is a constant that can be read at no cost, else a wide tensor of shape () or (d,)."""
    d = z.shape[-1]
    if kernel.is_resolved:
        bandwidth: Tensor = kernel.bandwidth
        if bandwidth.numel() == 1 and not bandwidth.requires_grad and is_readable(bandwidth):
            return float(bandwidth)
        if bandwidth.numel() != 1 and bandwidth.numel() != d:
            raise ValueError(
                f"bandwidth has {bandwidth.numel()} entries, but the points or their slices have {d} feature(s). "
                "Give one number, or one per feature; for several bandwidths at once, use scales=."
            )
        return on_device(to_widest(bandwidth).squeeze(0), z.device)
    # Half a squared distance is chi-square. The series for its median puts this within 2% for d = 1, 0.1% beyond.
    median: float = (2 * (d - 2 / 3 + 32 / (405 * d) + 1472 / (25515 * d * d))) ** 0.5
    if kernel.log_stretch is not None:
        return on_device(to_widest(kernel.log_stretch).squeeze(0).exp(), z.device) * median
    return torch.ones((), dtype=widest_dtype(z.device), device=z.device) * median if is_transformed() else median


@lru_cache(maxsize=256)
def _profiles(bandwidth: float, scales: tuple[float, ...], d: int) -> list[str]:
    """For the variances 0, 1 and 2."""
    widths = [(bandwidth * scale) ** 2 for scale in scales]
    return [
        Profile(
            "exp",
            weights=tuple([max((w / (w + variance)) ** (d / 2), _LEAST_GAIN) / len(widths) for w in widths]),
            rates=tuple([0.5 / (w + variance) for w in widths]),
        ).encode()
        for variance in range(3)
    ]
