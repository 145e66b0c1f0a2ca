"""Runs one job: picks its regime, cuts it into programs and launches them."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
import triton
from torch import Tensor

from torchkme._backends import profiles
from torchkme._backends.terms import Factor
from torchkme._backends.triton.code import OPTIONS
from torchkme._backends.triton.exact import ExactWriter
from torchkme._backends.triton.functions import flat_radius
from torchkme._backends.triton.packing import Layout, Packed, pack_distance, pack_dot
from torchkme._backends.triton.shapes import NARROW, RESIDENT, Hardware, Shape, smallest_fit
from torchkme._backends.triton.sweeps import Job
from torchkme._backends.triton.tensor import TensorWriter, pack_key
from torchkme._backends.triton.writer import Variant

_WARP_CELLS = 112 * 32  # of tiles and accumulators, with room left for the temporaries
_LEAST_TENSOR_ROWS = 32
_LEAST_TENSOR_TILES = 4  # of a program, to pay for its start and its final additions
_LONGEST_SPAN = 2**16  # bounds the rounding of a wide output's plain float32 sums
_STREAMED_SPLITS = 16  # programs that run together then share few rows, which stay in the L2 cache
_MOST_SHARED_SPLITS = 64  # beyond this, additions to one float32 cell would round too often
_COPY_BYTES = 2**26
_LIST_ENTRIES = 2**23


class Kernels:
    """The kernels of one variant on one kind of hardware, written when first needed."""

    def __init__(self, variant: Variant, hardware: Hardware, pieces: int) -> None:
        self.variant, self.hardware, self.pieces = variant, hardware, pieces
        self.wide_widths = [width for width in variant.widths if width > NARROW]
        self.output_bytes = sum(map(variant.output_width, variant.sweep.outputs)) * variant.dtype.itemsize
        self.packed_widths = _packed_widths(variant) if "streamed" in hardware.table else {}
        self.packed_width = sum(self.packed_widths.values())
        self._exact: dict[Shape, Any] = {}

    @cached_property
    def exact_regime(self) -> str:
        if self.wide_widths:
            return "block"
        sweep, widths = self.variant.sweep, self.variant.widths
        held = sum(widths[factor.x] * (2 if factor.argument == "cross" else 1) for factor in sweep.factors)
        width = max(held, self.output_bytes // self.variant.dtype.itemsize - 1) * self.variant.dtype.itemsize // 4
        return smallest_fit(self.hardware.table, "narrow", width) or "narrow"

    @cached_property
    def tensor_regime(self) -> str:
        if self.variant.dtype is torch.float64:
            return "double"
        padded = [_resident_width(width) for width in self.packed_widths.values()]
        if max(self._accumulated_width, *padded) > RESIDENT:
            return "streamed"
        return smallest_fit(self.hardware.table, "resident", sum(padded)) or "streamed"

    @property
    def _accumulated_width(self) -> int:
        keys = [pack_key(out.points) for out in self.variant.sweep.outputs if out.reduction in ("product", "gaps")]
        return sum(_resident_width(self.packed_widths[key]) for key in keys if key in self.packed_widths)

    @cached_property
    def tensor_shape(self) -> Shape:
        """The table's tiles fill the registers with one simple factor. Anything more gets fewer columns."""
        shape, sweep = self.hardware.table[self.tensor_regime], self.variant.sweep
        tiles = 1 if self._is_simple() else 1 + len(sweep.factors)
        accumulated = 0 if shape.features else self._accumulated_width
        while shape.columns > 32 and shape.rows * (tiles * shape.columns + accumulated) > _WARP_CELLS * shape.warps:
            shape = shape._replace(columns=shape.columns // 2)
        return shape

    def _is_simple(self) -> bool:
        first, *others = self.variant.sweep.factors
        profile = profiles.decode(first.profile)
        is_cheap = first.argument == "dot" or (profile.family == "exp" and len(profile.rates) == 1)
        reductions = {output.reduction for output in self.variant.sweep.outputs}
        only_sums = reductions <= {"total", "rows", "product", "gaps"}
        return is_cheap and only_sums and not others and pack_key(first) in self.packed_widths

    @cached_property
    def layouts(self) -> dict[Factor, Layout]:
        chunk = self.tensor_shape.features
        form = (torch.float64, 1) if self.variant.dtype is torch.float64 else (torch.float16, self.pieces)
        return {
            key: Layout(*form, triton.cdiv(width, chunk) * chunk if chunk else _resident_width(width))
            for key, width in self.packed_widths.items()
        }

    def exact(self, shape: Shape) -> Any:
        if shape not in self._exact:
            self._exact[shape] = ExactWriter(self.variant, shape).kernel()
        return self._exact[shape]

    @cached_property
    def tensor(self) -> Any:
        return TensorWriter(self.variant, self.tensor_shape, self.layouts).kernel()

    @cached_property
    def repair(self) -> Any:
        return ExactWriter(self.variant, self.hardware.table["block"], repairs=self.tensor_shape).kernel()


def _resident_width(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


def _packed_widths(variant: Variant) -> dict[Factor, int]:
    """The points that tensor cores should take, if they can take all the wide ones."""
    packed = {}
    outputs = variant.sweep.outputs
    for factor in [*variant.sweep.factors, *[output.points for output in outputs if output.reduction == "product"]]:
        width = variant.widths[factor.y]
        moments = any(output.reduction == "metric" and output.points == factor for output in outputs)
        if factor.argument == "cross" or (moments and variant.is_per_feature(factor.metric)):
            if width > NARROW:
                return {}
        # In few dimensions close pairs are common, and only a flat profile spares their repair.
        elif width > NARROW or (width > NARROW // 2 and flat_radius(profiles.decode(factor.profile))):
            packed[pack_key(factor)] = width
    return packed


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
            capacity = max(1, min(span // shape.columns, _LIST_ENTRIES // (blocks * splits)))
            lists = [x.new_empty((blocks * splits, capacity + 1), dtype=torch.int32), capacity]
        _launch(kernels.tensor, shape, blocks * splits, arguments + _packs(kernels, inputs, shape) + lists)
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
    """How many programs share a block of rows, the columns of each, and whether each has its own targets."""
    tiles = -(-m // shape.columns)
    splits = -(-kernels.hardware.programs // blocks)
    if on_tensor_cores:
        splits = max(splits, -(-m // _LONGEST_SPAN), _STREAMED_SPLITS if shape.features else 1)
    splits = max(1, min(splits, tiles // _LEAST_TENSOR_TILES if on_tensor_cores else tiles))
    most_copies = max(1, _COPY_BYTES // (rows * kernels.output_bytes))
    private = torch.are_deterministic_algorithms_enabled() or min(splits, most_copies) > _MOST_SHARED_SPLITS
    splits = min(splits, most_copies if private else _MOST_SHARED_SPLITS)
    span = -(-tiles // splits) * shape.columns
    return -(-m // span), span, private


def _copies(reduction: str, target: Tensor, splits: int, blocks: int) -> Tensor:
    if reduction in ("matrix", "new_matrix"):  # each cell has one writer
        return target
    return target.new_zeros((splits * blocks if reduction in ("total", "metric") else splits, *target.shape))


def _packs(kernels: Kernels, inputs: Sequence[Tensor], shape: Shape) -> list[Any]:
    variant = kernels.variant
    problems = dict(enumerate(inputs if variant.batched else [tensor[None] for tensor in inputs]))
    arguments: list[Any] = []
    for key, layout in kernels.layouts.items():
        packed: Packed
        if key.argument == "distance":
            metric = problems[key.metric] if variant.is_per_feature(key.metric) else None
            packed = pack_distance(problems[key.x], problems[key.y], metric, layout)
        else:
            origin = None if variant.sweep.origin is None else problems[variant.sweep.origin]
            packed = pack_dot(problems.get(key.x), problems[key.y], origin, layout)
        arguments += [*packed, layout.width] if shape.features else packed
    return arguments


def _launch(kernel: Any, shape: Shape, programs: int, arguments: Sequence[Any]) -> None:
    # One grid axis: the others end at 65535.
    kernel[(programs,)](*arguments, num_warps=shape.warps, num_stages=shape.stages, **OPTIONS)
