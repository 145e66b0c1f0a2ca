"""MMD, HSIC and CKA: value and gradient in x, with n rows a side."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import torchkme as kme
from benchmarks import dense, keops
from benchmarks.runner import OURS, Case, Contenders
from torchkme import kernels

# name: bandwidth -> (our kernel, its dense twin)
OTHER_KERNELS = {
    "Laplace": lambda s: (kernels.Laplace(s), dense.radial(lambda r: (r * (-1 / s)).exp())),
    "Matern": lambda s: (
        kernels.Matern(s),
        dense.radial(lambda r: (1 + r * (3**0.5 / s)) * (r * (-(3**0.5) / s)).exp()),
    ),
    "RationalQuadratic": lambda s: (
        kernels.RationalQuadratic(s, 0.8),
        lambda x, y: (1 + dense.squared_distances(x, y) / (1.6 * s * s)) ** -0.8,
    ),
    "InverseMultiquadric": lambda s: (
        kernels.InverseMultiquadric(s),
        lambda x, y: (1 + dense.squared_distances(x, y) / (s * s)).rsqrt(),
    ),
    "Energy": lambda s: (kernels.Energy(), dense.radial(torch.neg)),
    "Polynomial": lambda s: (kernels.Polynomial(3, s**-2), lambda x, y: (x @ y.T * s**-2 + 1) ** 3),
}


def two_samples(n: int, d: int, device: torch.device, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    return torch.randn(n, d, device=device).to(dtype), (1.2 * torch.randn(n, d, device=device) + 0.5).to(dtype)


def paired_samples(n: int, d: int, e: int, device: torch.device) -> tuple[Tensor, Tensor]:
    x = torch.randn(n, d, device=device)
    return x, x[:, :e] + 0.5 * torch.randn(n, e, device=device)


def gaussian_mmd(
    n: int,
    d: int,
    device: torch.device,
    scales: Sequence[float] = (1.0,),
    dtype: torch.dtype = torch.float32,
    peers: Sequence[str] = ("dense",),
) -> Contenders:
    x, y = two_samples(n, d, device, dtype)
    bandwidth, gram = d**0.5, dense.gaussian(d**0.5, scales)
    wide = torch.promote_types(dtype, torch.float32)  # dense half-precision distances keep two digits
    contenders = {OURS: dense.step(kme.nn.MMDLoss(kernels.Gaussian(bandwidth, scales=scales)).to(device), x, y)}
    if "dense" in peers:
        contenders |= dense.eager_and_compiled(lambda x, y: dense.mmd2(gram, x.to(wide), y.to(wide)), x, y)
    if "differences" in peers:  # which the compiler fuses into one loop, and which wins with few features
        by_differences = partial(dense.mmd2, lambda x, y: ((x[:, None] - y).square().sum(-1) * (-0.5 / d)).exp())
        contenders["compiled differences"] = dense.step(torch.compile(by_differences, dynamic=False), x, y)
    if "keops" in peers:
        contenders |= {name: dense.step(loss, x, y) for name, loss in keops.mmd_losses(bandwidth).items()}
    return contenders


def median_mmd(n: int, d: int, device: torch.device) -> Contenders:
    def twin(x: Tensor, y: Tensor) -> Tensor:
        return dense.mmd2(dense.gaussian(dense.median(torch.cat([x, y]).detach()), ours.kernel.scales), x, y)

    (x, y), ours = two_samples(n, d, device), kme.nn.MMDLoss()
    return {OURS: dense.step(ours, x, y), **dense.eager_and_compiled(twin, x, y)}


def median_hsic(n: int, d: int, device: torch.device) -> Contenders:
    def twin(x: Tensor, y: Tensor) -> Tensor:
        return dense.hsic(dense.gaussian(dense.median(x)), dense.gaussian(dense.median(y)), x, y)

    x, y = paired_samples(n, d, 1, device)
    return {OURS: dense.step(kme.nn.HSICLoss(), x, y), **dense.eager_and_compiled(twin, x, y)}


def median_per_feature(n: int, d: int, device: torch.device) -> Contenders:
    x = torch.randn(n, d, device=device)
    return {OURS: lambda: kernels.Gaussian("median_per_feature").resolve(x).bandwidth}


def other_mmd(name: str, n: int, d: int, device: torch.device) -> Contenders:
    (kernel, gram), (x, y) = OTHER_KERNELS[name](d**0.5), two_samples(n, d, device)
    return {OURS: dense.step(kme.mmd2, x, y, kernel), **dense.eager_and_compiled(partial(dense.mmd2, gram), x, y)}


def dependence(name: str, n: int, d: int, e: int, device: torch.device) -> Contenders:
    x, y = paired_samples(n, d, e, device)
    loss, twin = {"HSIC": (kme.nn.HSICLoss, dense.hsic), "CKA": (kme.nn.CKALoss, dense.cka)}[name]
    ours = loss(kernels.Gaussian(d**0.5), kernels.Gaussian(e**0.5)).to(device)
    theirs = partial(twin, dense.gaussian(d**0.5), dense.gaussian(e**0.5))
    return {OURS: dense.step(ours, x, y), **dense.eager_and_compiled(theirs, x, y)}


def linear_cka(n: int, d: int, device: torch.device) -> Contenders:
    def twin(x: Tensor, y: Tensor) -> Tensor:
        x, y = x - x.mean(0), y - y.mean(0)
        return (x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm())

    x, y = paired_samples(n, d, d, device)
    ours = kme.nn.CKALoss(kernels.Linear(), kernels.Linear())
    return {OURS: dense.step(ours, x, y), **dense.eager_and_compiled(twin, x, y)}


def alone(name: str, n: int, d: int, device: torch.device) -> Contenders:
    return {OURS: dense.step(getattr(kme, name), *two_samples(n, d, device))}


def cases(device: torch.device) -> Iterator[Case]:
    both = ("dense", "keops")
    for n, d, target, peers in [
        (128, 16, 2, both),
        (512, 128, 1.7, both),
        (4096, 3, 40, (*both, "differences")),
        (4096, 64, 4, both),
        (4096, 512, 1.6, ("dense",)),
    ]:
        yield Case(f"MMD n={n} d={d}", partial(gaussian_mmd, n, d, device, peers=peers), target)
    yield Case("MMD n=4096 d=64, five bandwidths", partial(gaussian_mmd, 4096, 64, device, (0.25, 0.5, 1, 2, 4)), 3)
    yield Case("HSIC n=4096 d=64 and 8", partial(dependence, "HSIC", 4096, 64, 8, device), 5)
    for n, d in [(33, 5), (1001, 9), (2500, 37), (257, 1025)]:
        yield Case(f"MMD n={n} d={d}", partial(gaussian_mmd, n, d, device, peers=("dense", "differences")))
    for dtype, tolerance in [(torch.float64, 1e-9), (torch.bfloat16, 1e-2)]:
        yield Case(
            f"MMD n=2048 d=64, {dtype}", partial(gaussian_mmd, 2048, 64, device, dtype=dtype), tolerance=tolerance
        )
    for n, d in [(128, 16), (2048, 64)]:
        # Subsamples differ, so the two medians do too.
        yield Case(f"MMDLoss n={n} d={d}, defaults", partial(median_mmd, n, d, device), tolerance=0.05)
    yield Case("HSICLoss n=128 d=32 and 1, defaults", partial(median_hsic, 128, 32, device))
    yield Case("median_per_feature n=1000 d=10000", partial(median_per_feature, 1000, 10_000, device))
    for name in OTHER_KERNELS:
        yield Case(f"MMD n=2048 d=32, {name}", partial(other_mmd, name, 2048, 32, device), tolerance=5e-3)
    for name, n, d, e, target in [("HSIC", 128, 16, 1, 1.5), ("CKA", 128, 16, 16, 1.2), ("CKA", 2048, 64, 64, None)]:
        yield Case(f"{name} n={n} d={d} and {e}", partial(dependence, name, n, d, e, device), target)
    for n, d in [(128, 512), (4096, 64)]:
        yield Case(f"CKA n={n} d={d}, Linear", partial(linear_cka, n, d, device))
    for name in ("mmd2", "hsic"):
        for n in (5_000, 50_000):
            yield Case(f"{name} n={n} d=16, defaults", partial(alone, name, n, 16, device))
