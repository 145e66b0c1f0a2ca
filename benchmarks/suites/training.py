"""The losses and regularisers of a training loop: value and gradient in x, beside their dense twins."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import torchkme as kme
from benchmarks import dense
from benchmarks.runner import OURS, Case, Contenders
from benchmarks.suites.losses import paired_samples, two_samples
from torchkme import kernels

WIDTH = 16
BANDWIDTH = WIDTH**0.5
FITTED_ROWS, REFERENCE_ROWS, LANDMARKS = 1000, 8192, 256

gaussian = dense.gaussian(BANDWIDTH)


def kernel(device: torch.device) -> kernels.Kernel:
    return kernels.Gaussian(BANDWIDTH).to(device)


def beside(ours: Callable[..., Tensor], twin: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Contenders:
    return {OURS: dense.step(ours, x, *others), **dense.eager_and_compiled(twin, x, *others)}


def dense_ksd(x: Tensor, scores: Tensor) -> Tensor:
    """For a Gaussian, two matrix products give the distances and all that involves the scores."""
    precision, squared = BANDWIDTH**-2, dense.squared_distances(x, x)
    own = precision * ((scores * x).sum(1) + x.shape[1] / 2)
    mixed = torch.cat([scores, x], 1) @ torch.cat([scores - precision * x, -precision * scores], 1).T
    return ((squared * (-precision / 2)).exp() * (mixed + own[:, None] + own - precision**2 * squared)).mean()


def ksd(n: int, device: torch.device) -> Contenders:
    ours = kme.nn.KSDLoss(torch.neg, kernel(device))
    return beside(ours, lambda x: dense_ksd(x, -x), two_samples(n, WIDTH, device)[1])


def ksd_of_log_density(n: int, device: torch.device) -> Contenders:
    def log_density(x: Tensor) -> Tensor:
        return -x.cosh().log().sum(1)

    def twin(x: Tensor) -> Tensor:
        return dense_ksd(x, torch.autograd.grad(log_density(x).sum(), x, create_graph=True)[0])

    def traceable_twin(x: Tensor) -> Tensor:
        return dense_ksd(x, torch.func.grad(lambda points: log_density(points).sum())(x))

    x = two_samples(n, WIDTH, device)[1]
    return {
        OURS: dense.step(kme.nn.KSDLoss(kernel=kernel(device), log_density=log_density), x),
        "dense": dense.step(twin, x),
        "compiled": dense.step(torch.compile(traceable_twin, dynamic=False), x),
    }


def dhsic(n: int, device: torch.device) -> Contenders:
    def twin(*variables: Tensor) -> Tensor:
        K, L, M = [gaussian(variable, variable) for variable in variables]
        a, b, c = K.mean(1), L.mean(1), M.mean(1)
        return (K * L * M).mean() + a.mean() * b.mean() * c.mean() - 2 * (a * b * c).mean()

    (x, y), ours = paired_samples(n, WIDTH, WIDTH, device), kme.nn.DHSICLoss(kernel(device))
    return beside(lambda *variables: ours(variables), twin, x, y, x.sin() + torch.randn_like(x))


def weighted_hsic(n: int, device: torch.device) -> Contenders:
    def twin(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        p, L = weights / weights.sum(), gaussian(y, y)
        means = L @ p
        offsets = means - means @ p / 2
        return p @ (gaussian(x, x) * (L - offsets[:, None] - offsets)) @ p

    ours, weights = kme.nn.HSICLoss(kernel(device), kernel(device)), torch.rand(n, device=device)
    return beside(lambda x, y, w: ours(x, y, weights=w), twin, *paired_samples(n, WIDTH, WIDTH, device), weights)


def dense_power(x: Tensor, y: Tensor) -> Tensor:
    n, within_x, within_y, between = len(x), gaussian(x, x), gaussian(y, y), gaussian(x, y)
    sums = (within_x + within_y - between).sum(1) - between.sum(0)
    statistic = (sums.sum() - 2 * n + 2 * between.diagonal().sum()) / (n * (n - 1))
    return statistic / (4 * (sums / n).var(correction=0) + 1e-8).sqrt()


def power(n: int, device: torch.device) -> Contenders:
    return beside(partial(kme.mmd_power, kernel=kernel(device)), dense_power, *two_samples(n, WIDTH, device))


def deep_mmd(n: int, device: torch.device) -> Contenders:
    encoder = torch.nn.Sequential(torch.nn.Linear(64, WIDTH), torch.nn.Tanh()).to(device)
    ours = kme.nn.MMDLoss(kernels.Deep(encoder, kernel(device)))
    return beside(ours, lambda x, y: dense.mmd2(gaussian, encoder(x), encoder(y)), *two_samples(n, 64, device))


def running_median_mmd(n: int, device: torch.device) -> Contenders:
    def twin(x: Tensor, y: Tensor) -> Tensor:
        running.lerp_(dense.median(torch.cat([x, y]).detach()), 0.1)
        return dense.mmd2(dense.gaussian(running.clone()), x, y)

    x, y = two_samples(n, WIDTH, device)
    running = dense.median(torch.cat([x, y]))
    return beside(kme.nn.MMDLoss(kernels.Gaussian("running_median")).to(device), twin, x, y)


def reference_mmd(landmarks: int | None, n: int, device: torch.device) -> Contenders:
    """The twin is given the same atoms, weights and constant."""
    ours = kme.nn.MMDLoss(kernel(device)).fit(two_samples(REFERENCE_ROWS, WIDTH, device)[1], landmarks)
    atoms, own = ours.fitted.atoms, ours.fitted.biased_term.float()
    weights = ours.fitted.weights[:, 0] / len(atoms) if landmarks else None

    def twin(x: Tensor) -> Tensor:
        between = gaussian(x, atoms)
        return gaussian(x, x).mean() - 2 * (between if weights is None else between @ weights).mean() + own

    return beside(ours, twin, two_samples(n, WIDTH, device)[0])


def confounded(n: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    z, noise = torch.randn(2, n, 1, device=device)
    return z + noise + torch.randn(n, WIDTH, device=device), z.square() + noise, z


def conditional(n: int, device: torch.device) -> Contenders:
    """The twin is given the same features and regression."""
    narrow, unit = kernels.Gaussian(1.0).to(device), dense.gaussian(1.0)
    ours = kme.nn.ConditionalIndependenceLoss(kernel(device), narrow, narrow, ridge=1e-3)
    state = dict(ours.fit(*confounded(FITTED_ROWS, device)[1:]).fitted.named_buffers())
    coefficients = state["coefficients"].float()

    def twin(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        predicted = unit(z, state["points"]) @ coefficients + state["intercept"]
        residuals = unit(y, state["landmarks"]) @ state["whitening"] - predicted
        total = (gaussian(x, x) * (unit(z, z) * (residuals @ residuals.T))).sum() - residuals.square().sum()
        return total / (len(x) * (len(x) - 1))

    return beside(ours, twin, *confounded(n, device))


def gradient_penalty(n: int, device: torch.device) -> Contenders:
    """Compiled graphs have no second derivative, so the compiled twin takes the first one inside."""

    def penalty(loss: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
        return torch.autograd.grad(loss(x, y), x, create_graph=True)[0].square().sum()

    (x, y), twin = two_samples(n, WIDTH, device), partial(dense.mmd2, gaussian)
    compiled = torch.compile(lambda x, y: torch.func.grad(twin)(x, y).square().sum(), dynamic=False)
    return {
        OURS: dense.step(partial(penalty, kme.nn.MMDLoss(kernel(device))), x, y),
        "dense": dense.step(partial(penalty, twin), x, y),
        "compiled": dense.step(compiled, x, y),
    }


def mapped_mmd(problems: int, n: int, device: torch.device) -> Contenders:
    """The dense twin is batched by its leading axis."""
    ours = torch.vmap(kme.nn.MMDLoss(kernel(device)))
    x, y = [sample.view(problems, n, WIDTH) for sample in two_samples(problems * n, WIDTH, device)]
    return beside(lambda x, y: ours(x, y).mean(), partial(dense.mmd2, gaussian), x, y)


def linear_hsic(n: int, device: torch.device) -> Contenders:
    def twin(x: Tensor, y: Tensor) -> Tensor:
        return (x.T @ (y - y.mean(0))).square().sum() / len(x) ** 2

    return beside(kme.nn.HSICLoss(kernels.Linear(), kernels.Linear()), twin, *paired_samples(n, 64, 64, device))


def reference_fit(rows: int, device: torch.device) -> Contenders:
    reference = two_samples(rows, WIDTH, device)[0]
    return {OURS: lambda: kme.nn.MMDLoss().fit(reference, LANDMARKS).fitted.error}


def conditional_fit(rows: int, device: torch.device) -> Contenders:
    _, y, z = confounded(rows, device)
    return {OURS: lambda: kme.nn.ConditionalIndependenceLoss().fit(y, z).fitted.intercept}


def cases(device: torch.device) -> Iterator[Case]:
    losses = {
        "KSD from a score": ksd,
        "KSD from a log-density": ksd_of_log_density,
        "dHSIC of 3 variables": dhsic,
        "Weighted HSIC": weighted_hsic,
        "Test power": power,
        f"MMD to {REFERENCE_ROWS} fixed rows": partial(reference_mmd, None),
        f"MMD to {LANDMARKS} landmarks": partial(reference_mmd, LANDMARKS),
        "Conditional independence": conditional,
    }
    for name, build in losses.items():
        for n, target in [(64, 1), (512, 1), (4096, 2)]:
            yield Case(f"{name} n={n} d={WIDTH}", partial(build, n, device), target)
    for n in (64, 4096):
        yield Case(f"MMD, deep kernel n={n} d=64 to {WIDTH}", partial(deep_mmd, n, device))
        # Subsamples differ, so the two medians do too.
        yield Case(f"MMD, running median n={n} d={WIDTH}", partial(running_median_mmd, n, device), tolerance=0.05)
        yield Case(f"MMD gradient penalty n={n} d={WIDTH}", partial(gradient_penalty, n, device))
        yield Case(f"HSIC n={n} d=64, Linear", partial(linear_hsic, n, device))
    yield Case(f"vmap of 256 MMDs n=64 d={WIDTH}", partial(mapped_mmd, 256, 64, device), 1)
    for rows in (1000, 20_000):
        yield Case(f"MMDLoss.fit m={rows}, {LANDMARKS} landmarks", partial(reference_fit, rows, device))
        yield Case(f"ConditionalIndependenceLoss.fit m={rows}", partial(conditional_fit, rows, device))
