"""Source for profiles and waves. Constant factors are returned apart, so that they stay out of the loop."""

import math

import torch
import triton

from torchkme._backends.profiles import Profile
from torchkme._backends.tiled_profiles import MATERN_CUTOFF
from torchkme._backends.triton.code import Code

_LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23  # adding and subtracting it rounds a float32 to a whole number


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


def evaluate(code: Code, profile: Profile, z: str, dtype: torch.dtype) -> tuple[float, str | None]:
    """``f(q)`` as a constant times a tile (None for all ones), given the tile ``z = leading_rate * q``."""
    if not any(profile.weights) or (profile.family == "power" and profile.power == 0):
        return sum(profile.weights), None
    shape = {"exp": _exp, "power": _power, "matern": _matern}[profile.family]
    parts = []
    for weight, rate in zip(profile.weights, profile.rates, strict=True):
        part = shape(code, profile, code.let(times(z, rate / profile.rates[0])), dtype)
        parts.append(times(part, weight / profile.weights[0]))
    return profile.weights[0], code.let(" + ".join(parts))


def wave(code: Code, name: str, phase: str, dtype: torch.dtype) -> str:
    """The cos or sin of a tile. The hardware's are good to 5e-7 within one turn."""
    if dtype is torch.float64:
        return code.let(f"tl.{name}({phase})")
    turns = code.let(f"({phase} * {0.5 / math.pi!r} + {_ROUNDER!r}) - {_ROUNDER!r}")
    angle = code.let(f"{phase} - {turns} * {2 * math.pi!r}")
    if triton.knobs.runtime.interpret:  # which has no assembly
        return code.let(f"tl.{name}({angle})")
    assembly = f'"{name}.approx.ftz.f32 $0, $1;", "=f,f"'
    return code.let(f"tl.inline_asm_elementwise({assembly}, [{angle}], dtype=tl.float32, is_pure=True, pack=1)")


def times(expression: str, constant: float) -> str:
    return expression if constant == 1 else f"{expression} * {constant!r}"


def _exp(code: Code, profile: Profile, z: str, dtype: torch.dtype) -> str:
    return code.let(f"tl.exp2({z})")


def _power(code: Code, profile: Profile, z: str, dtype: torch.dtype) -> str:
    power, base = profile.power, code.let(f"{z} + {profile.offset!r}" if profile.offset else z)
    if power % 0.5 or power < -4:  # a large power would magnify the rounding of the base, so that is added back
        if not profile.offset:
            return code.let(f"tl.where({base} == 0, 0.0, tl.exp2(tl.log2({base}) * {power!r}))")
        lost = code.let(f"tl.where({z} < 1, {z} - ({base} - {profile.offset!r}), 0.0) / {base}")
        logarithm = code.let(f"tl.log2({base}) + {lost} * {_LOG2_E!r}")
        return code.let(f"tl.exp2({logarithm} * {power!r})")
    if power < 0:
        return _whole_power(code, _inverse_root(code, base, dtype, has_pole=not profile.offset), int(-2 * power))
    factors = [_whole_power(code, base, int(power))] if power >= 1 else []
    return code.let(" * ".join(factors + [f"tl.sqrt({base})"] * (power % 1 != 0)))


def _matern(code: Code, profile: Profile, z: str, dtype: torch.dtype) -> str:
    coefficients, pole = profile.matern_form()
    u = code.let(f"tl.sqrt(tl.abs({z}))")  # an expanded distance can round below 0
    factors = [code.let(f"tl.exp2({u} * {-_LOG2_E!r})")]
    if len(coefficients) > 1:
        bounded = code.let(f"tl.minimum({u}, {MATERN_CUTOFF!r})")
        polynomial = f"({bounded} + {coefficients[-2]!r})"
        for coefficient in coefficients[-3::-1]:
            polynomial = f"({polynomial} * {bounded} + {coefficient!r})"
        factors.append(polynomial)
    if pole:
        factors.append(_whole_power(code, _inverse_root(code, z, dtype, has_pole=True), pole))
    return code.let(" * ".join(factors))


def _inverse_root(code: Code, base: str, dtype: torch.dtype, has_pole: bool) -> str:
    if dtype is torch.float64:
        root, at_pole = f"1 / tl.sqrt({base})", f"{base} == 0"
    else:  # the hardware takes denormals for 0
        root, at_pole = f"tl.rsqrt({base})", f"{base} < {torch.finfo(dtype).tiny!r}"
    return code.let(f"tl.where({at_pole}, 0.0, {root})" if has_pole else root)


def _whole_power(code: Code, base: str, power: int) -> str:
    if power == 1:
        return base
    if power % 2:
        return code.let(f"{_whole_power(code, base, power - 1)} * {base}")
    half = _whole_power(code, base, power // 2)
    return code.let(f"{half} * {half}")
