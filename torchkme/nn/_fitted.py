"""The state that an operator layer keeps from ``fit``, or builds afresh from a ``context``."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, Generic, TypeVar, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from torchkme._autograd import under_torch_func
from torchkme._columns import named_copy
from torchkme._inputs import ArrayLike, as_paired, as_tensor, as_weights, beside, check_finite, to_widest
from torchkme._state import Saved, Stateful, check_shapes, reusable
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import as_of_now, check_fitted_kernel, check_frozen, frozen, kernel_to_restore

_Value = TypeVar("_Value")
_COPIED_TOO_EARLY = "A copy that was made before the fit, such as an AveragedModel, needs load_state_dict."


class State(Stateful):
    """What a layer learnt from its data. A subclass annotates its parts, which are all that is saved.

    A part is ``Annotated[Tensor, "n d"]`` with the names of its axes, the same of ``Tensor | None``, or
    ``Annotated[Kernel, "points"]``: a resolved kernel, named as the layer's own is, and the part that it acts on.
    """

    _is_snapshot = True

    def __init__(self, **parts: Tensor | Kernel | None) -> None:
        super().__init__()
        self._cache: dict[str, Any] = {}
        self._differentiable = torch.is_grad_enabled()
        for name, part in parts.items():
            if isinstance(part, Kernel):
                self.add_module(name, part)
            else:
                self.register_buffer(name, part)

    @classmethod
    @cache
    def parts(cls) -> dict[str, tuple[Any, str]]:
        """The type and the annotation of each."""
        hints = get_type_hints(cls, include_extras=True)
        return {name: get_args(hint) for name, hint in hints.items() if get_origin(hint) is Annotated}

    def kernels(self) -> Iterator[tuple[Kernel, Tensor]]:
        """Each with the points that it acts on."""
        for name, (kind, points) in self.parts().items():
            if kind is Kernel:
                yield getattr(self, name), getattr(self, points)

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

    def _check(self) -> None:
        parts = {name: (self._buffers.get(name), axes) for name, (_, axes) in self.parts().items()}
        check_shapes({f"fitted.{name}": (part, axes) for name, (part, axes) in parts.items() if part is not None})
        for kernel, points in self.kernels():
            check_fitted_kernel(kernel, points)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": {}}


class _UnfittedAnchor(Tensor):
    """The anchor of a copy without a fit. ``AveragedModel`` pairs buffers by position, and meets this one first."""

    def detach(self) -> Tensor:
        return self

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        if other.shape != self.shape:
            raise RuntimeError(_COPIED_TOO_EARLY)
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


_State = TypeVar("_State", bound=State)
_Self = TypeVar("_Self", bound="FittedModule[Any]")


class FittedModule(Stateful, Generic[_State]):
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
    takes_text_values = False  # whether the second of those may be text
    has_lazy_results = False  # which read the kernels after the call has returned
    fitted: _State | None
    _anchor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.fitted = None
        self.register_buffer("_anchor", torch.empty(0), persistent=False)  # remembers .to(), and whether there is a fit

    def _parse(self, *data: Any) -> dict[str, Tensor]:
        """The arguments of ``fit``, or a context, as named tensors. By default a sample and its paired values."""
        if len(data) != 2:
            raise ValueError(f"context must be the pair ({', '.join(self.data_names)}), got {len(data)} item(s).")
        values = as_tensor(data[1], self.data_names[1], self.takes_text_values)
        sample, _ = as_paired(data[0], values, self.data_names)
        return dict(zip(self.data_names, (sample, beside(values, sample, self.data_names[::-1])), strict=True))

    def _solve(self, *args: Any, **kwargs: Any) -> _State:
        """The state for what ``_parse`` returned, given by keyword. It must be differentiable and store nothing."""
        raise NotImplementedError

    def _fit(self: _Self, *data: Any, **options: Any) -> _Self:
        """The options go to ``_solve`` too."""
        with self._fitting():
            tensors = self._parse(*data)
            check_finite(**tensors)
            self._store(self._solve(**tensors, **options))
        return self

    def _store(self, state: _State) -> None:
        state = frozen(state)
        for kernel, points in state.kernels():
            check_frozen(kernel, points)
        self._keep(state)

    def _keep(self, state: _State | None) -> None:
        self.fitted, self._gives_float32 = state, False
        self._anchor = torch.empty((0,) if state is None else (0, 0), device=self._anchor.device)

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
            # The caller may reuse its buffers, or step its optimiser, before it reads the result.
            tensors = self._parse(*context)
            state = self._solve(**{name: named_copy(part) for name, part in tensors.items()})
            for name, kernel in list(state.named_children()) if self.has_lazy_results else ():
                state.add_module(name, as_of_now(kernel))  # type: ignore[arg-type]
            return state
        if self.fitted is None:
            raise RuntimeError(
                f"This {type(self).__name__} has no data yet. Call fit first, or pass context=. {_COPIED_TOO_EARLY}"
            )
        if self._anchor.itemsize < 4:
            raise RuntimeError("The fit's buffers were rounded to half precision. Leave FSDP's buffer_dtype unset.")
        return self.fitted

    def _restore(self, saved: Saved) -> None:
        saved, parts = saved.of("fitted"), dict[str, Any]()
        if not saved.has_tensors():
            if saved.manifest is not None:
                self._keep(None)
            return
        device = None if self._anchor.is_cpu or self._anchor.is_meta else self._anchor.device
        for name, (kind, _) in self.state_type.parts().items():
            if kind is Kernel:
                parts[name] = frozen(self._kernel_to_restore(name, saved.of(name)))
            elif isinstance(tensor := saved.get(name), Tensor):
                parts[name] = tensor.detach().to(device, copy=True)
            else:
                parts[name] = torch.empty(0) if kind is Tensor else None  # a missing key is reported later
        self._keep(self.state_type(**parts))

    def _kernel_to_restore(self, name: str, saved: Saved) -> Kernel:
        """One with the structure of the fitted kernel of this name."""
        return kernel_to_restore(getattr(self, name), saved)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.fitted is None:
            self._anchor = self._anchor.as_subclass(_UnfittedAnchor)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_buffers": state["_buffers"] | {"_anchor": self._anchor.as_subclass(Tensor)}}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._follow_cast(fn)
        return self


def as_row_weights(weights: ArrayLike | None, x: Tensor) -> Tensor | None:
    """The weights of a fit's rows, in the widest dtype."""
    if weights is None:
        return None
    weights = to_widest(beside(as_tensor(weights, "weights"), x, ("weights", "x")))
    if not as_weights(weights, x, "weights").or_nan(weights.min().sqrt() + weights.sum()).isfinite():
        raise ValueError(
            f"weights must be finite, not negative and not all zero, got some from {weights.min():g} to "
            f"{weights.max():g}."
        )
    return weights


def ridge_or_rule(value: Any, rules: Sequence[str] = ("auto", "loo")) -> Any:
    """A ridge, or the name of a way to choose it."""
    if isinstance(value, str) and value not in rules:
        raise ValueError(f"ridge must be a single number or one of {tuple(rules)}, got {value!r}.")
    return value if isinstance(value, str) else check_ridge(value)


def check_ridge(value: Any, name: str = "ridge") -> Tensor | float:
    """A number, or a scalar tensor that keeps its place in the graph."""
    if isinstance(value, str) or as_tensor(value, name).numel() != 1:
        raise ValueError(f"{name} must be a single number, got {value!r}.")
    traced = isinstance(value, Tensor) and (under_torch_func() or value.is_meta)
    if not traced and not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}.")
    return value if isinstance(value, Tensor) else float(value)


def as_scalar(value: Tensor | float) -> Tensor:
    """A number stays on the host with all its digits."""
    return (
        value.reshape(()).clone()
        if isinstance(value, Tensor)
        else torch.tensor(value, dtype=torch.float64, device="cpu")
    )
