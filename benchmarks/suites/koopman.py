"""Koopman operators: a fit and its leading eigenvalues, from one trajectory."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
from kooplearn.kernel import KernelRidge, NystroemKernelRidge
from scipy.signal import lfilter
from torch import Tensor

from benchmarks import dense
from benchmarks.runner import OURS, Case, Contenders
from benchmarks.studies.slow_modes import prinz
from torchkme.kernels import Gaussian
from torchkme.nn import Koopman
from torchkme.solvers import Nystrom

RIDGE, MODES = 1e-4, 4
RANK = MODES + 2


def autoregression(n: int, d: int, device: torch.device) -> Tensor:
    """Independent coordinates of variance 1, which keep 0.8, 0.4, 0.2, ... of themselves in each step."""
    decays = [0.8 / 2**column for column in range(d)]
    columns = [lfilter([(1 - decay**2) ** 0.5], [1, -decay], torch.randn(n, dtype=torch.float64)) for decay in decays]
    return torch.stack([torch.from_numpy(column) for column in columns], 1).to(device)


def spectrum(n: int, d: int, device: torch.device, peers: tuple[str, ...], **settings: object) -> Contenders:
    """In float64, as kooplearn computes. Its estimators all need a rank."""

    def theirs(estimator: type, rank: int = RANK, **options: object) -> Tensor:
        model = estimator(rank, kernel="rbf", gamma=0.5 / d, alpha=RIDGE, random_state=0, **options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.from_numpy(model.fit(array).eig()).abs().topk(MODES).values

    states, model = autoregression(n, d, device), Koopman(Gaussian(d**0.5), ridge=RIDGE, **settings).to(device)
    array = states.cpu().numpy()
    estimators = {
        "arpack": partial(theirs, KernelRidge, eigen_solver="arpack"),
        "randomized": partial(theirs, KernelRidge, eigen_solver="randomized"),
        "Nystroem": partial(theirs, NystroemKernelRidge, n_centers=100, eigen_solver="dense"),
        "Nystroem PCR": partial(
            theirs, NystroemKernelRidge, 30, n_centers=100, eigen_solver="dense", reduced_rank=False
        ),
    }
    return {
        OURS: lambda: model.fit(states).eigenvalues(MODES).abs(),
        **{f"kooplearn {name}": estimators[name] for name in peers},
    }


def untuned(n: int, device: torch.device) -> Contenders:
    """The slowest timescale of the Prinz potential. Ours chooses its settings, and the peer is handed them."""

    def theirs() -> Tensor:
        model = NystroemKernelRidge(30, n_centers=100, eigen_solver="dense", reduced_rank=False, **settings)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return -1 / torch.from_numpy(model.fit(array).eig()).abs().topk(2).values[1].log()

    states, model = prinz(n)[0].double().to(device), Koopman().to(device)
    array, fitted = states.cpu().numpy(), model.fit(states).fitted
    gamma, alpha = 0.5 / fitted.kernel.bandwidth.item() ** 2, fitted.ridge.item()
    settings = {"kernel": "rbf", "gamma": gamma, "alpha": alpha, "random_state": 0}
    return {OURS: lambda: model.fit(states).timescales(2)[1], "kooplearn Nystroem PCR": theirs}


def training_step(n: int, device: torch.device) -> Contenders:
    """A forecast's error, and its gradient in the trajectory, through ``context=``."""

    def twin(states: Tensor) -> Tensor:
        x, y = states[:-1], states[1:]
        lower = torch.linalg.cholesky(gram(x, x) + (n - 1) * 1e-2 * torch.eye(n - 1, device=device))
        return (
            (gram(held_out[:-1], x) @ torch.cholesky_solve(y - y.mean(0), lower) + y.mean(0) - held_out[1:])
            .square()
            .mean()
        )

    states, held_out = autoregression(2 * n, 4, device).float().chunk(2)
    model, gram = Koopman(Gaussian(2.0), ridge=1e-2).to(device), dense.gaussian(2.0)
    ours = dense.step(lambda states: (model(held_out[:-1], context=states) - held_out[1:]).square().mean(), states)
    return {OURS: ours, "dense": dense.step(twin, states)}


def cases(device: torch.device) -> Iterator[Case]:
    """Each case has the peers that reach our eigenvalue error on it. The estimators differ by less than that error."""
    exact = ("arpack", "randomized")
    for n, d, peers, settings, target in [
        (5000, 1, (*exact, "Nystroem", "Nystroem PCR"), {}, 3),
        (5000, 2, (*exact, "Nystroem PCR"), {"rank": RANK}, 3),
        (5000, 2, ("Nystroem PCR",), {"solver": Nystrom(100)}, 3),
        (5000, 8, exact, {"rank": RANK}, 3),
        (3000, 1000, ("arpack",), {"rank": RANK}, None),
        (200, 1, exact, {"rank": RANK}, None),
        (200_000, 2, ("Nystroem PCR",), {"solver": Nystrom(100)}, None),
    ]:
        name = f"Koopman n={n} d={d}" + ", rank 6" * ("rank" in settings) + ", 100 landmarks" * ("solver" in settings)
        yield Case(name, partial(spectrum, n, d, device, peers, **settings), target, tolerance=3e-2)
    yield Case("Koopman n=100000 d=1, no settings", partial(untuned, 100_000, device), tolerance=0.1)
    for n in (128, 4096):
        yield Case(f"Koopman training step n={n} d=4", partial(training_step, n, device))
