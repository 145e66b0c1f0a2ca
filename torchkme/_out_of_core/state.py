"""Module state that belongs to one process and must keep its digits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchkme._inputs import widest_dtype


class Stateful(nn.Module):
    """A module whose ``state`` tensors are saved, loaded and moved like buffers, without being buffers.

    DistributedDataParallel overwrites buffers with those of rank 0, and ``model.half()`` rounds them. The tensors
    are replaced and never changed in place, so a ``state_dict`` is a snapshot.
    """

    def __init__(self, **state: Tensor) -> None:
        super().__init__()
        self.state = state

    @property
    def device(self) -> torch.device:
        return next(iter(self.state.values())).device

    def _follow(self, device: torch.device) -> None:
        """Moves from the CPU to the data's GPU, if that has float64."""
        if self.device.type == "cpu" != device.type and widest_dtype(device) == torch.float64:
            self.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def without_rounding(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.itemsize >= tensor.itemsize else tensor.to(changed.device)

        self.state = {name: without_rounding(tensor) for name, tensor in self.state.items()}
        return super()._apply(without_rounding, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self.state.items()})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        for name in self.state:
            if prefix + name in state_dict:
                self.state[name] = state_dict.pop(prefix + name).to(self.device, copy=True)
            else:
                missing.append(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
