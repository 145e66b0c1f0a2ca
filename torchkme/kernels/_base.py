"""What all kernels share, and their algebra."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from torchkme._autograd import under_torch_func
from torchkme._inputs import ArrayLike, as_comparable, as_floating, as_sample, as_tensor, on_device
from torchkme.gram import LazyGram, Terms, multiplied, scaled

Blocks: TypeAlias = Callable[[int, int], Terms]
_TABLES = (OrderedDict, dict, set)
_Module = TypeVar("_Module", bound=nn.Module)
_Self = TypeVar("_Self", bound="Kernel")


class Kernel(nn.Module):
    """A kernel. Calling it gives a :class:`~torchkme.LazyGram`; ``k1 + k2``, ``k1 * k2`` and ``0.5 * k`` are kernels.

    Attributes:
        is_characteristic: Whether different distributions always have different embeddings.
        is_bounded: Whether ``k(x, x)`` is bounded, so that every distribution has an embedding.
        is_positive_definite: Whether Gram matrices are positive semi-definite, as solves need.
        is_conditionally_positive: Whether they are so on weights that sum to zero, as MMD and HSIC need.
    """

    is_characteristic = False
    is_bounded = False
    is_positive_definite = True
    is_conditionally_positive = True

    def blocks(self, *samples: Tensor) -> Blocks:
        """The one method a kernel defines: ``blocks(*samples)(i, j)`` is the terms of ``k(samples[i], samples[j])``.

        The samples are (n, d) tensors of one dtype and device. A median is taken on all of them, pooled.
        """
        raise NotImplementedError

    @property
    def is_resolved(self) -> bool:
        """False while a bandwidth is still ``"median"``, which only data can turn into a number."""
        return all(part.is_resolved for part in self._parts())

    @property
    def required_moment(self) -> float:
        """A distribution has an embedding if its moments up to this order are finite; infinity if none is known to do.

        Covariance operators need twice the order.
        """
        return 0 if self.is_bounded else math.inf

    def forward(self, x: ArrayLike, y: ArrayLike | None = None) -> LazyGram:
        """``k(x, y)`` of shape (n, m), or the symmetric ``k(x)``, which takes a median on x."""
        if y is None or (y is x and self.is_resolved):
            return LazyGram(self.blocks(as_sample(x, "x"))(0, 0), self.is_positive_definite)
        if not self.is_resolved:
            raise ValueError(
                "k(x, y) needs a fixed bandwidth, or each block of a matrix would get its own median. "
                "Use k.resolve(x, y)(x, y), or give the kernel a number."
            )
        return LazyGram(self.blocks(*as_comparable(x, y))(0, 1), self.is_positive_definite)

    def resolve(self: _Self, *samples: ArrayLike) -> _Self:
        """A copy whose medians are fixed on the pooled samples. It shares this kernel's learnable parameters."""
        if not samples:
            raise ValueError("resolve needs at least one sample to take the median on.")
        pooled = [as_sample(sample, f"samples[{i}]") for i, sample in enumerate(samples)]
        for i in (*range(1, len(pooled)), *range(1, len(pooled))):  # twice, so that all reach one dtype
            pooled[0], pooled[i] = as_comparable(pooled[0], pooled[i], ("samples[0]", f"samples[{i}]"))
        resolved = copied(self, lambda buffer: buffer if buffer.requires_grad else buffer.clone(), self.parameters())
        resolved._fix_medians(*pooled)
        return resolved

    def _fix_medians(self, *samples: Tensor) -> None:
        for part in self._parts():
            part._fix_medians(*samples)

    def _parts(self) -> list["Kernel"]:
        return [child for child in self.children() if isinstance(child, Kernel)]

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, other: int) -> "Kernel":
        return self if other == 0 else NotImplemented  # lets sum() start

    def __mul__(self, other: "Kernel | Tensor | float") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Multiple(self, other)

    __rmul__ = __mul__


def copied(module: _Module, copy_buffer: Callable[[Tensor], Tensor], shared: Iterable[Tensor] = ()) -> _Module:
    """A deep copy. Buffers need their own rule, as ``deepcopy`` refuses those that are part of a graph."""
    copies: dict[int, object] = {id(tensor): tensor for tensor in shared}
    for part in module.modules():
        copies |= {id(buffer): copy_buffer(buffer) for buffer in part._buffers.values() if buffer is not None}
        # Torch's dozen empty hook tables are most of the time that deepcopy takes.
        copies |= {id(table): type(table)() for table in vars(part).values() if type(table) in _TABLES and not table}
    result = copy.deepcopy(module, copies)
    # A kernel that is used twice may meet other points in each place, so each place needs its own median.
    for pair in [part for part in result.modules() if isinstance(part, _Pair)]:
        if _unresolved(pair.left) & _unresolved(pair.right):
            pair.right = copied(pair.right, lambda buffer: buffer, pair.right.parameters())
    return result


def _unresolved(kernel: Kernel) -> set[Kernel]:
    return {part for part in kernel.modules() if isinstance(part, Kernel) and not part.is_resolved}


def register_positive(module: nn.Module, attribute: str, value: ArrayLike | float, name: str) -> None:
    """Stores a positive setting. A tensor keeps its place in the graph; numbers keep all their digits."""
    if isinstance(value, int | float):  # which torch.compile may have made a symbol
        value = torch.ones((), dtype=torch.float64) * value
    elif not isinstance(value, Tensor):
        value = as_tensor(np.asarray(value, dtype=np.float64))
    traced = torch.compiler.is_compiling() or under_torch_func()
    if not traced and not (value.isfinite() & (value > 0)).all():
        raise ValueError(f"{name} must be positive and finite, got {value.tolist()}.")
    if isinstance(value, nn.Parameter):
        module.register_parameter(attribute, value)
    else:
        module.register_buffer(attribute, as_floating(value) if value.requires_grad else as_floating(value).clone())


class _Pair(Kernel):
    def __init__(self, left: Kernel, right: Kernel) -> None:
        super().__init__()
        self.left, self.right = left, right
        self.is_bounded = left.is_bounded and right.is_bounded
        self.is_positive_definite = left.is_positive_definite and right.is_positive_definite


class Sum(_Pair):
    """``left + right``."""

    def __init__(self, left: Kernel, right: Kernel) -> None:
        super().__init__(left, right)
        self.is_conditionally_positive = left.is_conditionally_positive and right.is_conditionally_positive
        self.is_characteristic = self.is_conditionally_positive and (left.is_characteristic or right.is_characteristic)

    @property
    def required_moment(self) -> float:
        return max(self.left.required_moment, self.right.required_moment)

    def blocks(self, *samples: Tensor) -> Blocks:
        left, right = self.left.blocks(*samples), self.right.blocks(*samples)
        return lambda i, j: left(i, j) + right(i, j)


class Product(_Pair):
    """``left * right``, on the same points."""

    def __init__(self, left: Kernel, right: Kernel) -> None:
        super().__init__(left, right)
        self.is_conditionally_positive = self.is_positive_definite
        self.is_characteristic = self.is_positive_definite and left.is_characteristic and right.is_characteristic

    @property
    def required_moment(self) -> float:
        return self.left.required_moment + self.right.required_moment

    def blocks(self, *samples: Tensor) -> Blocks:
        left, right = self.left.blocks(*samples), self.right.blocks(*samples)
        return lambda i, j: multiplied(left(i, j), right(i, j))


class Multiple(Kernel):
    """``gain * kernel``, for a positive number or scalar tensor, which may be learnable."""

    gain: Tensor

    def __init__(self, kernel: Kernel, gain: Tensor | float) -> None:
        super().__init__()
        self.kernel = kernel
        register_positive(self, "gain", gain, "A kernel's multiplier")
        if self.gain.ndim:
            raise ValueError(f"A kernel's multiplier must be a scalar, got shape {tuple(self.gain.shape)}.")
        self.is_characteristic, self.is_bounded = kernel.is_characteristic, kernel.is_bounded
        self.is_positive_definite = kernel.is_positive_definite
        self.is_conditionally_positive = kernel.is_conditionally_positive

    @property
    def required_moment(self) -> float:
        return self.kernel.required_moment

    def blocks(self, *samples: Tensor) -> Blocks:
        inner, gain = self.kernel.blocks(*samples), on_device(self.gain, samples[0].device)
        return lambda i, j: scaled(inner(i, j), gain)

    def extra_repr(self) -> str:
        return f"gain={self.gain.tolist()}"
