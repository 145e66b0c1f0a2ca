"""Samples that are read a part at a time, such as ``numpy.memmap`` arrays."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_sample, check_same_device

_CPU_CHUNK_ELEMENTS = 2**22
_DEVICE_CHUNK_ELEMENTS = 2**26


class Rows:
    """A sample that is checked at once, but converted only where it is read."""

    def __init__(self, values: ArrayLike, name: str, min_rows: int = 1) -> None:
        self.name = name
        self.source: Any = values if isinstance(values, np.ndarray) else as_sample(values, name, min_rows).detach()
        if self.source is values:
            as_sample(torch.empty(self.source.shape, device="meta"), name, min_rows)  # checks the shape alone
        self.head = self[:1]

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, rows: slice | np.ndarray) -> Tensor:
        return as_sample(self.source[rows], self.name, 0)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.head.shape[1]

    @property
    def device(self) -> torch.device:
        return self.head.device

    def chunk_rows(self, device: torch.device) -> int:
        """How many rows to handle at once on that device."""
        return max(1, (_CPU_CHUNK_ELEMENTS if device.type == "cpu" else _DEVICE_CHUNK_ELEMENTS) // self.shape[1])

    def chunks(self, device: torch.device, size: int | None = None) -> Iterator[Tensor]:
        return self.read(spans(len(self), size or self.chunk_rows(device)), device)

    def read(self, parts: Iterable[slice | np.ndarray], device: torch.device) -> Iterator[Tensor]:
        if device.type == "cuda" and self.device.type == "cpu":
            return _copied_ahead((self[part] for part in parts), device)
        return (self[part].to(device) for part in parts)


def spans(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def check_alike(x: Rows, y: Rows, axis: int) -> None:
    """The same device, and as many rows (axis 0) or columns (axis 1)."""
    check_same_device(x.head, y.head)
    if x.shape[axis] != y.shape[axis]:
        what = ("rows", "columns")[axis]
        raise ValueError(f"x and y must have the same number of {what}, got shapes {x.shape} and {y.shape}.")


def pooled_rows(samples: Sequence[Rows], rows: np.ndarray) -> Tensor:
    """The given rows of the concatenated samples."""
    starts = np.cumsum([0, *map(len, samples)])
    parts = zip(samples, starts, starts[1:], strict=False)
    return torch.cat([sample[rows[(start <= rows) & (rows < stop)] - start] for sample, start, stop in parts])


def _copied_ahead(chunks: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Copies each chunk to the GPU while the work on the one before it runs."""
    working, copying = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    finished: deque[torch.cuda.Event] = deque()
    for chunk in chunks:
        if len(finished) > 1:  # or the host would run ahead and fill the device
            finished.popleft().synchronize()
        with torch.cuda.stream(copying):
            copy = chunk.to(device, non_blocking=True)
        working.wait_stream(copying)
        copy.record_stream(working)
        yield copy
        finished.append(working.record_event())
