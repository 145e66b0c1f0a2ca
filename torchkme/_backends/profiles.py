"""Scalar profiles f(q). Each family is closed under differentiation, so backends need no other."""

import ast
from functools import lru_cache
from typing import Literal, NamedTuple

import torch

from torchkme._autograd import constant_when_compiled


class Profile(NamedTuple):
    """``f(q) = sum_s weights[s] * g(rates[s] * q)``, where ``g(z)`` is, by family:

    - ``exp``: ``exp(-z)``
    - ``power``: ``(offset + z) ** power``
    - ``matern``: ``u ** power * BesselK(power, u) * sqrt(2 / pi)`` at ``u = sqrt(z)``, for half-integer power

    Where ``g`` is infinite at 0 it is taken as 0 there: it only ever multiplies a zero difference.
    """

    family: Literal["exp", "power", "matern"]
    power: float = 0.0
    offset: float = 0.0
    weights: tuple[float, ...] = (1.0,)
    rates: tuple[float, ...] = (1.0,)

    def derivative(self) -> "Profile":
        gain = {"exp": -1.0, "power": self.power, "matern": -0.5}[self.family]
        weights = tuple(gain * weight * rate for weight, rate in zip(self.weights, self.rates, strict=True))
        return self._replace(power=0.0 if self.family == "exp" else self.power - 1, weights=weights)

    def matern_form(self) -> tuple[tuple[float, ...], int]:
        """``(c, k)`` such that ``g = (c[0] + c[1] u + ...) exp(-u) / u ** k``."""
        order = int(abs(self.power)) if self.family == "matern" else 0
        coefficients = [1.0]
        for j in range(order, 0, -1):  # the reverse Bessel polynomial, from its leading term down
            coefficients.insert(0, coefficients[0] * j * (2 * order - j + 1) / (2 * (order - j + 1)))
        return tuple(coefficients), 0 if self.power > 0 else 2 * order + 1

    def encode(self) -> str:
        """Text is a constant to ``torch.compile``, which would turn the floats into symbols."""
        weights, rates = tuple([_fixed(w) for w in self.weights]), tuple([_fixed(rate) for rate in self.rates])
        return _canonical(f"{(self.family, _fixed(self.power), _fixed(self.offset), weights, rates)}")


def _fixed(number: float) -> float:
    """The number itself, also where ``torch.compile(dynamic=True)`` has made a symbol of it."""
    if not torch.compiler.is_compiling():
        return float(number)
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to load

    return guard_scalar(number)


@constant_when_compiled
def _canonical(text: str) -> str:
    """Refuses what the backends cannot evaluate, and gives a negative power the offset 1 that they expect."""
    if "nan" in text or "inf" in text:
        raise ValueError(f"A profile's numbers must be finite, got {text}.")
    family, power, offset, weights, rates = profile = decode(text)
    if family not in ("exp", "power", "matern"):
        raise ValueError(f"family must be 'exp', 'power' or 'matern', got {family!r}.")
    if not 0 < len(weights) == len(rates) or min(rates) <= 0 or offset < 0:
        raise ValueError(f"A profile needs one positive rate for each weight, and no negative offset; got {profile}.")
    if family == "matern" and power % 1 != 0.5:
        raise ValueError(f"A matern profile takes the powers 0.5, 1.5, 2.5 and so on, got {power}.")
    if family == "power" and power < 0 < offset:
        weights, rates = tuple([w * offset**power for w in weights]), tuple([rate / offset for rate in rates])
        offset = 1.0
    elif family == "power" and power % 0.5:
        raise ValueError(f"A power must be a multiple of 0.5, or negative with a positive offset; got {profile}.")
    return f"{(family, float(power), float(offset), tuple(map(float, weights)), tuple(map(float, rates)))}"


@lru_cache(maxsize=1024)
def decode(text: str) -> Profile:
    return Profile(*ast.literal_eval(text))


@constant_when_compiled
def is_affine(text: str) -> bool:
    profile = decode(text)
    return profile.family == "power" and profile.power in (0, 1)


@constant_when_compiled
def homogeneous_power(text: str) -> float:
    """The p for which ``f(c q) = c^p f(q)``, or 0 if there is none."""
    profile = decode(text)
    return profile.power if profile.family == "power" and profile.offset == 0 else 0


@constant_when_compiled
def falls_from_one(text: str) -> bool:
    """Whether f falls from 1 to 0, as the profiles of the built-in radial kernels do."""
    profile = decode(text)
    falls = {"exp": True, "power": profile.power < 0 < profile.offset, "matern": profile.power > 0}[profile.family]
    return falls and min(profile.weights) > 0 and abs(sum(profile.weights) * profile.matern_form()[0][0] - 1) < 1e-9


IDENTITY = Profile("power", 1.0).encode()
# Between whole-numbered points q is 0 or at least 1, and there this underflows to exactly 0.
INDICATOR = Profile("exp", rates=(1000.0,)).encode()
ZERO = Profile("power", 0.0, weights=(0.0,)).encode()
