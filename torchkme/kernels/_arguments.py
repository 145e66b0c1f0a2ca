"""How functions and modules take the kernels that they are given."""

from typing import TypeVar

from torch import Tensor, nn

from torchkme.kernels._base import Kernel, copied
from torchkme.kernels._radial import Gaussian

_Module = TypeVar("_Module", bound=nn.Module)
_SHARED = Gaussian("median")


def kernel_or_default(kernel: Kernel | None, name: str = "kernel", own: bool = False) -> Kernel:
    """``Gaussian("median")`` for None. A module that keeps the kernel asks for its ``own`` instance."""
    if kernel is None:
        return Gaussian("median") if own else _SHARED
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{name} must be a kernel such as torchkme.kernels.Gaussian(1.0), got {kernel!r}.")
    return kernel


def check_resolved(kernel: Kernel, name: str = "kernel") -> Kernel:
    if not kernel_or_default(kernel, name).is_resolved:
        raise ValueError(
            f"{name} needs a fixed bandwidth, as a median would change from chunk to chunk; got {kernel}. "
            f"Use {name}.resolve(sample), or give it a number."
        )
    return kernel


def solvable(kernel: Kernel | None, name: str = "kernel") -> Kernel:
    """The layer's own kernel, which a solve will need to be positive definite."""
    kernel = kernel_or_default(kernel, name, own=True)
    if not kernel.is_positive_definite:
        raise ValueError(f"{name} must be positive definite for a solve, as Gaussian() is; got {kernel}.")
    return kernel


def resolved(kernel: Kernel, *samples: Tensor) -> Kernel:
    """``kernel.resolve(*samples)``, without a copy where there is no median."""
    return kernel if kernel.is_resolved else kernel.resolve(*samples)


def frozen(module: _Module) -> _Module:
    """A copy that later training of the original leaves as it is."""
    return copied(module, lambda buffer: buffer.detach().clone()).requires_grad_(False).eval()
