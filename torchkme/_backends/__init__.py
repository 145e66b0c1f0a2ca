"""Backends reduce terms: plain tensors in, plain tensors out. This module chooses one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

import torch

from torchkme._backends.fallback import FallbackBackend, warn_of_tiles
from torchkme._backends.mixed import MixedBackend
from torchkme._backends.moments import MomentBackend
from torchkme._backends.terms import Plan
from torchkme._backends.tiled import TiledBackend
from torchkme._backends.widening import WideningBackend

# Each module has a `load(device)` that returns its backend, or raises with the reason why it cannot.
_OPTIONAL = ("cpu", "triton", "keops")
_COMPILING = ("triton", "keops")  # these can still fail once loaded
_AUTOMATIC = {"auto": {"cpu": "cpu", "cuda": "triton"}, "auto-formula": {"cuda": "keops"}}


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


choice = _Choice()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the enclosed reductions of this thread, and their backward passes, on one backend.

    Args:
        name: ``"auto"`` (the default: the fastest for the device and the kernel), ``"cpu"``,
            ``"triton"``, ``"keops"`` or ``"torch"``. Where the fastest is broken, ``"auto"`` warns once and takes
            ``"torch"``.

    Raises:
        ValueError: For an unknown name.
        RuntimeError: From a reduction, if the backend that was asked for by name cannot run it.
    """
    names = ("auto", "torch", *_OPTIONAL)
    if name not in names:
        raise ValueError(f"name must be one of {', '.join(names)}; got {name!r}.")
    previous, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = previous


def backend_for(plan: Plan, name: str, device: torch.device) -> TiledBackend:
    if plan.shift_slots:
        return backend_for_shifts(name, device)
    if plan.has_formula and name == "auto" and device.type in _AUTOMATIC["auto-formula"]:
        sweeps: TiledBackend = MixedBackend(
            lambda part: get_backend("auto-formula" if part.has_formula else "auto", device)
        )
    else:
        sweeps = get_backend(name, device)
    return MomentBackend(sweeps) if plan.has_linear_terms else sweeps


def backend_for_shifts(name: str, device: torch.device) -> TiledBackend:
    """For terms with shifts, and for a softmax."""
    sweeps = get_backend("torch" if name == "keops" else name, device)
    return WideningBackend(sweeps) if device.type == "cpu" else sweeps


@cache
def get_backend(name: str, device: torch.device) -> TiledBackend:
    if name == "torch":
        return TiledBackend()
    if name in _AUTOMATIC:
        fastest = _AUTOMATIC[name].get(device.type, "torch")
        try:
            fast = get_backend(fastest, device)
        except RuntimeError as error:
            warn_of_tiles(error)
            return TiledBackend()
        return FallbackBackend(fast) if fastest in _COMPILING else fast
    try:
        backend: TiledBackend = import_module(f"{__name__}.{name}").load(device)
    except Exception as error:  # a broken installation can raise anything
        raise RuntimeError(f"The {name!r} backend is unavailable on {device}: {error}.") from error
    return backend
