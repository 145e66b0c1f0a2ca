"""Schedules one job: cuts it into programs, and lists their launches."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkme._backends.triton.kernels import Kernels
from torchkme._backends.triton.packing import pack, pack_columns
from torchkme._backends.triton.schedule import Buffer, Schedule
from torchkme._backends.triton.shapes import Hardware, Shape
from torchkme._backends.triton.sweeps import Job
from torchkme._backends.triton.writer import Variant

_LEAST_TENSOR_ROWS = 32
_LEAST_TENSOR_TILES = 4  # of a program, to pay for its start and its final additions
_LONGEST_SPAN = 2**16  # bounds the rounding of a wide output's plain float32 sums
_STREAMED_SPLITS = 16  # programs that run together then share few rows, which stay in the L2 cache
_MOST_SHARED_SPLITS = 64  # beyond this, additions to one float32 cell would round too often
_COPY_BYTES = 2**26
_WAVE_BYTES = 9 * 2**24

_kernels = lru_cache(maxsize=4096)(Kernels)


class Settings(NamedTuple):
    """What a schedule depends on besides its jobs and their operands."""

    dtype: torch.dtype
    batched: bool
    hardware: Hardware
    pieces: int
    deterministic: bool


def add_job(
    schedule: Schedule, job: Job, inputs: Sequence[Buffer], shared: Sequence[Buffer], settings: Settings
) -> None:
    """Schedules the addition of the job's outputs to the ``shared`` targets."""
    dtype, batched, hardware, pieces, deterministic = settings
    (batch, n, _), m = inputs[job.sweep.factors[0].x].shape, inputs[job.sweep.factors[0].y].shape[1]
    if not batch * n * m:
        return
    widths = tuple([operand.shape[-1] if len(operand.shape) > 1 else 0 for operand in inputs])
    kernels = _kernels(Variant(job.sweep, widths, dtype, batched), hardware, pieces)
    on_tensor_cores = (
        batch * n * m * kernels.packed_width > hardware.least_tensor_work and min(n, m) >= _LEAST_TENSOR_ROWS
    )
    block = hardware.table["block"]
    if on_tensor_cores:
        shape = kernels.tensor_shape
    else:
        shape = hardware.table[kernels.exact_regime] if n > hardware.few_rows else block

    blocks = batch * -(-n // shape.rows)
    splits, span, private = _cut(kernels, shape, on_tensor_cores, blocks, batch * n, m, deterministic)
    parts, targets = shape.rows // block.rows if on_tensor_cores else 1, list(shared)
    if private:
        targets = [
            _copies(schedule, output.reduction, target, splits, -(-n // shape.rows) * parts)
            for output, target in zip(job.sweep.outputs, shared, strict=True)
        ]
    strides = [operand.stride for operand in inputs] if batched else []
    arguments = [n, m, batch, splits, span, int(private), job.coefficient, *inputs, *strides]
    arguments += kernels.wide_widths + targets

    if on_tensor_cores:
        _add_tensor_sweep(schedule, kernels, inputs, arguments, blocks * splits, span)
    else:
        schedule.launch(kernels.exact(shape), blocks * splits, [0, *arguments], shape)
    for target, copies in zip(shared, targets, strict=True):
        if copies is not target:
            schedule.call(_add_up, target, copies)


def _add_tensor_sweep(
    schedule: Schedule, kernels: Kernels, inputs: Sequence[Buffer], arguments: list[Any], programs: int, span: int
) -> None:
    """Each program has scratch of its own, so a large sweep runs in waves that fill the processors evenly."""
    (kernel, writer), shape, hardware = kernels.tensor, kernels.tensor_shape, kernels.hardware
    own = [(span + 1, torch.int32)] * bool(writer.distances) + writer.scratch
    bytes_each = hardware.processors * sum(count * dtype.itemsize for count, dtype in own)
    wave = min(programs, max(1, _WAVE_BYTES // bytes_each) * hardware.processors) if own else programs
    scratch = [schedule.scratch((wave, count), dtype) for count, dtype in own]
    packs = _packs(schedule, kernels, inputs)
    columns = [pack_columns(schedule, inputs[slot], kernels.variant.dtype) for slot in writer.transposed]
    block = hardware.table["block"]
    for first in range(0, programs, wave):
        count = min(wave, programs - first)
        schedule.launch(kernel, count, [first, *arguments, *packs, *scratch, *columns], shape)
        if writer.distances:
            schedule.launch(kernels.repair, count * shape.rows // block.rows, [first, *arguments, scratch[0]], block)


def _cut(
    kernels: Kernels, shape: Shape, on_tensor_cores: bool, blocks: int, rows: int, m: int, deterministic: bool
) -> tuple[int, int, bool]:
    """How many programs share a block of rows, the tiles of each, and whether each has its own targets."""
    tiles = -(-m // shape.columns)
    splits = -(-kernels.hardware.programs // blocks)
    if on_tensor_cores:
        splits = max(splits, -(-m // _LONGEST_SPAN), _STREAMED_SPLITS if shape.features else 1)
    splits = max(1, min(splits, tiles // _LEAST_TENSOR_TILES if on_tensor_cores else tiles))
    most_copies = max(1, _COPY_BYTES // (rows * kernels.output_bytes))
    private = deterministic or min(splits, most_copies) > _MOST_SHARED_SPLITS
    splits = min(splits, most_copies if private else _MOST_SHARED_SPLITS)
    span = -(-tiles // splits)
    return -(-tiles // span), span, private


def _copies(schedule: Schedule, reduction: str, target: Buffer, splits: int, blocks: int) -> Buffer:
    if reduction in ("matrix", "new_matrix"):  # each cell has one writer
        return target
    count = splits * blocks if reduction in ("total", "metric") else splits
    copies = schedule.scratch((count, *target.shape), target.dtype)
    schedule.call(Tensor.zero_, copies)
    return copies


def _add_up(target: Tensor, copies: Tensor) -> None:
    target += copies.sum(0).view_as(target)


def _packs(schedule: Schedule, kernels: Kernels, inputs: Sequence[Buffer]) -> list[Any]:
    variant = kernels.variant
    arguments: list[Any] = []
    for key, layout in kernels.layouts.items():
        is_distance = key.argument == "distance"
        given = (key.metric if variant.is_per_feature(key.metric) else None) if is_distance else variant.sweep.origin
        x, extra = [None if slot is None else inputs[slot] for slot in (key.x, given)]
        arguments += [*pack(schedule, is_distance, x, inputs[key.y], extra, layout), layout.width]
    return arguments
