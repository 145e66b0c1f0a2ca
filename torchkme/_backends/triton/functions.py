"""Source for profiles and waves. Constant factors are returned apart, so that they stay out of the loop."""

import math

import torch
import triton

from torchkme._backends.profiles import Profile
from torchkme._backends.tiled_profiles import MATERN_CUTOFF
from torchkme._backends.triton.code import Code

_LOG2_E = math.log2(math.e)


def leading_rate(profile: Profile) -> float:
    """The multiple of q that :func:`evaluate` takes. It merges with the metric into one multiplication."""
    return profile.rates[0] * (-_LOG2_E if profile.family == "exp" else 1.0)


def flat_radius(profile: Profile) -> float:
    """A squared distance over which the profile changes little anywhere; 0 if it has a cusp or grows."""
    if profile.family == "exp" or (profile.family == "matern" and profile.power > 1):
        return 0.25 / max(profile.rates)
    if profile.family == "power" and profile.power < 0:
        return 0.25 * profile.offset / (max(profile.rates) * max(1.0, -profile.power))
    return 0.0


def evaluate(code: Code, profile: Profile, z: str) -> tuple[float, str | None]:
    """``f(q)`` as a constant times a tile (None for all ones), given the tile ``z = leading_rate * q``."""
    if not any(profile.weights) or (profile.family == "power" and profile.power == 0):
        return sum(profile.weights), None
    family = {"exp": _exp, "power": _power, "matern": _matern}[profile.family]
    parts = []
    for weight, rate in zip(profile.weights, profile.rates, strict=True):
        part = family(code, profile, code.let("z", times(z, rate / profile.rates[0])))
        parts.append(times(part, weight / profile.weights[0]))
    return profile.weights[0], code.let("mixture", " + ".join(parts))


def slowest_first(profile: Profile) -> Profile:
    """The order of the components that :func:`tail_exponent` and :func:`remainder` expect."""
    rates, weights = zip(*sorted(zip(profile.rates, profile.weights, strict=True)), strict=True)
    return profile._replace(rates=rates, weights=weights)


def tail_exponent(code: Code, profile: Profile, z: str) -> str:
    """The t for which ``f(q) / 2 ** t`` is of moderate size, for a profile that decays."""
    if profile.family == "exp":
        return z
    if profile.family == "matern":
        return code.let("tail", f"helpers.rounded_product({_radius(code, z)}, {-_LOG2_E!r})")
    return code.let("tail", f"helpers.rounded_product({_logarithm(code, profile, z)}, {profile.power!r})")


def remainder(code: Code, profile: Profile, z: str, of: Profile, dtype: torch.dtype) -> tuple[float, str | None]:
    """As :func:`evaluate`, less the tail of the profile ``of``: this one, or the one whose derivative it is."""
    parts: list[str | float] = []
    for weight, rate in zip(profile.weights, profile.rates, strict=True):
        ratio, factors = rate / profile.rates[0], []
        own = code.let("z", times(z, ratio)) if profile.family != "exp" else z
        if profile.family == "matern":  # beyond the bound, the rounding of the tail outweighs the polynomial
            factors = _rational_factors(code, profile, own, bound=1 / torch.finfo(dtype).eps)
            exponent, multiple = _radius(code, z), (1 - math.sqrt(ratio)) * _LOG2_E
        elif profile.family == "exp":
            exponent, multiple = z, ratio - 1
        elif ratio == 1:
            exponent, multiple = _logarithm(code, profile, z), profile.power - of.power
        else:
            tail = f"tl.maximum({tail_exponent(code, of, z)}, {torch.finfo(torch.float32).min!r})"
            exponent, multiple = f"{_logarithm(code, profile, own)} * {profile.power!r} - {tail}", 1.0
        if multiple:
            factors.append(f"tl.exp2({times(exponent, multiple)})")
        share = weight / profile.weights[0]
        parts.append(times(" * ".join(factors), share) if factors else share)
    if all(isinstance(part, float) for part in parts):
        return sum(profile.weights), None
    return profile.weights[0], code.let("remainder", " + ".join(map(str, parts)))


def wave(code: Code, name: str, phase: str, dtype: torch.dtype) -> str:
    """The cos or sin of a tile. The hardware's are good to 5e-7 within one turn."""
    if dtype is torch.float64:
        return code.let(name, f"tl.{name}({phase})")
    angle = code.let("angle", f"helpers.within_one_turn({phase})")
    if triton.knobs.runtime.interpret:  # which has no assembly
        return code.let(name, f"tl.{name}({angle})")
    assembly = f'"{name}.approx.ftz.f32 $0, $1;", "=f,f"'
    return code.let(name, f"tl.inline_asm_elementwise({assembly}, [{angle}], dtype=tl.float32, is_pure=True, pack=1)")


def times(expression: str, constant: float) -> str:
    return expression if constant == 1 else f"{expression} * {constant!r}"


def _exp(code: Code, profile: Profile, z: str) -> str:
    return code.let("exponential", f"tl.exp2({z})")


def _power(code: Code, profile: Profile, z: str) -> str:
    power, offset = profile.power, profile.offset
    if power % 0.5 or power < -4:
        if not offset:
            return code.let("power", f"tl.where({z} == 0, 0.0, tl.exp2(tl.log2({z}) * {power!r}))")
        return code.let("power", f"tl.exp2({_logarithm(code, profile, z)} * {power!r})")
    base = code.let("base", f"{z} + {offset!r}" if offset else z)
    if power < 0:
        return _whole_power(code, _inverse_root(code, base, has_pole=not offset), int(-2 * power))
    factors = [_whole_power(code, base, int(power))] if power >= 1 else []
    if power % 1:
        factors.append(f"tl.sqrt({base})")
    return code.let("power", " * ".join(factors))


def _logarithm(code: Code, profile: Profile, z: str) -> str:
    return code.let("logarithm", f"helpers.log2_of_sum({z}, {profile.offset!r})")


def _matern(code: Code, profile: Profile, z: str) -> str:
    exponential = code.let("exponential", f"tl.exp2({_radius(code, z)} * {-_LOG2_E!r})")
    return code.let("matern", " * ".join([exponential, *_rational_factors(code, profile, z, MATERN_CUTOFF)]))


def _radius(code: Code, z: str) -> str:
    return code.let("radius", f"tl.sqrt(tl.abs({z}))")  # an expanded distance can round below 0


def _rational_factors(code: Code, profile: Profile, z: str, bound: float) -> list[str]:
    """A Matern profile's polynomial and pole, if it has them."""
    (coefficients, pole), factors = profile.matern_form(), []
    if len(coefficients) > 1:
        bounded = code.let("bounded_radius", f"tl.minimum({_radius(code, z)}, {bound!r})")
        polynomial = f"({bounded} + {coefficients[-2]!r})"
        for coefficient in coefficients[-3::-1]:
            polynomial = f"({polynomial} * {bounded} + {coefficient!r})"
        factors.append(polynomial)
    if pole:
        factors.append(_whole_power(code, _inverse_root(code, z, has_pole=True), pole))
    return factors


def _inverse_root(code: Code, base: str, has_pole: bool) -> str:
    return code.let("inverse_root", f"helpers.inverse_root({base}, HAS_POLE={has_pole})")


def _whole_power(code: Code, base: str, power: int) -> str:
    if power == 1:
        return base
    if power % 2:
        return code.let(f"{base}_to_{power}", f"{_whole_power(code, base, power - 1)} * {base}")
    half = _whole_power(code, base, power // 2)
    return code.let(f"{base}_to_{power}", f"{half} * {half}")
