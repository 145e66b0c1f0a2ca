"""What all kernels share, and their algebra."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from torchkme._autograd import under_torch_func
from torchkme._columns import Columns, columns_of, in_order
from torchkme._inputs import ArrayLike, as_all_comparable, as_comparable, as_floating, as_sample, as_tensor, on_device
from torchkme._state import Saved, Stateful, off_meta
from torchkme._text import is_text
from torchkme.gram import LOCAL, Factor, LazyGram, Reducer, Term, Terms, multiplied, scaled

if TYPE_CHECKING:
    from torchkme.kernels._bandwidth import RadialKernel

Blocks: TypeAlias = Callable[[int, int], Terms]
# The samples that a whole kernel is given -> the points that one of its parts sees
View: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]
_Copy: TypeAlias = Callable[[Tensor], Tensor]
_TABLES = (OrderedDict, dict, set)
_Module = TypeVar("_Module", bound=nn.Module)
_Self = TypeVar("_Self", bound="Kernel")


class Pool(NamedTuple):
    """What a median must know of its samples, besides their values."""

    present: Tensor | None = None  # for each pooled row, whether it has weight
    anchored: bool = False  # the median is a constant of the step


WHOLE = Pool()


class Kernel(Stateful):
    """A kernel. Calling it gives a :class:`~torchkme.LazyGram`; ``k1 + k2``, ``k1 * k2`` and ``0.5 * k`` are kernels.

    Attributes:
        is_characteristic: Whether different distributions always have different embeddings.
        is_bounded: Whether ``k(x, x)`` is bounded, so that every distribution has an embedding.
        is_positive_definite: Whether Gram matrices are positive semi-definite, as solves need.
        is_conditionally_positive: Whether they are so on weights that sum to zero, as MMD and HSIC need.
        columns: The column names of the data frame that it was resolved or fitted on, or None. It reads later frames
            in that order.
    """

    is_characteristic = False
    is_bounded = False
    is_positive_definite = True
    is_conditionally_positive = True
    columns: Columns = None

    def blocks(self, *samples: Tensor) -> Blocks:
        """The one method a kernel defines: ``blocks(*samples)(i, j)`` is the terms of ``k(samples[i], samples[j])``.

        The samples are (n, d) tensors of one dtype and device. A median is taken on all of them, pooled.
        """
        return self.pooled_blocks(samples, WHOLE)

    def pooled_blocks(self, samples: Sequence[Tensor], pool: Pool) -> Blocks:
        """:meth:`blocks` for a pool with absent rows or an anchor. A kernel with a median defines this instead."""
        if type(self).blocks is Kernel.blocks:
            raise NotImplementedError(f"{type(self).__name__} must define blocks.")
        return self.blocks(*samples)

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
            return self.gram(as_sample(x, "x", 0 if self.is_resolved else 1))
        if not self.is_resolved:
            raise ValueError(
                "k(x, y) needs a fixed bandwidth, or each block of a matrix would get its own median. "
                "Use k.resolve(x, y)(x, y), or give the kernel a number."
            )
        samples = as_comparable(self.ordered(x, "x", 0), self.ordered(y, "y", 0), min_rows=0)
        return LazyGram(self.blocks(*samples)(0, 1), self.is_positive_definite, LOCAL)

    def ordered(self, sample: ArrayLike, name: str, min_rows: int = 1) -> Tensor:
        """A sample as an (n, d) tensor, with a frame's columns in the order of :attr:`columns`."""
        return in_order(as_sample(sample, name, min_rows), self.columns, name)

    def for_text(self) -> "Kernel":
        """The kernel that takes this one's place on text labels: ``Delta()`` for a default, else itself."""
        return self

    def gram(self, x: Tensor, present: Tensor | None = None, reducer: Reducer | None = None) -> LazyGram:
        """``k(x)`` for an (n, d) tensor. For the other arguments, see :meth:`grams`."""
        x = x if self.columns is None else in_order(x, self.columns, "x")
        block = blocks_of(self, [x], WHOLE if present is None else Pool(present))
        return LazyGram(block(0, 0), self.is_positive_definite, reducer or LOCAL)

    def grams(
        self, x: ArrayLike, y: ArrayLike, present: Tensor | None = None, reducer: Reducer | None = None
    ) -> tuple[LazyGram, LazyGram, LazyGram]:
        """``k(x, x)``, ``k(x, y)`` and ``k(y, y)``, with one median for the pooled samples.

        Args:
            x: A sample of shape (n, d), or (n,) for scalars.
            y: A sample of shape (m, d).
            present: n + m booleans. The median ignores the rows marked False.
            reducer: Where the matrices are reduced; by default in this process.
        """
        if self.columns is not None:
            x, y = self.ordered(x, "x"), self.ordered(y, "y")
        samples, positive, reducer = as_comparable(x, y), self.is_positive_definite, reducer or LOCAL
        block = blocks_of(self, samples, WHOLE if present is None else Pool(present))
        xx, xy, yy = block(0, 0), block(0, 1), block(1, 1)
        return LazyGram(xx, positive, reducer), LazyGram(xy, positive, reducer), LazyGram(yy, positive, reducer)

    def resolve(self: _Self, *samples: ArrayLike) -> _Self:
        """A copy whose medians are constants, taken on the pooled samples. It shares the learnable parameters."""
        return with_medians(self, samples, Pool(anchored=True))

    def unresolved_parts(self, view: View = list) -> Iterator[tuple["RadialKernel", View]]:
        """Each part that still needs a median, with the way from the samples to the points that it sees."""
        for part in self._parts():
            yield from part.unresolved_parts(view)

    def _settings(self) -> dict[str, Any]:
        # Parametrisations and FSDP swap a module's class for one that they make.
        kind = next(c for c in type(self).__mro__ if not c.__module__.startswith("torch."))
        return {"kernel": kind.__name__} | ({} if self.columns is None else {"columns": self.columns})

    def _restore(self, saved: Saved) -> None:
        if saved.manifest is not None:
            self.columns = tuple(saved.settings.get("columns", ())) or None

    def _parts(self) -> list["Kernel"]:
        return [child for child in self.children() if isinstance(child, Kernel)]

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, other: int) -> "Kernel":
        return self if other == 0 else NotImplemented  # lets sum() start

    def __mul__(self, other: "Kernel | Tensor | float") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Multiple(self, other)

    __rmul__ = __mul__


def distance_blocks(profile: str, points: Sequence[Tensor], metric: Tensor | None = None) -> Blocks:
    return lambda i, j: (Term((Factor("distance", profile, points[i], points[j], metric),)),)


def blocks_of(kernel: Kernel, samples: Sequence[Tensor], pool: Pool) -> Blocks:
    """By ``blocks`` wherever that will do, as a subclass of any kernel may have overridden it."""
    is_whole = pool.present is None and not pool.anchored
    return kernel.blocks(*samples) if is_whole or kernel.is_resolved else kernel.pooled_blocks(samples, pool)


def with_medians(kernel: _Self, samples: Sequence[ArrayLike], pool: Pool) -> _Self:
    """A copy with the medians and the column names of these samples, which shares the learnable parameters."""
    if not samples:
        raise ValueError("resolve needs at least one sample to take the median on.")
    pooled = as_all_comparable([kernel.ordered(samples[0], "samples[0]"), *samples[1:]], "samples")
    if is_text(pooled[0]):
        kernel = kernel.for_text()  # type: ignore[assignment]
    result = copied(kernel, lambda buffer: buffer if buffer.requires_grad else buffer.clone(), _itself)
    result.columns = columns_of(pooled[0]) or kernel.columns
    with torch.set_grad_enabled(torch.is_grad_enabled() and not pool.anchored):
        for part, view in result.unresolved_parts():
            part.fix(part.median(view(pooled), pool))
    return result


def copied(module: _Module, copy_buffer: _Copy, copy_parameter: _Copy) -> _Module:
    """A deep copy. Tensors need their own rules, as ``deepcopy`` refuses those that are part of a graph."""
    copies: dict[int, object] = {id(parameter): copy_parameter(parameter) for parameter in module.parameters()}
    known = set(copies)
    for part in module.modules():
        copies |= {id(buffer): copy_buffer(buffer) for buffer in part._buffers.values() if buffer is not None}
        # Torch's dozen empty hook tables are most of the time that deepcopy takes.
        copies |= {id(table): type(table)() for table in vars(part).values() if type(table) in _TABLES and not table}
    result = copy.deepcopy(module, copies)
    for original, made in copies.items():
        if isinstance(made, nn.Parameter) and original not in known:  # of a bound method; no optimiser can have it
            made.requires_grad_(False)
    # A kernel that is used twice may meet other points in each place, so each place needs its own median.
    for pair in [part for part in result.modules() if isinstance(part, Combination)]:
        if _unresolved(pair.left) & _unresolved(pair.right):
            pair.right = copied(pair.right, _itself, _itself)
    return result


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _unresolved(kernel: Kernel) -> set[Kernel]:
    return {part for part in kernel.modules() if isinstance(part, Kernel) and not part.is_resolved}


def register_positive(module: nn.Module, attribute: str, value: ArrayLike | float, name: str) -> None:
    """Stores a positive setting. A tensor keeps its place in the graph; numbers keep all their digits."""
    if isinstance(value, int | float):  # which torch.compile may have made a symbol
        one = torch.ones((), dtype=torch.float64)
        value = (torch.ones((), dtype=torch.float64, device="cpu") if one.is_meta else one) * value
    elif not isinstance(value, Tensor):
        with off_meta():
            value = as_tensor(np.asarray(value, dtype=np.float64))
    traced = torch.compiler.is_compiling() or under_torch_func() or value.is_meta
    if not traced and not (value.isfinite() & (value > 0)).all():
        raise ValueError(f"{name} must be positive and finite, got {value.tolist()}.")
    if isinstance(value, nn.Parameter):
        module.register_parameter(attribute, value)
    else:
        module.register_buffer(attribute, as_floating(value) if value.requires_grad else as_floating(value).clone())


class Combination(Kernel):
    def __init__(self, left: Kernel, right: Kernel) -> None:
        super().__init__()
        self.left, self.right = left, right
        self.is_bounded = left.is_bounded and right.is_bounded
        self.is_positive_definite = left.is_positive_definite and right.is_positive_definite


class Sum(Combination):
    """``left + right``."""

    def __init__(self, left: Kernel, right: Kernel) -> None:
        super().__init__(left, right)
        self.is_conditionally_positive = left.is_conditionally_positive and right.is_conditionally_positive
        self.is_characteristic = self.is_conditionally_positive and (left.is_characteristic or right.is_characteristic)

    @property
    def required_moment(self) -> float:
        return max(self.left.required_moment, self.right.required_moment)

    def pooled_blocks(self, samples: Sequence[Tensor], pool: Pool) -> Blocks:
        left, right = blocks_of(self.left, samples, pool), blocks_of(self.right, samples, pool)
        return lambda i, j: left(i, j) + right(i, j)


class Product(Combination):
    """``left * right``, on the same points."""

    def __init__(self, left: Kernel, right: Kernel) -> None:
        super().__init__(left, right)
        self.is_conditionally_positive = self.is_positive_definite
        self.is_characteristic = self.is_positive_definite and left.is_characteristic and right.is_characteristic

    @property
    def required_moment(self) -> float:
        return self.left.required_moment + self.right.required_moment

    def pooled_blocks(self, samples: Sequence[Tensor], pool: Pool) -> Blocks:
        left, right = blocks_of(self.left, samples, pool), blocks_of(self.right, samples, pool)
        return lambda i, j: multiplied(left(i, j), right(i, j))


class Multiple(Kernel):
    """``gain * kernel``, for a positive number or scalar tensor, which may be learnable."""

    gain: Tensor

    def __init__(self, kernel: Kernel, gain: Tensor | float) -> None:
        super().__init__()
        self.kernel = kernel
        register_positive(self, "gain", gain, "A kernel's multiplier")
        if self.gain.shape not in ((), (1,)):  # FSDP takes no parameter without an axis
            raise ValueError(f"A kernel's multiplier must be a scalar, got shape {tuple(self.gain.shape)}.")
        self.is_characteristic, self.is_bounded = kernel.is_characteristic, kernel.is_bounded
        self.is_positive_definite = kernel.is_positive_definite
        self.is_conditionally_positive = kernel.is_conditionally_positive

    @property
    def required_moment(self) -> float:
        return self.kernel.required_moment

    def pooled_blocks(self, samples: Sequence[Tensor], pool: Pool) -> Blocks:
        gain = self.gain.squeeze(0) if self.gain.ndim else self.gain
        inner, gain = blocks_of(self.kernel, samples, pool), on_device(gain, samples[0].device)
        return lambda i, j: scaled(inner(i, j), gain)

    def extra_repr(self) -> str:
        return f"gain={self.gain.tolist()}"
