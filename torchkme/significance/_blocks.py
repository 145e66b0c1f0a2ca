"""The two-sample null in which blocks of rows change sides together.

A test is exact under any group of permutations, and a few hundred blocks give as good a null as single rows do.
Summing the Gram matrix over them first makes the permutations all but free. Blocks of consecutive rows keep the
dependence of a series.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchkme._out_of_core.rows import Rows, spans
from torchkme._progress import Advance, part_of
from torchkme.significance._candidates import Candidates
from torchkme.significance._result import epsilon
from torchkme.significance._serial import BLOCK_TIMES, Dependence, dependence_of
from torchkme.significance._shuffles import SCRATCH_ELEMENTS, half_block_sums, random_splits

_SMALLER_SIDE_BLOCKS, _MOST_BLOCKS = 100, 768
_FEWEST_SPLITS, _AMPLE_SPLITS = 40, 500  # the smallest p-value is 1 or 2 over their number
_TILE_ROWS = 256
# Tiles share their distances among the kernels. With few columns that saves little, and products can take linear time.
_NARROW, _LONG_BLOCK = 2, 64


class Side(NamedTuple):
    """The rows of one sample that the test reads."""

    blocks: np.ndarray  # (count, size), which may change sides
    rest: np.ndarray  # which fill no block, and stay

    @property
    def size(self) -> int:
        return self.blocks.size + self.rest.size


def block_and_gap(samples: Sequence[Rows]) -> tuple[int, int]:
    """The length of a block of consecutive rows, 1 unless a sample is a series, and the gap that ends it."""
    series = {sample: found for sample in samples if (found := dependence_of(sample)).is_serial}
    if not series:
        return 1, 0
    for sample, found in series.items():
        found.check_fades(2 * max(map(len, samples)), sample.name)  # the two together get the stricter check
    weights, names = [len(sample) for sample in series], " and ".join(sample.name for sample in series)
    time, rate = np.average([(found.time, 1 / found.markov_time) for found in series.values()], 0, weights)
    dependence = Dependence(float(time), float(1 / rate))
    shorter, longer = sorted(map(len, samples))
    dependence.check_fades(max(*weights, 0.6 * sum(weights)), names)
    for count in range(max(1, int(shorter / (BLOCK_TIMES * dependence.time))), shorter + 1):
        block = shorter // count
        splits = math.comb(count + longer // block, min(count, 20))
        can_shorten = shorter // (count + 1) >= 2 * dependence.cautious_time
        if splits >= (_AMPLE_SPLITS if can_shorten else _FEWEST_SPLITS):
            if count == 1:  # a sample that is not cut is like any stretch of the other
                return block, 0
            if block >= 0.75 * min(dependence.time, dependence.markov_time):
                return block, dependence.gap(block)
            break
    raise dependence.too_long(names)


def sides_for(sizes: Sequence[int], block: int, gap: int, random: np.random.Generator) -> list[Side]:
    """Runs of ``block`` rows less their gaps, joined at random into a few hundred blocks of equal size."""
    joined, sides = max(1, min(sizes) // block // _SMALLER_SIDE_BLOCKS), []
    for n in sizes:
        runs = random.permutation(n // block)[:, None] * block + np.arange(block - gap)
        count = min(len(runs) // joined, _MOST_BLOCKS)
        rest = np.concatenate([runs[count * joined :].ravel(), np.arange(len(runs) * block, n)])
        sides.append(Side(runs[: count * joined].reshape(count, -1), rest))
    return sides


def block_splits(sides: Sequence[Side], draws: int, random: np.random.Generator, device: torch.device) -> Tensor:
    """(draws, blocks) booleans that mark the blocks of x: first as observed, then at random."""
    first, total = len(sides[0].blocks), sum(len(side.blocks) for side in sides)
    splits = random_splits(draws, total, first, random, device)
    splits[0] = torch.arange(total, device=device) < first
    return splits


def block_mmd_draws(
    candidates: Candidates, samples: Sequence[Rows], sides: Sequence[Side], splits: Tensor, advance: Advance
) -> tuple[Tensor, Tensor]:
    """For each kernel, the MMD^2 under each split; and its rounding."""
    (x, y), (n, m) = samples, [side.size for side in sides]
    share, step = n / (n + m), 1 / n + 1 / m
    # (size, blocks, d): the tile between two members of every block adds straight onto the blocks' Gram matrix.
    parts = [sample[side.blocks.T.ravel()] for sample, side in zip(samples, sides, strict=True)]
    members = torch.cat([part.unflatten(0, (sides[0].blocks.shape[1], -1)) for part in parts], 1)
    gram = _block_gram(candidates, members, advance)
    linear, constant = gram.new_zeros(gram.shape[:2]), gram.new_zeros(len(gram))
    rests = [(x[sides[0].rest], 1 - share), (y[sides[1].rest], -share)]
    if rests := [(rest, weight * len(rest)) for rest, weight in rests if len(rest)]:
        points = torch.cat([members.flatten(0, 1), *[rest for rest, _ in rests]])
        pulls = torch.stack([weight * candidates.means(points, rest) for rest, weight in rests]).sum(0)
        on_members, *on_rests = pulls.split([members.shape[:2].numel(), *[len(rest) for rest, _ in rests]], 1)
        linear = 2 * on_members.unflatten(1, members.shape[:2]).sum(1)
        for pull, (_, weight) in zip(on_rests, rests, strict=True):
            constant += weight * pull.mean(1)
    dtype = candidates.dense(x.head, x.head).dtype
    rounding = epsilon(dtype) * torch.linalg.vector_norm(gram, math.inf, (1, 2)) / len(members) ** 2 * step
    # Every split's weights have the same sum, so the means of the Gram matrix come out as a linear term.
    means, mass = gram.mean(2), (len(sides[0].blocks) - share * members.shape[1])
    centred = gram.sub_(means[:, :, None]).sub_((means - means.mean(1, keepdim=True))[:, None]).to(dtype)
    linear, constant = linear + 2 * mass * means, constant - mass**2 * means.mean(1)
    values = []
    for batch in splits.split(max(1, SCRATCH_ELEMENTS // 4 // splits.shape[1])):
        weights = batch.to(dtype).sub_(share)
        forms = torch.stack([(weights @ matrix).mul_(weights).sum(1) for matrix in centred])
        values.append(forms + linear @ (batch.double() - share).T)
    return (torch.cat(values, 1) + constant[:, None]) * step**2, rounding


def _block_gram(candidates: Candidates, members: Tensor, advance: Advance) -> Tensor:
    """(kernels, blocks, blocks): the float64 sums of each kernel between blocks, from one triangle of tiles."""
    size, count, width = members.shape
    if width <= _NARROW and size >= _LONG_BLOCK:
        return _block_gram_by_products(candidates, members, advance)
    side = _TILE_ROWS if members.is_cpu else 4 * _TILE_ROWS
    groups, ranges = spans(size, max(1, side // count)), spans(count, math.ceil(count / max(1, count // side)))
    tiles = [(members[group, blocks], blocks) for group in groups for blocks in ranges]
    half = torch.zeros(len(candidates), count, count, dtype=torch.float64, device=members.device)
    for index, (left, rows) in enumerate(tiles):
        for right, columns in tiles[index:]:
            tile = candidates.dense(left.flatten(0, 1), right.flatten(0, 1))
            if len(left) > 1 or len(right) > 1:
                tile = tile.view(len(tile), *left.shape[:2], *right.shape[:2]).sum(1).sum(2)
            half[:, rows, columns].add_(tile, alpha=0.5 if right is left else 1)
        advance((len(tiles) - index) / math.comb(len(tiles) + 1, 2))
    for matrix in half:
        matrix += matrix.T.clone()
    return half


def _block_gram_by_products(candidates: Candidates, members: Tensor, advance: Advance) -> Tensor:
    (size, count), points, sums = members.shape[:2], members.flatten(0, 1), []
    owners = torch.arange(count, device=members.device).repeat(size)
    for kernel in candidates.kernels:
        gram = kernel(points).centrable()
        half = half_block_sums(gram, owners, owners >= 0, count, part_of(advance, 1 / len(candidates)))
        sums.append(half + half.T + gram.diagonal().view(size, count).sum(0, dtype=torch.float64).diag())
    return torch.stack(sums)
