"""Random orders and splits of rows, and the quadratic forms that they give."""

import numpy as np
import torch
from torch import Tensor

from torchkme._out_of_core.rows import spans
from torchkme._progress import Advance
from torchkme.gram import LazyGram

SCRATCH_ELEMENTS = 2**23  # of the largest array in one batch of permutations


def random_orders(count: int, n: int, random: np.random.Generator, device: torch.device) -> Tensor:
    """(count, n): each row is a uniformly random permutation."""
    if device.type == "cpu":
        orders = np.tile(np.arange(n), (count, 1))
        return torch.from_numpy(random.permuted(orders, axis=1, out=orders))
    generator = torch.Generator(device).manual_seed(int(random.integers(2**62)))
    return torch.randint(2**62, (count, n), generator=generator, device=device).argsort(1)


def block_orders(count: int, n: int, block: int, random: np.random.Generator, device: torch.device) -> Tensor:
    """(count, n): random orders of the blocks of consecutive rows. Rows that fill no block stay last."""
    orders = random_orders(count, n // block, random, device)
    if block == 1:
        return orders
    rows = (orders[:, :, None] * block + torch.arange(block, device=device)).flatten(1)
    return torch.cat([rows, torch.arange(rows.shape[1], n, device=device).expand(count, -1)], 1)


def some_shifts(count: int, draws: int, random: np.random.Generator) -> Tensor:
    """0, and then other shifts below ``count`` in a random order: ``draws`` in all, if there are so many."""
    return torch.from_numpy(np.append(0, 1 + random.choice(count - 1, min(draws, count) - 1, replace=False)))


def random_splits(count: int, n: int, size: int, random: np.random.Generator, device: torch.device) -> Tensor:
    """(count, n) booleans: each row marks a uniformly random subset of ``size`` positions."""
    if device.type != "cpu":
        return random_orders(count, n, random, device) < size
    # Selecting the smallest keys is vectorised, and several times faster than shuffling.
    keys = random.bit_generator.random_raw((count * n + 1) // 2).view(np.uint32)[: count * n].reshape(count, n)
    parted = np.partition(keys, size, axis=1)
    splits = torch.from_numpy(keys < parted[:, size, None])
    (tied,) = (parted[:, :size].max(1) == parted[:, size]).nonzero()
    if len(tied):
        splits[tied] = random_splits(len(tied), n, size, random, device)
    return splits


def quadratic_forms(gram: LazyGram, diagonal: Tensor, vectors: Tensor) -> Tensor:
    """``v' K v`` for each column v."""
    halves = gram.half_product(vectors).addcmul_(diagonal[:, None], vectors, value=0.5)
    return 2 * halves.mul_(vectors).sum(0).double()


def half_block_sums(gram: LazyGram, owners: Tensor, kept: Tensor, count: int, advance: Advance) -> Tensor:
    """A float64 H such that ``H + H'`` sums the matrix over the distinct pairs of kept rows, block by block."""
    half = torch.zeros(count, count, dtype=torch.float64, device=gram.device)
    for batch in spans(count, max(16, SCRATCH_ELEMENTS // len(owners))):
        members = (owners[:, None] == torch.arange(batch.start, batch.stop, device=gram.device)) & kept[:, None]
        half[:, batch].index_add_(0, owners[kept], gram.half_product(members.to(gram.dtype))[kept].double())
        advance((batch.stop - batch.start) / count)
    return half
