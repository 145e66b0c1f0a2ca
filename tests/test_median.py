"""The median bandwidth: its value, its blindness to order and padding, and its gradient."""

import pytest
import torch
from torch import func
from torch.autograd import gradcheck
from torch.testing import assert_close

import torchkme as kme
from tests import losses, oracle
from torchkme.kernels import Deep, Gaussian, Laplace, TensorProduct

SIZES = [40, 700]  # below and above the smallest subsample


def bandwidth(*samples, rule="median"):
    return Gaussian(rule).resolve(*samples).bandwidth


@pytest.mark.parametrize(
    "draw",
    [
        torch.randn,
        lambda n: torch.randint(4, (n,)).float(),
        lambda n: torch.randn(n).div(torch.randn(n)) ** 9,
        lambda n: (torch.arange(n) == 0).float(),
    ],
)
@pytest.mark.parametrize("n", [2, 3, 7, 150, 384])
def test_the_median_of_scalars_is_exact(draw, n):
    for _ in range(5):
        x = draw(n)[:, None]
        assert bandwidth(x).item() == pytest.approx(oracle.median(x) if x.std() else 1, rel=1e-6)


def test_median_per_feature(backend):
    x = torch.randn(40, 70) * torch.logspace(-20, 20, 70)
    expected = torch.tensor([oracle.median(column[:, None]) for column in x.T])
    assert_close(bandwidth(x, rule="median_per_feature"), expected, atol=0, rtol=1e-6)


@pytest.mark.parametrize("rule", ["median", "median_per_feature"])
@pytest.mark.parametrize(("n", "d"), [(300, 5), (385, 1), (3072, 1), (3072, 20), (9000, 3)])
def test_the_median_ignores_order_and_leaves_the_rng_alone(n, d, rule):
    x = torch.randn(n, d).exp() + torch.arange(n)[:, None] % 8
    orders, state = [torch.randperm(n), x[:, 0].argsort()], torch.get_rng_state()
    first = bandwidth(x, rule=rule)
    assert torch.equal(state, torch.get_rng_state())
    for order in orders:
        assert_close(bandwidth(x[order[:50]], x[order[50:]], rule=rule), first, rtol=1e-6, atol=0)
    assert first.flatten()[0] == pytest.approx(oracle.median(x[:4000, : d if rule == "median" else 1]), rel=0.05)


@pytest.mark.parametrize("n", [10, 380, 500, 7000])
@pytest.mark.parametrize("rule", ["median", "median_per_feature"])
def test_the_median_ignores_rows_of_weight_zero(n, rule):
    x, order = torch.randn(n, 2) + 20, torch.randperm(3 * n)
    padded, weights = torch.cat([x, torch.zeros(2 * n, 2)])[order], (order < n) * torch.rand(3 * n).add(0.1)
    assert_close(kme.Embedding(Gaussian(rule), padded, weights).kernel.bandwidth, bandwidth(x, rule=rule))


def test_backends_take_the_same_subsample(backend):
    x, weights = torch.randn(450, 2), torch.arange(450) % 9
    with kme.use_backend("torch"):
        expected = kme.Embedding(None, x.double(), weights).kernel.bandwidth
    assert kme.Embedding(None, x, weights).kernel.bandwidth.item() == pytest.approx(expected.item(), rel=1e-6)


ENCODER = torch.nn.Linear(2, 3).double()
DEFAULTS = {
    "mmd2": kme.mmd2,
    "MMDLoss": kme.nn.MMDLoss(),
    "weighted mmd2": lambda x, y: kme.mmd2(x, y, x_weights=torch.arange(len(x)) % 3),
    "hsic": kme.hsic,
    "unbiased cka": kme.nn.CKALoss(unbiased=True),
    "dhsic": lambda x, y: kme.dhsic([x[:, 0], x[:, 1], y]),
    "ksd": kme.ksd2,
    "power": kme.mmd_power,
    "per feature": lambda x, y: kme.mmd2(x, y, Laplace("median_per_feature")),
    "composite": lambda x, y: kme.mmd2(x, y, Deep(ENCODER) + 0.5 * TensorProduct(None, None, 1)),
    "embedding": lambda x, y: kme.Embedding(None, x)(y).sum(),
    "ridge": lambda x, y: kme.nn.KernelRidge(ridge=0.1)(y[:5], context=(x, y)).sum(),
    "tuned ridge": lambda x, y: kme.nn.KernelRidge()(y[:5], context=(x, y)).sum(),
    "conditional": lambda x, y: kme.nn.ConditionalMeanEmbedding(ridge=0.1)(y[:2], context=(x, y))(x[:3]).sum(),
    "process": lambda x, y: kme.nn.GaussianProcess(noise=0.5)(y[:5], context=(x, y[:, 0])).variance.sum(),
    "bayes": lambda x, y: kme.nn.KernelBayesRule()(y[:2], prior=x[:20], context=(x, y)).expect().sum(),
}


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("name", DEFAULTS)
def test_gradients_are_derivatives(name, n):
    x = torch.randn(n, 2, dtype=torch.float64)
    x, y = x.requires_grad_(), (x.detach().sin() + 0.5 * torch.randn_like(x)).requires_grad_()
    loss, stretch = DEFAULTS[name], torch.ones((), dtype=torch.float64, requires_grad=True)
    assert gradcheck(loss, (x, y), fast_mode=True, atol=1e-8, rtol=1e-4, check_undefined_grad=False)
    # A stretch moves the median most, and a random direction hardly at all.
    assert gradcheck(lambda s: loss(s * x, s * y), stretch, atol=1e-7, rtol=1e-4, check_undefined_grad=False)


@pytest.mark.parametrize("kernel", [Gaussian(), Gaussian("running_median"), Deep(lambda rows: 3 * rows)])
def test_shrinking_the_features_does_not_seem_to_help(kernel):
    x, y = torch.randn(2, 60, 4, dtype=torch.float64)
    stretch = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    for value in (kme.hsic(stretch * x, x + y, kernel), kme.mmd2(stretch * x, stretch * (y + 1), kernel)):
        assert torch.autograd.grad(value, stretch)[0].abs() < 1e-10


GRADIENTS = {
    "autograd": lambda loss, x: torch.autograd.grad(loss(x.requires_grad_()), x)[0],
    "grad": lambda loss, x: func.grad(loss)(x),
    "forward": lambda loss, x: func.jacfwd(loss)(x),
    "forward over vmap": lambda loss, x: func.jacfwd(lambda z: func.vmap(loss)(z[None]).sum())(x),
    "under vmap": lambda loss, x: torch.autograd.grad(func.vmap(loss)(x.requires_grad_()[None]).sum(), x)[0],
    "compiled": lambda loss, x: torch.autograd.grad(
        torch.compile(loss, fullgraph=True, backend="aot_eager")(x.requires_grad_()), x
    )[0],
}


@pytest.mark.parametrize("way", GRADIENTS)
@pytest.mark.parametrize("kernel", [Gaussian(), Deep(torch.nn.Identity())])
def test_only_a_sample_without_gradient_makes_the_median_a_constant(way, kernel):
    x, data = torch.randn(2, 9, 2, dtype=torch.float64)

    def twin(z, other, median):
        return oracle.mmd2(lambda a, b: oracle.gaussian(a, b, median), z, other)

    anchored = func.grad(lambda z: twin(z, data, oracle.median(x, data)))(x)
    assert_close(GRADIENTS[way](lambda z: kme.mmd2(z, data, kernel), x.clone()), anchored)
    free = func.grad(lambda z: twin(z, z.sin(), losses.median(z, z.sin())))(x)
    assert_close(GRADIENTS[way](lambda z: kme.mmd2(z, z.sin(), kernel), x.clone()), free)


def test_resolve_and_detach_give_constants():
    x = torch.randn(20, 2, requires_grad=True)
    assert not bandwidth(x).requires_grad
    assert not kme.Embedding(None, x).detach().norm().requires_grad
