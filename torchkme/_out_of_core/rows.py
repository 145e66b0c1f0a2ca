"""Samples that are read a part at a time, such as ``numpy.memmap`` arrays."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchkme._columns import Columns, columns_of, is_portable, places_of
from torchkme._conversion import is_loader
from torchkme._inputs import ArrayLike, as_comparable, as_sample, check_finite, check_same_device
from torchkme._text import is_text

Batches: TypeAlias = ArrayLike | Iterable[Any]

_CPU_CHUNK_ELEMENTS = 2**22
_DEVICE_CHUNK_ELEMENTS = 2**26


class Rows:
    """A sample that is checked at once, but converted only where it is read."""

    def __init__(self, values: Any, name: str, min_rows: int = 1) -> None:
        self.name = name
        self.columns: Columns = None
        self.source: Any = values
        self._is_portable = not isinstance(values, Tensor) or is_portable(values)
        self._device: torch.device | None = None
        if isinstance(values, np.ndarray):
            as_sample(torch.empty(values.shape, device="meta"), name, min_rows)  # checks the shape alone
        else:
            sample = as_sample(values, name, min_rows)
            self.source, self.columns = sample.detach(), columns_of(sample)
        self.head = self[:1]

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, rows: slice | np.ndarray) -> Tensor:
        return as_sample(self.source[rows], self.name, 0).to(self._device)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.head.shape[1]

    @property
    def device(self) -> torch.device:
        return self.head.device

    def order_as(self, columns: Columns, other: str = "the data given before") -> None:
        """Puts a frame's columns in that order."""
        if (places := places_of(self.columns, columns, self.name, other)) is not None:
            self.source, self.head, self.columns = self.source[:, places], self.head[:, places], columns

    def follow(self, other: "Rows") -> None:
        """A list, array or frame is read to the device of the tensor beside it."""
        if self._is_portable and self.device != other.device:
            self._device, self.head = other.device, self.head.to(other.device)

    def chunk_rows(self, device: torch.device) -> int:
        """How many rows to handle at once on that device."""
        return max(1, (_CPU_CHUNK_ELEMENTS if device.type == "cpu" else _DEVICE_CHUNK_ELEMENTS) // self.shape[1])

    def chunks(self, device: torch.device, size: int | None = None) -> Iterator[Tensor]:
        return self.read(spans(len(self), size or self.chunk_rows(device)), device)

    def read(self, parts: Iterable[slice | np.ndarray], device: torch.device) -> Iterator[Tensor]:
        if device.type == "cuda" and self.device.type == "cpu":
            return _copied_ahead((self[part] for part in parts), device)
        return (self[part].to(device) for part in parts)


def batches_of(values: Batches, name: str) -> Iterator[Rows]:
    """A sample as one batch, or those of a loader. Batches without rows are left out."""
    for batch in values if is_loader(values) else [values]:
        rows = Rows(_only_part(batch, name) if batch is not values else batch, name, 0)
        if len(rows):
            yield rows


def _only_part(batch: Any, name: str) -> Any:
    """A loader over a ``TensorDataset`` gives lists of tensors."""
    if isinstance(batch, dict) or (isinstance(batch, list | tuple) and any(isinstance(part, Tensor) for part in batch)):
        if isinstance(batch, dict) or len(batch) > 1:
            raise ValueError(
                f"Each batch of {name} has {len(batch)} parts. Choose the points, as in (batch[0] for batch in {name})."
            )
        return batch[0]
    return batch


def spans(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def check_alike(x: Rows, y: Rows, axis: int) -> None:
    """The same device, and as many rows (axis 0) or columns (axis 1)."""
    x.follow(y)
    y.follow(x)
    check_same_device(x.head, y.head)
    if axis == 1:
        y.order_as(x.columns, x.name)
        if is_text(x.head) != is_text(y.head):
            as_comparable(x.head, y.head)  # which refuses that
    if x.shape[axis] != y.shape[axis]:
        what = ("rows", "columns")[axis]
        raise ValueError(f"x and y must have the same number of {what}, got shapes {x.shape} and {y.shape}.")


def check_cells(*samples: Rows) -> None:
    """Reads the samples through, to name the one that holds a NaN or an infinity."""
    for sample in samples:
        for chunk in sample.chunks(sample.device):
            check_finite(**{sample.name: chunk})


def random_rows(samples: Sequence[Rows], count: int, random: np.random.Generator) -> np.ndarray:
    """So many distinct rows of the concatenated samples, or all of them."""
    total = sum(map(len, samples))
    return random.choice(total, min(count, total), replace=False)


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
