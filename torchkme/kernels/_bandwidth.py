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
from torchkme._state import Saved
from torchkme._text import is_text
from torchkme.gram import Profile, decode, median_distance
from torchkme.kernels._base import WHOLE, Blocks, Kernel, Pool, View, distance_blocks, register_positive
from torchkme.kernels._running import RunningMedian
from torchkme.kernels._scale_free import Delta

Bandwidth: TypeAlias = float | ArrayLike | Literal["median", "median_per_feature", "running_median"]

_RULES = ("median", "median_per_feature", "running_median")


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
    is_default = False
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
        self.log_stretch = nn.Parameter(torch.zeros(size or (1,))) if learnable else None  # FSDP needs an axis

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
        if self.is_default and is_text(samples[0]):
            return Delta().blocks(*samples)
        points, metric, _ = self.in_units(as_points(samples), pool)
        return distance_blocks(self.profile, points, metric)

    def for_text(self) -> Kernel:
        return Delta() if self.is_default else self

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
        points = as_points(samples)
        return self._wide_median(points, pool, every_row).to(working_dtype(*points))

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
        if bandwidth.numel() != 1 and bandwidth.shape[0] != points[0].shape[1]:
            raise ValueError(
                f"bandwidth has {bandwidth.shape[0]} entries but the points have shape {tuple(points[0].shape)}. "
                "Give one per feature; for several bandwidths at once, use scales=."
            )
        return bandwidth if bandwidth.dtype is torch.float64 else to_widest(bandwidth)

    def _stretched(self, base: Tensor) -> Tensor:
        stretch = self.log_stretch
        if stretch is None:
            return base
        return on_device(to_widest(stretch).squeeze(0).exp(), base.device) * base

    def reset_parameters(self) -> None:
        if self.log_stretch is not None:
            nn.init.zeros_(self.log_stretch)

    def _settings(self) -> dict[str, Any]:
        rule = "fixed" if self.is_resolved else self.rule
        return super()._settings() | {"profile": decode(self.shape), "scales": self.scales, "bandwidth": rule}

    def _restore(self, saved: Saved) -> None:
        super()._restore(saved)
        if self.is_default:  # every default of format 1 had one scale
            self.scales = tuple(saved.settings.get("scales", [1.0]))
            self.profile = _mixture(decode(self.shape), self.scales).encode()
        if isinstance(stretch := saved.get("log_stretch"), Tensor) and saved.manifest is None:
            saved.replace("log_stretch", torch.atleast_1d(stretch))
        base, own = saved.get("base_bandwidth"), self.base_bandwidth
        if self.rule is not None and (isinstance(base, Tensor) or saved.manifest is not None):
            self.base_bandwidth = None if base is None else base.detach().clone()
        elif isinstance(base, Tensor) and own is not None and not own.requires_grad and own.shape == base.shape:
            self._is_given_moderate = not base.ndim and is_moderate(base.item())
            if own.itemsize < base.itemsize:  # copying would round it
                self.base_bandwidth = own.to(base.dtype)

    def _check(self) -> None:
        base = self.base_bandwidth
        if base is not None and (base.ndim > 1 or not base.numel()):
            raise ValueError(f"base_bandwidth must be a number or one per feature, got shape {tuple(base.shape)}.")

    def extra_repr(self) -> str:
        bandwidth = self.bandwidth
        settings = [f"bandwidth={bandwidth if isinstance(bandwidth, str) else bandwidth.tolist()!r}"]
        if self.log_stretch is not None:
            settings.append("learnable=True")
        if self.scales != (1.0,):
            settings.append(f"scales={self.scales}")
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
