"""Normalised reductions, CKA of many layers, and sweeps of wide or bfloat16 points."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import torchkme as kme
from benchmarks import dense
from benchmarks.runner import OURS, Case, Contenders
from benchmarks.suites.losses import two_samples
from torchkme import kernels

WIDTH = 64
BANDWIDTH, TEMPERATURE = 2.0, 0.1  # every entry of the Laplace kernel is near or below float32's least
LAYERS, LAYER_ROWS, LAYER_WIDTH = 12, 256, 4096


def gaussian_logits(x: Tensor, y: Tensor) -> Tensor:
    return dense.squared_distances(x, y) * (-0.5 / BANDWIDTH**2)


def keops_distances(x: Tensor, y: Tensor) -> object:
    import pykeops
    from pykeops.torch import LazyTensor

    pykeops.set_verbose(False)
    return LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))


def beside(losses: dict[str, Callable[..., Tensor]], twin: Callable[..., Tensor], x: Tensor, y: Tensor) -> Contenders:
    return {name: dense.step(loss, x, y) for name, loss in losses.items()} | dense.eager_and_compiled(twin, x, y)


def log_density(n: int, device: torch.device) -> Contenders:
    kernel = kernels.Gaussian(BANDWIDTH).to(device)
    losses = {
        OURS: lambda x, y: kernel(x, y).log_sum(1).mean(),
        "KeOps": lambda x, y: (keops_distances(x, y) * (-0.5 / BANDWIDTH**2)).logsumexp(1).mean(),
    }
    return beside(losses, lambda x, y: gaussian_logits(x, y).logsumexp(1).mean(), *two_samples(n, WIDTH, device))


def mean_shift(n: int, device: torch.device) -> Contenders:
    def keops(x: Tensor, y: Tensor) -> Tensor:
        from pykeops.torch import LazyTensor

        logits = keops_distances(x, y) * (-0.5 / BANDWIDTH**2)
        return logits.sumsoftmaxweight(LazyTensor(y[None]), 1).square().mean()

    def attention(x: Tensor, y: Tensor) -> Tensor:
        bias, keys = y.square().sum(1)[None] * (-0.5 / BANDWIDTH**2), y[None, None]
        return scaled_dot_product_attention(x[None, None], keys, keys, bias, scale=BANDWIDTH**-2).square().mean()

    def twin(x: Tensor, y: Tensor) -> Tensor:
        return (gaussian_logits(x, y).softmax(1) @ y).square().mean()

    kernel = kernels.Gaussian(BANDWIDTH).to(device)
    losses = {
        OURS: lambda x, y: (kernel(x, y).normalize(1) @ y).square().mean(),
        "KeOps": keops,
        "attention": attention,
    }
    return beside(losses, twin, *two_samples(n, WIDTH, device))


def drifting(n: int, device: torch.device) -> Contenders:
    def keops(x: Tensor, y: Tensor) -> Tensor:
        logits = keops_distances(x, y).sqrt() * (-1 / TEMPERATURE)
        rows, columns = logits.logsumexp(1) / 2, logits.logsumexp(0) / 2
        return ((logits - type(logits)(rows[:, None]) - type(logits)(columns[None])).exp() @ y).square().mean()

    def twin(x: Tensor, y: Tensor) -> Tensor:
        logits = dense.radial(lambda r: r * (-1 / TEMPERATURE))(x, y)
        return (((logits.log_softmax(0) + logits.log_softmax(1)) / 2).exp() @ y).square().mean()

    kernel = kernels.Laplace(TEMPERATURE).to(device)
    losses = {OURS: lambda x, y: (kernel(x, y).normalize("both") @ y).square().mean(), "KeOps": keops}
    return beside(losses, twin, *two_samples(n, WIDTH, device))


def dense_cka_matrix(layers: list[Tensor], is_linear: bool) -> Tensor:
    """Each layer's U-centred Gram matrix once, and one product for all pairs."""
    grams = torch.stack([x @ x.T if is_linear else dense.gaussian(x.shape[1] ** 0.5)(x, x) for x in layers])
    n = grams.shape[1]
    distinct = 1 - torch.eye(n, device=grams.device)
    sums = (grams * distinct).sum(2, keepdim=True)
    offsets = (sums - sums.sum(1, keepdim=True) / (2 * (n - 1))) / (n - 2)
    centred = ((grams - offsets - offsets.mT) * distinct).flatten(1)
    products = centred @ centred.T
    return products / (products.diagonal()[:, None] * products.diagonal()).sqrt()


def layer_alignments(rows: int, width: int, is_linear: bool, gradient: bool, device: torch.device) -> Contenders:
    source = torch.randn(rows, 64, device=device)
    layers = [
        (source @ torch.randn(64, width, device=device) / 8).relu().requires_grad_(gradient) for _ in range(LAYERS)
    ]
    kernel = kernels.Linear() if is_linear else kernels.Gaussian(width**0.5).to(device)

    def step(matrix_of: Callable[[list[Tensor]], Tensor]) -> list[Tensor]:
        matrix = matrix_of(layers)
        return [matrix.detach(), *(torch.autograd.grad(matrix.sum(), layers) if gradient else ())]

    twin = partial(dense_cka_matrix, is_linear=is_linear)
    return {
        OURS: partial(step, partial(kme.cka_matrix, kernel=kernel)),
        "dense": partial(step, twin),
        "compiled": partial(step, torch.compile(twin, dynamic=False)),
    }


def wide_mmd(n: int, width: int, dtype: torch.dtype, precision: str, device: torch.device) -> Contenders:
    """The twin multiplies in the dtype of the points, and under the same setting."""

    def under_precision(call: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        earlier = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(precision)
        try:
            return call()
        finally:
            torch.set_float32_matmul_precision(earlier)

    def gram(x: Tensor, y: Tensor) -> Tensor:
        norms = x.float().square().sum(1)[:, None] + y.float().square().sum(1)
        return ((norms - 2 * (x @ y.T).float()) * (-0.5 / width)).exp()

    x, y = [sample.to(dtype) for sample in two_samples(n, width, device)]
    ours = partial(kme.mmd2, kernel=kernels.Gaussian(width**0.5).to(device))
    contenders = beside({OURS: ours}, partial(dense.mmd2, gram), x, y)
    return {name: partial(under_precision, call) for name, call in contenders.items()}


def cases(device: torch.device) -> Iterator[Case]:
    for name, build in [("Log-density", log_density), ("Mean shift", mean_shift), ("Drifting weights", drifting)]:
        for n, target in [(64, 1), (512, 1.5), (4096, 3)]:
            yield Case(f"{name} n={n} d={WIDTH}", partial(build, n, device), target)
    for gradient in (False, True):
        what = "with gradient" if gradient else "value"
        for rows, width, is_linear, target in [(LAYER_ROWS, LAYER_WIDTH, True, 1.5), (2048, 256, False, None)]:
            name = f"cka_matrix of {LAYERS} layers n={rows} d={width}, {'Linear' if is_linear else 'Gaussian'}, {what}"
            yield Case(name, partial(layer_alignments, rows, width, is_linear, gradient, device), target)
    for width in (64, 512, 2048):
        yield Case(f"Wide MMD n=4096 d={width}", partial(wide_mmd, 4096, width, torch.float32, "highest", device))
        for name, dtype, precision in [("bfloat16", torch.bfloat16, "highest"), ("medium", torch.float32, "medium")]:
            build = partial(wide_mmd, 4096, width, dtype, precision, device)
            yield Case(f"Wide MMD n=4096 d={width}, {name}", build, tolerance=0.05)  # the twin keeps three digits
