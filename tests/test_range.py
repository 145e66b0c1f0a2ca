"""What does not depend on the scale or the offset of the data keeps its value over float32's whole range."""

import pytest
import torch
from torch.testing import assert_close

import torchkme as kme
from torchkme.kernels import Deep, Energy, Gaussian, Laplace, Linear, Matern, Polynomial, RationalQuadratic

SCALES = [2.0**-100, 2.0**-66, 2.0**40, 2.0**100]  # powers of 2 leave the data's digits as they are


def samples(n=60, d=3):
    x = torch.randn(n, d)
    return x, x.square() + 0.5 * torch.randn(n, d)


def seeded():
    return torch.Generator().manual_seed(1)


def value_and_gradients(loss, x, y):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    value = loss(x, y)
    return value, *torch.autograd.grad(value, (x, y))


def assert_near(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


LOSSES = {
    "mmd2": kme.mmd2,
    "MMDLoss": kme.nn.MMDLoss(),
    "per feature": lambda x, y: kme.mmd2(x, y, Laplace("median_per_feature")),
    "hsic": kme.hsic,
    "cka": kme.cka,
    "linear cka": lambda x, y: kme.cka(x, y, Linear(), 0.5 * Linear(), unbiased=True),
    "other cka": lambda x, y: kme.cka(x, y, Energy(), Polynomial(2, offset=0)),
    "dhsic": lambda x, y: kme.dhsic([x, y[:, 0], y[:, 1:]]),
    "power": kme.mmd_power,
    "mapped": lambda x, y: torch.vmap(kme.hsic)(x[None], y[None])[0],
}


@pytest.mark.parametrize("scale", [2.0**-66, 2.0**40])
@pytest.mark.parametrize("name", ["mmd2", "per feature", "cka"])
def test_every_backend_ignores_scale(backend, name, scale):
    test_losses_ignore_scale(name, scale, 60, 20)


@pytest.mark.parametrize(("n", "d"), [(60, 3), (500, 20)])
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("name", LOSSES)
def test_losses_ignore_scale(name, scale, n, d):
    x, y = samples(n, d)
    value, *gradients = value_and_gradients(LOSSES[name], scale * x, scale * y)
    assert_near([value, *[scale * part for part in gradients]], value_and_gradients(LOSSES[name], x, y))


@pytest.mark.parametrize("scale", SCALES)
def test_given_bandwidths_and_homogeneous_statistics_follow_the_scale(scale):
    x, y = samples()
    assert_close(kme.mmd2(scale * x, scale * y, Gaussian(scale)), kme.mmd2(x, y, Gaussian(1.0)))
    assert_close(kme.mmd2(scale * x, scale * y, Energy()) / scale, kme.mmd2(x, y, Energy()))
    root = scale**0.5
    assert_close(kme.ksd2(root * x, y / root) * scale, kme.ksd2(x, y))


RESULTS = {
    "two-sample test": lambda x, y: kme.two_sample_test(x, x.flip(0) + y / 9, None, 99, seeded()).pvalue,
    "linear two-sample test": lambda x, y: kme.two_sample_test(x, x.flip(0) + y / 9, Linear(), 99, seeded()).pvalue,
    "sketched test": lambda x, y: kme.two_sample_test(x, x + y / 9, None, 99, seeded(), features=64).pvalue,
    "independence test": lambda x, y: kme.independence_test(x, y.flip(0), None, None, 99, seeded()).pvalue,
    "linear independence test": lambda x, y: kme.independence_test(x, y, Linear(), Energy(), 99, seeded()).pvalue,
    "reference": lambda x, y: kme.nn.MMDLoss().fit(y, landmarks=20)(x),
    "chunked": lambda x, y: kme.stream.chunked_mmd2(x, y, chunk_rows=25),
    "stream": lambda x, y: _streamed(x, y),
    "ridge": lambda x, y: kme.nn.KernelRidge().fit(x, y[:, 0] > y[:, 1])(x[:5]),
    "spectrum": lambda x, y: kme.kernel_pca(None, x, 3).eigenvalues,
    "matrix": lambda x, y: kme.mmd_matrix([x, y, x + y]),
}


def _streamed(x, y):
    stream = kme.stream.StreamingMMD(Gaussian().resolve(x), 64)
    stream.update(x, y)
    return stream.compute().value


@pytest.mark.parametrize("scale", [2.0**-66, 2.0**40])
@pytest.mark.parametrize("name", RESULTS)
def test_tests_fits_and_streams_ignore_scale(name, scale):
    x, y = samples()
    assert_close(RESULTS[name](scale * x, scale * y), RESULTS[name](x, y), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("d", [3, 100])
@pytest.mark.parametrize(
    "kernel", [Linear(), 0.5 * Linear(), Deep(torch.nn.Identity(), Linear()), Linear() + Gaussian(), Polynomial(1)]
)
@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y, k: kme.mmd2(x, y, k),
        lambda x, y, k: kme.mmd2(x, y, k, unbiased=True),
        lambda x, y, k: kme.mmd2(x, y, k, x_weights=torch.arange(len(x))),
        lambda x, y, k: kme.mmd_power(x, y, k),
        lambda x, y, k: kme.nn.MMDLoss(k).fit(y)(x) + 0 * y.sum(),
        lambda x, y, k: kme.hsic(x, y, k),
        lambda x, y, k: kme.hsic(x, y, k, k, weights=torch.arange(len(x))),
        lambda x, y, k: kme.cka(x, y, k, k),
        lambda x, y, k: kme.cka(x, y, k, k, unbiased=True),
    ],
)
def test_linear_kernels_ignore_an_offset(loss, kernel, d):
    x, y = [sample + 1e4 for sample in samples(d=d)]
    moved, still = [value_and_gradients(lambda a, b: loss(a, b, kernel), x - c, y - c) for c in (0, 1e4)]
    assert_near(moved, still)


@pytest.mark.parametrize("d", [2, 20])
@pytest.mark.parametrize(
    "kernel",
    [Gaussian(), Matern(), RationalQuadratic(alpha=0.5), RationalQuadratic(alpha=0.7), Gaussian("median_per_feature")],
)
def test_one_huge_cell_is_just_a_far_point(backend, kernel, d):
    x, y = samples(d=d)
    x[0, 0] = 1e20
    for loss in (lambda a, b: kme.mmd2(a, b, kernel), lambda a, b: kme.hsic(a, b, kernel)):
        assert_near(value_and_gradients(loss, x, y), value_and_gradients(loss, x.double(), y.double()))


@pytest.mark.parametrize("row", [0, 77])
@pytest.mark.parametrize("d", [2, 20])
def test_one_huge_cell_leaves_a_fit_alone(d, row):
    x = torch.randn(500, d)
    y = x[:, 0].sin() + 0.1 * torch.randn(500)
    x[row, 1] = 1e20
    assert_near([kme.nn.KernelRidge().fit(x, y)(x)], [kme.nn.KernelRidge().fit(x.double(), y.double())(x)], 1e-3)
