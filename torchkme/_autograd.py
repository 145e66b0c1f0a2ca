"""What every ``autograd.Function`` of the library shares, and the only place that touches torch's internals."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


class Function(torch.autograd.Function):
    @classmethod
    def call(cls, *args: Any) -> Any:
        """``apply`` without its binding of default arguments, which costs as much as a small MMD."""
        if torch._C._are_functorch_transforms_active():
            return cls.apply(*args)
        return cls.call_plain(*unwrap_dead_wrappers(args))

    @classmethod
    def call_plain(cls, *args: Any) -> Any:
        """For plain tensors, outside every transform."""
        return super(torch.autograd.Function, cls).apply(*args)  # type: ignore[misc]

    @classmethod
    def on(cls, tensors: Sequence[Tensor], *settings: Any) -> Any:
        """``call(*settings, *tensors)``, with no node in the graph where no derivative can follow."""
        return (cls.call if tracked(tensors) or is_transformed() else cls.forward)(*settings, *tensors)

    @staticmethod
    def save(ctx: Any, tensors: Sequence[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)


def is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether the dispatcher would have nothing to do: ordinary memory, and no tracer or mode looking on."""
    if torch._C._is_tracing():
        raise RuntimeError("torch.jit.trace cannot see torchkme's kernels. Use torch.compile or torch.export.")
    for tensor in tensors:
        if torch._C._dispatch_isTensorSubclassLike(tensor) or tensor._is_zerotensor() or tensor.is_neg():
            return False
    return True


def under_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_transformed() -> bool:
    """Whether ``torch.compile``, ``torch.func`` or forward mode is at work."""
    return (
        torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    )


def differentiating() -> bool:
    """Whether derivatives may be asked for. Forward mode goes on under ``no_grad``."""
    return torch.is_grad_enabled() or forward_ad._current_level >= 0


def carries_gradient(tensor: Tensor) -> bool:
    """Whether autograd, forward mode or any enclosing level of ``torch.func`` differentiates along the tensor."""
    if torch.compiler.is_dynamo_compiling():  # which cannot trace the rest
        return tensor.requires_grad
    if not under_torch_func():
        return _is_followed(tensor)
    transform = retrieve_current_functorch_interpreter()
    if _functorch.maybe_get_level(tensor) == transform.level():
        if not _functorch.is_batchedtensor(tensor) and _is_followed(tensor):
            return True
        tensor = _functorch.get_unwrapped(tensor)
    with transform.lower():
        return carries_gradient(tensor)


def _is_followed(tensor: Tensor) -> bool:
    return tensor.requires_grad or forward_ad.unpack_dual(tensor).tangent is not None


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's value: that waits for no device, and no transform is at work."""
    return tensor.is_cpu and not is_transformed() and not torch._C._dispatch_isTensorSubclassLike(tensor)


def is_recomputing() -> bool:
    """Whether this forward call comes from inside a backward pass, as under activation checkpointing."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def constant_when_compiled(function: _Callable) -> _Callable:
    """``torch.compiler.assume_constant_result``, without its import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def without_autocast(function: _Callable) -> _Callable:
    """For code beneath an operator, on any device."""

    @wraps(function)
    def call(*args: Any) -> Any:
        with torch._C._DisableAutocast():
            return function(*args)

    return cast(_Callable, call)


def tracked(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of the tensors whose gradients autograd may ask for."""
    return [index for index, tensor in enumerate(tensors) if tensor.requires_grad] if torch.is_grad_enabled() else []


class Operator(NamedTuple):
    """A ``torch.library`` operator and the function behind it."""

    registered: torch._ops.OpOverload
    implementation: Callable[..., Any]

    def run(self, tensors: Sequence[Tensor], *args: Any) -> Any:
        """Without autograd; and without the dispatcher, a sixth of a small loss, if the args' tensors allow."""
        if is_plain(tensors):
            return self.implementation(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return self.registered(*args)


@contextmanager
def saved_primals(ctx: Any) -> Iterator[list[Tensor]]:
    """The saved tensors, for a ``jvp`` rule that outer forward-mode levels can differentiate.

    Torch turns forward mode off inside the rule, which would make ``jacfwd(jacfwd(f))`` silently zero.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]


def by_problem(gradient: Tensor, upstream: Tensor) -> Tensor:
    """Each problem's gradient times its own upstream number."""
    return gradient * (upstream[(..., *[None] * (gradient.ndim - upstream.ndim))] if upstream.ndim else upstream)


def batch_first(info: Any, axes: Sequence[int | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    """For a ``vmap`` rule: every tensor with the mapped axis in front, expanded where it had none."""
    return [
        tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(tensors, axes, strict=True)
    ]
