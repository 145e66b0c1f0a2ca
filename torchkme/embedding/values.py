"""Functions of the atoms, given as callables or as their values, and weighted sums of them."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_tensor, beside, working_dtype
from torchkme._text import check_not_text
from torchkme.embedding._element import Element

Observable: TypeAlias = Callable[[Tensor], ArrayLike] | ArrayLike


def as_tensor_like(values: ArrayLike | float, like: Tensor, name: str = "An argument") -> Tensor:
    """Numbers and lists take the precision and the device of ``like``. Tensors and arrays keep their own."""
    if isinstance(values, int | float | list | tuple):
        return torch.as_tensor(values, dtype=working_dtype(like), device=like.device)
    return as_tensor(values, name)


def values_at(atoms: Tensor, function: Observable | None, name: str) -> Tensor:
    """A function's (n, ...) values on the atoms. None is the identity."""
    if function is None:
        return check_not_text(atoms, f"Without {name}, the embedding")
    values = as_tensor_like(function(atoms) if callable(function) else function, atoms, name)
    if isinstance(function, Element):  # a batch of functions puts the points last
        values = values.movedim(-1, 0)
    if values.shape[:1] != atoms.shape[:1]:
        raise ValueError(f"{name} must give one row for each of the {len(atoms)} atoms, got {tuple(values.shape)}.")
    return beside(values, atoms, (name, "the atoms"))


def scalars_at(atoms: Tensor, function: Observable, name: str) -> Tensor:
    """A real function's (n,) values on the atoms."""
    values = values_at(atoms, function, name)
    if values.numel() != len(atoms) or values.is_complex():
        raise ValueError(
            f"{name} must give one real number per atom, got {values.dtype} of shape {tuple(values.shape)}."
        )
    return values.reshape(-1)


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """Contracts (..., n) weights with (n, ...) values, in at least float32 even under autocast."""
    dtype = torch.promote_types(working_dtype(weights), values.dtype)
    with torch.autocast(values.device.type, enabled=False):
        return torch.tensordot(weights.to(dtype), values.to(dtype), 1)
