"""Random orders and splits of rows, and the quadratic forms that they give."""

import numpy as np
import torch
from torch import Tensor

from torchkme.gram import LazyGram

SCRATCH_ELEMENTS = 2**23  # of the largest array in one batch of permutations


def random_orders(count: int, n: int, random: np.random.Generator, device: torch.device) -> Tensor:
    """(count, n): each row is a uniformly random permutation."""
    if device.type == "cpu":
        orders = np.tile(np.arange(n), (count, 1))
        return torch.from_numpy(random.permuted(orders, axis=1, out=orders))
    generator = torch.Generator(device).manual_seed(int(random.integers(2**62)))
    return torch.randint(2**62, (count, n), generator=generator, device=device).argsort(1)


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
    """``v' K v`` for each column v, from one triangle of K, which is half the work of ``K @ v``."""
    halves = (gram.triu() @ vectors).addcmul_(diagonal[:, None], vectors, value=0.5)
    return 2 * halves.mul_(vectors).sum(0).double()
