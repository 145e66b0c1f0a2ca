"""What ``.to()``, ``.half()`` and their kin may do to state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from torchkme._inputs import widest_dtype


def without_rounding(change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """The tensor on the device that ``change`` asks for, and in its dtype unless that would round it.

    The values are always the tensor's own, so ``to_empty`` erases no setting.
    """
    changed = change(tensor)
    if changed is tensor or tensor.is_meta:
        return changed
    dtype = changed.dtype
    if dtype.itemsize < tensor.itemsize and not (dtype is torch.float32 and _fits_float32(tensor)):
        # Apple's GPUs have no float64 to keep.
        dtype = min(tensor.dtype, widest_dtype(changed.device), key=lambda option: option.itemsize)
    return tensor.to(changed.device, dtype)


def _fits_float32(tensor: Tensor) -> bool:
    """As after ``.double()``, which ``.float()`` should undo."""
    return torch.equal(tensor.float().to(tensor.dtype), tensor)


@contextmanager
def off_meta() -> Iterator[None]:
    """For constructors: under ``torch.device("meta")``, what they compute from their arguments stays on the CPU."""
    with torch.device("cpu") if torch.get_default_device().type == "meta" else nullcontext():
        yield
