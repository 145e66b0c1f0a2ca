"""Kernels of the scaled distance, and their bandwidths."""

import copy
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from torchkme._autograd import is_readable
from torchkme._inputs import ArrayLike, as_points, check_positive, on_device, to_widest, widest_dtype, working_dtype
from torchkme._numerics import is_moderate, nearest_power_of_two
from torchkme.gram import Factor, Profile, Term, decode, median_distance
from torchkme.kernels._base import WHOLE, Blocks, Kernel, Pool, View, register_positive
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
            call, with its gradient, until :meth:`resolve` fixes it. ``"running_median"`` is a moving average of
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
        self.shape = _checked(shape).encode()
        self.profile = _mixture(shape, self.scales).encode()

        self.rule = bandwidth if isinstance(bandwidth, str) else None
        if self.rule is None:
            register_positive(self, "base_bandwidth", bandwidth, "bandwidth")
        elif self.rule in _RULES:
            self.register_buffer("base_bandwidth", None)
        else:
            raise ValueError(f"bandwidth must be a number or one of {_RULES}, got {bandwidth!r}.")
        self._is_given_moderate = isinstance(bandwidth, int | float) and is_moderate(bandwidth)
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
        return _as_metric(self._bandwidth_for(points, WHOLE), points[0])

    def in_units(self, points: Sequence[Tensor], pool: Pool = WHOLE) -> tuple[Sequence[Tensor], Tensor, Tensor | None]:
        """The points and their metric in a unit that keeps squared distances within range, and that unit if any."""
        bandwidth, first = self._bandwidth_for(points, pool), points[0]
        if not is_readable(bandwidth):
            is_safe = self._is_given_moderate
        elif bandwidth.ndim:
            is_safe = all(is_moderate(size.item()) for size in bandwidth.aminmax())
        else:
            is_safe = is_moderate(size := bandwidth.item())
            if is_safe and first.is_cpu and not bandwidth.requires_grad:
                return points, _constant_metric(size), None
        if is_safe or first.dtype in (torch.float16, widest_dtype(first.device)):
            return points, _as_metric(bandwidth, first), None
        bandwidth = on_device(bandwidth, first.device)
        unit = nearest_power_of_two(bandwidth)
        divisor = unit.to(first.dtype)
        return [sample / divisor for sample in points], _as_metric(bandwidth / unit, first), unit

    def pooled_blocks(self, samples: Sequence[Tensor], pool: Pool) -> Blocks:
        points, metric, _ = self.in_units(as_points(samples), pool)
        return distance_blocks(self.profile, points, metric)

    def by_scale(self) -> list["RadialKernel"]:
        """The kernels of which this one is the mean, one for each of ``scales``."""
        parts = [copy.copy(self) for _ in self.scales]
        for part, scale in zip(parts, self.scales, strict=True):
            part.scales, part.profile = (scale,), _mixture(decode(self.shape), (scale,)).encode()
        return parts

    def unresolved_parts(self, view: View = list) -> Iterator[tuple["RadialKernel", View]]:
        if not self.is_resolved:
            yield self, view

    def median(self, samples: Sequence[Tensor], pool: Pool = WHOLE, every_row: bool = False) -> Tensor:
        """The median that this kernel's rule takes on the samples."""
        return self._wide_median(as_points(samples), pool, every_row).to(working_dtype(*samples))

    def fix(self, median: Tensor) -> None:
        """Makes that median the bandwidth, or for a running median the average if there is one."""
        self.base_bandwidth = median if self.running is None else self.running.current(median)

    def _wide_median(self, points: Sequence[Tensor], pool: Pool, every_row: bool = False) -> Tensor:
        points = [part.mT[..., None] for part in points] if self.rule == "median_per_feature" else points
        return median_distance(points, pool.present, pool.anchored, every_row)

    def _bandwidth_for(self, points: Sequence[Tensor], pool: Pool) -> Tensor:
        base = self.base_bandwidth
        if base is None:
            base = self._wide_median(points, pool)
            base = base if self.running is None else self.running(base)
        bandwidth = self._stretched(base)
        if bandwidth.ndim and bandwidth.shape[0] not in (1, points[0].shape[1]):
            raise ValueError(
                f"bandwidth has {bandwidth.shape[0]} entries but the points have shape {tuple(points[0].shape)}. "
                "Give one per feature; for several bandwidths at once, use scales=."
            )
        return bandwidth if bandwidth.dtype is torch.float64 else to_widest(bandwidth)

    def _stretched(self, base: Tensor) -> Tensor:
        stretch = self.log_stretch
        if stretch is None:
            return base
        return on_device(to_widest(stretch).exp(), base.device) * base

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


def _as_metric(bandwidth: Tensor, points: Tensor) -> Tensor:
    metric = on_device(bandwidth.pow(-2), points.device)
    return metric.expand(points.shape[1]) if metric.ndim else metric


@lru_cache(maxsize=256)
def _constant_metric(bandwidth: float) -> Tensor:
    """Making a tensor costs a tenth of a small loss. Nothing writes to these."""
    with torch.inference_mode(False):
        return torch.tensor(bandwidth, dtype=torch.float64, device="cpu").pow(-2)


def _checked(shape: Profile) -> Profile:
    """Only a mixture of Gaussians is positive definite in every dimension, and has Fourier features."""
    decays = {"power": shape.power < 0 < shape.offset, "matern": shape.power > 0}.get(shape.family, True)
    if not decays or not all(weight > 0 for weight in shape.weights):
        raise ValueError(
            "A radial kernel's profile needs positive weights, and must fall from a finite value to 0: 'power' with a "
            f"negative power and a positive offset, 'matern' with a positive power, or 'exp'. Got {shape}."
        )
    return shape


def _mixture(shape: Profile, scales: Sequence[float]) -> Profile:
    weights = tuple([weight / len(scales) for _ in scales for weight in shape.weights])
    return shape._replace(weights=weights, rates=tuple([rate / scale**2 for scale in scales for rate in shape.rates]))
