# mypy: allow-untyped-defs
"""Operands for tensor cores: centred, scaled into float16's range and split into a high and a low half.

Three half-precision products then give 22 bits, at twice the rate of three TF32 products. Packing takes two launches:
one finds each feature's reach, and one scales and splits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from torchkme._backends.triton.schedule import Buffer, Schedule

TOP = 2.0**14  # what the largest magnitude is scaled to
LEAST = 1e-30  # a magnitude below this counts as this, which keeps the scales finite
ROW_MULTIPLE = 128  # rows are padded with zeros to whole tiles, so the loop needs no masks
_ROWS, _FEATURES = 32, 64
_REACH_PROGRAMS = 256  # for each run of features; more would queue up at the same few cells


class Layout(NamedTuple):
    dtype: torch.dtype
    pieces: int
    width: int  # padded

    @property
    def real(self) -> torch.dtype:
        return torch.float64 if self.dtype is torch.float64 else torch.float32


class Packed(NamedTuple):
    """Every buffer has a batch axis. With X and Y the packed points, ``q = unit * q(X, Y)``."""

    x: Buffer  # (padded n, pieces, padded d)
    y: Buffer
    x_norms: Buffer  # (padded n,)
    y_norms: Buffer
    unit: Buffer  # ()
    restore: Buffer  # (d,): turns a weighted sum of Y, or of X - Y, into the operand's units, times the metric


def pack(
    schedule: Schedule, is_distance: bool, x: Buffer | None, y: Buffer, given: Buffer | None, layout: Layout
) -> Packed:
    """For a distance, one scale serves all features, and a ``given`` per-feature metric goes into the points.

    For a dot product, each feature of y, less a ``given`` origin, has its own scale, which x undoes. Without x, y is
    only a right-hand side.
    """
    batch, m, width = y.shape
    x = None if is_distance and x is y else x
    n = 0 if x is None else x.shape[1]
    features = min(_FEATURES, triton.next_power_of_2(layout.width))
    span = triton.cdiv(n + m, _ROWS * _REACH_PROGRAMS) * _ROWS
    programs = (triton.cdiv(n, span) + triton.cdiv(m, span)) * triton.cdiv(width, features)
    shared = {
        "x": x,
        "y": y,
        "n": n,
        "m": m,
        "x_stride": x.stride if x else 0,
        "y_stride": y.stride,
        "width": width,
        "centre": schedule.scratch((batch, width), layout.real) if is_distance else given,
        "reach": schedule.scratch((batch, 2, width), layout.real, zeroed=True),
        "DISTANCE": is_distance,
        "ROWS": _ROWS,
        "FEATURES": features,
    }
    schedule.launch(_reach_kernel, batch * programs, shared | {"programs": programs, "span": span})

    def room(rows: int) -> tuple[Buffer, Buffer]:
        points = schedule.scratch((batch, _padded(rows), layout.pieces, layout.width), layout.dtype)
        return points, schedule.scratch((batch, _padded(rows)), layout.real)

    packed_y, y_norms = room(m)
    packed_x, x_norms = room(n) if n else (packed_y, y_norms)
    unit, restore = schedule.scratch((batch,), torch.float64), schedule.scratch((batch, width), layout.real)
    metric = given if is_distance else None
    arguments = shared | {
        "metric": metric,
        "metric_stride": metric.stride if metric else 0,
        "packed_x": packed_x,
        "packed_y": packed_y,
        "x_norms": x_norms,
        "y_norms": y_norms,
        "unit": unit,
        "restore": restore,
        "padded_n": _padded(n),
        "padded_m": _padded(m),
        "padded_width": layout.width,
        "PIECES": layout.pieces,
        "TOP": TOP,
        "LEAST": LEAST,
    }
    schedule.launch(_pack_kernel, batch * (_padded(n) + _padded(m)) // _ROWS, arguments)
    return Packed(packed_x, packed_y, x_norms, y_norms, unit, restore)


def pack_columns(schedule: Schedule, narrow: Buffer, dtype: torch.dtype) -> Buffer:
    """An operand that is too narrow for the tensor cores, as (batch, d, padded n)."""
    batch, n, width = narrow.shape
    columns = schedule.scratch((batch, width, _padded(n)), dtype)
    sizes = {"n": n, "stride": narrow.stride, "width": width, "ROWS": ROW_MULTIPLE}
    schedule.launch(
        _columns_kernel, batch * _padded(n) // ROW_MULTIPLE, {"narrow": narrow, "columns": columns, **sizes}
    )
    return columns


def _padded(rows: int) -> int:
    return triton.cdiv(rows, ROW_MULTIPLE) * ROW_MULTIPLE


# fmt: off
_SIZES = ["n", "m", "x_stride", "y_stride", "metric_stride", "padded_n", "padded_m", "programs", "span"]
_ANY = {"do_not_specialize": _SIZES, "do_not_specialize_on_alignment": ["x", "y", "centre", "metric"]}


@triton.jit(**_ANY)
def _reach_kernel(
    x, y, n: tl.int64, m: tl.int64, x_stride: tl.int64, y_stride: tl.int64, width, centre, reach,
    programs: tl.int64, span: tl.int64, DISTANCE: tl.constexpr, ROWS: tl.constexpr, FEATURES: tl.constexpr,
):
    """Each feature's largest finite distance from the centre, in y and in x. A distance's centre is found here."""
    program, across = tl.program_id(0).to(tl.int64), (width + FEATURES - 1) // FEATURES
    problem, top = program // programs, program % programs // across * span
    features = program % across * FEATURES + tl.arange(0, FEATURES)
    y += problem * y_stride
    if x is not None:
        x += problem * x_stride
    if not DISTANCE:
        middle = _entries(centre, problem * width, features, width, 0.0, reach.dtype.element_ty)
    elif x is None:
        middle = _sample_mean(y, m, features, width, reach.dtype.element_ty)
    else:
        middle = _sample_mean(x, n, features, width, reach.dtype.element_ty)
    if DISTANCE:
        tl.store(centre + problem * width + features, middle, features < tl.where(top == 0, width, 0))
    reach += problem * 2 * width
    if top < m:
        _widen(reach, y, middle, top, tl.minimum(top + span, m), features, width, ROWS)
    elif x is not None:
        start = top - (m + span - 1) // span * span
        middle = middle if DISTANCE else tl.zeros_like(middle)
        _widen(reach + width, x, middle, start, tl.minimum(start + span, n), features, width, ROWS)


@triton.jit
def _sample_mean(points, n, features, width, dtype: tl.constexpr):
    """Of one row from each of 64 equal runs. Any centre is correct, and this one is nearly as close as the mean."""
    runs = tl.arange(0, 64).to(tl.int64)
    rows = (runs * n + runs * 2654435761 % n) // 64
    block = _moved(points, tl.zeros(features.shape, dtype), rows, n, features, width)
    return tl.sum(tl.where(tl.abs(block) < float("inf"), block / 64, 0.0), 0)


@triton.jit
def _widen(reach, points, middle, top, end, features, width, ROWS: tl.constexpr):
    largest = tl.zeros((ROWS, features.shape[0]), middle.dtype)
    for start in range(top, end, ROWS):
        sizes = tl.abs(_moved(points, middle, start + tl.arange(0, ROWS).to(tl.int64), end, features, width))
        largest = tl.maximum(largest, tl.where(sizes < float("inf"), sizes, 0.0))
    tl.atomic_max(reach + features, tl.max(largest, 0), features < width, sem="relaxed")


@triton.jit(**_ANY)
def _pack_kernel(
    x, y, n: tl.int64, m: tl.int64, x_stride: tl.int64, y_stride: tl.int64, width, centre, reach, metric,
    packed_x, packed_y, x_norms, y_norms, unit, restore,
    padded_n: tl.int64, padded_m: tl.int64, metric_stride: tl.int64, padded_width,
    PIECES: tl.constexpr, TOP: tl.constexpr, LEAST: tl.constexpr,
    DISTANCE: tl.constexpr, ROWS: tl.constexpr, FEATURES: tl.constexpr,
):
    first = tl.program_id(0).to(tl.int64) * ROWS
    problem, top = first // (padded_n + padded_m), first % (padded_n + padded_m)
    reach += problem * 2 * width
    largest = tl.zeros((256,), tl.float64)
    for start in range(0, width, 256):
        run = start + tl.arange(0, 256)
        of_y, of_x = _reaches(reach, run, width, LEAST)
        roots = tl.sqrt(_entries(metric, problem * metric_stride, run, width, 1.0, tl.float64))
        sizes = tl.maximum(of_x, of_y) * roots if DISTANCE else of_x * of_y
        largest = tl.maximum(largest, tl.where(run < width, sizes, 0.0))
    step = tl.max(largest, 0) / TOP
    tl.store(unit + problem, step * step if DISTANCE else step / TOP, top == 0)

    is_y = top < padded_m
    rows = tl.where(is_y, top, top - padded_m) + tl.arange(0, ROWS)
    places = problem * tl.where(is_y, padded_m, padded_n) + rows
    squares = tl.zeros((ROWS, FEATURES), y_norms.dtype.element_ty)
    for start in range(0, padded_width, FEATURES):
        features = start + tl.arange(0, FEATURES)
        middle = _entries(centre, problem * width, features, width, 0.0, squares.dtype)
        if DISTANCE:
            root = tl.sqrt(_entries(metric, problem * metric_stride, features, width, 1.0, tl.float64))
            scales, undone = root / step, root * step
        else:
            extent = _reaches(reach, features, width, LEAST)[0]
            scales, undone = tl.where(is_y, TOP / extent, extent / step), extent / TOP
            middle = tl.where(is_y, middle, 0.0)
        tl.store(restore + problem * width + features, undone, features < tl.where(top == 0, width, 0))
        moved = _moved(y + problem * y_stride, middle, rows, tl.where(is_y, m, 0), features, width)
        if x is not None:
            moved += _moved(x + problem * x_stride, middle, rows, tl.where(is_y, 0, n), features, width)
        scaled = moved * tl.where(features < width, scales, 0.0).to(squares.dtype)[None, :]
        cells = tl.where(is_y, packed_y, packed_x) + places[:, None] * (PIECES * padded_width) + features[None, :]
        high = scaled.to(packed_y.dtype.element_ty)
        tl.store(cells, high, features[None, :] < padded_width)
        if PIECES == 2:
            tl.store(cells + padded_width, scaled - high.to(squares.dtype), features[None, :] < padded_width)
        else:
            scaled = high.to(squares.dtype)
        squares += scaled * scaled
    tl.store(tl.where(is_y, y_norms, x_norms) + places, tl.sum(squares, 1))
# fmt: on


@triton.jit(do_not_specialize=["n", "stride"], do_not_specialize_on_alignment=["narrow"])
def _columns_kernel(narrow, columns, n: tl.int64, stride: tl.int64, width, ROWS: tl.constexpr):
    first, padded = tl.program_id(0).to(tl.int64) * ROWS, (n + ROWS - 1) // ROWS * ROWS
    problem, rows = first // padded, first % padded + tl.arange(0, ROWS)
    for k in range(width):
        column = tl.load(narrow + problem * stride + rows * width + k, rows < n, 0.0)
        tl.store(columns + (problem * width + k) * padded + rows, column)


@triton.jit
def _reaches(reach, features, width, LEAST: tl.constexpr):
    of_y = tl.maximum(_entries(reach, 0, features, width, 0.0, tl.float64), LEAST)
    return of_y, tl.maximum(_entries(reach, width, features, width, 0.0, tl.float64), LEAST)


@triton.jit
def _entries(vector, start, features, width, absent: tl.constexpr, dtype: tl.constexpr):
    entries = tl.full(features.shape, absent, dtype)
    if vector is not None:
        entries = tl.load(vector + start + features, features < width, absent).to(dtype)
    return entries


@triton.jit
def _moved(points, middle, rows, end, features, width):
    mask = (rows[:, None] < end) & (features[None, :] < width)
    block = tl.load(points + rows[:, None] * width + features[None, :], mask, 0.0).to(middle.dtype)
    return tl.where(mask, block - middle[None, :], 0.0)
