"""The base of every module that has state."""

import json
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchkme._state import manifest
from torchkme._state.casts import without_rounding
from torchkme._state.manifest import FORMAT, FORMAT_KEY, MANIFEST_KEY, DamagedState, Saved

# For each module that an outer one has checked, the list of errors of that call of load_state_dict.
_checked_in: "WeakKeyDictionary[nn.Module, list[str]]" = WeakKeyDictionary()


@contextmanager
def reusable(differentiable: bool) -> Iterator[None]:
    """For tensors that outlive a call: a later one may train, which those made in inference mode forbid."""
    with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
        yield


class Stateful(nn.Module):
    """A module whose ``state_dict`` says what made it, loads whole or not at all, and is never rounded by a cast.

    A subclass says in ``_settings`` what must agree between the saved module and the receiving one, makes room for
    saved tensors in ``_restore``, and says in ``_check`` whether they fit together.
    """

    _is_snapshot: ClassVar[bool] = False  # all in it was fitted together, networks included, and nothing learns
    _fitted_together: ClassVar[tuple[str, ...]] = ()  # or only these of its buffers
    _gives_float32 = False  # it was cast to float32 or less, but has kept float64 state
    _format, _manifest = FORMAT, None  # checkpoint tools look each key up as an attribute

    def _settings(self) -> dict[str, Any]:
        """As JSON can hold them."""
        return {}

    def _restore(self, saved: Saved) -> None:
        """Takes what the data decided: children, tensors and settings. It replaces them, so that it can be undone."""

    def _check(self) -> None:
        """Raises ``ValueError`` if the restored parts do not fit together."""

    def reset_parameters(self) -> None:
        """What FSDP calls on a model that was built on the meta device. Settings need nothing."""

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        if destination is None:
            destination = OrderedDict()
            destination._metadata = OrderedDict()
        outer = [prefix[: end + 1] for end, character in enumerate(prefix[:-1]) if character == "."]
        if prefix and any(path + FORMAT_KEY in destination for path in ["", *outer]):
            return super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        earlier = list(destination.values())
        destination[prefix + FORMAT_KEY] = None  # which tells the modules inside that they are not outermost
        super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        tensors = {key.removeprefix(prefix): value for key, value in destination.items() if key.startswith(prefix)}
        tensors = {key: value for key, value in tensors.items() if isinstance(value, Tensor) and not is_lazy(value)}
        if not keep_vars:
            destination.update({prefix + key: tensor for key, tensor in _unshared(tensors, earlier).items()})
        modules = dict(_stateful(self))
        snapshots = tuple([path for path, module in modules.items() if module._is_snapshot])
        snapshots += tuple([path + name for path, module in modules.items() for name in module._fitted_together])
        settings = {path: found for path, module in modules.items() if (found := module._settings())}
        device = "meta" if any(tensor.is_meta for tensor in tensors.values()) else "cpu"
        written = manifest.write_manifest(settings, tensors, [key for key in tensors if key.startswith(snapshots)])
        destination[prefix + FORMAT_KEY] = torch.tensor(FORMAT, device=device)
        destination[prefix + MANIFEST_KEY] = written.to(device)
        return destination

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The outermost module checks everything and makes room. Torch then copies the values, which cannot fail."""
        entries = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        errors = rest[-1]
        if entries and (FORMAT_KEY in entries or MANIFEST_KEY in entries or _checked_in.get(self) is not errors):
            try:
                with _undone_on_error(self), reusable(False):
                    saved = manifest.read(entries)
                    self._make_room(saved)
            except ValueError as error:
                where = f" at {prefix[:-1]!r}" if prefix else ""
                raise RuntimeError(
                    f"The {type(self).__name__}{where} is unchanged, as its state cannot be loaded: {error}"
                ) from error
            for key in entries:
                del state_dict[prefix + key]
            state_dict.update({prefix + key: value for key, value in saved.tensors.items()})
            _checked_in.update({module: errors for _, module in _stateful(self)})
        self._load_checked(state_dict, prefix, *rest)

    def _load_checked(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _make_room(self, saved: Saved) -> None:
        for path, module in _stateful(self):  # which reads a module's children after it has been restored
            part = saved._replace(path=path)
            module._restore(part)
            if saved.manifest is not None and json.loads(json.dumps(module._settings())) != part.settings:
                raise DamagedState(
                    f"it was saved with {part.settings or 'another module'}, where {path[:-1] or 'this module'} has "
                    f"{module._settings()}. Build the module with the kernel that the saved one had."
                )
        own = super().state_dict(destination={FORMAT_KEY: None}, keep_vars=True)
        del own[FORMAT_KEY]
        manifest.check_keys(saved.tensors, own)
        for key, tensor in own.items():
            if isinstance(tensor, Tensor) and not is_lazy(tensor):
                manifest.check_shape(key, saved.tensors[key], tensor.shape)
        for _, module in _stateful(self):
            module._check()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        careful = partial(without_rounding, fn)
        for child in self.children() if recurse else ():
            child._apply(careful if self._is_snapshot else fn)  # a network that still learns is the user's to cast
        return super()._apply(careful, recurse=False)

    def _follow_cast(self, fn: Callable[[Tensor], Tensor]) -> None:
        """For ``_apply`` in layers: their results follow a narrowing cast, although float64 state does not."""
        narrow, wide = [fn(torch.empty(0, dtype=dtype, device="cpu")).dtype for dtype in (torch.float32, torch.float64)]
        if narrow is wide:
            self._gives_float32 = wide is not torch.float64
        has_wide_points = any(buffer.dtype is torch.float64 and buffer.ndim > 1 for buffer in self.buffers())
        if self._gives_float32 and has_wide_points and _narrow_result not in self._forward_hooks.values():
            self.register_forward_hook(_narrow_result)


def _narrow_result(module: Stateful, arguments: tuple[Any, ...], result: Any) -> Any:
    is_wide = [getattr(value, "dtype", None) is torch.float64 for value in (result, *arguments)]
    return result.float() if module._gives_float32 and is_wide[0] and not any(is_wide[1:]) else result


def _stateful(root: nn.Module) -> Iterator[tuple[str, Stateful]]:
    """The library's modules, outermost first, each with the start of its keys."""
    for name, module in root.named_modules(remove_duplicate=False):
        if isinstance(module, Stateful):
            yield name and name + ".", module


def _unshared(tensors: dict[str, Tensor], earlier: list[Any]) -> dict[str, Tensor]:
    """Copies of those tensors that are strided, or share their memory with another or with a larger one."""

    def is_ordinary(value: Any) -> bool:
        return type(value) is Tensor and value.layout is torch.strided and not value.is_meta

    seen, copies = {value.untyped_storage().data_ptr() for value in earlier if is_ordinary(value)}, {}
    for key, tensor in tensors.items():
        if is_ordinary(tensor):
            storage = tensor.untyped_storage()
            if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes or not tensor.is_contiguous():
                copies[key] = tensor.clone(memory_format=torch.contiguous_format)
            seen.add(storage.data_ptr())
    return copies


@contextmanager
def _undone_on_error(root: nn.Module) -> Iterator[None]:
    before = [
        (
            module,
            {name: value.copy() if isinstance(value, dict | set) else value for name, value in vars(module).items()},
        )
        for _, module in _stateful(root)
    ]
    try:
        yield
    except BaseException:
        for module, attributes in before:
            # Handles of hooks refer to the very tables, so those stay.
            hooks = {name: table for name, table in vars(module).items() if "hooks" in name}
            module.__dict__ = attributes | hooks
        raise
