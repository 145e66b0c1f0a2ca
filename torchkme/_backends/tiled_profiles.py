"""Profiles in plain torch."""

import math

import torch
from torch import Tensor

from torchkme._backends.profiles import Profile

# exp(-u) is 0 beyond this in every dtype; the clamp keeps its polynomial factor finite.
MATERN_CUTOFF = 1000.0


def evaluate(profile: Profile, q: Tensor) -> Tensor:
    """f(q), as a new tensor."""
    if not any(profile.weights):
        return torch.zeros_like(q)
    shape = {"exp": _exp, "power": _power, "matern": _matern}[profile.family]
    total = shape(profile, q * profile.rates[0]).mul_(profile.weights[0])
    for weight, rate in zip(profile.weights[1:], profile.rates[1:], strict=True):
        total.add_(shape(profile, q * rate), alpha=weight)
    return total


def _exp(profile: Profile, z: Tensor) -> Tensor:
    # Underflow to zero, well short of the denormals, which are slow to make and to multiply.
    cutoff = -0.9 * math.log(torch.finfo(z.dtype).tiny)
    far = z > cutoff
    return z.clamp_(max=cutoff).neg_().exp_().masked_fill_(far, 0)


def _power(profile: Profile, z: Tensor) -> Tensor:
    if profile.power >= 0:
        return z.add_(profile.offset).pow_(profile.power)
    if profile.offset == 1:  # a large power would magnify the rounding of 1 + z
        return z.log1p_().mul_(profile.power).exp_()
    base = z.add_(profile.offset)
    return base.pow(profile.power).masked_fill_(base == 0, 0)


def _matern(profile: Profile, z: Tensor) -> Tensor:
    coefficients, pole = profile.matern_form()
    u = z.sqrt_().clamp_(max=MATERN_CUTOFF)
    value = torch.full_like(u, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value.mul_(u).add_(coefficient)
    value.mul_(_exp(profile, u.clone()))
    return value.div_(u**pole).masked_fill_(u == 0, 0) if pole else value
