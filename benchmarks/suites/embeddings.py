"""Embeddings: their algebra, spectra, herding and selection. The bandwidth is the root of the dimension."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from sklearn.decomposition import KernelPCA
from torch import Tensor

import torchkme as kme
from benchmarks import dense
from benchmarks.runner import OURS, Case, Contenders
from benchmarks.suites.losses import paired_samples, two_samples
from torchkme.features import sample_frequencies
from torchkme.kernels import Gaussian

RANK = 10
SMALL_AND_LARGE = [(128, 16), (4096, 16)]
SELECTION = (
    "select",
    "replicator_flow",
    "replicator_velocity",
    "price",
    "price_operator",
    "selection_kl",
    "natural_gradient",
)


def kernels(d: int, device: torch.device) -> tuple[Gaussian, dense.Gram]:
    return Gaussian(d**0.5).to(device), dense.gaussian(d**0.5)


def evaluation(n: int, d: int, device: torch.device) -> Contenders:
    (kernel, gram), (x, z), weights = kernels(d, device), two_samples(n, d, device), torch.rand(n, device=device)
    return {OURS: lambda: kme.Embedding(kernel, x, weights)(z), "dense": lambda: gram(z, x) @ weights}


def distance(n: int, d: int, device: torch.device) -> Contenders:
    def ours(x: Tensor, y: Tensor) -> Tensor:
        return (kme.Embedding(kernel, x) - kme.Embedding(kernel, y)).norm()

    (kernel, gram), (x, y) = kernels(d, device), two_samples(n, d, device)
    return {OURS: dense.step(ours, x, y), **dense.eager_and_compiled(lambda x, y: dense.mmd2(gram, x, y).sqrt(), x, y)}


def batch_inner(n: int, d: int, device: torch.device) -> Contenders:
    (kernel, gram), (x, y), weights = kernels(d, device), two_samples(n, d, device), torch.rand(16, n, device=device)
    left, right = kme.Embedding(kernel, x, weights), kme.Embedding(kernel, y, weights)
    return {OURS: lambda: left.inner(right), "dense": lambda: weights @ gram(x, y) @ weights.T}


def convolution(n: int, d: int, device: torch.device) -> Contenders:
    (kernel, gram), (x, y) = kernels(d, device), two_samples(n, d, device)
    mu, nu = kme.Embedding(kernel, x), kme.Embedding(kernel, y[:16])
    return {OURS: lambda: mu.convolve(nu)(y), "dense": lambda: gram(y, (x[:, None] + y[:16]).flatten(0, 1)).mean(1)}


def joint_inner(n: int, d: int, device: torch.device) -> Contenders:
    (kernel, gram), (x, y) = kernels(d, device), two_samples(n, d, device)
    return {
        OURS: lambda: kme.joint(x, y, kernel, kernel).squared_norm(),
        "dense": lambda: (gram(x, x) * gram(y, y)).mean(),
    }


def prior_loss(n: int, d: int, device: torch.device) -> Contenders:
    def twin(z: Tensor) -> Tensor:
        cross = (d / (d + 1)) ** (d / 2) * (z.square().sum(1) * (-0.5 / (d + 1))).exp().mean()
        return gram(z, z).mean() - 2 * cross + (d / (d + 2)) ** (d / 2)

    (kernel, gram), z = kernels(d, device), two_samples(n, d, device)[1]
    prior = kme.GaussianEmbedding(kernel, torch.zeros(d, device=device))
    ours = dense.step(lambda z: (kme.Embedding(kernel, z) - prior).squared_norm(), z)
    return {OURS: ours, **dense.eager_and_compiled(twin, z)}


def covariance(n: int, d: int, device: torch.device) -> Contenders:
    def twin() -> Tensor:
        values = gram(x, y).mean(1)
        return gram(x, y) @ (values - values.mean()) / n

    (kernel, gram), (x, y) = kernels(d, device), paired_samples(n, d, d, device)
    return {OURS: lambda: kme.Covariance(x, y, kernel, kernel)(kme.Embedding(kernel, y))(x), "dense": twin}


def second_moment(n: int, d: int, device: torch.device) -> Contenders:
    (kernel, gram), (x, y) = kernels(d, device), paired_samples(n, d, d, device)
    return {
        OURS: lambda: kme.SecondMoment(x, y, kernel, kernel).hs_norm(),
        "dense": lambda: (gram(x, x) * gram(y, y)).mean().sqrt(),
    }


def dense_waves(x: Tensor, frequencies: Tensor) -> Tensor:
    phases = x @ frequencies.T
    return torch.complex(phases.cos().mean(0), phases.sin().mean(0))


def characteristic(n: int, d: int, device: torch.device) -> Contenders:
    x, frequencies = torch.randn(n, d, device=device), torch.randn(1024, d, device=device) / d**0.5
    mu = kme.Embedding(Gaussian(1.0), x)
    return {OURS: lambda: kme.characteristic_function(mu, frequencies), "dense": lambda: dense_waves(x, frequencies)}


def spectral_mmd(n: int, d: int, device: torch.device) -> Contenders:
    def twin() -> Tensor:
        frequencies = sample_frequencies(kernel, d, 1024, torch.Generator().manual_seed(0))[0].to(x)
        return (dense_waves(x, frequencies) - dense_waves(y, frequencies)).abs().square().mean()

    kernel, (x, y) = Gaussian(d**0.5), two_samples(n, d, device)
    mu, nu = kme.Embedding(kernel, x), kme.Embedding(kernel, y)
    return {OURS: lambda: kme.spectral_mmd2(mu, nu, generator=torch.Generator().manual_seed(0)), "dense": twin}


def many_distributions(pca: bool, count: int, n: int, device: torch.device) -> Contenders:
    def twin() -> Tensor:
        rows = [gram(sets[i], sets[i:].flatten(0, 1)).mean(0).view(-1, n).mean(1) for i in range(count)]
        upper = torch.stack([torch.nn.functional.pad(row, (i, 0)) for i, row in enumerate(rows)])
        inner = upper + upper.triu(1).T
        if pca:
            return torch.linalg.eigh(dense.centre(inner)).eigenvalues[-2:].flip(0) / count
        return (inner.diagonal() + inner.diagonal()[:, None] - 2 * inner).clamp_min(0).sqrt()

    kernel, gram = kernels(4, device)
    sets = torch.randn(count, n, 4, device=device) + torch.randn(count, 1, 4, device=device)
    if pca:
        return {OURS: lambda: kme.distribution_pca(sets, 2, kernel).eigenvalues, "dense": twin}
    return {OURS: lambda: kme.mmd_matrix(sets, kernel), "dense": twin}


def mercer(n: int, d: int, device: torch.device) -> Contenders:
    (kernel, gram), x = kernels(d, device), torch.randn(n, d, device=device)
    contenders = {OURS: lambda: kme.mercer(kernel, x, RANK).eigenvalues}
    if n <= 1000:
        contenders["eigh"] = lambda: torch.linalg.eigh(gram(x, x)).eigenvalues[-RANK:].flip(0) / n
    if n <= 10_000:
        contenders["svd_lowrank"] = lambda: torch.svd_lowrank(gram(x, x), 3 * RANK, 3)[1][:RANK] / n
    return contenders


def kernel_pca(n: int, d: int, device: torch.device) -> Contenders:
    """Eigenvalues and the squared scores, which are free of signs. ARPACK stops at our tolerance."""

    def ours() -> tuple[Tensor, Tensor]:
        pca = kme.kernel_pca(kernel, x, RANK)
        return pca.eigenvalues.log(), pca.scores.square()

    def theirs(solver: str) -> tuple[Tensor, Tensor]:
        pca = KernelPCA(RANK, kernel="rbf", gamma=0.5 / d, eigen_solver=solver, tol=1e-4, random_state=0)
        scores = torch.from_numpy(pca.fit_transform(points))
        return torch.from_numpy(pca.eigenvalues_ / n).log(), scores.square()

    kernel, x = kernels(d, device)[0], torch.randn(n, d, device=device) * torch.linspace(1.5, 0.5, d, device=device)
    points, solvers = x.cpu().numpy(), ["arpack", "randomized"] + ["dense"] * (n <= 1000)
    return {OURS: ours, **{f"scikit-learn {solver}": partial(theirs, solver) for solver in solvers}}


def herding(n: int, count: int, device: torch.device) -> Contenders:
    """Rounding changes which points are taken, so the herds are compared by their embeddings' values."""

    def twin() -> Tensor:
        K = gram(x, x)
        gain, chosen = K.mean(1), []
        score = gain.clone()
        for _ in range(count):
            chosen.append(score.argmax())
            score.add_(gain).sub_(K[chosen[-1]])
        return gram(x[:64], x[torch.stack(chosen)]).mean(1)

    (kernel, gram), x = kernels(3, device), torch.randn(n, 3, device=device)
    ours = {OURS: lambda: kme.Embedding(kernel, x).herd(count)(x[:64])}
    return ours | {"dense": twin} if n <= 20_000 else ours


def selection(name: str, n: int, device: torch.device) -> Contenders:
    """The twins are the bare formulas, without checks."""

    def divergences() -> Tensor:
        log_ratio = f - (f + p.log()).logsumexp(0)
        return torch.stack([(p * log_ratio.exp()) @ log_ratio, -p @ log_ratio])

    def regression() -> Tensor:
        centred = x - p @ x
        return torch.linalg.solve(centred.T * p @ centred, centred.T @ (p * f))

    x, p = torch.randn(n, 4, device=device), torch.rand(n, device=device).softmax(0)
    mu, f = kme.Embedding(Gaussian(1.0), x, p), x[:, 0] + x[:, 1].sin()
    calls: dict[str, tuple[Callable[[], Tensor], Callable[[], Tensor]]] = {
        "select": (lambda: mu.select(log_fitness=f).weights, lambda: (p.log() + f).softmax(0)),
        "replicator_flow": (lambda: kme.replicator_flow(mu, f, 2.0).weights, lambda: (p.log() + 2 * f).softmax(0)),
        "replicator_velocity": (lambda: kme.replicator_velocity(mu, f).weights, lambda: p * (f - p @ f)),
        "price": (lambda: kme.price(mu, log_fitness=f).total, lambda: ((p.log() + f).softmax(0) - p) @ x),
        "price_operator": (
            lambda: kme.price_operator(mu, log_fitness=f).selection.weights,
            lambda: (p.log() + f).softmax(0) - p,
        ),
        "selection_kl": (lambda: torch.stack(kme.selection_kl(mu, log_fitness=f)), divergences),
        "natural_gradient": (lambda: kme.natural_gradient(mu, f), regression),
    }
    return dict(zip((OURS, "dense"), calls[name], strict=True))


def cases(device: torch.device) -> Iterator[Case]:
    for n, d, target in [(10_000, 8, 5), (10_000, 2, None), (10_000, 64, None), (200, 8, None)]:
        yield Case(f"kernel_pca n={n} d={d}, rank {RANK}", partial(kernel_pca, n, d, device), target, tolerance=1e-2)
    for n, d in [(200, 8), (5000, 8), (50_000, 1), (50_000, 3), (50_000, 8)]:
        yield Case(f"mercer n={n} d={d}, rank {RANK}", partial(mercer, n, d, device))
    for n, count in [(200, 50), (4096, 500), (12_000, 500), (100_000, 500)]:
        yield Case(f"herd {count} of {n}, d=3", partial(herding, n, count, device), tolerance=2e-2)
    for name, build in {
        "Embedding values": evaluation,
        "Embedding distance and gradient": distance,
        "Inner products of two batches of 16": batch_inner,
        "Norm of a joint": joint_inner,
        "Loss against N(0, I) and gradient": prior_loss,
        "Covariance of a function": covariance,
        "SecondMoment norm": second_moment,
        "characteristic_function, 1024 frequencies": characteristic,
        "spectral_mmd2": spectral_mmd,
    }.items():
        for n, d in SMALL_AND_LARGE:
            yield Case(f"{name}, n={n} d={d}", partial(build, n, d, device))
    for n in (64, 1024):
        yield Case(f"convolve {n} atoms with 16, and evaluate", partial(convolution, n, 3, device))
    for count, n in [(10, 30), (100, 200)]:
        for name in ("mmd_matrix", "distribution_pca"):
            yield Case(
                f"{name} of {count} samples of {n}", partial(many_distributions, "pca" in name, count, n, device)
            )
    for name in SELECTION:
        for n in (128, 1_000_000):
            yield Case(f"{name} n={n}", partial(selection, name, n, device))
