import io

import pytest
import torch

from tests import oracle
from tests.cases import DATA, KERNELS
from torchkme import kernels
from torchkme.features import NystromFeatures, RandomFourierFeatures, pivoted_cholesky, sample_frequencies

WIDTHS = torch.tensor([0.5, 1.0, 3.0])
STATIONARY = {
    name: (make(0.8), lambda x, y, twin=twin: twin(x, y, 0.8))
    for name, (make, twin) in KERNELS.items()
    if name not in ("energy", "linear", "polynomial", "product")
} | {
    "per_feature_product": (
        2 * kernels.Matern(WIDTHS) * (kernels.Gaussian(1.0) + kernels.InverseMultiquadric(2.0)),
        lambda x, y: 2 * oracle.matern(x, y, WIDTHS) * (oracle.gaussian(x, y) + oracle.inverse_multiquadric(x, y, 2)),
    )
}
DEFINITE = [name for name in KERNELS if name != "energy"]


def reloaded(module, fresh):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


@pytest.mark.parametrize("name", STATIONARY)
def test_fourier_features_converge_to_the_kernel(name):
    kernel, twin = STATIONARY[name]
    x = DATA["plain"](12, 3)
    features, expected = RandomFourierFeatures(kernel, 3, 100_000)(x), twin(x, x)
    torch.testing.assert_close(features.square().sum(1), expected.diagonal())
    assert (features @ features.T - expected).abs().max() < 4.5 * expected[0, 0] / 100_000**0.5


def test_frequencies_follow_the_generator_only():
    state = torch.get_rng_state()
    first, second = [sample_frequencies(kernels.Laplace(1.0), 2, 9, torch.Generator().manual_seed(1)) for _ in "ab"]
    assert torch.equal(first[0], second[0]) and torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(first[1], torch.full((9,), 1 / 9, dtype=torch.float64))


def test_gradients_reach_bandwidth_and_gain():
    gain = torch.nn.Parameter(torch.tensor(0.5))
    kernel = kernels.Gaussian(1.0, learnable=True) * gain + kernels.Matern(2.0, 2.5)
    x = DATA["plain"](6, 2)
    estimate = RandomFourierFeatures(kernel, 2, 100_000)(x).sum(0).square().sum()
    actual, expected = [torch.autograd.grad(value, list(kernel.parameters())) for value in (estimate, kernel(x).sum())]
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0)


@pytest.mark.parametrize("name", DEFINITE)
def test_nystrom_is_the_projection_on_the_landmarks(name):
    make, twin = KERNELS[name]
    x = DATA["plain"](50, 3)
    landmarks = x[[*range(12), 0, 1]]  # with repeats
    features = NystromFeatures(make(1.0), landmarks)(x)
    cross = twin(x, landmarks, 1.0)
    expected = cross @ torch.linalg.pinv(twin(landmarks, landmarks, 1.0), rtol=1e-10) @ cross.T
    torch.testing.assert_close(features @ features.T, expected, atol=1e-7, rtol=0)


def test_nystrom_keeps_its_digits_and_its_kernel():
    x, kernel = torch.randn(500, 1) + 1000, kernels.Gaussian(1.0, learnable=True)
    nystrom = NystromFeatures.from_sample(kernel, x, 500)
    kernel.log_stretch.data += 1
    features = nystrom(x)
    assert features.dtype == torch.float32 and nystrom.rank < 40
    torch.testing.assert_close((features @ features.T).double(), oracle.gaussian(x, x), atol=2e-6, rtol=0)


def test_feature_maps_reload_and_ignore_autocast(device):
    x = torch.randn(40, 2, device=device)
    fourier = [RandomFourierFeatures(kernels.Laplace(1.0 + seed), 2, 64, seed).to(device) for seed in (0, 1)]
    nystrom = [NystromFeatures.from_sample(None, x, count) for count in (20, 3)]
    for module, fresh in (fourier, nystrom):
        expected = module(x)
        with torch.autocast(device.type, torch.bfloat16):
            assert torch.equal(reloaded(module, fresh)(x), expected)


@pytest.mark.parametrize("name", DEFINITE)
@pytest.mark.parametrize("rank", [1, 30, 400])
def test_pivoted_cholesky_leaves_a_semidefinite_remainder(name, rank, device):
    make, twin = KERNELS[name]
    x = DATA["near_duplicates"](300, 2).to(device)
    factor, pivots, residual = pivoted_cholesky(make(1.0)(x), rank)
    remainder = twin(x, x, 1.0) - factor @ factor.T
    assert len(pivots.unique()) == factor.shape[1] <= rank
    torch.testing.assert_close(remainder.diagonal(), residual, atol=1e-11, rtol=0)
    assert remainder[pivots].abs().max() < 1e-11 and torch.linalg.eigvalsh(remainder)[0] > -1e-10
    assert factor.shape[1] == rank or residual.max() < 1e-12


def test_pivoted_cholesky_stops_at_its_tolerance():
    factor, pivots, residual = pivoted_cholesky(kernels.Gaussian(1.0)(torch.randn(2000)), 500, atol=1e-6)
    assert 1e-9 < residual.max() <= 1e-6 and len(pivots) < 25
    assert factor[pivots].triu(1).abs().max() < 1e-10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RandomFourierFeatures(kernels.Gaussian(), 2), "resolve"),
        (lambda: RandomFourierFeatures(kernels.Gaussian(1.0) + kernels.Delta(), 2), "NystromFeatures"),
        (lambda: RandomFourierFeatures(kernels.Gaussian(1.0), 2, 7), "even"),
        (lambda: RandomFourierFeatures(kernels.Gaussian(1.0), 2)(torch.ones(4, 3)), r"\(4, 3\)"),
        (lambda: NystromFeatures(kernels.Energy(), torch.ones(3)), "positive definite"),
        (lambda: NystromFeatures(None, [0.0, float("nan")]), "NaN"),
        (lambda: pivoted_cholesky(kernels.Energy()(torch.ones(3)), 2), "positive definite"),
        (lambda: pivoted_cholesky(kernels.Gaussian(1.0)([0.0, float("nan")]), 2), "NaN"),
        (lambda: pivoted_cholesky(kernels.Gaussian(1.0)(torch.ones(3)), 0), "rank"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_fourier_phases_keep_their_digits_under_a_lowered_matmul_precision(device):
    x = 30 * torch.randn(64, 48, device=device)
    features = RandomFourierFeatures(kernels.Gaussian(8.0), 48, 256).to(device)
    frequencies, weights = features.spectrum()
    phases = x.double() @ frequencies.T
    expected = torch.cat([phases.cos(), phases.sin()], 1) * weights[0].sqrt()
    torch.set_float32_matmul_precision("medium")
    try:
        result = features(x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert result.dtype == torch.float32
    torch.testing.assert_close(result.double(), expected, atol=2e-6, rtol=0)
