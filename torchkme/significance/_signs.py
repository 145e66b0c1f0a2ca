"""The wild bootstrap: the null of a sum over pairs of rows, from random signs on the rows."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchkme._progress import Advance, part_of
from torchkme.gram import LazyGram
from torchkme.significance._result import epsilon
from torchkme.significance._serial import BLOCK_TIMES, Dependence
from torchkme.significance._shuffles import half_block_sums

_FEWEST_BLOCKS = 10  # which have 512 distinct patterns of signs
_MOST_SIGNS = 256  # beyond so many, blocks share a sign at random; the null is as good, and cheaper


def signed_block_and_gap(dependence: Dependence, n: int, name: str) -> tuple[int, int]:
    """The consecutive rows that share a sign, and how many of them are a gap."""
    if not dependence.is_serial:
        return 1, 0
    dependence.check_fades(n, name)
    block = max(2, n // max(_FEWEST_BLOCKS, int(n / (BLOCK_TIMES * dependence.time))))
    return block, dependence.gap(block)


def signed_draws(
    grams: Sequence[LazyGram], block: int, gap: int, draws: int, random: np.random.Generator, advance: Advance
) -> tuple[Tensor, Tensor]:
    """For each matrix, the mean of ``s_i s_j K_ij`` with all signs 1, then with random ones; and its rounding."""
    n, device = grams[0].shape[0], grams[0].device
    runs, position = np.divmod(np.arange(n), block)
    count = min(math.ceil(n / block), _MOST_SIGNS)
    owners = torch.from_numpy(random.permutation(math.ceil(n / block))[runs] % count).to(device)
    kept = torch.from_numpy(position < block - gap).to(device)
    # Plain signs on a few skewed blocks would reject too often; normal multipliers have the heavier tail.
    shape = (count, draws)
    signs = torch.from_numpy(random.choice([-1.0, 1.0], shape) if block == 1 else random.normal(size=shape)).to(device)
    signs[:, 0] = 1
    values, rounding = [], []
    for gram in grams:
        diagonal = gram.diagonal() * kept
        half = half_block_sums(gram, owners, kept, count, part_of(advance, 1 / len(grams)))
        values.append(2 * ((half @ signs) * signs).sum(0) + diagonal.sum(dtype=torch.float64))
        rounding.append(epsilon(gram.dtype) * half.norm())
    return torch.stack(values) / kept.sum() ** 2, torch.stack(rounding) / kept.sum() ** 2
