"""Which dependence measures sweep float32 data in float32, and that they keep their digits there."""

import pytest
import torch

import torchkme as kme
from tests import losses, oracle
from tests.cases import assert_same_gradients, leaves
from torchkme._backends.tiled import TiledBackend
from torchkme.kernels import Delta, Gaussian, Laplace, Matern, RationalQuadratic, TensorProduct

# name: (bandwidth -> kernel on three columns, the last of which holds labels; its twin)
PRODUCTS = {
    "two": (
        lambda s: Gaussian(s) * Laplace(2 * s),
        lambda x, s: oracle.gaussian(x, x, s) * oracle.laplace(x, x, 2 * s),
    ),
    "three": (
        lambda s: 3 * Matern(s, 2.5) * Gaussian(s) * RationalQuadratic(s),
        lambda x, s: 3 * oracle.matern(x, x, s, 2.5) * oracle.gaussian(x, x, s) * oracle.rational_quadratic(x, x, s),
    ),
    "labels": (
        lambda s: TensorProduct(Gaussian(s), Delta(), 2),
        lambda x, s: oracle.gaussian(x[:, :2], x[:, :2], s) * oracle.delta(x[:, 2:], x[:, 2:]),
    ),
}


def _sample(n):
    return torch.cat([torch.randn(n, 2), torch.randint(3, (n, 1))], 1)


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("bandwidth", [0.2, 1.0, 10.0])
@pytest.mark.parametrize("unbiased", [False, True])
def test_hsic_of_products_keeps_three_digits(name, bandwidth, unbiased):
    (make, twin), (inputs, twins) = PRODUCTS[name], leaves(_sample(400), _sample(400))
    actual = kme.hsic(*inputs, make(bandwidth), make(bandwidth), unbiased=unbiased)
    expected = oracle.hsic(*[twin(x, bandwidth) for x in twins], unbiased)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-3, abs=0)
    assert_same_gradients(actual, expected, inputs, twins, torch.float32)


def test_weights_cka_and_second_derivatives_of_products(backend):
    (make, twin), (inputs, twins), weights = PRODUCTS["two"], leaves(_sample(60), _sample(60)), torch.rand(60)
    K, L = [twin(x, 1.0) for x in twins]
    actual = kme.hsic(*inputs, make(1.0), make(1.0), weights=weights) + kme.cka(*inputs, make(1.0), make(1.0))
    expected = losses.weighted_hsic(K, L, weights.double()) + oracle.cka(K, L)
    torch.testing.assert_close(actual, expected.float())
    slopes = [torch.autograd.grad(*pair, create_graph=True)[0] for pair in ((actual, inputs[0]), (expected, twins[0]))]
    assert_same_gradients(*slopes, inputs, twins, torch.float32)


def test_a_centred_product_need_not_be_square():
    x, y = _sample(30), _sample(50)
    K = oracle.gaussian(x, y) * oracle.laplace(x, y, 2.0)
    expected = K - K.mean(0) - K.mean(1, keepdim=True) + K.mean()
    torch.testing.assert_close(PRODUCTS["two"][0](1.0)(x, y).centered().to_dense(), expected.float())


@pytest.mark.parametrize("bandwidth", [0.1, 1.0, 10.0])
@pytest.mark.parametrize("count", [3, 4])
def test_dhsic_keeps_four_digits(bandwidth, count):
    inputs, twins = leaves(*torch.randn(count, 400, 2))
    actual, expected = kme.dhsic(inputs, Gaussian(bandwidth)), losses.dhsic([losses.gram(x, bandwidth) for x in twins])
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4, abs=0)
    assert_same_gradients(actual, expected, inputs, twins, torch.float32)


def test_dhsic_under_transforms():
    x, y, z = torch.randn(3, 130, 2)

    def loss(x):
        return kme.dhsic([x, y, x * z])

    (expected,) = torch.autograd.grad(loss(wide := x.double().requires_grad_()), wide)
    (compiled,) = torch.autograd.grad(torch.compile(loss, backend="aot_eager", fullgraph=True)(x.requires_grad_()), x)
    for actual in (compiled, torch.vmap(torch.func.grad(loss))(x[None])[0]):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: kme.hsic(x, y, Gaussian() * Laplace(), TensorProduct(None, Delta(), 2)),
        lambda x, y: kme.cka(x, y, Gaussian() * Laplace(), unbiased=True),
        lambda x, y: kme.dhsic([x, y, y[:, 2].long()], [None, Laplace(1.0), Delta()]),
    ],
)
def test_no_sweep_is_float64(loss, monkeypatch):
    dtypes = set()
    for name in ("form", "product"):

        def noting(*arguments, reduction=getattr(TiledBackend, name)):  # noqa: B008
            dtypes.add(arguments[-1])
            return reduction(*arguments)

        monkeypatch.setattr(TiledBackend, name, noting)
    with kme.use_backend("torch"):
        loss(_sample(128).requires_grad_(), _sample(128)).backward()
    assert dtypes == {torch.float32}
