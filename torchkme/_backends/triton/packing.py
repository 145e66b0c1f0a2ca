"""Operands for tensor cores: centred, scaled into float16's range and split into a high and a low half.

Three half-precision products then give 22 bits, at twice the rate of three TF32 products.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchkme._backends.triton.code import OPTIONS

TOP = 2.0**14  # what the largest magnitude is scaled to
LEAST = 1e-30  # a magnitude below this counts as this, which keeps the scales finite
ROW_MULTIPLE = 128  # rows are padded with zeros to whole tiles, so the loop needs no masks
_ROWS, _FEATURES = 64, 32


class Layout(NamedTuple):
    dtype: torch.dtype
    pieces: int
    width: int  # padded

    @property
    def real(self) -> torch.dtype:
        return torch.float64 if self.dtype is torch.float64 else torch.float32


class Packed(NamedTuple):
    """Every tensor has a batch axis. With X and Y the packed points, ``q = unit * q(X, Y)``."""

    x: Tensor  # (padded n, pieces, padded d)
    y: Tensor
    x_norms: Tensor  # (padded n,)
    y_norms: Tensor
    unit: Tensor  # ()
    restore: Tensor  # (d,): turns a weighted sum of Y, or of X - Y, into the operand's units, times the metric


def pack_distance(x: Tensor, y: Tensor, metric: Tensor | None, layout: Layout) -> Packed:
    """One scale serves all features. A per-feature metric goes into the points."""
    centre = x.mean(1, dtype=layout.real).nan_to_num_(0, 0, 0)
    reach = _reach([x] if x is y else [x, y], centre, layout)
    root = torch.ones_like(reach) if metric is None else metric.double().sqrt()
    step = (reach * root).amax(1, keepdim=True) / TOP
    scales = root / step
    left = _pack(x, centre, scales, layout)
    right = left if x is y else _pack(y, centre, scales, layout)
    return Packed(left[0], right[0], left[1], right[1], step.square(), (root * step).to(layout.real))


def pack_dot(x: Tensor | None, y: Tensor, origin: Tensor | None, layout: Layout) -> Packed:
    """Each feature of y has its own scale, which x undoes. Without x, y is only a right-hand side."""
    reach = _reach([y], origin, layout)
    right = _pack(y, origin, TOP / reach, layout)
    left, largest = right, reach
    if x is not None:
        largest = (_reach([x], None, layout) * reach).amax(1, keepdim=True)
        left = _pack(x, None, TOP * reach / largest, layout)
    return Packed(left[0], right[0], left[1], right[1], largest / TOP**2, (reach / TOP).to(layout.real))


def pack_columns(narrow: Tensor, dtype: torch.dtype) -> Tensor:
    """An operand that is too narrow for the tensor cores, as (batch, d, padded n)."""
    return torch.nn.functional.pad(narrow.mT.to(dtype), (0, -narrow.shape[1] % ROW_MULTIPLE)).contiguous()


def _reach(samples: list[Tensor], centre: Tensor | None, layout: Layout) -> Tensor:
    """Each feature's largest finite distance from the centre, in float64."""
    batch, _, width = samples[0].shape
    reach = samples[0].new_full((batch, width), LEAST, dtype=layout.real)
    for points in samples:
        blocks = triton.cdiv(points.shape[1], 8 * _ROWS) * triton.cdiv(width, _FEATURES)
        _reach_kernel[(batch * blocks,)](points, centre, reach, *_sizes(points), blocks, _ROWS, _FEATURES, **OPTIONS)
    return reach.double()


def _pack(points: Tensor, centre: Tensor | None, scales: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    batch, padded = len(points), triton.cdiv(points.shape[1], ROW_MULTIPLE) * ROW_MULTIPLE
    packed = points.new_empty((batch, padded, layout.pieces, layout.width), dtype=layout.dtype)
    norms = points.new_empty((batch, padded), dtype=layout.real)
    blocks, settings = padded // _ROWS, (layout.width, layout.pieces, _ROWS, _FEATURES)
    _pack_kernel[(batch * blocks,)](
        points, centre, scales.contiguous(), packed, norms, *_sizes(points), blocks, *settings, **OPTIONS
    )
    return packed, norms


def _sizes(points: Tensor) -> tuple[int, int, int]:
    return points.shape[1], points.shape[2], points.stride(0)


_ANY = {"do_not_specialize": ["n", "stride", "blocks"], "do_not_specialize_on_alignment": ["points", "centre"]}


@triton.jit(**_ANY)
def _reach_kernel(  # type: ignore[no-untyped-def]
    points, centre, reach, n: tl.int64, width, stride: tl.int64, blocks, ROWS: tl.constexpr, FEATURES: tl.constexpr
):
    program = tl.program_id(0).to(tl.int64)
    problem = program // blocks
    across = (width + FEATURES - 1) // FEATURES
    features = program % blocks % across * FEATURES + tl.arange(0, FEATURES)
    top = program % blocks // across * 8 * ROWS
    largest = tl.full((ROWS, FEATURES), 0, reach.dtype.element_ty)
    for start in range(top, tl.minimum(top + 8 * ROWS, n), ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        moved = _centred(points + problem * stride, centre, problem, rows, features, n, width, largest.dtype)
        largest = tl.maximum(largest, tl.where(tl.abs(moved) < float("inf"), tl.abs(moved), 0.0))
    tl.atomic_max(reach + problem * width + features, tl.max(largest, 0), features < width, sem="relaxed")


@triton.jit(**_ANY)
def _pack_kernel(  # type: ignore[no-untyped-def]
    points,
    centre,
    scales,
    packed,
    norms,
    n: tl.int64,
    width,
    stride: tl.int64,
    blocks,
    padded_width,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    problem = program // blocks
    rows = program % blocks * ROWS + tl.arange(0, ROWS)
    places = program * ROWS + tl.arange(0, ROWS)
    squares = tl.full((ROWS, FEATURES), 0, norms.dtype.element_ty)
    for start in range(0, padded_width, FEATURES):
        features = start + tl.arange(0, FEATURES)
        moved = _centred(points + problem * stride, centre, problem, rows, features, n, width, squares.dtype)
        scaled = moved * tl.load(scales + problem * width + features, features < width, 0.0).to(squares.dtype)[None, :]
        cells = packed + places[:, None] * (PIECES * padded_width) + features[None, :]
        high = scaled.to(packed.dtype.element_ty)
        tl.store(cells, high, features[None, :] < padded_width)
        if PIECES == 2:
            low = (scaled - high.to(squares.dtype)).to(high.dtype)
            tl.store(cells + padded_width, low, features[None, :] < padded_width)
        else:
            scaled = high.to(squares.dtype)
        squares += scaled * scaled
    tl.store(norms + places, tl.sum(squares, 1))


@triton.jit
def _centred(points, centre, problem, rows, features, n, width, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    mask = (rows[:, None] < n) & (features[None, :] < width)
    block = tl.load(points + rows[:, None] * width + features[None, :], mask, 0.0).to(dtype)
    if centre is not None:
        block -= tl.load(centre + problem * width + features, features < width, 0.0).to(dtype)[None, :]
    return tl.where(mask, block, 0.0)
