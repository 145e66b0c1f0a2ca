"""The state that an operator layer keeps from ``fit``, or builds afresh from a ``context``."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar, get_type_hints

import torch
from torch import Tensor, nn

from torchkme._autograd import under_torch_func
from torchkme._inputs import ArrayLike, as_paired, as_tensor, check_finite
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import frozen

_Value = TypeVar("_Value")


@contextmanager
def reusable(differentiable: bool) -> Iterator[None]:
    """For tensors that outlive a call: a later one may train, which those made in inference mode forbid."""
    with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
        yield


class State(nn.Module):
    """What a layer learnt from its data. A subclass annotates its parts, which are all that is saved.

    A part is a ``Tensor``, a ``Tensor | None``, or a resolved ``Kernel`` named as the layer's own is.
    """

    def __init__(self, **parts: Tensor | Kernel | None) -> None:
        super().__init__()
        self._cache: dict[str, Any] = {}
        self._differentiable = torch.is_grad_enabled()
        for name, part in parts.items():
            if isinstance(part, Kernel):
                self.add_module(name, part)
            else:
                self.register_buffer(name, part)

    def cached(self, name: str, build: Callable[[], _Value]) -> _Value:
        """What follows from the parts but is not saved, such as a factorisation. A move or a copy drops it."""
        if name not in self._cache:
            with reusable(self._differentiable):  # not the mode of whoever happens to ask first
                self._cache[name] = build()
        value: _Value = self._cache[name]
        return value

    def train(self, mode: bool = True) -> "State":
        return super().train(False)  # a network in a kernel must go on giving the features that were fitted

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._cache = {}
        return super()._apply(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": {}}


_State = TypeVar("_State", bound=State)
_Self = TypeVar("_Self", bound="FittedModule[Any]")


class FittedModule(nn.Module, Generic[_State]):
    """A layer that learns from data by a solve.

    ``fit`` stores a detached copy of what it learnt, kernels included, so gradients then reach the queries only.
    A call with ``context=`` solves afresh, stores nothing, and is differentiable in everything. The stored state
    follows ``.to()`` and loads into a fresh module; a fit that fails leaves the earlier state in place.

    A subclass sets ``state_type``, defines ``_solve``, and begins each query with ``self._state(context)``.

    Attributes:
        fitted: The stored state, or None.
    """

    state_type: type[_State]
    data_names = ("x", "y")
    fitted: _State | None
    _anchor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.fitted = None
        self.register_buffer("_anchor", torch.empty(0), persistent=False)  # remembers .to() until there is a state

    def _parse(self, *data: Any) -> dict[str, Tensor]:
        """The arguments of ``fit``, or a context, as named tensors. By default a sample and its paired values."""
        if len(data) != 2:
            raise ValueError(f"context must be the pair ({', '.join(self.data_names)}), got {len(data)} item(s).")
        values = as_tensor(data[1])
        return dict(zip(self.data_names, (as_paired(data[0], values, self.data_names)[0], values), strict=True))

    def _solve(self, *args: Any, **kwargs: Any) -> _State:
        """The state for what ``_parse`` returned, given by keyword. It must be differentiable and store nothing."""
        raise NotImplementedError

    def _fit(self: _Self, *data: Any) -> _Self:
        with self._fitting():
            tensors = self._parse(*data)
            check_finite(**tensors)
            self.fitted = frozen(self._solve(**tensors))
        return self

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """No gradients, and networks in the mode in which queries will find them."""
        modes = {module: module.training for module in self.modules()}
        try:
            self.eval()
            with reusable(False):
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def _state(self, context: Sequence[ArrayLike] | None = None) -> _State:
        if context is not None:
            if not isinstance(context, tuple | list):
                raise TypeError(f"context must be a tuple of what fit takes, got {type(context).__name__}.")
            return self._solve(**self._parse(*context))
        if self.fitted is None:
            raise RuntimeError(f"This {type(self).__name__} has no data yet. Call fit first, or pass context=.")
        return self.fitted

    def _fresh_kernel(self, name: str, saved: Mapping[str, Tensor]) -> Kernel:
        """The kernel that the saved parts of a state load into."""
        kernel: Kernel = getattr(self, name)
        return kernel

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # The shapes depend on the data, so the saved tensors have nowhere to land yet.
        start = prefix + "fitted."
        own = {key.removeprefix(start): tensor for key, tensor in state_dict.items() if key.startswith(start)}
        if own:
            parts: dict[str, Any] = {}
            for name, kind in get_type_hints(self.state_type).items():
                saved = own.get(name)
                if kind is Kernel:
                    parts[name] = frozen(self._fresh_kernel(name, own))
                elif saved is not None:
                    parts[name] = torch.empty_like(saved, device=None if self._anchor.is_cpu else self._anchor.device)
                elif kind in (Tensor, Tensor | None):
                    parts[name] = torch.empty(0) if kind is Tensor else None  # torch reports the missing key
            self.fitted = self.state_type(**parts)
        super()._load_from_state_dict(state_dict, prefix, *args)


def check_ridge(value: Any, name: str = "ridge") -> Tensor | float:
    """A number, or a scalar tensor that keeps its place in the graph."""
    if isinstance(value, str) or as_tensor(value).numel() != 1:
        raise ValueError(f"{name} must be a single number, got {value!r}.")
    traced = isinstance(value, Tensor) and under_torch_func()
    if not traced and not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}.")
    return value if isinstance(value, Tensor) else float(value)


def as_scalar(value: Tensor | float) -> Tensor:
    """A number stays on the host with all its digits."""
    return value.reshape(()) if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu")
