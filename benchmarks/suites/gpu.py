"""The GPU targets for MMD and HSIC: value and gradient in x, with n rows a side. Empty on other devices."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec

import torch
from torch import Tensor

import torchkme as kme
from benchmarks import dense, keops
from benchmarks.runner import OURS, Case, Contenders, peak_and_time
from benchmarks.suites.losses import dependence, gaussian_mmd, paired_samples, two_samples
from torchkme.kernels import Gaussian

EXPONENTIALS_PER_CLOCK = 16  # of one processor
SPLIT_PRODUCTS = 3  # half-precision products that make one of float32's accuracy
CHUNK_ENTRIES = 2**28
DENSE_MATRICES = 8  # alive at once in a dense step
KEOPS_WIDEST = 128


@cache
def half_precision_flops(device: torch.device) -> float:
    size, repeats = 8192, 20
    matrix = torch.randn(size, size, dtype=torch.float16, device=device)
    result = matrix @ matrix
    _, seconds = peak_and_time(lambda: [torch.mm(matrix, matrix, out=result) for _ in range(repeats)], device)
    return 2 * size**3 * repeats / seconds


def floor_seconds(exponentials: float, flops: float, device: torch.device) -> float:
    """The time that the busier of the special-function units and the tensor cores would need."""
    properties = torch.cuda.get_device_properties(device)
    rate = EXPONENTIALS_PER_CLOCK * properties.multi_processor_count * properties.clock_rate * 1e3
    return max(exponentials / rate, SPLIT_PRODUCTS * flops / half_precision_flops(device))


def fits_densely(n: int, device: torch.device) -> bool:
    return DENSE_MATRICES * 4 * n * n < 0.8 * torch.cuda.get_device_properties(device).total_memory


def chunked_mmd(
    block_sum: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor
) -> Callable[[], tuple[Tensor, ...]]:
    """Each chunk of rows is differentiated at once, so memory stays bounded. x against itself is symmetric."""
    rows = next(rows for rows in range(min(len(x), CHUNK_ENTRIES // len(x)), 0, -1) if len(x) % rows == 0)

    def call() -> tuple[Tensor, ...]:
        value, gradients = sum(block_sum(chunk, y).double() for chunk in y.split(rows)), []
        for chunk in x.split(rows):
            chunk = chunk.detach().requires_grad_()
            own, across = block_sum(chunk, x), block_sum(chunk, y)
            value += own.detach().double() - 2 * across.detach().double()
            gradients.append(torch.autograd.grad(own - across, chunk)[0])
        return (value / len(x) ** 2).float(), torch.cat(gradients) * (2 / len(x) ** 2)

    return call


def mmd(n: int, d: int, device: torch.device) -> Contenders:
    has_keops = d <= KEOPS_WIDEST and find_spec("pykeops") and find_spec("geomloss")
    if fits_densely(n, device):
        return gaussian_mmd(n, d, device, peers=("dense", "keops") if has_keops else ("dense",))
    (x, y), gram = two_samples(n, d, device), dense.gaussian(d**0.5)
    contenders = {OURS: dense.step(kme.nn.MMDLoss(Gaussian(d**0.5)).to(device), x, y)}
    if has_keops:
        contenders |= {name: dense.step(loss, x, y) for name, loss in keops.mmd_losses(d**0.5).items()}
    if n <= 10**5:  # beyond that a step takes minutes
        contenders["dense, chunked"] = chunked_mmd(lambda a, b: gram(a, b).sum(), x, y)
        compiled = torch.compile(partial(sum_by_differences, d) if d <= 8 else lambda a, b: gram(a, b).sum())
        contenders["compiled, chunked"] = chunked_mmd(compiled, x, y)
    return contenders


def sum_by_differences(d: int, x: Tensor, y: Tensor) -> Tensor:
    """For few features, the form that the compiler fuses whole."""
    return ((x[:, None] - y[None]).square().sum(-1) * (-0.5 / d)).exp().sum()


def hsic(n: int, d: int, device: torch.device) -> Contenders:
    if fits_densely(n, device):
        return dependence("HSIC", n, d, d, device)
    loss = kme.nn.HSICLoss(Gaussian(d**0.5), Gaussian(d**0.5)).to(device)
    return {OURS: dense.step(loss, *paired_samples(n, d, d, device))}


def mmd_memory(n: int, d: int, device: torch.device) -> Contenders:
    x, y = two_samples(n, d, device)
    return {OURS: dense.step(kme.mmd2, x, y)}


def cases(device: torch.device) -> Iterator[Case]:
    if device.type != "cuda":
        return

    def case(name: str, build: Callable[..., Contenders], n: int, d: int, target: float | None) -> Case:
        # The least work, with every symmetry used: MMD meets 2 n^2 pairs and has a gradient product on 2 n^2;
        # HSIC meets half of each of its two matrices twice, and has a gradient product on n^2.
        flops = (6 if build is hsic else 8) * n * n * d
        floor = partial(floor_seconds, 2 * n * n, flops, device)
        return Case(f"{name} n={n} d={d} on the GPU", partial(build, n, d, device), target, floor_seconds=floor)

    for n, d, target in [(256, 128, 2), (32768, 16, 5), (32768, 64, 5), (32768, 128, 5)]:
        yield case("MMD", mmd, n, d, target)
        yield case("HSIC", hsic, n, d, target)
    for n, d, target in [(16384, 768, 3), (16384, 2048, 3), (10**5, 3, 2.5), (10**6, 3, 2.5)]:
        yield case("MMD", mmd, n, d, target)
    yield case("Memory of MMD, inputs 488 MB,", mmd_memory, 10**6, 64, None)
