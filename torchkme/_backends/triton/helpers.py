# mypy: allow-untyped-defs
"""The parts of a sweep that are the same for every term. Generated kernels call them, and Triton inlines them.

A tile's rows start at ``top`` and its columns at ``left``; ``lanes`` and ``steps`` count them from 0. ``pieces`` is a
tuple of a float16 high and low half, or of one tensor.
"""

import math

import triton
import triton.language as tl

from torchkme._backends.triton import packing

SCAN = tl.constexpr(512)
_TOP, _LEAST = tl.constexpr(packing.TOP), tl.constexpr(packing.LEAST)
_TURN, _LOG2_E = tl.constexpr(2 * math.pi), tl.constexpr(math.log2(math.e))
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding and subtracting it rounds a float32 to a whole number
_TINY = tl.constexpr(2.0**-126)  # the hardware takes a smaller float32 for 0


@triton.jit
def locate(first_program, n, splits, ROWS: tl.constexpr, PARTS: tl.constexpr):
    """How many programs a problem has; then this one's problem, place among them, run of columns and first row."""
    program = first_program + tl.program_id(0) // PARTS
    programs = (n + (ROWS * PARTS - 1)) // (ROWS * PARTS) * splits
    problem, place = program // programs, program % programs
    split = place % splits
    top = (place // splits * PARTS + tl.program_id(0) % PARTS) * ROWS
    return programs, problem, place, split, top


@triton.jit
def unmasked_bounds(first, last, m, corner, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Where the whole tiles end, and where those that meet the diagonal at column ``corner`` begin and end."""
    whole = tl.minimum(last + (COLUMNS - 1), m) // COLUMNS * COLUMNS
    diagonal = tl.minimum(tl.maximum(corner, first), whole)
    beyond = tl.minimum(tl.maximum(corner + (ROWS if ROWS > COLUMNS else COLUMNS), first), whole)
    return whole, diagonal, beyond


@triton.jit
def diagonal_steps(lanes, top, left):
    """For each row, the step at which j == i, in 32 bits. Far from the diagonal it is merely outside the tile."""
    return lanes + tl.maximum(tl.minimum(top - left, 65536), -65536).to(tl.int32)


@triton.jit
def scan_for_nonfinite(found, points, size, place, programs):
    """``found`` with a NaN if this program's share of the points has a NaN or an infinity."""
    for start in range(place * SCAN, size, programs * SCAN):
        cells = start + tl.arange(0, SCAN)
        found += tl.load(points + cells, cells < size, 0.0).to(found.dtype) * 0
    return found


@triton.jit
def report_nonfinite(total, found):
    zero_or_nan = tl.sum(found, 0).to(tl.float64)
    tl.atomic_add(total, zero_or_nan, zero_or_nan != 0, sem="relaxed")


@triton.jit
def add_to(cells, values, mask):
    """Nothing reads an output during the kernel, so no ordering is needed."""
    tl.atomic_add(cells, values.to(cells.dtype.element_ty), mask, sem="relaxed")


@triton.jit
def raise_to(cells, values, mask):
    tl.atomic_max(cells, values, mask, sem="relaxed")


@triton.jit
def kahan_add(total, lost, addend):
    """The new total, and what its rounding lost: a row may have 10^8 columns."""
    step = addend + lost
    grown = total + step
    return grown, step - (grown - total)


@triton.jit
def load_chunk(points, indices, exists, features, width):
    """(features, points). A load with three axes would spread the features of all later steps across threads."""
    cells = points + indices[None, :] * width + features[:, None]
    return tl.load(cells, exists[None, :] & (features < width)[:, None], 0.0)


@triton.jit
def within_one_turn(phase):
    turns = (phase * (1 / _TURN) + _ROUNDER) - _ROUNDER
    return phase - turns * _TURN


@triton.jit
def inverse_root(base, HAS_POLE: tl.constexpr):
    """At a pole it is 0."""
    if base.dtype == tl.float64:
        root, at_pole = 1 / tl.sqrt(base), base == 0
    else:
        root, at_pole = tl.rsqrt(base), base < _TINY
    if HAS_POLE:
        root = tl.where(at_pole, 0.0, root)
    return root


@triton.jit
def log2_of_sum(z, OFFSET: tl.constexpr):
    """``log2(z + OFFSET)``, with what the sum's rounding lost, which a large power would magnify."""
    base = z + OFFSET
    lost = tl.where(z < 1, z - (base - OFFSET), 0.0) / base
    return tl.log2(base) + lost * _LOG2_E


@triton.jit
def rounded_product(tile, factor):
    """The compiler cannot fuse this with a later sum, so a large exponent less its own peak is exactly 0."""
    zeros = tl.full(tile.shape, 0, tile.dtype)
    return tl.fma(tile, zeros + factor, zeros)


@triton.jit
def rough_log2(values):
    """To within 0.1, from the bits. What is not positive gives minus infinity."""
    if values.dtype == tl.float64:
        logarithms = (values.to(tl.int64, bitcast=True) >> 32).to(tl.float64) * 2.0**-20 - 1023
    else:
        logarithms = values.to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23 - 127
    return tl.where(values > 0, logarithms, -float("inf"))


@triton.jit
def envelope(exponent, cap):
    """Kept finite, as a zero weight may hide an entry far above the others of its row. A NaN stays one."""
    return tl.exp2(tl.where(exponent > cap, cap, exponent))


@triton.jit
def load_pieces(packed, indices, features, width, PIECES: tl.constexpr):
    """(points, features) of packed points, whose padding spares the masks."""
    cells = indices[:, None] * (PIECES * width) + features[None, :]
    high = tl.load(packed + cells)
    return (high, tl.load(packed + (cells + width))) if PIECES == 2 else (high,)


@triton.jit
def split(tile, PIECES: tl.constexpr):
    high = tile.to(tl.float16)
    return (high, (tile - high.to(tl.float32)).to(tl.float16)) if PIECES == 2 else (high,)


@triton.jit
def join(pieces, dtype: tl.constexpr):
    whole = pieces[0].to(dtype)
    if len(pieces) == 2:
        whole += pieces[1].to(dtype)
    return whole


@triton.jit
def transpose(pieces):
    return (tl.trans(pieces[0]), tl.trans(pieces[1])) if len(pieces) == 2 else (tl.trans(pieces[0]),)


@triton.jit
def dot(left, right, dtype: tl.constexpr):
    """Of pieces. Tensor cores truncate as they add, so the small products go first, and every sum starts from 0."""
    if len(left) == 2:
        total = tl.dot(left[1], right[0], out_dtype=dtype)
        total = tl.dot(left[0], right[1], total, out_dtype=dtype)
        total = tl.dot(left[0], right[0], total, out_dtype=dtype)
    else:
        total = tl.dot(left[0], right[0], out_dtype=dtype)
    return total


@triton.jit
def row_units(tile):
    """For each row, the unit in which its weights fill float16's range."""
    return tl.maximum(tl.max(tl.abs(tile), 1), _LEAST) * (1 / _TOP)


@triton.jit
def exponent_shift(largest, TO: tl.constexpr = 4):
    """The whole number that brings a row's largest exponent near ``TO``.

    A higher one would cost the exponent more bits than it spares the small weights in float16.
    """
    return tl.floor(TO - tl.maximum(largest, TO - 126))


@triton.jit
def list_if_cancelled(lists, listed, tile, has_close_pair):
    """Lists the tile for repair if any row has a close pair. Returns whether it is accurate, and the new count."""
    cancelled = tl.max(has_close_pair.to(tl.int32), 0)
    accurate = cancelled == 0
    tl.store(lists + 1 + listed, tile, cancelled > 0)
    return accurate, listed + cancelled


@triton.jit
def store_weights(weights, units, pieces, unit, accurate, place, lanes, steps, GROUP: tl.constexpr):
    """Puts a tile at column ``place`` of its group; zeros if it is left to the repair."""
    cells = weights + place + (lanes[:, None] * (len(pieces) * GROUP) + steps[None, :])
    for piece in tl.static_range(len(pieces)):
        tl.store(cells + piece * GROUP, tl.where(accurate, pieces[piece], 0.0))
    tl.store(units + place // steps.shape[0] * lanes.shape[0] + lanes, tl.where(accurate, unit, 0.0))


@triton.jit
def multiply_stored(
    weights,
    units,
    packed,
    corner,
    end,
    lanes,
    features,
    width,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
):
    """The stored weights of the columns from ``corner`` to ``end``, times these features of their packed points."""
    total = tl.full((lanes.shape[0], features.shape[0]), 0, units.dtype.element_ty)
    run = tl.arange(0, DEPTH)
    for offset in range(0, (end - corner).to(tl.int32), DEPTH):
        stored = load_pieces(weights + offset, lanes, run, GROUP, PIECES)
        cells = packed + (corner + offset) * (PIECES * width) + (run[:, None] * (PIECES * width) + features[None, :])
        live = features[None, :] < width
        high = tl.load(cells, live, 0.0)
        points = (high, tl.load(cells + width, live, 0.0)) if PIECES == 2 else (high,)
        unit = tl.load(units + offset // COLUMNS * lanes.shape[0] + lanes)
        total += dot(stored, points, total.dtype) * unit[:, None]
    return total
