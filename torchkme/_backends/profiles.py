"""Scalar profiles f(q). Each family is closed under differentiation, so backends need no other."""

import ast
from functools import lru_cache
from typing import Literal, NamedTuple

import torch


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
        return f"{(self.family, _fixed(self.power), _fixed(self.offset), weights, rates)}"


def _fixed(number: float) -> float:
    """The number itself, also where ``torch.compile(dynamic=True)`` has made a symbol of it."""
    if not torch.compiler.is_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to load

    return guard_scalar(number)


@lru_cache(maxsize=1024)
def decode(text: str) -> Profile:
    return Profile(*ast.literal_eval(text))


IDENTITY = Profile("power", 1.0).encode()
ZERO = Profile("power", 0.0, weights=(0.0,)).encode()
