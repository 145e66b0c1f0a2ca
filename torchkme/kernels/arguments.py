"""How functions and modules take the kernels that they are given."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from torchkme._columns import Columns, columns_of, places_of
from torchkme._inputs import to_widest
from torchkme._state import DamagedState, Saved, check_shapes, reusable
from torchkme.kernels._bandwidth import Bandwidth, RadialKernel
from torchkme.kernels._base import Kernel, Pool, copied, with_medians
from torchkme.kernels._radial import Gaussian

_Module = TypeVar("_Module", bound=nn.Module)


def default_kernel(bandwidth: Bandwidth = "median", scales: Sequence[float] = (1.0,)) -> Gaussian:
    """A kernel that the user did not choose. It yields to ``Delta()`` on text, and to the scales of a saved state."""
    kernel = Gaussian(bandwidth, scales=scales)
    kernel.is_default = True
    return kernel


_SHARED = default_kernel()


def kernel_or_default(kernel: Kernel | None, name: str = "kernel", own: bool = False) -> Kernel:
    """``Gaussian("median")`` for None. A module that keeps the kernel asks for its ``own`` instance."""
    if kernel is None:
        return default_kernel() if own else _SHARED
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


def check_order(kernel: Kernel, columns: Columns) -> Kernel:
    """For callers that cannot reorder a frame, as something else depends on its order."""
    if places_of(columns, kernel.columns, "The sample", "the frame that the kernel was resolved on") is not None:
        raise ValueError(f"The kernel reads the columns {kernel.columns}, got {columns}. Select them in that order.")
    return kernel


def resolved(kernel: Kernel, *samples: Tensor, present: Tensor | None = None) -> Kernel:
    """``kernel.resolve(*samples)`` for one call, so the medians keep their gradients. With nothing new, no copy."""
    check_order(kernel, columns := columns_of(samples[0]))
    is_ready = kernel.is_resolved and columns in (None, kernel.columns)
    return kernel if is_ready else with_medians(kernel, samples, Pool(present))


def with_constant_medians(kernel: Kernel) -> Kernel:
    """Undoes the link from a :func:`resolved` kernel to the samples that gave its medians."""
    medians = [part.base_bandwidth for part in kernel.modules() if isinstance(part, RadialKernel) and part.rule]
    moving = {id(median) for median in medians if median is not None and median.requires_grad}
    if not moving:
        return kernel
    return copied(kernel, lambda buffer: buffer.detach() if id(buffer) in moving else buffer, lambda shared: shared)


def as_of_now(kernel: Kernel) -> Kernel:
    """For a result that is read later: the kernel with its present values, through which gradients still flow."""
    learns = any(True for _ in kernel.parameters()) or any(b.requires_grad and b.is_leaf for b in kernel.buffers())
    return copied(kernel, torch.clone, torch.clone) if learns else kernel


def with_wide_settings(kernel: Kernel) -> Kernel:
    """A copy in which float64 stands for each tensor, so that gradients are summed there before they are rounded."""

    def wide(tensor: Tensor) -> Tensor:
        return to_widest(tensor) if tensor.is_floating_point() else tensor

    return copied(kernel, wide, wide)


def frozen(module: _Module) -> _Module:
    """A copy that later training leaves as it is. Its parameters become buffers, so no optimiser is given them."""

    def constant(tensor: Tensor) -> Tensor:
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # FSDP shards parameters
        return whole.detach().clone(memory_format=torch.contiguous_format)

    result = copied(module, constant, constant)
    for part in result.modules():
        part._buffers.update(part._parameters)
        part._parameters.clear()
    return result.eval()


def check_frozen(kernel: Kernel, sample: Tensor) -> Kernel:
    """Refuses a :func:`frozen` kernel that still reaches learnable tensors, through a function's closure."""
    if any(hasattr(part, "encoder") for part in kernel.modules()):
        with reusable(True):
            if any(operand.requires_grad for operand in kernel(sample[:2].detach().clone()).operands()):
                raise ValueError(
                    "The kernel's encoder is a function that uses a learnable network, so it cannot be frozen, and "
                    "further training would spoil the result. Pass the network itself to Deep, or call "
                    "requires_grad_(False) on it."
                )
    return kernel


def kernel_to_restore(kernel: Kernel, saved: Saved) -> Kernel:
    """The one that a fitted kernel's state loads into: a default was replaced if the data were text."""
    return kernel.for_text() if saved.settings.get("kernel") == "Delta" else kernel


def check_fitted_kernel(kernel: Kernel, points: Tensor) -> None:
    """For a restored state: the kernel has its bandwidths, and as many as the points have columns."""
    if not kernel.is_resolved:
        raise DamagedState("Missing key(s): the bandwidth of its fitted kernel.")
    bandwidth = kernel.base_bandwidth if isinstance(kernel, RadialKernel) else None
    if bandwidth is not None and bandwidth.ndim and kernel.rule == "median_per_feature":
        check_shapes({"base_bandwidth": (bandwidth, "d")}, d=points.shape[1])
