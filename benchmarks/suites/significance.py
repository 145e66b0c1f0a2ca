"""Tests and the drift detector."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

import torchkme as kme
from benchmarks import dense
from benchmarks.runner import OURS, Case, Contenders
from benchmarks.suites.losses import paired_samples, two_samples
from torchkme._out_of_core.rows import Rows
from torchkme.kernels import Gaussian
from torchkme.significance import ladder_for
from torchkme.stream import DriftDetector


def outcome(values: Tensor) -> tuple[Tensor, Tensor]:
    """The statistic and the p-value, from the observed value and its null draws."""
    return values[0].cpu(), (values >= values[0]).float().mean().cpu()


def outcome_of(result: kme.PermutationResult) -> tuple[Tensor, Tensor]:
    return torch.tensor(result.statistic), torch.tensor(result.pvalue)


def split_weights(n: int, permutations: int, device: torch.device) -> Tensor:
    """(1 + permutations, 2 n): the weights of the pooled rows as observed, and shuffled."""
    signs = torch.tensor([1 / n, -1 / n], device=device).repeat_interleave(n)
    if device.type == "cpu":
        orders = torch.stack([torch.randperm(2 * n) for _ in range(permutations)])
    else:
        orders = torch.rand(permutations, 2 * n, device=device).argsort(1)
    return torch.cat([signs[None], signs[orders]])


def in_units(sample: Tensor, mixed: bool) -> Tensor:
    """Columns in mixed units double the bandwidths of a default test."""
    return sample * torch.logspace(0, 2 * mixed, sample.shape[1], device=sample.device)


def adaptive(n: int, d: int, mixed: bool, device: torch.device) -> Contenders:
    """The peer is handed the bandwidths, and shares its distances among them. The results are the p-values."""
    x, y = [in_units(torch.randn(n, d, device=device) + shift, mixed) for shift in (0, 0.5)]
    ladder = ladder_for([Rows(x, "x"), Rows(y, "y")], np.random.default_rng(0), 8)
    views = [
        (unit.float(), [s for s in row if s]) for unit, row in zip(ladder.units, ladder.scales.tolist(), strict=True)
    ]

    def scores(pooled: Tensor, weights: Tensor) -> Tensor:
        forms = []
        for unit, scales in views:
            squared = dense.squared_distances(pooled / unit, pooled / unit)
            # Without the floor, subnormal entries would slow the peer's products.
            forms += [((weights @ (squared * (-0.5 / s**2)).clamp_min(-40).exp()) * weights).sum(1) for s in scales]
        values = torch.stack(forms)
        return ((values - values.mean(1, keepdim=True)) / values.std(1, keepdim=True)).logsumexp(0)

    def peer(scores: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return outcome(scores(torch.cat([x, y]), split_weights(n, 999, device)))[1]

    return {
        OURS: lambda: torch.tensor(kme.two_sample_test(x, y).pvalue),
        "compiled": partial(peer, torch.compile(scores, dynamic=False)),
    }


def default_independence(n: int, d: int, device: torch.device) -> Contenders:
    x, y = [in_units(torch.randn(n, d, device=device), True) for _ in range(2)]
    y += x
    return {OURS: lambda: torch.tensor(kme.independence_test(x, y).pvalue)}


def conditional(n: int, d: int, device: torch.device) -> Contenders:
    """The results are whether each test rejects at 0.01."""
    from causallearn.utils.KCI.KCI import KCI_CInd

    z = torch.randn(n, d, device=device)
    x = z[:, :1].sin() + torch.randn(n, 1, device=device)
    y = z[:, :1] + x + torch.randn(n, 1, device=device)
    arrays = [variable.double().cpu().numpy() for variable in (x, y, z)]
    return {
        OURS: lambda: torch.tensor(float(kme.conditional_independence_test(x, y, z).pvalue < 0.01)),
        "KCI": lambda: torch.tensor(float(KCI_CInd().compute_pvalue(*arrays)[0] < 0.01)),
    }


def goodness_of_fit(n: int, d: int, device: torch.device) -> Contenders:
    x = torch.randn(n, d, device=device) + 0.5
    return {OURS: lambda: torch.tensor(kme.goodness_of_fit_test(x, -x).pvalue)}


def two_sample(n: int, d: int, permutations: int, device: torch.device) -> Contenders:
    (x, y), gram = two_samples(n, d, device), dense.gaussian(d**0.5)

    def forms(pooled: Tensor, weights: Tensor) -> Tensor:
        return ((weights @ gram(pooled, pooled)) * weights).sum(1)

    def one_product(forms: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        return outcome(forms(torch.cat([x, y]), split_weights(n, permutations, device)))

    return {
        OURS: lambda: outcome_of(kme.two_sample_test(x, y, Gaussian(d**0.5), permutations)),
        "dense": partial(one_product, forms),
        "compiled": partial(one_product, torch.compile(forms, dynamic=False)),
    }


def independence(n: int, d: int, e: int, permutations: int, device: torch.device) -> Contenders:
    x, y = paired_samples(n, d, e, device)

    def stored() -> tuple[Tensor, Tensor]:
        K, L = dense.centre(dense.gaussian(d**0.5)(x, x)).flatten(), dense.gaussian(e**0.5)(y, y)
        orders = [torch.arange(n, device=device), *[torch.randperm(n, device=device) for _ in range(permutations)]]
        values = [K @ L.index_select(0, order).gather(1, order.expand(n, n)).flatten() for order in orders]
        return outcome(torch.stack(values) / n**2)

    kernels = Gaussian(d**0.5), Gaussian(e**0.5)
    return {OURS: lambda: outcome_of(kme.independence_test(x, y, *kernels, permutations)), "dense": stored}


def beside_hyppo(name: str, n: int, d: int, device: torch.device) -> Contenders:
    """hyppo's default null is a chi-squared approximation. Its statistic is another, so the results are decisions."""
    from hyppo.independence import Hsic
    from hyppo.ksample import MMD

    x, y = two_samples(n, d, device) if name == "two_sample_test" else paired_samples(n, d, d, device)
    theirs, arrays = MMD if name == "two_sample_test" else Hsic, (x.double().cpu().numpy(), y.double().cpu().numpy())
    return {
        OURS: lambda: torch.tensor(getattr(kme, name)(x, y).pvalue < 0.01).float(),
        "hyppo": lambda: torch.tensor(theirs().test(*arrays).pvalue < 0.01).float(),
    }


def sketched(name: str, n: int, d: int, features: int, device: torch.device) -> Contenders:
    x, y = two_samples(n, d, device) if name == "two_sample_test" else paired_samples(n, d, 8, device)
    return {OURS: lambda: torch.tensor(getattr(kme, name)(x, y, features=features).pvalue)}


def drift(rows: int, d: int, device: torch.device, window: int = 50) -> Contenders:
    """Updates with the same rows; the peer takes each window's sum from a dense block around the diagonal."""
    (reference, x), gram = two_samples(5000, d, device), dense.gaussian(d**0.5)
    detector = DriftDetector(reference, Gaussian(d**0.5), window=window, mean_time=1000)
    baseline = (gram(reference, reference).double().sum() - 5000) / (5000 * 4999)
    history, new = x[: window - 1], x[window - 1 :][:rows]
    detector.update(history)
    warm, old_means = dict(detector.state), gram(history, reference).mean(1)

    def ours() -> Tensor:
        detector.state.update(warm)
        return detector.update(new).statistics

    def twin() -> Tensor:
        points, means = torch.cat([history, new]), [gram(part, reference).mean(1) for part in new.split(128)]
        across, inside = torch.cat([old_means, *means]).unfold(0, window, 1).mean(1), []
        for start in range(0, len(new), 128):
            part = points[start : start + 128 + window - 1]
            table = torch.nn.functional.pad(gram(part, part).double().cumsum(0).cumsum(1), (1, 0, 1, 0))
            inside.append(table.diagonal()[window:] + table.diagonal()[:-window] - 2 * table.diagonal(window))
        return (torch.cat(inside) - window) / (window * (window - 1)) - 2 * across + baseline

    return {OURS: ours, "dense": twin}


def calibration(n: int, d: int, mean_time: int, device: torch.device) -> Contenders:
    reference = torch.randn(n, d, device=device)
    return {OURS: lambda: torch.tensor(DriftDetector(reference, mean_time=mean_time).threshold)}


def cases(device: torch.device) -> Iterator[Case]:
    for n, d, mixed in [(500, 2, False), (500, 10, False), (500, 10, True), (500, 64, False), (2000, 10, True)]:
        name = f"two_sample_test n={n} d={d}{', mixed units' if mixed else ''}, defaults"
        yield Case(name, partial(adaptive, n, d, mixed, device), 2)
    for d in (1, 5):
        yield Case(f"conditional_independence_test n=2000, z in {d}-D", partial(conditional, 2000, d, device), 10)
    for n, d in [(4000, 8), (20_000, 1), (20_000, 8), (20_000, 64)]:
        yield Case(f"independence_test n={n} d={d}, defaults, in 10 s", partial(default_independence, n, d, device))
    yield Case("DriftDetector n=600 d=1000, defaults, in 10 s", partial(calibration, 600, 1000, 10_000, device))
    yield Case("goodness_of_fit_test n=5000 d=10, defaults", partial(goodness_of_fit, 5000, 10, device))

    yield Case("two_sample_test n=2048 d=64, 500 permutations", partial(two_sample, 2048, 64, 500, device), 2)
    yield Case("two_sample_test n=100 d=8, 999 permutations", partial(two_sample, 100, 8, 999, device))
    for name, n, d in [("two_sample_test", 200, 10), ("independence_test", 400, 1), ("independence_test", 400, 10)]:
        yield Case(f"{name} n={n} d={d}, defaults, beside hyppo", partial(beside_hyppo, name, n, d, device))
    for n, d, e in [(100, 8, 8), (2048, 1, 1), (2048, 64, 1), (2048, 64, 8), (1024, 512, 512)]:
        yield Case(
            f"independence_test n={n} d={d} and {e}, 199 permutations", partial(independence, n, d, e, 199, device)
        )
    for name, features in [("two_sample_test", 2048), ("independence_test", 256)]:
        for n in (2000, 500_000):
            yield Case(f"{name} n={n} d=64, {features} features", partial(sketched, name, n, 64, features, device))

    for rows in (1, 4096):
        yield Case(f"DriftDetector update of {rows} rows d=16", partial(drift, rows, 16, device))
    for n, mean_time in [(500, 200), (5000, 10_000)]:
        yield Case(f"DriftDetector n={n} d=16, mean_time={mean_time}", partial(calibration, n, 16, mean_time, device))
