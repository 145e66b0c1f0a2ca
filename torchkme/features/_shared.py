"""Checks and conversions that feature maps, streams and tests share."""

import copy
from numbers import Integral
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from torchkme.kernels import Kernel

_Module = TypeVar("_Module", bound=nn.Module)


def check_count(value: int, name: str, least: int = 1) -> int:
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def check_resolved(kernel: Kernel, name: str = "kernel") -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{name} must be a kernel such as torchkme.kernels.Gaussian(1.0), got {kernel!r}.")
    if not kernel.is_resolved:
        raise ValueError(
            f"{name} needs a fixed bandwidth, as a median would change from chunk to chunk; got {kernel}. "
            f"Use {name}.resolve(sample), or give it a number."
        )
    return kernel


def frozen(module: _Module) -> _Module:
    """A copy that later training of the original leaves as it is."""
    derived = {id(buffer): buffer.detach().clone() for buffer in module.buffers()}  # deepcopy refuses non-leaves
    return copy.deepcopy(module, derived).requires_grad_(False).eval()


def numpy_generator(generator: torch.Generator | None) -> np.random.Generator:
    """NumPy's samplers, seeded by one draw. Torch has no public gamma sampler that takes a generator."""
    device = torch.device("cpu") if generator is None else generator.device
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=device)))
