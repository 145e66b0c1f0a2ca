"""Kernels of the scaled distance, and their bandwidths."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from torchkme._inputs import ArrayLike, as_points, check_positive, on_device, to_widest
from torchkme.gram import Factor, Profile, Term, median_distance
from torchkme.kernels._base import Blocks, Kernel, register_positive
from torchkme.kernels._running import RunningMedian

Bandwidth: TypeAlias = float | ArrayLike | Literal["median", "median_per_feature", "running_median"]

_RULES = ("median", "median_per_feature", "running_median")


def distance_blocks(profile: str, points: Sequence[Tensor], metric: Tensor | None = None) -> Blocks:
    return lambda i, j: (Term((Factor("distance", profile, points[i], points[j], metric),)),)


class RadialKernel(Kernel):
    """A kernel ``f(|x - y| / s)`` with bandwidth s.

    Args:
        bandwidth: A positive number, one number per feature, ``"median"`` (of the non-zero distances between
            rows) or ``"median_per_feature"`` (for columns in different units). A median is taken anew in each
            call, without gradient, until :meth:`resolve` fixes it. ``"running_median"`` is a moving average of
            the medians: each call in ``train()`` mode moves it a tenth of the way, and ``eval()`` holds it still.
        learnable: Multiplies the bandwidth by ``exp(log_stretch)``, a parameter that starts at 0.
        scales: The kernel is the mean over the bandwidths ``s * scale``, all evaluated in one sweep.
    """

    is_characteristic = True
    is_bounded = True
    base_bandwidth: Tensor | None

    def __init__(self, shape: Profile, bandwidth: Bandwidth, learnable: bool, scales: Sequence[float]) -> None:
        super().__init__()
        self.scales = tuple([check_positive(scale, "Each of scales") for scale in scales])
        if not self.scales:
            raise ValueError("scales must hold at least one number, got none.")
        weights = (shape.weights[0] / len(self.scales),) * len(self.scales)
        rates = tuple([shape.rates[0] / scale**2 for scale in self.scales])
        self.profile = shape._replace(weights=weights, rates=rates).encode()

        self.rule = bandwidth if isinstance(bandwidth, str) else None
        if self.rule is None:
            register_positive(self, "base_bandwidth", bandwidth, "bandwidth")
        elif self.rule in _RULES:
            self.register_buffer("base_bandwidth", None)
        else:
            raise ValueError(f"bandwidth must be a number or one of {_RULES}, got {bandwidth!r}.")
        self.running = RunningMedian() if self.rule == "running_median" else None
        size = () if self.base_bandwidth is None else self.base_bandwidth.shape
        if len(size) > 1:
            raise ValueError(f"bandwidth must be a number or one per feature, got shape {tuple(size)}.")
        self.log_stretch = nn.Parameter(torch.zeros(size)) if learnable else None

    @property
    def is_resolved(self) -> bool:
        return self.base_bandwidth is not None

    @property
    def bandwidth(self) -> Any:
        """The current bandwidth as a tensor, or the name of the median rule while unresolved."""
        base = self.base_bandwidth
        if base is None and self.running is not None and self.running.median > 0:
            base = self.running.median
        return self.rule if base is None else self._stretched(base)

    def metric(self, points: Sequence[Tensor]) -> Tensor:
        """``1 / s^2`` for these floating points, on their device."""
        base = self.base_bandwidth
        if base is None:
            base = self._median(points) if self.running is None else self.running(self._median(points))
        bandwidth = self._stretched(base)
        if bandwidth.ndim and bandwidth.shape[0] not in (1, points[0].shape[1]):
            raise ValueError(
                f"bandwidth has {bandwidth.shape[0]} entries but the points have shape {tuple(points[0].shape)}. "
                "Give one per feature; for several bandwidths at once, use scales=."
            )
        if bandwidth.dtype is not torch.float64:
            bandwidth = to_widest(bandwidth)
        metric = on_device(bandwidth.pow(-2), points[0].device)
        return metric.expand(points[0].shape[1]) if metric.ndim else metric

    def blocks(self, *samples: Tensor) -> Blocks:
        points = as_points(samples)
        return distance_blocks(self.profile, points, self.metric(points))

    def _stretched(self, base: Tensor) -> Tensor:
        stretch = self.log_stretch
        if stretch is None:
            return base
        return on_device(to_widest(stretch).exp(), base.device) * base

    def _median(self, points: Sequence[Tensor]) -> Tensor:
        return median_distance([part.mT[..., None] for part in points] if self.rule == "median_per_feature" else points)

    def _fix_medians(self, *samples: Tensor) -> None:
        if self.base_bandwidth is None:
            median = self._median(as_points(samples))
            self.base_bandwidth = median if self.running is None else self.running.current(median)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # A median that was fixed before saving has no buffer to land in yet.
        saved = state_dict.get(prefix + "base_bandwidth")
        if saved is not None and self.rule is not None:
            self.base_bandwidth = torch.empty_like(saved)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        bandwidth = self.bandwidth
        settings = [f"bandwidth={bandwidth if isinstance(bandwidth, str) else bandwidth.tolist()!r}"]
        settings += ["learnable=True"] * (self.log_stretch is not None)
        settings += [f"scales={self.scales}"] * (self.scales != (1.0,))
        return ", ".join(settings)
