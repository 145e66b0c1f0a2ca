"""Launch tables under which small problems reach every regime, and a quicker interpreter."""

from dataclasses import replace
from functools import cache

import torch
import triton
from triton.runtime import interpreter

from torchkme._backends import get_backend
from torchkme._backends.triton import packing
from torchkme._backends.triton.shapes import Shape

# The interpreter's time goes by tiles, not by pairs, so the shared suites give it large ones.
_LARGE_TILES = {
    "narrow": Shape(512, 256, 4, step=128),
    "block": Shape(64, 64, 4, features=64),
    "resident 256": Shape(128, 128, 32),
    "streamed": Shape(128, 128, 32, features=128, group=256),
    "double": Shape(128, 128, 32, features=128, group=256),
}


def backend_on(device):
    return get_backend("triton", torch.empty(0, device=device).device)


@cache
def for_small_problems(device):
    """Tensor cores take all that they can."""
    hardware = backend_on(device).hardware
    if device.type == "cpu":
        hardware = replace(hardware, table=_LARGE_TILES, programs=1)
    return replace(hardware, least_tensor_work=0, few_rows=32)


def use(monkeypatch, device, hardware):
    monkeypatch.setattr(backend_on(device), "hardware", hardware)
    if hardware.table is _LARGE_TILES:
        monkeypatch.setattr(packing, "_ROWS", 128)
        monkeypatch.setattr(packing, "_FEATURES", 128)


def _speed_up_the_interpreter():
    """It computes overflow checks that it then ignores, and patches the language anew for each nested call."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    first_call, called = interpreter.InterpretedFunction.__call__, set()

    def call(function, *arguments, **options):
        if function.fn in called:
            return function.rewrite()(*arguments, **options)
        called.add(function.fn)
        return first_call(function, *arguments, **options)

    interpreter.InterpretedFunction.__call__ = call


if triton.knobs.runtime.interpret:
    _speed_up_the_interpreter()
