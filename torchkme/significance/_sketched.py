"""Permutation nulls in linear time.

A test is exact under any group of permutations, not only the full one. These groups are small enough that a few
hundred sums of features, taken in one pass over the rows, give the statistic for every member.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchkme._inputs import check_count, check_finite, check_fits, working_dtype
from torchkme._out_of_core.rows import Rows, pooled_rows, random_rows, spans
from torchkme._out_of_core.sketches import Sketch, check_sums, sketch_of
from torchkme._progress import Advance, part_of
from torchkme.features import is_stationary
from torchkme.kernels import Kernel
from torchkme.significance._blocks import Side
from torchkme.significance._result import epsilon
from torchkme.significance._shuffles import SCRATCH_ELEMENTS, some_shifts

_FEWEST_SEGMENTS, _RING_ELEMENTS = 128, 2**25
_GROUP_ROWS, _GROUP_BLOCKS = 8, 16


def sketched_mmd_draws(
    kernels: Sequence[Kernel],
    samples: tuple[Rows, Rows],
    sides: Sequence[Side],
    splits: Tensor,
    features: int,
    random: np.random.Generator,
    advance: Advance,
) -> tuple[Tensor, Tensor]:
    """For each kernel, the sketched MMD^2 under each split of the blocks; and its rounding."""
    (n, m), size = [side.size for side in sides], sides[0].blocks.shape[1]
    step, values, rounding = 1 / n + 1 / m, [], []
    per_row = part_of(advance, 1 / (len(kernels) * (n + m)))
    for kernel in kernels:
        sketch = _sketch(kernel, samples, features, random)
        xs, ys = [_block_sums(sketch, sample, side, per_row) for sample, side in zip(samples, sides, strict=True)]
        blocks, total = torch.cat([xs[:-1], ys[:-1]]), xs.sum(0) + ys.sum(0)
        check_sums(total, *samples)
        staying = xs[-1] - total * (n / (n + m))
        batches = splits.split(max(1, SCRATCH_ELEMENTS // max(blocks.shape)))
        values.append(torch.cat([torch.addmm(staying, part.double(), blocks).square_().sum(1) for part in batches]))
        rounding.append(epsilon(torch.float64) * (blocks / size).square().sum(1).max() * step)
    return torch.stack(values) * step**2, torch.stack(rounding)


def sketched_hsic_draws(
    kernels: Sequence[Sequence[Kernel]],
    samples: tuple[Rows, Rows],
    features: int,
    block: int | None,
    draws: int,
    random: np.random.Generator,
    advance: Advance,
) -> Tensor:
    """For each pair of a kernel of x and one of y, the sketched HSIC as observed and under the same null draws.

    Independent rows have ``block`` 1. Others are shifted in a ring, by whole blocks if there is a number.
    """
    sketches = [
        [_sketch(kernel, [sample], features, random) for kernel in own]
        for own, sample in zip(kernels, samples, strict=True)
    ]
    pairs, seed, values = list(itertools.product(*sketches)), int(random.integers(2**62)), []
    per_row = part_of(advance, 1 / (len(pairs) * len(samples[0])))
    for pair in pairs:
        same = np.random.default_rng(seed)
        if block == 1:
            values.append(_within_groups(pair, samples, draws, same, per_row))
        else:
            values.append(_in_a_ring(pair, samples, features, block or 1, draws, same, per_row))
    return torch.stack(values)


def _in_a_ring(
    sketches: Sequence[Sketch],
    samples: tuple[Rows, Rows],
    features: int,
    block: int,
    draws: int,
    random: np.random.Generator,
    per_row: Advance,
) -> Tensor:
    """The rows form a ring of equal segments, and a Fourier transform over those gives every shift by segments."""
    n, most = len(samples[0]), max(_FEWEST_SEGMENTS, min(draws, _RING_ELEMENTS // features**2))
    length = block * math.ceil(n / block / most)
    count, dtype = n // length, working_dtype(*[sample.head for sample in samples]).to_complex()
    shape = (count // 2 + 1, sketches[0].width, sketches[1].width)
    check_fits("The cross-covariances", shape, dtype, "Use fewer features.")
    check_finite(x=samples[0][count * length :], y=samples[1][count * length :])
    products = torch.zeros(shape, dtype=dtype, device=samples[0].device)
    sums = [products.new_zeros(width, dtype=torch.complex128) for width in shape[1:]]
    origins = [sketch.features(sample.head) for sketch, sample in zip(sketches, samples, strict=True)]
    for span in spans(length, max(1, 2 * min(sketch.batch_rows for sketch in sketches) // count)):
        rows = (np.arange(count)[:, None] * length + np.arange(span.start, span.stop)).ravel()
        left, right = [
            torch.fft.rfft((sketch.features(sample[rows]) - origin).unflatten(0, (count, -1)), dim=0).to(dtype)
            for sketch, sample, origin in zip(sketches, samples, origins, strict=True)
        ]
        products.baddbmm_(left.mH, right)
        per_row(len(rows))
        sums = [total + part[0].sum(0) for total, part in zip(sums, (left, right), strict=True)]
    products[0] -= (sums[0].outer(sums[1]) / length).to(dtype)  # the means are all at frequency 0
    norms = [
        torch.fft.irfft(part, count, dim=0).double().square_().sum(1) for part in products.flatten(1).split(2**12, 1)
    ]
    values = torch.stack(norms).sum(0)
    check_sums(values, *samples)
    return values[some_shifts(count, draws, random)] / (count * length) ** 2


def _within_groups(
    sketches: Sequence[Sketch], samples: tuple[Rows, Rows], draws: int, random: np.random.Generator, per_row: Advance
) -> Tensor:
    """Rows form random groups of 8, and the covariance within groups is a sum over 7 Hadamard contrasts.

    Moving row i of y to row ``i xor t`` only flips the signs of those contrasts. Each block of groups draws its own t.
    """
    n, device = len(samples[0]), samples[0].device
    if n < _GROUP_ROWS:
        raise ValueError(f"A sketched test needs at least {_GROUP_ROWS} rows, got {n}. Use features=None.")
    spare, grouped = np.split(random.permutation(n), [n % _GROUP_ROWS])
    check_finite(x=samples[0][spare], y=samples[1][spare])
    groups = grouped.reshape(-1, _GROUP_ROWS)
    blocks = np.array_split(groups, min(_GROUP_BLOCKS, len(groups)))
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64, device=device)
    contrasts = pair.kron(pair).kron(pair)[1:]
    dtype = working_dtype(*[sample.head for sample in samples])
    shape = (len(blocks), len(contrasts), sketches[0].width, sketches[1].width)
    check_fits("The cross-covariances", shape, dtype, "Use fewer features.")
    products = torch.zeros(shape, dtype=dtype, device=device)
    batch_groups = max(1, 2 * min(sketch.batch_rows for sketch in sketches) // _GROUP_ROWS)
    for product, block in zip(products, blocks, strict=True):
        for span in spans(len(block), batch_groups):
            left, right = [
                _contrasted(sketch.features(sample[block[span].T.ravel()]), contrasts).to(dtype)
                for sketch, sample in zip(sketches, samples, strict=True)
            ]
            product.baddbmm_(left.mT, right)
            per_row(block[span].size)
    parts = (part.double() for part in products.flatten(0, 1).flatten(1).split(2**14, 1))
    inner = sum((part @ part.T for part in parts), contrasts.new_zeros(()))
    check_sums(inner, *samples)
    moves = random.integers(_GROUP_ROWS, size=(draws, len(blocks)))
    moves[0] = 0
    signs = contrasts.T[torch.from_numpy(moves)].flatten(1)
    return ((signs @ inner) * signs).sum(1).clamp_min(0) / (groups.size * len(contrasts)) ** 2


def _sketch(kernel: Kernel, samples: Sequence[Rows], features: int, random: np.random.Generator) -> Sketch:
    """Fourier features where the kernel has them, else Nystrom features on random pooled rows."""
    rows = random_rows(samples, check_count(features, "features"), random)
    landmarks = None if is_stationary(kernel) else pooled_rows(samples, rows)
    if landmarks is not None:
        check_sums(landmarks, *samples)
    sketch = sketch_of(kernel, features, int(random.integers(2**62)), landmarks).to(samples[0].device)
    return sketch.for_points(samples[0].shape[1], None, samples[0].name)


def _block_sums(sketch: Sketch, sample: Rows, side: Side, per_row: Advance) -> Tensor:
    """The features summed over each block, and last over the rest."""

    def total(rows: np.ndarray) -> Tensor:
        rows, zero = np.sort(rows), torch.zeros(sketch.width, dtype=torch.float64, device=sample.device)
        per_row(len(rows))
        chunks = (sample[rows[span]] for span in spans(len(rows), sample.chunk_rows(sample.device)))
        return sum((sketch.moments(chunk)[0, :-1] for chunk in chunks), zero)

    blocks, (count, size) = side.blocks, side.blocks.shape
    if (at_once := sketch.batch_rows // size) < 8:
        sums = [total(block)[None] for block in blocks]
    else:  # a fused call for each would cost more than its rows
        sums = []
        for span in spans(count, at_once):
            batch = sketch.features(sample[blocks[span].ravel()])
            sums.append(batch.unflatten(0, (-1, size)).sum(1, dtype=torch.float64))
            per_row(len(batch))
    return torch.cat([*sums, total(side.rest)[None]])


def _contrasted(features: Tensor, contrasts: Tensor) -> Tensor:
    """(8 groups, width) to (7, groups, width)."""
    members = features.T.unflatten(1, (_GROUP_ROWS, -1))
    differences = members[:, 1:] - members[:, :1]  # exactly 0 for equal rows
    with torch.autocast(features.device.type, enabled=False):
        return (contrasts[:, 1:].to(features.dtype) @ differences).permute(1, 2, 0)
