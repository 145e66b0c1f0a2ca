"""Schedules one job: cuts it into programs, and lists their launches."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkme._backends.terms import Factor
from torchkme._backends.triton.kernels import Kernels
from torchkme._backends.triton.packing import Packed, pack, pack_columns
from torchkme._backends.triton.schedule import Buffer, Schedule
from torchkme._backends.triton.shapes import Hardware, Shape
from torchkme._backends.triton.sweeps import Job, Output
from torchkme._backends.triton.variant import Variant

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
    kernels = _kernels(Variant(job.sweep, widths, dtype, batched), hardware, pieces, job.finds_peaks)
    variant = kernels.written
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
    private = private and not job.finds_peaks  # a maximum is the same in any order
    parts, targets = shape.rows // block.rows if on_tensor_cores else 1, list(shared)
    if private:
        targets = [
            _copies(schedule, output, target, splits, -(-n // shape.rows) * parts)
            for output, target in zip(job.sweep.outputs, shared, strict=True)
        ]
    arguments: dict[str, Any] = {"first_program": 0, "n": n, "m": m, "batch": batch, "splits": splits, "span": span}
    arguments |= {"private": int(private), "coefficient": job.coefficient}
    for name, operand, width in zip(variant.operand_names, inputs, widths, strict=True):
        arguments |= {f"{name}_ptr": operand, f"{name}_stride": operand.stride, f"{name}_width": width}
    arguments |= {f"{name}_out": target for name, target in zip(variant.output_names, targets, strict=True)}

    if on_tensor_cores:
        _add_tensor_sweep(schedule, kernels, inputs, arguments, blocks * splits)
    else:
        schedule.launch(kernels.exact(shape), blocks * splits, arguments, shape)
    for target, copies in zip(shared, targets, strict=True):
        if copies is not target:
            schedule.call(_add_up, target, copies)


def total_shift(schedule: Schedule, shifts: Sequence[Buffer], dtype: torch.dtype) -> Buffer:
    """Their sum as a power of 2, beside what its rounding lost. That keeps float64 out of the sweep."""
    batch, rows, _ = shifts[0].shape
    total = schedule.scratch((batch, rows, 2), dtype)
    schedule.call(_add_shifts, total, *shifts)
    return total


def _add_shifts(total: Tensor, *shifts: Tensor) -> None:
    natural = reduce(torch.add, [shift.nan_to_num(math.nan, posinf=math.inf, neginf=math.inf) for shift in shifts])
    exact, (rounded, lost) = natural * math.log2(math.e), total.split(1, -1)
    rounded.copy_(exact)
    lost.copy_((exact - rounded).nan_to_num_(0, 0, 0))


def _add_tensor_sweep(
    schedule: Schedule, kernels: Kernels, inputs: Sequence[Buffer], arguments: dict[str, Any], programs: int
) -> None:
    """Each program has scratch of its own, so a large sweep runs in waves that fill the processors evenly."""
    (kernel, writer), shape, hardware = kernels.tensor, kernels.tensor_shape, kernels.hardware
    own = dict(writer.scratch)
    if writer.distances:
        own["lists"] = arguments["span"] + 1, torch.int32
    bytes_each = hardware.processors * sum(count * dtype.itemsize for count, dtype in own.values())
    wave = min(programs, max(1, _WAVE_BYTES // bytes_each) * hardware.processors) if own else programs
    arguments = arguments | {name: schedule.scratch((wave, count), dtype) for name, (count, dtype) in own.items()}
    for key, name in writer.packs.items():
        packed = _pack(schedule, kernels, key, inputs)._asdict() | {"width": kernels.layouts[key].width}
        arguments |= {f"{name}_{field}": value for field, value in packed.items()}
    for name, slot in writer.transposed.items():
        arguments[name] = pack_columns(schedule, inputs[slot], kernels.variant.dtype)
    block = hardware.table["block"]
    for first in range(0, programs, wave):
        count, arguments["first_program"] = min(wave, programs - first), first
        schedule.launch(kernel, count, arguments, shape)
        if writer.distances:
            schedule.launch(kernels.repair, count * shape.rows // block.rows, arguments, block)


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


def _copies(schedule: Schedule, output: Output, target: Buffer, splits: int, blocks: int) -> Buffer:
    if output.is_matrix:  # each cell has one writer
        return target
    count = splits * blocks if output.reduction in ("total", "metric") else splits
    copies = schedule.scratch((count, *target.shape), target.dtype)
    schedule.call(Tensor.zero_, copies)
    return copies


def _add_up(target: Tensor, copies: Tensor) -> None:
    target += copies.sum(0).view_as(target)


def _pack(schedule: Schedule, kernels: Kernels, key: Factor, inputs: Sequence[Buffer]) -> Packed:
    variant, is_distance = kernels.variant, key.argument == "distance"
    metric = key.metric if variant.is_per_feature(key.metric) else None
    x, given = [
        None if slot is None else inputs[slot] for slot in (key.x, metric if is_distance else variant.sweep.origin)
    ]
    return pack(schedule, is_distance, x, inputs[key.y], given, kernels.layouts[key])
