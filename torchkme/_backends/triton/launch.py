"""Runs one job: cuts it into programs and launches them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchkme._backends.triton.code import OPTIONS
from torchkme._backends.triton.kernels import Kernels
from torchkme._backends.triton.packing import pack_columns, pack_distance, pack_dot
from torchkme._backends.triton.shapes import Hardware, Shape
from torchkme._backends.triton.sweeps import Job
from torchkme._backends.triton.writer import Variant

_LEAST_TENSOR_ROWS = 32
_LEAST_TENSOR_TILES = 4  # of a program, to pay for its start and its final additions
_LONGEST_SPAN = 2**16  # bounds the rounding of a wide output's plain float32 sums
_STREAMED_SPLITS = 16  # programs that run together then share few rows, which stay in the L2 cache
_MOST_SHARED_SPLITS = 64  # beyond this, additions to one float32 cell would round too often
_COPY_BYTES = 2**26
_LIST_ENTRIES = 2**23


@lru_cache(maxsize=4096)
def _kernels(
    job: Job, widths: tuple[int, ...], dtype: torch.dtype, batched: bool, hardware: Hardware, pieces: int
) -> Kernels:
    return Kernels(Variant(job.sweep, widths, dtype, batched), hardware, pieces)


def run(
    job: Job,
    operands: Sequence[Tensor],
    results: Mapping[int, Tensor],
    dtype: torch.dtype,
    hardware: Hardware,
) -> None:
    """Adds the job's outputs to the results. Each problem of an operand, and each result, must be contiguous."""
    inputs = [operands[slot] for slot in job.slots]
    x, y = inputs[job.sweep.factors[0].x], inputs[job.sweep.factors[0].y]
    batched, n, m = x.ndim == 3, x.shape[-2], y.shape[-2]
    batch = x.shape[0] if batched else 1
    if not batch * n * m:
        return
    widths = tuple([tensor.shape[-1] if tensor.ndim > batched else 0 for tensor in inputs])
    pieces = 1 if torch.backends.cuda.matmul.fp32_precision == "tf32" else 2
    kernels = _kernels(job, widths, dtype, batched, hardware, pieces)
    on_tensor_cores = (
        batch * n * m * kernels.packed_width > hardware.least_tensor_work and min(n, m) >= _LEAST_TENSOR_ROWS
    )
    block = hardware.table["block"]
    if on_tensor_cores:
        shape = kernels.tensor_shape
    else:
        shape = hardware.table[kernels.exact_regime] if n > hardware.few_rows else block

    blocks = batch * -(-n // shape.rows)
    splits, span, private = _cut(kernels, shape, on_tensor_cores, blocks, batch * n, m)
    targets = shared = [results[target] for target in job.targets]
    if private:
        targets = [
            _copies(output.reduction, target, splits, -(-n // min(shape.rows, block.rows)))
            for output, target in zip(job.sweep.outputs, shared, strict=True)
        ]
    strides = [tensor.stride(0) for tensor in inputs] if batched else []
    arguments = [n, m, batch, splits, span, int(private), job.coefficient, *inputs, *strides]
    arguments += kernels.wide_widths + targets

    if on_tensor_cores:
        lists: list[Any] = []
        if any(key.argument == "distance" for key in kernels.layouts):
            capacity = max(1, min(span, _LIST_ENTRIES // (blocks * splits)))
            lists = [x.new_empty((blocks * splits, capacity + 1), dtype=torch.int32), capacity]
        (kernel, transposed), problems = kernels.tensor, inputs if batched else [tensor[None] for tensor in inputs]
        columns = [pack_columns(problems[slot], dtype) for slot in transposed]
        _launch(kernel, shape, blocks * splits, arguments + _packs(kernels, problems) + lists + columns)
        if lists:
            _launch(kernels.repair, block, batch * -(-n // block.rows) * splits, arguments + lists)
    else:
        _launch(kernels.exact(shape), shape, blocks * splits, arguments)
    if private:
        for target, copies in zip(shared, targets, strict=True):
            if copies is not target:
                target += copies.sum(0)


def _cut(
    kernels: Kernels, shape: Shape, on_tensor_cores: bool, blocks: int, rows: int, m: int
) -> tuple[int, int, bool]:
    """How many programs share a block of rows, the tiles of each, and whether each has its own targets."""
    tiles = -(-m // shape.columns)
    splits = -(-kernels.hardware.programs // blocks)
    if on_tensor_cores:
        splits = max(splits, -(-m // _LONGEST_SPAN), _STREAMED_SPLITS if shape.features else 1)
    splits = max(1, min(splits, tiles // _LEAST_TENSOR_TILES if on_tensor_cores else tiles))
    most_copies = max(1, _COPY_BYTES // (rows * kernels.output_bytes))
    private = torch.are_deterministic_algorithms_enabled() or min(splits, most_copies) > _MOST_SHARED_SPLITS
    splits = min(splits, most_copies if private else _MOST_SHARED_SPLITS)
    span = -(-tiles // splits)
    return -(-tiles // span), span, private


def _copies(reduction: str, target: Tensor, splits: int, blocks: int) -> Tensor:
    if reduction in ("matrix", "new_matrix"):  # each cell has one writer
        return target
    return target.new_zeros((splits * blocks if reduction in ("total", "metric") else splits, *target.shape))


def _packs(kernels: Kernels, problems: Sequence[Tensor]) -> list[Any]:
    variant = kernels.variant
    arguments: list[Any] = []
    for key, layout in kernels.layouts.items():
        if key.argument == "distance":
            metric = problems[key.metric] if variant.is_per_feature(key.metric) else None
            packed = pack_distance(problems[key.x], problems[key.y], metric, layout)
        else:
            origin = None if variant.sweep.origin is None else problems[variant.sweep.origin]
            packed = pack_dot(None if key.x is None else problems[key.x], problems[key.y], origin, layout)
        arguments += [*packed, layout.width] if kernels.tensor_shape.features else packed
    return arguments


def _launch(kernel: Any, shape: Shape, programs: int, arguments: Sequence[Any]) -> None:
    # One grid axis: the others end at 65535.
    kernel[(programs,)](*arguments, num_warps=shape.warps, num_stages=shape.stages, **OPTIONS)
