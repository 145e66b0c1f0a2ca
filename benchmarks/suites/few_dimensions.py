"""Points with up to three columns, beside the tools that an expert would use there in place of a sum over all pairs."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torchkme as kme
from benchmarks import dense, nufft
from benchmarks.runner import OURS, Case, Contenders
from benchmarks.suites.losses import paired_samples, two_samples
from torchkme.kernels import Energy, Gaussian

CPU = torch.device("cpu")


def gaussian_mmd(n: int, d: int, dtype: torch.dtype = torch.float32, share: float = 1.0) -> Contenders:
    (x, y), bandwidth = two_samples(n, d, CPU, dtype), share * d**0.5
    return {OURS: dense.step(kme.nn.MMDLoss(Gaussian(bandwidth)), x, y), **nufft.mmd_steps(x, y, bandwidth)}


def energy_distance(n: int) -> Contenders:
    from scipy import stats

    x, y = [sample[:, 0].numpy() for sample in two_samples(n, 1, CPU, torch.float64)]
    return {OURS: lambda: kme.mmd2(x, y, Energy()), "SciPy": lambda: torch.tensor(stats.energy_distance(x, y) ** 2)}


def distance_covariance(n: int) -> Contenders:
    import dcor

    x, y = [sample[:, 0].double().numpy() for sample in paired_samples(n, 1, 1, CPU)]
    peers = {
        f"dcor {method}": lambda method=method: torch.tensor(dcor.distance_covariance_sqr(x, y, method=method))
        for method in ("mergesort", "avl")
    }
    return {OURS: lambda: kme.hsic(x, y, Energy(), Energy()), **peers}


def sliced_energy(n: int, slices: int) -> Contenders:
    """The twin sorts the pooled sample, and integrates the squared difference of the distribution functions."""

    def ours(x: Tensor, y: Tensor) -> Tensor:
        return torch.vmap(partial(kme.mmd2, kernel=Energy()))(directions @ x.T, directions @ y.T).mean()

    def twin(x: Tensor, y: Tensor) -> Tensor:
        pooled, order = (directions @ torch.cat([x, y]).T).sort()
        return 2 * (torch.where(order < n, 1 / n, -1 / n).cumsum(1)[:, :-1].square() * pooled.diff()).sum(1).mean()

    (x, y), directions = two_samples(n, 16, CPU), torch.randn(slices, 16) / 4
    return {OURS: dense.step(ours, x, y), **dense.eager_and_compiled(twin, x, y)}


def default_hsic(n: int, d: int, e: int) -> Contenders:
    return {OURS: dense.step(kme.hsic, *paired_samples(n, d, e, CPU))}


def ridge_fit(n: int) -> Contenders:
    """Ours is exact. The results are the predictions at 256 of the rows."""
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    x = torch.randn(n, 2)
    y = (2 * x[:, 0]).sin() * x[:, 1].cos() + 0.3 * torch.randn(n)
    theirs = make_pipeline(Nystroem(gamma=2.0, n_components=1000, random_state=0), Ridge(alpha=n * 1e-6))
    return {
        OURS: lambda: kme.nn.KernelRidge(Gaussian(0.5), ridge=1e-6).fit(x, y)(x[:256]),
        "scikit-learn": lambda: torch.from_numpy(theirs.fit(x.numpy(), y.numpy()).predict(x[:256].numpy())),
    }


def default_test(n: int, d: int) -> Contenders:
    x, y = two_samples(n, d, CPU)
    return {OURS: lambda: torch.tensor(kme.two_sample_test(x, y).pvalue)}


def cases(device: torch.device) -> Iterator[Case]:
    if device != CPU:
        return
    for n, d in [(n, d) for n in (50_000, 10**6) for d in (1, 2, 3)]:
        yield Case(f"MMD n={n} d={d}", partial(gaussian_mmd, n, d), 3, tolerance=1e-4)
    yield Case("MMD n=4096 d=3, beside FINUFFT", partial(gaussian_mmd, 4096, 3), 3, tolerance=1e-4)
    for n, d in [(7000, 1), (200_000, 2), (200_000, 3)]:
        yield Case(f"MMD n={n} d={d}, torch.float64", partial(gaussian_mmd, n, d, torch.float64), tolerance=1e-8)
        yield Case(f"MMD n={n} d={d}, a tenth the bandwidth", partial(gaussian_mmd, n, d, share=0.1), tolerance=1e-3)
    for n in (3000, 100_000):
        is_target = n == 100_000
        yield Case(f"Energy distance of {n} scalars", partial(energy_distance, n), 2 if is_target else None, 1e-9)
        yield Case(
            f"Distance covariance of {n} scalars", partial(distance_covariance, n), 3 if is_target else None, 1e-9
        )
    for n, slices in [(256, 64), (4096, 128)]:
        yield Case(f"Sliced energy distance n={n}, {slices} slices", partial(sliced_energy, n, slices))
    for d, e in [(1, 1), (2, 1), (2, 2)]:
        yield Case(f"hsic n=1000000 d={d} and {e}, defaults, in 1 s", partial(default_hsic, 10**6, d, e))
    yield Case("two_sample_test n=100000 d=2, defaults", partial(default_test, 100_000, 2))
    yield Case(
        "Ridge fit n=1000000 d=2, exact", partial(ridge_fit, 10**6), 1, 0.02, rehearsal=partial(ridge_fit, 20_000)
    )
