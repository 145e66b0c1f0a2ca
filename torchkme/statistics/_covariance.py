"""HSIC under linear kernels is the squared norm of a cross-covariance: n d e operations instead of n^2 (d + e)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torchkme._inputs import as_floating, widest_dtype, working_dtype
from torchkme._numerics import safe_sqrt
from torchkme.gram import with_tensor_shortcut


def linear_hsic(x: Tensor, y: Tensor, unbiased: bool, normalised: bool = False) -> Tensor:
    """The HSIC or, if ``normalised``, the CKA, which is 0 for a constant sample."""
    x, y = as_floating(x), as_floating(y)
    dtype = working_dtype(x, y)
    formula = partial(_formula, unbiased, normalised)
    if torch.is_autocast_enabled(x.device.type):
        # A compiled backward pass is autocast whatever this block says, but never in float64.
        with torch.autocast(x.device.type, enabled=False):
            return formula(x.to(widest_dtype(x.device)), y.to(widest_dtype(x.device))).to(dtype)
    x, y = x.to(dtype), y.to(dtype)
    return formula(x, y) if unbiased or x is y else with_tensor_shortcut(formula, partial(_shortcut, normalised), x, y)


def _centred(sample: Tensor, normalised: bool) -> Tensor:
    """Moving to the first row first makes a constant sample exactly 0, which a ratio needs."""
    sample = sample - sample[:1].detach() if normalised else sample
    return sample - sample.mean(0)


def _formula(unbiased: bool, normalised: bool, x: Tensor, y: Tensor) -> Tensor:
    x, y = _centred(x, normalised), _centred(y, normalised)
    joint = _squared_covariance(x, y, unbiased)
    if not normalised:
        return joint
    size = safe_sqrt(_squared_covariance(x, x, unbiased)) * safe_sqrt(_squared_covariance(y, y, unbiased))
    return joint / size.masked_fill(size == 0, torch.inf)


def _squared_covariance(x: Tensor, y: Tensor, unbiased: bool) -> Tensor:
    n, total = x.shape[0], (x.T @ y).square().sum()
    if not unbiased:
        return total / n**2
    # Rows of a centred Gram matrix sum to 0, so without the diagonal they sum to minus the squared norms.
    left, right = x.square().sum(1), y.square().sum(1)
    total = total - n / (n - 2) * (left * right).sum() + left.sum() * right.sum() / ((n - 1) * (n - 2))
    return total / (n * (n - 3))


def _shortcut(normalised: bool, wanted: Sequence[Tensor], x: Tensor, y: Tensor) -> list[Tensor]:
    """The columns of each gradient sum to 0, so the centring has no part in it."""
    samples, sides = [_centred(x, normalised), _centred(y, normalised)], [int(tensor is y) for tensor in wanted]
    cross = samples[0].T @ samples[1]
    if not normalised:
        cross /= x.shape[0]
        pull = cross * (2 / x.shape[0])
        return [cross.square_().sum(), *[samples[1 - side] @ (pull if side else pull.T) for side in sides]]
    own = [sample.T @ sample for sample in samples]
    squares = torch.stack([matrix.square().sum() for matrix in own])
    squares.masked_fill_(squares == 0, torch.inf)
    pull = cross * squares.rsqrt().prod()
    value = (pull * cross).sum()
    gradients = [
        (samples[1 - side] @ (pull if side else pull.T)).addmm_(
            samples[side], own[side].mul_(value / squares[side]), beta=2, alpha=-2
        )
        for side in sides
    ]
    return [value, *gradients]
