"""Solves and the operator layers. Each case fits on n rows and answers its queries, as a user would."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import torchkme as kme
from benchmarks import dense
from benchmarks.runner import OURS, Case, Contenders
from torchkme.kernels import Gaussian
from torchkme.solvers import Nystrom

QUERIES = 256
RIDGE = 1e-4
GPYTORCH_RANK = 100  # of its preconditioner; the default of 15 takes several times the iterations
DENSE_ROWS = 20_000  # above this, the dense peers run out of time or memory


def regression(n: int, d: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(n, d, device=device)
    y = x[:, 0].sin() + x[:, 1] * x[:, -1] + 0.3 * torch.randn(n, device=device)
    return x, y, torch.randn(QUERIES, d, device=device)


def factor(gram: Tensor, shift: float) -> Tensor:
    gram = gram.clone() if gram.requires_grad else gram
    gram.diagonal().add_(shift)
    return torch.linalg.cholesky(gram)


def solve(lower: Tensor, right: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(lower, right, upper=False)
    return torch.linalg.solve_triangular(lower.mT, half, upper=True)


def dense_ridge(gram: dense.Gram, x: Tensor, y: Tensor, x_new: Tensor, ridge: float = RIDGE) -> Tensor:
    return gram(x_new, x) @ solve(factor(gram(x, x), len(x) * ridge), y.reshape(len(y), -1))


def keops_ridge(bandwidth: float, x: Tensor, y: Tensor, x_new: Tensor) -> Tensor:
    from pykeops.torch import LazyTensor

    def gram(a: Tensor, b: Tensor) -> LazyTensor:
        return (-LazyTensor(a[:, None] / (2**0.5 * bandwidth)).sqdist(LazyTensor(b[None] / (2**0.5 * bandwidth)))).exp()

    # KeOps stops once the residual's root mean square is below eps, so this asks for a relative 1e-4.
    eps = 1e-4 * y.square().mean().sqrt().item()
    return (gram(x_new, x) @ gram(x, x).solve(y[:, None], alpha=len(x) * RIDGE, eps=eps))[:, 0]


def gpytorch_ridge(bandwidth: float, x: Tensor, y: Tensor, x_new: Tensor) -> Tensor:
    """Preconditioned conjugate gradients on the stored matrix, to our tolerance, with no determinant or variance."""
    import gpytorch
    from gpytorch import settings

    kernel = gpytorch.kernels.RBFKernel().to(x.device)
    kernel.lengthscale = bandwidth
    with (
        torch.no_grad(),
        settings.max_cholesky_size(0),
        settings.cg_tolerance(1e-4),
        settings.max_preconditioner_size(GPYTORCH_RANK),
        settings.min_preconditioning_size(0),
    ):
        system = kernel(x).evaluate_kernel().add_jitter(len(x) * RIDGE)
        return kernel(x_new, x) @ system.solve(y)


def ridge_fit(n: int, d: int, device: torch.device) -> Contenders:
    (x, y, x_new), bandwidth = regression(n, d, device), d**0.5
    model = kme.nn.KernelRidge(Gaussian(bandwidth), ridge=RIDGE, center=False).to(device)
    contenders = {OURS: lambda: model.fit(x, y)(x_new)}
    if n <= DENSE_ROWS:
        contenders["Cholesky"] = lambda: dense_ridge(dense.gaussian(bandwidth), x, y, x_new)[:, 0]
        contenders["GPyTorch"] = partial(gpytorch_ridge, bandwidth, x, y, x_new)
    if n <= DENSE_ROWS and x.is_cpu:
        from sklearn.kernel_ridge import KernelRidge

        theirs = KernelRidge(alpha=n * RIDGE, kernel="rbf", gamma=0.5 / d)
        contenders["scikit-learn"] = lambda: torch.from_numpy(theirs.fit(x, y).predict(x_new))
    if n > DENSE_ROWS and x.is_cuda:
        contenders["KeOps"] = partial(keops_ridge, bandwidth, x, y, x_new)
    return contenders


def ridge_step(n: int, d: int, device: torch.device) -> Contenders:
    (x, y, x_new), gram = regression(n, d, device), dense.gaussian(d**0.5)
    model = kme.nn.KernelRidge(Gaussian(d**0.5), ridge=1e-3, center=False).to(device)
    return {
        OURS: dense.step(lambda x: model(x_new, context=(x, y)).square().mean(), x),
        **dense.eager_and_compiled(lambda x: dense_ridge(gram, x, y, x_new, 1e-3).square().mean(), x),
    }


def solve_step(n: int, d: int, device: torch.device) -> Contenders:
    (x, y, _), kernel, gram = regression(n, d, device), Gaussian(d**0.5), dense.gaussian(d**0.5)
    return {
        OURS: dense.step(lambda x: y @ kernel(x).solve(y, 1.0), x),
        **dense.eager_and_compiled(lambda x: y @ solve(factor(gram(x, x), 1.0), y[:, None])[:, 0], x),
    }


def leave_one_out(n: int, d: int, device: torch.device) -> Contenders:
    """The twin searches the same grid on as many rows."""

    def twin() -> Tensor:
        rows, targets = x[:1000].double(), y[:1000].double()
        shifts, best = torch.logspace(-6, 0, 13, device=device).double() * len(rows), (math.inf, 0.0, 0.0)
        for bandwidth in dense.median(x) * torch.tensor([0.25, 0.5, 1, 2], device=device):
            values, vectors = torch.linalg.eigh(dense.gaussian(bandwidth)(rows, rows))
            gains = 1 / (values[:, None] + shifts)
            errors = (vectors @ (gains * (targets @ vectors)[:, None]) / (vectors.square() @ gains)).square().mean(0)
            best = min(best, (errors.min().item(), bandwidth.item(), shifts[errors.argmin()].item()))
        return dense_ridge(dense.gaussian(best[1]), x, y, x_new, max(best[2] / n, 1e-6))[:, 0]

    x, y, x_new = regression(n, d, device)
    return {OURS: lambda: kme.nn.KernelRidge(ridge="loo", center=False).fit(x, y)(x_new), "dense": twin}


def landmarks(n: int, count: int, device: torch.device, streamed: bool = False) -> Contenders:
    """The result is the test error, as each side draws landmarks of its own."""
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import Ridge

    def ours() -> Tensor:
        fitted = model.fit_stream(zip(x.split(10_000), y.split(10_000), strict=True)) if streamed else model.fit(x, y)
        return (fitted(x_test) - y_test).square().mean()

    def theirs() -> Tensor:
        features = Nystroem(gamma=1 / 16, n_components=count, random_state=0)
        linear = Ridge(n * 1e-6, copy_X=False).fit(features.fit_transform(x.numpy()), y.numpy())
        return (torch.from_numpy(linear.predict(features.transform(x_test.numpy()))) - y_test).square().mean()

    (x, y, _), (x_test, y_test, _) = regression(n, 8, device), regression(10_000, 8, device)
    model = kme.nn.KernelRidge(Gaussian(8**0.5), ridge=1e-6, solver=Nystrom(x[:count] if streamed else count))
    return {OURS: ours, "scikit-learn": theirs} if x.is_cpu else {OURS: ours}


def conditional(n: int, weights: bool, device: torch.device) -> Contenders:
    (x, _, x_new), gram = regression(n, 8, device), dense.gaussian(8**0.5)
    y = x[:, :4].sin() + 0.3 * torch.randn(n, 4, device=device)
    layer = kme.nn.ConditionalMeanEmbedding(Gaussian(8**0.5), Gaussian(1.0), ridge=RIDGE, center=False).to(device)
    if weights:
        return {
            OURS: lambda: layer.fit(x, y)(x_new).weights,
            "dense": lambda: solve(factor(gram(x, x), n * RIDGE), gram(x, x_new)).T,
        }
    return {OURS: lambda: layer.fit(x, y).expect(x_new), "dense": lambda: dense_ridge(gram, x, y, x_new)}


def dense_update(observation_gram: Tensor, ratio: Tensor, likelihoods: Tensor) -> Tensor:
    """Solves only for the rows that the clipped ratio leaves."""
    kept = (ratio > 0).nonzero()[:, 0]
    roots = (ratio[kept] * (len(ratio) / ratio[kept].sum())).sqrt()[:, None]
    lower = factor(roots * observation_gram[kept][:, kept] * roots.T, 5.0)
    weights = torch.zeros_like(likelihoods).index_copy_(0, kept, roots * solve(lower, roots * likelihoods[kept]))
    return weights / weights.sum(0)


def bayes_rule(n: int, device: torch.device) -> Contenders:
    def twin() -> Tensor:
        ratio = solve(factor(gram(theta, theta), 0.5), gram(theta, prior).mean(1, keepdim=True))[:, 0]
        return dense_update(gram(y, y), ratio, gram(y, observed)).T @ theta

    theta, prior = 2 * torch.randn(n, 1, device=device), 1 + 0.5 * torch.randn(n, 1, device=device)
    y, observed, gram = theta + torch.randn_like(theta), 2 * torch.rand(QUERIES, 1, device=device), dense.gaussian(1.0)
    rule = kme.nn.KernelBayesRule(Gaussian(1.0), Gaussian(1.0), ridge=5 / n).to(device)
    return {OURS: lambda: rule.fit(theta, y)(observed, prior).expect(), "dense": twin}


def bayes_filter(n: int, steps: int, device: torch.device) -> Contenders:
    def twin() -> Tensor:
        previous, x, y = states[:-1], states[1:], observations[1:]
        K, L, cross, likelihoods = gram(x, x), gram(y, y), gram(previous, x), gram(y, observed)
        ratios, dynamics = factor(K.clone(), 0.5), factor(gram(previous, previous), 0.5)
        belief, beliefs = torch.ones_like(x), []
        for likelihood in likelihoods.split(1, 1):
            beliefs.append(dense_update(L, solve(ratios, K @ belief)[:, 0], likelihood))
            belief = solve(dynamics, cross @ beliefs[-1])
        return torch.cat(beliefs, 1).T @ x

    path = [torch.zeros(1)]
    for kick in 0.19**0.5 * torch.randn(n + steps, 1):
        path.append(0.9 * path[-1] + kick)
    hidden, gram = torch.stack(path).to(device), dense.gaussian(0.6)
    states, (observations, observed) = hidden[: n + 1], (hidden + 0.7 * torch.randn_like(hidden)).split([n + 1, steps])
    tracker = kme.nn.KernelBayesFilter(Gaussian(0.6), Gaussian(0.6), ridge=5 / n).to(device)
    return {OURS: lambda: tracker.fit(states, observations)(observed).expect(), "dense": twin}


def logistic(n: int, device: torch.device) -> Contenders:
    def twin() -> Tensor:
        K, shift, coefficients = gram(x, x), n * 1e-3, torch.zeros_like(labels)
        while True:
            chances = (K @ coefficients).sigmoid()
            excess = chances - labels + shift * coefficients
            if excess.norm() <= 1e-4 * (chances - labels).norm():
                return gram(x_new, x) @ coefficients
            roots = (chances * (1 - chances)).sqrt()[:, None]
            coefficients -= (roots * solve(factor(roots * K * roots.T, shift), excess[:, None] / roots))[:, 0]

    (x, y, x_new), gram = regression(n, 8, device), dense.gaussian(8**0.5)
    labels, machine = (
        (y > 0).float(),
        kme.nn.KernelMachine("logistic", Gaussian(8**0.5), ridge=1e-3, center=False).to(device),
    )
    return {OURS: lambda: machine.fit(x, labels)(x_new), "dense Newton": twin}


def process(n: int, queries: int, device: torch.device) -> Contenders:
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    def ours() -> tuple[Tensor, Tensor]:
        posterior = model.fit(x, y)(x_new)
        return posterior.mean, posterior.variance

    def twin() -> tuple[Tensor, Tensor]:
        rows, gram = x.double(), dense.gaussian(8**0.5)  # float32 would lose the variance's digits
        right = torch.cat([y.double()[:, None], gram(rows, x_new.double())], 1)
        half = torch.linalg.solve_triangular(factor(gram(rows, rows), 0.09), right, upper=False)
        return half[:, 0] @ half[:, 1:], 1 - half[:, 1:].square().sum(0)

    def theirs() -> tuple[Tensor, Tensor]:
        peer = GaussianProcessRegressor(kernels.RBF(8**0.5), alpha=0.09, optimizer=None).fit(x.numpy(), y.numpy())
        mean, deviation = map(torch.from_numpy, peer.predict(x_new.numpy(), return_std=True))
        return mean, deviation.square()

    (x, y, _), model = (
        regression(n, 8, device),
        kme.nn.GaussianProcess(Gaussian(8**0.5), noise=0.09, center=False).to(device),
    )
    x_new = torch.randn(queries, 8, device=device)
    return {OURS: ours, "dense": twin, **({"scikit-learn": theirs} if x.is_cpu else {})}


def tuned_process(n: int, device: torch.device) -> Contenders:
    """The result is the test error. Each side fits a bandwidth for each column, a gain and the noise."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    def theirs() -> Tensor:
        kernel = kernels.ConstantKernel() * kernels.RBF([8**0.5] * 8) + kernels.WhiteKernel(0.1)
        peer = GaussianProcessRegressor(kernel, normalize_y=True).fit(x.numpy(), y.numpy())
        return (torch.from_numpy(peer.predict(x_test.numpy())) - y_test).square().mean()

    (x, y, _), (x_test, y_test, _) = regression(n, 8, device), regression(2000, 8, device)
    ours = {OURS: lambda: (kme.nn.GaussianProcess().fit(x, y)(x_test).mean - y_test).square().mean()}
    return ours | ({"scikit-learn": theirs} if x.is_cpu else {})


def likelihood_step(n: int, device: torch.device) -> Contenders:
    def twin(x: Tensor) -> Tensor:
        lower = factor(gram(x.double(), x.double()), 0.09)
        half = torch.linalg.solve_triangular(lower, y.double()[:, None], upper=False)
        return -(half.square().sum() + n * math.log(2 * math.pi)) / 2 - lower.diagonal().log().sum()

    (x, y, _), gram = regression(n, 4, device), dense.gaussian(2.0)
    model = kme.nn.GaussianProcess(Gaussian(2.0), noise=0.09, center=False).to(device)
    return {OURS: dense.step(lambda x: model.log_marginal_likelihood((x, y)), x), "dense": dense.step(twin, x)}


def cases(device: torch.device) -> Iterator[Case]:
    def case(
        name: str, build: Callable[..., Contenders], *sizes: int, target: float | None = None, tolerance: float = 3e-3
    ) -> Case:
        return Case(name, partial(build, *sizes, device), target, tolerance)

    yield case("Ridge fit n=300 d=8", ridge_fit, 300, 8)
    yield case("Ridge fit n=2000 d=8", ridge_fit, 2000, 8)
    yield case("Ridge fit n=10000 d=8", ridge_fit, 10_000, 8, target=10)
    yield case("Ridge fit n=100000 d=8", ridge_fit, 100_000, 8)
    if device.type == "cuda":
        million = case("Ridge fit n=1000000 d=8", ridge_fit, 1_000_000, 8, target=5)
        yield replace(million, rehearsal=partial(ridge_fit, 50_000, 8, device))
    yield case("Ridge fit n=20000, 100 landmarks", landmarks, 20_000, 100, tolerance=0.25)
    yield case("Ridge fit n=1000000, 1000 landmarks", landmarks, 1_000_000, 1000, target=2, tolerance=0.02)
    for n, count in [(20_000, 100), (200_000, 500)]:
        yield case(
            f"Ridge stream n={n}, {count} landmarks", partial(landmarks, streamed=True), n, count, tolerance=0.25
        )
    for n, d in [(300, 2), (4000, 8)]:  # subsamples differ, so the two choices may too
        yield case(f"Ridge fit n={n} d={d}, leave-one-out", leave_one_out, n, d, tolerance=0.1)
    for n in (256, 4000):
        yield case(f"Solve n={n} d=8, value and gradient", solve_step, n, 8)
        yield case(f"Ridge context n={n} d=8, value and gradient", ridge_step, n, 8)
        yield case(f"Conditional means n={n}", conditional, n, False)
        yield case(f"Conditional weights n={n}", conditional, n, True)
        yield case(f"Bayes rule n={n}", bayes_rule, n)
        yield case(f"Logistic machine n={n}", logistic, n)
        yield case(f"Gaussian process n={n}, mean and variance", process, n, QUERIES)
    for n in (5700, 6000):  # on either side of the largest dense factor
        yield case(f"Gaussian process n={n}, 1000 variances", process, n, 1000)
    for n in (300, 1000):
        yield case(f"Gaussian process n={n}, learning its settings", tuned_process, n, target=3, tolerance=0.1)
    for n in (500, 6000):
        yield case(f"Marginal likelihood n={n} d=4, value and gradient", likelihood_step, n)
    for n in (500, 2000):
        yield case(f"Bayes filter n={n}, 50 steps", bayes_filter, n, 50)
