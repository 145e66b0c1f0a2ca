"""What all vectors of a reproducing kernel Hilbert space share."""

from abc import ABC, abstractmethod
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchkme._inputs import ArrayLike
from torchkme._numerics import safe_sqrt
from torchkme.kernels import Kernel

_Self = TypeVar("_Self", bound="Element")
_NOT_SETTINGS = {*vars(nn.Module()), "rule", "_is_given_moderate", "is_default", "columns"} - {"_buffers", "_modules"}


class Element(ABC):
    """A vector in the space of ``kernel``. Subclasses give the operations from which the others follow."""

    kernel: Kernel

    __array_ufunc__ = None  # so that NumPy leaves `number * element` to __rmul__

    @abstractmethod
    def __call__(self, points: ArrayLike) -> Tensor: ...

    @abstractmethod
    def __add__(self, other: Any) -> Any: ...

    @abstractmethod
    def __mul__(self: _Self, factor: Tensor | float) -> _Self: ...

    @abstractmethod
    def inner(self, other: "Element") -> Tensor: ...

    @abstractmethod
    def squared_norm(self) -> Tensor: ...

    @property
    @abstractmethod
    def mass(self) -> Tensor: ...

    def norm(self) -> Tensor:
        """The RKHS norm, with gradient 0 at 0. ``(mu - nu).norm()`` is the MMD."""
        return safe_sqrt(self.squared_norm())

    def witness(self, other: "Element") -> Any:
        """The function of norm 1 whose mean under this distribution most exceeds that under ``other``.

        The excess is the MMD. Where that is 0, the result is the zero function.
        """
        difference = self - other
        distance = difference.norm()
        return difference / distance.masked_fill(distance == 0, torch.inf)

    def __radd__(self, other: Any) -> Any:
        return self if isinstance(other, int) and other == 0 else self.__add__(other)  # lets sum() start

    def __sub__(self, other: "Element") -> Any:
        return self + -other if isinstance(other, Element) else NotImplemented

    def __neg__(self: _Self) -> _Self:
        return self * -1

    def __rmul__(self: _Self, factor: Tensor | float) -> _Self:
        return self * factor

    def __truediv__(self: _Self, divisor: Tensor | float) -> _Self:
        return self * (1 / divisor)

    def _check_same_space(self, other: "Element") -> None:
        if not isinstance(other, Element):
            raise TypeError(f"other must be an embedding, got {type(other).__name__}. Use Embedding(mu.kernel, other).")
        if _same(self.kernel, other.kernel):
            return
        remedy = "Build both with one kernel, as in Embedding(mu.kernel, nu.atoms, nu.weights)."
        if any(getattr(part, "rule", None) for part in (*self.kernel.modules(), *other.kernel.modules())):
            remedy = "Each embedding takes its own median. To share one, build both with kernel.resolve(x, y)."
        raise ValueError(f"Embeddings must have the same kernel, got {self.kernel} and {other.kernel}. {remedy}")


def _same(first: Any, second: Any) -> bool:
    """Whether two kernels, or two of their settings, have the same value."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        coarser = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)  # .float() changes no kernel
        return torch.equal(first.to(coarser), second.to(first.device, coarser))
    if type(first) is not type(second):
        return False
    if isinstance(first, nn.Module):
        ours, theirs = [vars(module) | {"_buffers": module._parameters | module._buffers} for module in (first, second)]
        return all(_same(ours[name], theirs.get(name)) for name in ours.keys() - _NOT_SETTINGS)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(first[name], second[name]) for name in first)
    return bool(first == second)
