"""A kernel that only a formula can give, ``exp(-|x - y|_1 / s)``, beside KeOps and dense PyTorch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchkme as kme
from benchmarks import dense
from benchmarks.runner import OURS, Case, Contenders
from benchmarks.suites.losses import paired_samples, two_samples
from torchkme.kernels import Formula


def cityblock(x: Any, y: Any, rate: float) -> Any:
    return ((x - y).abs().sum(-1) * -rate).exp()


def lazy_gram(x: Tensor, y: Tensor) -> Any:
    import pykeops
    from pykeops.torch import LazyTensor

    pykeops.set_verbose(False)
    return cityblock(LazyTensor(x[:, None]), LazyTensor(y[None]), 1 / x.shape[1])


def cdist_gram(x: Tensor, y: Tensor) -> Tensor:
    return (torch.cdist(x, y, p=1) * (-1 / x.shape[1])).exp()


def broadcast_gram(x: Tensor, y: Tensor) -> Tensor:
    """The form that torch.compile can fuse."""
    return cityblock(x[:, None], y[None], 1 / x.shape[1])


def mmd(n: int, d: int, device: torch.device) -> Contenders:
    def keops(x: Tensor, y: Tensor) -> Tensor:
        xx, yy, xy = [lazy_gram(a, b).sum(1).sum() for a, b in ((x, x), (y, y), (x, y))]
        return (xx + yy - 2 * xy) / n**2

    (x, y), kernel = two_samples(n, d, device), Formula(cityblock, rate=1 / d).to(device)
    return {
        OURS: dense.step(kme.mmd2, x, y, kernel),
        "KeOps": dense.step(keops, x, y),
        "dense": dense.step(partial(dense.mmd2, cdist_gram), x, y),
        "compiled": dense.step(torch.compile(partial(dense.mmd2, broadcast_gram), dynamic=False), x, y),
    }


def hsic(n: int, d: int, device: torch.device) -> Contenders:
    def keops(x: Tensor, y: Tensor) -> Tensor:
        K, L = lazy_gram(x, x), lazy_gram(y, y)
        a, b = K.sum(1), L.sum(1)
        return ((K * L).sum(1).sum() - 2 * (a * b).mean() + a.mean() * b.mean()) / n**2

    (x, y), kernel = paired_samples(n, d, d, device), Formula(cityblock, rate=1 / d).to(device)
    return {
        OURS: dense.step(kme.hsic, x, y, kernel, kernel),
        "KeOps": dense.step(keops, x, y),
        "dense": dense.step(partial(dense.hsic, cdist_gram, cdist_gram), x, y),
        "compiled": dense.step(torch.compile(partial(dense.hsic, broadcast_gram, broadcast_gram), dynamic=False), x, y),
    }


def product(n: int, d: int, device: torch.device) -> Contenders:
    (x, y), kernel = two_samples(n, d, device), Formula(cityblock, rate=1 / d).to(device)
    v = torch.randn(n, 1, device=device)
    compiled = torch.compile(lambda x, y, v: (broadcast_gram(x, y) * v.T).sum(1, keepdim=True), dynamic=False)
    return {
        OURS: lambda: kernel(x, y) @ v,
        "KeOps": lambda: lazy_gram(x, y) @ v,
        "dense": lambda: cdist_gram(x, y) @ v,
        "compiled": lambda: compiled(x, y, v),
    }


def cases(device: torch.device) -> Iterator[Case]:
    for name, build, n, d in [
        ("MMD", mmd, 128, 16),
        ("MMD", mmd, 4096, 3),
        ("MMD", mmd, 1900, 12),
        ("MMD", mmd, 2048, 64),
        ("HSIC", hsic, 4096, 3),
        ("K @ v", product, 128, 3),
        ("K @ v", product, 8192, 3),
    ]:
        yield Case(f"Formula {name} n={n} d={d}", partial(build, n, d, device), 2 if n >= 1900 else None)
