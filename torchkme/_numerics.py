"""Where rounding, roots and the range of float32 need care."""

import torch
from torch import Tensor

from torchkme._inputs import to_widest


def safe_sqrt(squared: Tensor) -> Tensor:
    """The root of a squared norm, with value and gradient 0 at or below 0. NaN passes through."""
    zero = squared <= 0
    return squared.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def clamp_rounding(value: Tensor) -> Tensor:
    """Lifts to 0 a value that only rounding can make negative. Its derivatives stay as they are."""
    return value - value.detach().clamp(max=0)


def with_bad_rows(values: Tensor, points: Tensor) -> Tensor:
    """NaN in each row whose point is not finite, or an infinite point would pass as a far one."""
    return values + (points.detach() * 0).sum(1, keepdim=True) if points.is_floating_point() else values


def nearest_power_of_two(size: Tensor) -> Tensor:
    """A constant unit in float32's range, by which division is exact. It is 1 for a size that is 0 or not finite."""
    return size.detach().log2().nan_to_num(0, 0, 0).round().clamp(-126, 126).exp2()


def is_moderate(size: float) -> bool:
    """Whether lengths of this size need no unit: their fourth powers are well within float32's range."""
    return 1e-6 < size < 1e6


def precise_matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """``left @ right`` to the digits of their dtype, under autocast and a lowered float32 matmul precision too."""
    library = torch.backends.mkldnn if left.is_cpu else torch.backends.cuda
    with torch.autocast(left.device.type, enabled=False):
        if library.matmul.fp32_precision not in ("tf32", "bf16"):
            return torch.matmul(left, right, out=out)
        product = to_widest(left) @ to_widest(right)
    return product.to(left.dtype) if out is None else out.copy_(product)
