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


def slowest_decay(profile: Profile, q: Tensor) -> Tensor:
    """The d for which ``f(q) exp(d)`` is of moderate size, for a profile that decays."""
    return _decay(profile, q * min(profile.rates))


def remainder(profile: Profile, q: Tensor, decay: Tensor) -> Tensor:
    """``f(q) exp(decay)``, as a new tensor."""
    total, decay = torch.zeros_like(q), decay.clamp(max=torch.finfo(q.dtype).max)
    for weight, rate in zip(profile.weights, profile.rates, strict=True):
        own = _decay(profile, q * rate)
        tail = _exp(profile, own - decay)
        if profile.family == "matern":  # beyond the clamp, the rounding of the decay outweighs the polynomial
            tail = _times_rational(profile, tail, own.clamp_(max=1 / torch.finfo(q.dtype).eps))
        total.add_(tail, alpha=weight)
    return total


def envelope(exponents: Tensor) -> Tensor:
    """Their exponential, kept finite: a zero weight may hide an entry far above the others of its row."""
    largest = 0.92 * math.log(torch.finfo(exponents.dtype).max)
    return _exp(Profile("exp"), exponents.clamp(max=largest).neg_())


def _decay(profile: Profile, z: Tensor) -> Tensor:
    if profile.family == "power":
        return z.log1p_().mul_(-profile.power)
    return z.sqrt_() if profile.family == "matern" else z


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
    u = z.sqrt_().clamp_(max=MATERN_CUTOFF)
    return _times_rational(profile, _exp(profile, u.clone()), u)


def _times_rational(profile: Profile, tail: Tensor, u: Tensor) -> Tensor:
    coefficients, pole = profile.matern_form()
    value = torch.full_like(u, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value.mul_(u).add_(coefficient)
    value.mul_(tail)
    return value.div_(u**pole).masked_fill_(u == 0, 0) if pole else value
