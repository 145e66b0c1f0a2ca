"""The kernels without a bandwidth."""

import math
from typing import Any

import torch
from torch import Tensor

from torchkme._autograd import is_readable
from torchkme._inputs import as_all_floating, as_points, check_positive, working_dtype
from torchkme._numerics import is_moderate, nearest_power_of_two
from torchkme.gram import INDICATOR, Factor, Profile, Term, scaled
from torchkme.kernels._base import Blocks, Kernel, distance_blocks

_NEGATIVE_ROOT = Profile("power", 0.5, weights=(-1.0,)).encode()


class Energy(Kernel):
    """``-r``, so that ``mmd2`` is the energy distance and ``hsic`` the squared distance covariance.

    It is only conditionally positive definite, so solves refuse it.
    """

    is_characteristic = True
    is_positive_definite = False
    required_moment = 1

    def blocks(self, *samples: Tensor) -> Blocks:
        points = as_points(samples)
        ends = [end.to(working_dtype(part)) for part in points if part.numel() for end in part.detach().aminmax()]
        size = torch.stack([points[0].new_zeros((), dtype=working_dtype(points[0])), *ends]).abs().amax()
        if points[0].dtype is torch.float16 or (is_readable(size) and is_moderate(size.item())):
            return distance_blocks(_NEGATIVE_ROOT, points)
        unit = nearest_power_of_two(size)  # which keeps the squared distances within range
        in_units = distance_blocks(_NEGATIVE_ROOT, [part / unit for part in points])
        return lambda i, j: scaled(in_units(i, j), unit)


class Polynomial(Kernel):
    """``(scale * x.y + offset) ** degree``. With a positive offset it sees all moments up to ``degree``."""

    def __init__(self, degree: int = 3, scale: float = 1.0, offset: float = 1.0) -> None:
        super().__init__()
        if not (degree >= 1 and degree % 1 == 0):
            raise ValueError(f"degree must be a whole number of at least 1, got {degree}.")
        if not 0 <= offset < math.inf:
            raise ValueError(f"offset must be finite and not negative, got {offset}.")
        self.degree, self.scale, self.offset = int(degree), check_positive(scale, "scale"), float(offset)
        self.profile = Profile("power", float(degree), self.offset, rates=(self.scale,)).encode()

    @property
    def required_moment(self) -> float:
        return self.degree

    def blocks(self, *samples: Tensor) -> Blocks:
        points = as_all_floating(samples)
        return lambda i, j: (Term((Factor("dot", self.profile, points[i], points[j]),)),)

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"degree": self.degree, "scale": self.scale, "offset": self.offset}

    def extra_repr(self) -> str:
        return f"degree={self.degree}, scale={self.scale}, offset={self.offset}"


class Linear(Polynomial):
    """``x.y``."""

    def __init__(self) -> None:
        super().__init__(1, 1.0, 0.0)

    def extra_repr(self) -> str:
        return ""


class Delta(Kernel):
    """1 where two rows are equal and 0 elsewhere: the kernel for labels. Exact for integers of any size."""

    is_characteristic = True
    is_bounded = True

    def blocks(self, *samples: Tensor) -> Blocks:
        return distance_blocks(INDICATOR, [_digits(sample) for sample in samples])


def _digits(sample: Tensor) -> Tensor:
    """Each value as a few whole numbers that floating point holds exactly, and that no other value shares."""
    if not sample.is_floating_point():
        shifts = torch.arange(0, 8 * sample.dtype.itemsize, 16, device=sample.device)
        return ((sample.long()[:, :, None] >> shifts) & 0xFFFF).flatten(1).float()
    values = sample.to(working_dtype(sample))
    mantissas, exponents = values.detach().frexp()
    digits = torch.cat([mantissas * (2 / torch.finfo(values.dtype).eps), exponents.to(values.dtype)], 1)
    return digits + (values * 0).sum(1, keepdim=True)  # which keeps NaN and inf visible
