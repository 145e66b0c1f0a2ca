"""A kernel apart from its encoders, so that fixed rows need pass through them only once."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor

from torchkme._inputs import as_floating, check_finite, without_half
from torchkme._progress import Advance
from torchkme.kernels._bandwidth import RadialKernel
from torchkme.kernels._base import Blocks, Combination, Kernel, Multiple, Pool, Product, Sum, View, blocks_of
from torchkme.kernels._deep import Deep
from torchkme.kernels._joint import TensorProduct

_Kind = TypeVar("_Kind", bound=Kernel)
_BATCH = 256


def has_encoder(kernel: Kernel) -> bool:
    """Whether :func:`without_encoders` would take one off."""
    if _acts_as(kernel, Multiple):
        return has_encoder(kernel.kernel)
    if _acts_as(kernel, Sum) or _acts_as(kernel, Product) or _acts_as(kernel, TensorProduct):
        return has_encoder(kernel.left) or has_encoder(kernel.right)
    return _acts_as(kernel, Deep)


def without_encoders(kernel: Kernel, rows: Tensor) -> tuple[Kernel, Tensor]:
    """The rows encoded, and the kernel that has the same values on encoded rows. It shares the given one's parts.

    For ``Deep(encoder, k)`` these are ``encoder(rows)`` and k. In a sum or product, what each part sees lies side by
    side.
    """
    if _acts_as(kernel, Deep):
        return without_encoders(kernel.kernel, kernel._features([rows])[0])
    if not has_encoder(kernel):
        return kernel, rows
    if isinstance(kernel, Multiple):
        inner, features = without_encoders(kernel.kernel, rows)
        return _SameMultiple(inner, kernel.gain), features
    assert isinstance(kernel, Combination)
    (x,), (y,) = kernel._halves([rows]) if isinstance(kernel, TensorProduct) else ([rows], [rows])
    (left, x), (right, y) = without_encoders(kernel.left, x), without_encoders(kernel.right, y)
    parts = _OnColumns(left, 0, x.shape[1]), _OnColumns(right, x.shape[1], None)
    features = torch.cat([without_half(as_floating(x)), without_half(as_floating(y))], 1)
    return Sum(*parts) if isinstance(kernel, Sum) else Product(*parts), features


def encoded_in_batches(kernel: Kernel, rows: Tensor, name: str, advance: Advance) -> tuple[Kernel, Tensor]:
    """:func:`without_encoders` for a large sample. It fixes the kernel's medians on the sample, in place."""
    start = 0
    for batch in rows.tensor_split(math.ceil(len(rows) / _BATCH)):  # evenly, as many networks fail on a single row
        plain, part = without_encoders(kernel, batch)
        if start == 0:
            features = part.new_empty(len(rows), part.shape[1])
        features[start : start + len(part)] = part
        start += len(part)
        advance(len(part) / len(rows))
    check_finite(**{f"encoder({name})": features})
    for radial, view in plain.unresolved_parts():
        radial.fix(radial.median(view([features])))
    return plain, features


def _acts_as(kernel: Kernel, kind: type[_Kind]) -> TypeGuard[_Kind]:
    """False for a subclass with values of its own."""
    own = type(kernel)
    return isinstance(kernel, kind) and own.blocks is kind.blocks and own.pooled_blocks is kind.pooled_blocks


class _SameMultiple(Multiple):
    """Takes a gain that was checked before. Checking it again would wait for the device."""

    def __init__(self, kernel: Kernel, gain: Tensor) -> None:
        Kernel.__init__(self)
        self.kernel, self.gain = kernel, gain


class _OnColumns(Kernel):
    def __init__(self, kernel: Kernel, start: int, stop: int | None) -> None:
        super().__init__()
        self.kernel, self.start, self.stop = kernel, start, stop

    def pooled_blocks(self, samples: Sequence[Tensor], pool: Pool) -> Blocks:
        return blocks_of(self.kernel, self._own(samples), pool)

    def unresolved_parts(self, view: View = list) -> Iterator[tuple[RadialKernel, View]]:
        return self.kernel.unresolved_parts(lambda samples: self._own(view(samples)))

    def _own(self, samples: Sequence[Tensor]) -> list[Tensor]:
        return [sample[:, self.start : self.stop] for sample in samples]
