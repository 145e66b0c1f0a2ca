"""What a release saved opens in every later one.

Never rewrite a file in saved/. When a format changes, add a migration and a folder for the new version:
``python -m tests.test_saved_state VERSION`` writes the files that it lacks.
"""

import sys
from pathlib import Path

import pytest
import torch

import torchkme as kme
from torchkme import features, nn, stream
from torchkme._state.manifest import FORMAT
from torchkme.kernels import Deep, Formula, Gaussian, Laplace, Matern, Polynomial, RationalQuadratic

SAVED = Path(__file__).parent / "saved"


def fit(module, x, y):
    return module.fit(x, y)


def resolve(kernel, x, y):
    return stretch(kernel.resolve(x), x, y)


def stretch(module, x, y):
    for parameter in module.parameters():
        torch.nn.init.uniform_(parameter, 0.2, 0.8)
    return module


def update(module, x, y):
    module.update(x, y)
    return module


def see_a_batch(loss, x, y):
    loss(x, y)
    return loss


def watch(detector, x, y):
    detector = stream.DriftDetector(x, window=4, mean_time=20)
    detector.update(y[:7])
    return detector


def gram(kernel, x, y):
    return kernel(x, y).to_dense()


def call(module, x, y):
    return module(x)


def expect(module, x, y):
    return module(x).expect()


def resume(module, x, y):
    return update(module, x, y).compute().value


def any_points():
    return torch.randn(40, 2)


# name: (a fresh module, how it got its state from samples x and y, its output on other samples)
MODULES = {
    "kernel": (lambda: 0.5 * Gaussian(learnable=True) * Polynomial(2) + Matern("median_per_feature"), resolve, gram),
    "deep_kernel": (lambda: Deep(torch.nn.Linear(2, 3), Laplace([1.0, 2.0, 3.0], learnable=True)), resolve, gram),
    "formula": (
        lambda: Formula(
            lambda x, y, rate: (-rate * (x - y).abs().sum(-1)).exp(), rate=torch.nn.Parameter(torch.ones(()))
        ),
        resolve,
        gram,
    ),
    "running_median": (lambda: nn.MMDLoss(Gaussian("running_median")), see_a_batch, lambda m, x, y: m(x, y)),
    "hsic_loss": (
        lambda: nn.HSICLoss(Gaussian(1e5), Laplace(2.0, learnable=True)),
        stretch,
        lambda m, x, y: m(1e5 * x, y),
    ),
    "dhsic_loss": (lambda: nn.DHSICLoss(Matern(1e5)), stretch, lambda m, x, y: m([1e5 * x, 1e5 * y, 1e5 * x * y])),
    "ksd_loss": (lambda: nn.KSDLoss(torch.neg, RationalQuadratic(0.7)), stretch, call),
    "prior_loss": (lambda: nn.GaussianPriorLoss(Gaussian(1.5, learnable=True)), stretch, call),
    "fourier_features": (
        lambda: features.RandomFourierFeatures(Gaussian(1.0), 2, 16, seed=1),
        lambda m, x, y: features.RandomFourierFeatures(Gaussian(0.5), 2, 16, seed=2),
        call,
    ),
    "nystrom_features": (
        lambda: features.NystromFeatures(None, any_points()[:5]),
        lambda m, x, y: features.NystromFeatures(None, x[:5]),
        call,
    ),
    "mmd_reference": (nn.MMDLoss, lambda m, x, y: m.fit(x, landmarks=8), call),
    "deep_reference": (
        lambda: nn.MMDLoss(Deep(torch.nn.Linear(2, 3)) + 0.1 * Gaussian()),
        lambda m, x, y: m.fit(x, landmarks=8),
        call,
    ),
    "conditional_independence": (nn.ConditionalIndependenceLoss, fit, lambda m, x, y: m(x + y, x, y)),
    "ridge": (nn.KernelRidge, fit, call),
    "ridge_landmarks": (lambda: nn.KernelRidge(ridge=1e-2, solver=kme.solvers.Nystrom(8)), fit, call),
    "deep_ridge": (
        lambda: nn.KernelRidge(Deep(torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh()))),
        fit,
        call,
    ),
    "machine": (lambda: nn.KernelMachine("huber"), lambda m, x, y: m.fit(x, y[:, 0]), call),
    "gaussian_process": (
        lambda: nn.GaussianProcess(noise=0.1),
        lambda m, x, y: m.fit(x, y[:, 0]),
        lambda m, x, y: torch.stack([m(x).mean, m(x).variance]),
    ),
    "learnt_process": (nn.GaussianProcess, fit, lambda m, x, y: torch.stack([m(x).mean, m(x).variance])),
    "classifier": (lambda: nn.KernelMachine("logistic"), lambda m, x, y: m.fit(x, y[:, 0].round().clamp(-1, 1)), call),
    "conditional_mean": (nn.ConditionalMeanEmbedding, fit, expect),
    "bayes_rule": (nn.KernelBayesRule, fit, lambda m, x, y: m(y, prior=x).expect()),
    "bayes_filter": (nn.KernelBayesFilter, fit, expect),
    "koopman": (lambda: nn.Koopman(ridge=1e-2), fit, call),
    "streaming_mmd": (lambda: stream.StreamingMMD(Gaussian(1.0), 32), update, resume),
    "streaming_mmd_forgetting": (
        lambda: stream.StreamingMMD(Gaussian(1.0), landmarks=any_points()[:6], half_life=20),
        update,
        resume,
    ),
    "streaming_hsic": (lambda: stream.StreamingHSIC(Gaussian(1.0), Laplace(1.0), 16), update, resume),
    "streaming_cka": (
        lambda: stream.StreamingCKA(Gaussian(1.0)),
        lambda m, x, y: update(m, [x, y], [x * y]),
        lambda m, x, y: update(m, [x, y], [x * y]).compute(),
    ),
    "drift_detector": (
        lambda: stream.DriftDetector(any_points(), window=4, mean_time=20),
        watch,
        lambda m, x, y: m.update(x).statistics - m.threshold,
    ),
}


@pytest.mark.parametrize("path", sorted(SAVED.glob("*/*.pt")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_saved_state_reproduces_its_output(path):
    build, _, output = MODULES[path.stem]
    saved, module = torch.load(path, weights_only=True), build()
    module.load_state_dict(saved["state_dict"])
    torch.testing.assert_close(output(module, *saved["queries"]), saved["output"], rtol=1e-3, atol=1e-5)


def test_every_module_has_a_saved_state():
    assert {path.stem for path in SAVED.glob(f"{FORMAT}/*.pt")} == set(MODULES)


def save_missing(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, (build, prepare, output) in MODULES.items():
        if not (folder / f"{name}.pt").exists():
            torch.manual_seed(1)
            x, queries = any_points(), [0.5 * any_points()[:6] for _ in range(2)]
            module = prepare(build(), x, 0.8 * x + 0.5 * any_points())
            state = {key: tensor.clone() for key, tensor in module.state_dict().items()}
            saved = {"state_dict": state, "queries": queries, "output": output(module, *queries).detach()}
            torch.save(saved, folder / f"{name}.pt")


if __name__ == "__main__":
    save_missing(SAVED / sys.argv[1])
