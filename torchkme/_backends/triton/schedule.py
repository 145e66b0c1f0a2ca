"""The launches of one reduction on operands of known shapes, worked out once and then replayed.

A launch through ``triton.jit`` inspects every argument. A replay only fills in the addresses.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkme._backends.fallback import CompilationFailed
from torchkme._backends.triton.shapes import Shape

_ALIGNMENT = 256
_SCRATCH, _ZEROS = -2, -1  # the schedule's own two tensors follow those of the call


class Buffer(NamedTuple):
    """One of the tensors of a call, or a part of one. It has a batch axis, and each problem is contiguous."""

    tensor: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    stride: int = 0  # from one problem to the next
    offset: int | None = None  # of a part, in bytes

    def part(self, index: int) -> "Buffer":
        """``self[index]``, for a whole tensor that is a contiguous stack of batches."""
        offset = index * math.prod(self.shape[1:]) * self.dtype.itemsize
        return Buffer(self.tensor, self.shape[1:], self.dtype, math.prod(self.shape[2:]), offset)

    def within(self, tensors: Sequence[Tensor]) -> Tensor:
        tensor = tensors[self.tensor]
        if self.offset is None:
            return tensor
        memory = tensor.view(-1).view(torch.uint8)[self.offset :]
        return memory[: math.prod(self.shape) * self.dtype.itemsize].view(self.dtype).view(self.shape)


class Launch:
    def __init__(self, kernel: Any, programs: int, arguments: Mapping[str, Any], shape: Shape | None) -> None:
        """The kernel takes those of the arguments that its parameters name."""
        self.kernel, self.programs = kernel, programs
        self.arguments = [arguments[name] for name in kernel.arg_names]
        # Triton 3.10 drops fused multiply-adds from its defaults.
        self.options: dict[str, Any] = {"num_stages": 1, "enable_fp_fusion": True}
        if shape:
            self.options |= {"num_warps": shape.warps, "num_stages": shape.stages, "maxnreg": shape.registers or None}
        self.addresses = [(i, a.tensor, a.offset or 0) for i, a in enumerate(self.arguments) if isinstance(a, Buffer)]
        self.compiled: Callable[..., None] | None = None

    def __call__(self, tensors: Sequence[Tensor], starts: Sequence[int], stream: int) -> None:
        if self.compiled is None:
            return self.through_jit([a.within(tensors) if isinstance(a, Buffer) else a for a in self.arguments])
        arguments = self.arguments.copy()
        for position, tensor, offset in self.addresses:
            arguments[position] = starts[tensor] + offset
        self.compiled(*arguments, stream=stream)

    def through_jit(self, arguments: Sequence[Any]) -> None:
        grid = (self.programs, 1, 1)  # the other axes end at 65535
        try:
            compiled = self.kernel[grid](*arguments, **self.options)
        except Exception as error:  # of many classes: from the compiler, its cache, the C compiler or the driver
            raise CompilationFailed(f"Triton could not run {self.kernel.fn.__name__}: {error!r}.") from error
        self.compiled = compiled and compiled[grid]  # the interpreter has none


class Schedule:
    """No kernel may depend on the alignment of an operand, which can differ between replays."""

    def __init__(self) -> None:
        self._steps: list[Callable[[Sequence[Tensor], Sequence[int], int], object]] = []
        self._used, self._bytes = {_SCRATCH: 0, _ZEROS: 0}, {_SCRATCH: 0, _ZEROS: 0}

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False) -> Buffer:
        tensor = _ZEROS if zeroed else _SCRATCH
        offset = self._used[tensor]
        self._used[tensor] += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        self._bytes[tensor] = max(self._bytes[tensor], self._used[tensor])
        return Buffer(tensor, shape, dtype, math.prod(shape[1:]), offset)

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """Later launches reuse the scratch that is taken within, unless it was zeroed."""
        before = self._used[_SCRATCH]
        yield
        self._used[_SCRATCH] = before

    def launch(self, kernel: Any, programs: int, arguments: Mapping[str, Any], shape: Shape | None = None) -> None:
        self._steps.append(Launch(kernel, programs, arguments, shape))

    def call(self, function: Callable[..., object], *buffers: Buffer) -> None:
        """A step in torch, where a few more microseconds do not matter."""
        self._steps.append(lambda tensors, *_: function(*[buffer.within(tensors) for buffer in buffers]))

    def run(self, tensors: Sequence[Tensor], stream: int) -> None:
        first, scratch, zeros = tensors[0], self._bytes[_SCRATCH], self._bytes[_ZEROS]
        tensors = [
            *tensors,
            first.new_empty(scratch, dtype=torch.uint8) if scratch else first,
            first.new_zeros(zeros, dtype=torch.uint8) if zeros else first,
        ]
        starts = [tensor.data_ptr() for tensor in tensors]
        for step in self._steps:
            step(tensors, starts, stream)
