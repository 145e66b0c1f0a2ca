"""Squared norms near zero, where rounding and roots need care."""

from torch import Tensor


def safe_sqrt(squared: Tensor) -> Tensor:
    """The root of a squared norm, with value and gradient 0 at or below 0. NaN passes through."""
    zero = squared <= 0
    return squared.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def clamp_rounding(value: Tensor) -> Tensor:
    """Lifts to 0 a value that only rounding can make negative. Its derivatives stay as they are."""
    return value - value.detach().clamp(max=0)
