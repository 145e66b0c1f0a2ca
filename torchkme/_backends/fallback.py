"""What ``"auto"`` does when a backend that compiles its kernels as it goes fails to."""

import inspect
import warnings
from functools import partial
from typing import Any

import torch

from torchkme._backends.terms import Plan
from torchkme._backends.tiled import TiledBackend


class CompilationFailed(RuntimeError):
    """A kernel could not be compiled or loaded. The operands are untouched, so another backend can take the call."""


def warn_of_tiles(cause: Exception) -> None:
    warnings.warn(f"{cause} Using the slower tiled backend.", RuntimeWarning, stacklevel=2)


class FallbackBackend(TiledBackend):
    """Runs each method on ``fast``, and on tiles for the kinds of call that have failed to compile. It warns once."""

    def __init__(self, fast: TiledBackend) -> None:
        self._fast, self._tiles = fast, TiledBackend()
        self._failed: set[tuple[Any, ...]] = set()
        for method, _ in inspect.getmembers(TiledBackend, inspect.isfunction):
            if not method.startswith("_"):
                setattr(self, method, partial(self._call, method))

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        # A failed compilation takes seconds, so it is not tried again at each step.
        if not self._failed or _kind(method, arguments) not in self._failed:
            try:
                return getattr(self._fast, method)(*arguments, **options)
            except CompilationFailed as error:
                if not self._failed:
                    warn_of_tiles(error)
                self._failed.add(_kind(method, arguments))
        return getattr(self._tiles, method)(*arguments, **options)


def _kind(method: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return method, *[argument for argument in arguments if isinstance(argument, Plan | torch.dtype)]
