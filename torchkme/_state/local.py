"""State that belongs to one process."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkme._inputs import widest_dtype
from torchkme._state.manifest import Saved
from torchkme._state.module import Stateful


class LocalState(Stateful):
    """A module whose ``state`` tensors are saved, loaded and moved like buffers, without being buffers.

    DistributedDataParallel would overwrite buffers with those of rank 0. The tensors keep their dtypes, and are
    replaced and never changed in place, so a ``state_dict`` is a snapshot.
    """

    _is_snapshot = True

    def __init__(self, **state: Tensor) -> None:
        super().__init__()
        self.state = state

    def __getattr__(self, name: str) -> Any:
        state = vars(self).get("state", {})
        return state[name] if name in state else super().__getattr__(name)

    @property
    def device(self) -> torch.device:
        return next(iter(self.state.values())).device

    def _follow(self, device: torch.device) -> None:
        """Moves from the CPU to the data's GPU, if that has float64."""
        if self.device.type == "cpu" != device.type and widest_dtype(device) == torch.float64:
            self.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def moved(tensor: Tensor) -> Tensor:
            return fn(tensor) if tensor.is_meta else tensor.to(fn(tensor.new_empty(0)).device)

        self.state = {name: moved(tensor) for name, tensor in self.state.items()}
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._saved_state().items()})

    def _saved_state(self) -> dict[str, Tensor]:
        return self.state

    def _restore(self, saved: Saved) -> None:
        device = "cpu" if self.state and self.device.type == "meta" else self.device
        found = {name: tensor for name in self.state if isinstance(tensor := saved.get(name), Tensor)}
        self.state = self.state | {name: tensor.to(device, copy=True) for name, tensor in found.items()}

    def _load_checked(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        missing = rest[2]
        missing += [prefix + name for name in self._saved_state() if state_dict.pop(prefix + name, None) is None]
        super()._load_checked(state_dict, prefix, *rest)
