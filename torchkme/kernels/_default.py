"""What ``kernel=None`` means."""

from torchkme.kernels._base import Kernel
from torchkme.kernels._radial import Gaussian

_SHARED = Gaussian("median")


def kernel_or_default(kernel: Kernel | None, name: str = "kernel", own: bool = False) -> Kernel:
    """``Gaussian("median")`` for None. A module that keeps the kernel asks for its ``own`` instance."""
    if kernel is None:
        return Gaussian("median") if own else _SHARED
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{name} must be a kernel such as torchkme.kernels.Gaussian(1.0), got {kernel!r}.")
    return kernel
