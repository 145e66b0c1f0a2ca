"""The losses of generative and representation learning: value and gradient in x, beside their dense twins."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torchkme as kme
from benchmarks import dense
from benchmarks.runner import Case, Contenders
from benchmarks.suites.losses import two_samples
from benchmarks.suites.training import beside
from torchkme import kernels

WIDTH, CLASSES, SLICES, KNOTS = 64, 10, 256, 17
BANDWIDTH = WIDTH**0.5
REFERENCE_ROWS = 8192
KEOPS_ROWS = 4096  # below this, its fixed cost alone exceeds a dense step

gaussian = dense.gaussian(BANDWIDTH)


def mmd_loss(device: torch.device) -> kme.nn.MMDLoss:
    return kme.nn.MMDLoss(kernels.Gaussian(BANDWIDTH)).to(device)


def lazy_distances(x: Tensor, y: Tensor) -> Tensor:
    import pykeops
    from pykeops.torch import LazyTensor

    pykeops.set_verbose(False)
    return LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))


def dense_groups(gram: dense.Gram, x: Tensor, y: Tensor, P: Tensor, Q: Tensor) -> Tensor:
    x_masses, y_masses = P.sum(0), Q.sum(0)
    is_kept = (x_masses > 0) & (y_masses > 0)
    P, Q = P * (is_kept / x_masses.clamp_min(1e-30)), Q * (is_kept / y_masses.clamp_min(1e-30))
    return ((P * (gram(x, x) @ P - 2 * (gram(x, y) @ Q))).sum() + (Q * (gram(y, y) @ Q)).sum()) / is_kept.sum()


def labelled(n: int, device: torch.device) -> Contenders:
    def twin(x: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return dense_groups(gaussian, x, y, (a[:, None] == classes).float(), (b[:, None] == classes).float())

    def by_class(x: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        xs, ys = [z[c.argsort()].split(c.bincount(minlength=CLASSES).tolist()) for z, c in ((x, a), (y, b))]
        values = [dense.mmd2(gaussian, u, v) for u, v in zip(xs, ys, strict=True) if len(u) and len(v)]
        return torch.stack(values).mean()

    loss, classes = mmd_loss(device), torch.arange(CLASSES, device=device)
    data = *two_samples(n, WIDTH, device), *torch.randint(CLASSES, (2, n), device=device)
    contenders = beside(lambda x, y, a, b: loss(x, y, x_groups=a, y_groups=b), twin, *data)
    return {**contenders, "dense by class": dense.step(by_class, *data)}


def soft(n: int, device: torch.device) -> Contenders:
    """As in LMMD: labels for x, and a classifier's probabilities for y."""

    def twin(x: Tensor, y: Tensor, a: Tensor, Q: Tensor, gram: dense.Gram = gaussian) -> Tensor:
        return dense_groups(gram, x, y, (a[:, None] == classes).float(), Q)

    loss, classes = mmd_loss(device), torch.arange(CLASSES, device=device)
    groups = torch.randint(CLASSES, (n,), device=device), torch.randn(n, CLASSES, device=device).softmax(1)
    data = *two_samples(n, WIDTH, device), *groups
    contenders = beside(lambda x, y, a, Q: loss(x, y, x_groups=a, y_groups=Q), twin, *data)
    if n < KEOPS_ROWS:
        return contenders
    keops = partial(twin, gram=lambda x, y: (lazy_distances(x, y) * (-0.5 / BANDWIDTH**2)).exp())
    return {**contenders, "KeOps": dense.step(keops, *data)}


def ragged(sets: int, device: torch.device) -> Contenders:
    """The twin pads every set to the longest, by indices that it is given ready-made."""
    sizes = torch.randint(32, 97, (sets,), device=device)
    labels, places = torch.repeat_interleave(sizes), torch.arange(96, device=device)
    is_real = places < sizes[:, None]
    rows, weights = ((sizes.cumsum(0) - sizes)[:, None] + places) * is_real, (is_real / sizes[:, None])[..., None]

    def twin(x: Tensor, y: Tensor) -> Tensor:
        x, y = x[rows], y[rows]
        return (weights * ((gaussian(x, x) + gaussian(y, y) - 2 * gaussian(x, y)) @ weights)).sum() / sets

    ours = partial(mmd_loss(device), x_groups=labels, y_groups=labels)
    return beside(ours, twin, *two_samples(len(labels), WIDTH, device))


def prior(scales: tuple[float, ...], n: int, device: torch.device) -> Contenders:
    widths = (BANDWIDTH * torch.tensor(scales, dtype=torch.float64, device=device)).square()
    gains, rates = ((widths / (widths + 1)) ** (WIDTH / 2)).float(), (-0.5 / (widths + 1)).float()
    own, within = ((widths / (widths + 2)) ** (WIDTH / 2)).mean().item(), dense.gaussian(BANDWIDTH, scales)

    def with_prior(mean: Tensor, z: Tensor) -> Tensor:
        return mean - 2 * (gains * (z.square().sum(1, keepdim=True) * rates).exp()).mean() + own

    def keops(z: Tensor) -> Tensor:
        squared = lazy_distances(z, z)
        gram = sum((squared * (-0.5 / (BANDWIDTH * scale) ** 2)).exp() for scale in scales)
        return with_prior(gram.sum(1).sum() / (len(scales) * n * n), z)

    ours = kme.nn.GaussianPriorLoss(kernels.Gaussian(BANDWIDTH, scales=scales)).to(device)
    z = 1.3 * torch.randn(n, WIDTH, device=device)
    contenders = beside(ours, lambda z: with_prior(within(z, z).mean(), z), z)
    return contenders if n < KEOPS_ROWS else {**contenders, "KeOps": dense.step(keops, z)}


def sliced_prior(n: int, device: torch.device) -> Contenders:
    """The twin is SIGReg's: the trapezoid rule on the characteristic function, which is linear in n but inexact."""
    knots = torch.linspace(0, 3, KNOTS, device=device)
    normal = (knots.square() / -2).exp()

    def twin(z: Tensor, directions: Tensor) -> Tensor:
        phases = (z @ torch.nn.functional.normalize(directions).T)[..., None] * knots
        gaps = (phases.cos().mean(0) - normal).square() + phases.sin().mean(0).square()
        return torch.trapezoid(gaps * normal, knots).mean() * (2 / math.pi) ** 0.5

    loss, directions = kme.nn.GaussianPriorLoss(slices=SLICES).to(device), torch.randn(SLICES, WIDTH, device=device)
    return beside(lambda z, a: loss(z, directions=a), twin, 1.3 * torch.randn(n, WIDTH, device=device), directions)


def deep_reference(landmarks: int | None, n: int, device: torch.device) -> Contenders:
    """The twin is given the same features, weights and constant."""
    encoder = torch.nn.Sequential(torch.nn.Linear(128, WIDTH), torch.nn.Tanh()).to(device).requires_grad_(False)
    ours = kme.nn.MMDLoss(kernels.Deep(encoder, kernels.Gaussian(BANDWIDTH / 2))).to(device)
    fitted = ours.fit(two_samples(REFERENCE_ROWS, 128, device)[1], landmarks).fitted
    atoms, own, gram = fitted.atoms, fitted.biased_term.float(), dense.gaussian(BANDWIDTH / 2)
    weights = fitted.weights[:, 0] / len(atoms) if landmarks else None

    def twin(x: Tensor) -> Tensor:
        features = encoder(x)
        between = gram(features, atoms)
        return gram(features, features).mean() - 2 * (between if weights is None else between @ weights).mean() + own

    return beside(ours, twin, two_samples(n, 128, device)[0])


def cases(device: torch.device) -> Iterator[Case]:
    losses = {
        f"MMD in {CLASSES} classes, by labels": labelled,
        f"MMD in {CLASSES} classes, by memberships": soft,
        "Gaussian prior": partial(prior, (1.0,)),
        "Gaussian prior, 5 bandwidths": partial(prior, (0.25, 0.5, 1.0, 2.0, 4.0)),
        f"Gaussian prior, {SLICES} slices": sliced_prior,
        f"Deep MMD to {REFERENCE_ROWS} fixed rows": partial(deep_reference, None),
        "Deep MMD to 512 landmarks": partial(deep_reference, 512),
    }
    for name, build in losses.items():
        for n, target in [(64, 1), (512, 1.5), (4096, 3)]:
            yield Case(f"{name} n={n} d={WIDTH}", partial(build, n, device), target, 0.02 if "slices" in name else 1e-3)
    yield Case(f"MMD in 256 sets of 32 to 96 rows d={WIDTH}", partial(ragged, 256, device), 1)
