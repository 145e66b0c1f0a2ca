"""How functions and modules take the kernels that they are given."""

from typing import TypeVar

from torch import Tensor, nn

from torchkme.kernels._bandwidth import RadialKernel
from torchkme.kernels._base import Kernel, Pool, copied, with_medians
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


def resolved(kernel: Kernel, *samples: Tensor, present: Tensor | None = None) -> Kernel:
    """``kernel.resolve(*samples)`` for one call, so the medians keep their gradients. Without any, no copy."""
    return kernel if kernel.is_resolved else with_medians(kernel, samples, Pool(present))


def with_constant_medians(kernel: Kernel) -> Kernel:
    """Undoes the link from a :func:`resolved` kernel to the samples that gave its medians."""
    medians = [part.base_bandwidth for part in kernel.modules() if isinstance(part, RadialKernel) and part.rule]
    moving = {id(median) for median in medians if median is not None and median.requires_grad}
    if not moving:
        return kernel
    return copied(kernel, lambda buffer: buffer.detach() if id(buffer) in moving else buffer, kernel.parameters())


def frozen(module: _Module) -> _Module:
    """A copy that later training of the original leaves as it is."""
    return copied(module, lambda buffer: buffer.detach().clone()).requires_grad_(False).eval()
