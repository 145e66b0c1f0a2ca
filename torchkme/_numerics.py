"""Where rounding, roots and the range of float32 need care."""

from torch import Tensor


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
