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
        logarithm = code.let("logarithm", f"helpers.log2_of_sum({z}, {offset!r})")
        return code.let("power", f"tl.exp2({logarithm} * {power!r})")
    base = code.let("base", f"{z} + {offset!r}" if offset else z)
    if power < 0:
        return _whole_power(code, _inverse_root(code, base, has_pole=not offset), int(-2 * power))
    factors = [_whole_power(code, base, int(power))] if power >= 1 else []
    if power % 1:
        factors.append(f"tl.sqrt({base})")
    return code.let("power", " * ".join(factors))


def _matern(code: Code, profile: Profile, z: str) -> str:
    coefficients, pole = profile.matern_form()
    radius = code.let("radius", f"tl.sqrt(tl.abs({z}))")  # an expanded distance can round below 0
    factors = [code.let("exponential", f"tl.exp2({radius} * {-_LOG2_E!r})")]
    if len(coefficients) > 1:
        bounded = code.let("bounded_radius", f"tl.minimum({radius}, {MATERN_CUTOFF!r})")
        polynomial = f"({bounded} + {coefficients[-2]!r})"
        for coefficient in coefficients[-3::-1]:
            polynomial = f"({polynomial} * {bounded} + {coefficient!r})"
        factors.append(polynomial)
    if pole:
        factors.append(_whole_power(code, _inverse_root(code, z, has_pole=True), pole))
    return code.let("matern", " * ".join(factors))


def _inverse_root(code: Code, base: str, has_pole: bool) -> str:
    return code.let("inverse_root", f"helpers.inverse_root({base}, HAS_POLE={has_pole})")


def _whole_power(code: Code, base: str, power: int) -> str:
    if power == 1:
        return base
    if power % 2:
        return code.let(f"{base}_to_{power}", f"{_whole_power(code, base, power - 1)} * {base}")
    half = _whole_power(code, base, power // 2)
    return code.let(f"{base}_to_{power}", f"{half} * {half}")
