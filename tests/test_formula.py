"""What a Formula means, on the backends that compile nothing. test_keops.py runs formulas on KeOps."""

import copy
import io
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import torchkme as kme
from tests import conftest, oracle
from tests.cases import assert_same_gradients, assert_value, leaves
from tests.formulas import FORMULAS, check_formula, cityblock, lopsided, problem, twin
from torchkme.kernels import Formula, Gaussian, Laplace


@pytest.fixture(autouse=True, params=[name for name in ("torch", "cpu") if name in conftest.BACKENDS])
def engine(request):
    with kme.use_backend(request.param):
        yield request.param


@pytest.fixture
def device(engine):
    return conftest.CPU if engine == "cpu" else conftest.DEVICE


def gaussian(x, y, s):
    return (-(x - y).square().sum(-1) / (2 * s**2)).exp()


def dense(matrix):
    return matrix.to_dense() if isinstance(matrix, kme.LazyGram) else matrix


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_gradients(name, dtype, device):
    check_formula(name, lambda k, x, y: dense(k(x, y)), dtype=dtype, device=device)
    check_formula(name, lambda k, x, y: k(x, x) @ x, dtype=dtype, device=device)


@pytest.mark.parametrize("name", ["cityblock", "lopsided"])
@pytest.mark.parametrize(
    "use",
    [
        lambda k, x, y: k(x, y).T @ x,
        lambda k, x, y: k(x, x).T @ x,
        lambda k, x, y: k(x, x).sum(0),
        lambda k, x, y: k(x, y).diagonal(),
        lambda k, x, y: dense(k(x, y)[5:, torch.tensor([3, 1])]),
        lambda k, x, y: (k(x, y) * k(y, x).T + 0.5 * k(x, y)).mean(),
    ],
)
def test_lazy_operations_on_several_tiles(name, use):
    check_formula(name, use, n=300, m=230)


@pytest.mark.parametrize("name", ["smooth", "matrices", "lopsided"])
def test_three_orders_of_derivatives(name):
    def third(k, x, y):
        value = (k(x, y) @ y).sum() + k(x, x).sum()
        for _ in range(2):
            value = sum(part.sin().sum() for part in torch.autograd.grad(value, (x, y), create_graph=True))
        return value

    check_formula(name, third, dtype=torch.float64, n=5, m=4)


@pytest.mark.parametrize("unbiased", [False, True])
def test_losses(unbiased):
    _, ours, theirs = problem("cityblock", n=40, m=40)
    kernel, gram = Formula(cityblock, s=ours[2]), partial(twin, cityblock, s=theirs[2])
    (x, y, _), (a, b, _) = ours, theirs
    actual = [
        kme.mmd2(x, y, 0.5 * kernel + Gaussian(1.0) * kernel, unbiased=unbiased),
        kme.hsic(x, x + y, kernel, Laplace(1.0), unbiased=unbiased),
        kme.cka(x, x + y, kernel, kernel, unbiased=unbiased),
    ]
    expected = [
        oracle.mmd2(lambda x, y: (0.5 + oracle.gaussian(x, y)) * gram(x, y), a, b, unbiased),
        oracle.hsic(gram(a, a), oracle.laplace(a + b, a + b), unbiased),
        oracle.cka(gram(a, a), gram(a + b, a + b), unbiased),
    ]
    for value, reference in zip(actual, expected, strict=True):
        assert_value(value, reference, 1.0)
        assert_same_gradients(value, reference, ours, theirs, torch.float32)


def test_an_indefinite_formula_keeps_its_negative_mmd():
    x, y = torch.randn(20, 2), torch.randn(30, 2) + 1
    assert_value(kme.mmd2(x, y, Formula(lambda x, y: (x - y).norm2())), oracle.mmd2(oracle.distances, x, y), 10.0)


@pytest.mark.parametrize("loss", [kme.mmd2, lambda x, y, k: kme.hsic(x, x * y, k, k)])
@pytest.mark.parametrize(
    "transform",
    [
        partial(torch.func.hessian, argnums=(0, 1)),
        lambda f: torch.func.jacfwd(torch.func.jacfwd(f, (0, 1)), (0, 1)),
        lambda f: torch.func.jacrev(torch.func.jacrev(f, (0, 1)), (0, 1)),
        lambda f: lambda x, s: torch.vmap(torch.func.grad(f, (0, 1)))(torch.stack([x, 2 * x]), torch.stack([s, s + 1])),
    ],
)
def test_transforms_match_the_built_in_kernel(loss, transform):
    x, y = torch.randn(2, 5, 2, dtype=torch.float64)
    s = torch.tensor(0.8, dtype=torch.float64)
    actual = transform(lambda x, s: loss(x, y, Formula(gaussian, s=s)))(x, s)
    torch.testing.assert_close(actual, transform(lambda x, s: loss(x, y, Gaussian(s)))(x, s), atol=1e-12, rtol=1e-9)


def test_compiles_to_one_graph():
    x, y = torch.randn(2, 20, 3).requires_grad_()
    kernel = Formula(lopsided, s=nn.Parameter(torch.tensor(0.3)))

    def step(x):
        return kme.mmd2(x, y, kernel) + (kernel(x, y).T @ x).sum()

    results = [call(x) for call in (step, torch.compile(step, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*[(value, *torch.autograd.grad(value, (x, kernel.s))) for value in results])


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x, y: (-x.sqdist(y) / 2).exp(), oracle.gaussian),
        (lambda x, y: (-x.weightedsqdist(y, [0.5, 0.5, 0.5])).exp(), oracle.gaussian),
        (lambda x, y: (1 + (x - y).sqnorm2()).rsqrt(), oracle.inverse_multiquadric),
        (lambda x, y: (-(x - y).norm(-1)).exp(), oracle.laplace),
        (lambda x, y: -(x.sqdist(y).power(0.25) ** 2), oracle.energy),
        (lambda x, y: ((x | y) + np.float64(1)) ** 3, oracle.polynomial),
        (lambda x, y: x[0] * y[:, :, 0] + (x.extract(1, 2) | y[1:]), oracle.linear),
        (lambda x, y: x.tensorprod(y).matvecmult(y).sum(2) / y.sqnorm2(), lambda x, y: x.sum(1)[:, None].expand(9, 9)),
        (lambda x, y: (-x.sqdist(y)).step() + (x | y).ifelse(0, 0), oracle.delta),
    ],
)
def test_lazy_tensor_methods(function, reference):
    """The diagonal has coincident points, where roots get gradient 0 as in the built-in kernels."""
    ours, theirs = leaves(torch.randn(9, 3, dtype=torch.float64))
    actual, expected = Formula(function)(*ours).to_dense(), reference(*theirs, *theirs) + 0 * theirs[0].sum()
    assert_value(actual, expected, 10.0)
    assert_same_gradients(actual, expected, ours, theirs, torch.float64)


@pytest.mark.parametrize(
    ("function", "symmetric"),
    [
        (lambda x, y, s: (-((x - y) @ s).square().sum(-1)).exp(), True),
        (lambda x, y, s: (x - y) | s.matvecmult(x - y), True),
        (lambda x, y, s: (x | y) / x.norm2() / y.norm2(), True),
        (lambda x, y, s: (x * s[0] - y * s[0]).sin().abs().sum(-1), True),
        (lambda x, y, s: x.minimum(y).sum(-1) + x.sqnorm2() - 2 * (x | y) + y.sqnorm2(), True),
        (lambda x, y, s: (x - y).sin().sum(-1), False),
        (lambda x, y, s: (x - y).exp().sum(-1), False),
        (lambda x, y, s: (x @ s) | y, False),
        (lambda x, y, s: x[0] * y[1], False),
        (lambda x, y, s: (x < y).sum(-1), False),
    ],
)
def test_symmetry_is_proved_and_not_assumed(function, symmetric):
    K = Formula(function, s=torch.randn(2, 2))(torch.randn(6, 2, dtype=torch.float64))
    assert K.is_symmetric == symmetric == torch.allclose(K.to_dense(), K.to_dense().T)


def test_a_pole_on_the_diagonal_can_be_left_out():
    ours, theirs = leaves(torch.randn(10, 2))
    actual = Formula(lambda x, y: -x.sqdist(y).log())(*ours).off_diagonal().sum()
    expected = -4 * torch.pdist(*theirs).log().sum()
    assert_value(actual, expected, 100.0)
    assert_same_gradients(actual, expected, ours, theirs, torch.float32)


def test_parameters_learn_and_are_saved():
    def make():
        return Formula(lambda x, y, s, gain: gain * cityblock(x, y, s), s=nn.Parameter(torch.ones(2)), gain=0.1)

    kernel, x = make(), torch.randn(8, 2)
    kernel(x).sum().backward()
    torch.optim.SGD(kernel.parameters(), 0.1).step()
    assert list(kernel.state_dict()) == ["_format", "s", "gain", "_manifest"]
    torch.save(kernel.state_dict(), saved := io.BytesIO())
    loaded = make()
    assert loaded(x).sum() > kernel(x).sum()
    loaded.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    for other in (loaded, copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel)), kernel.resolve(x)):
        assert torch.equal(other(x).to_dense(), kernel(x).to_dense())


def test_tensors_from_the_closure_stay_live():
    s, x = nn.Parameter(torch.ones(2)), torch.randn(8, 2)
    kernel = Formula(lambda x, y: (s * x) | (y * s))
    with torch.no_grad():
        s.mul_(2)
    assert [*kernel.parameters()] == [s] and kernel(x).is_symmetric
    torch.testing.assert_close(torch.autograd.grad(kernel(x).sum(), s)[0], 4 * x.sum(0) ** 2)


@pytest.mark.parametrize("convert", [np.asarray, torch.Tensor.long, torch.Tensor.half, lambda x: x.T.contiguous().T])
def test_usual_inputs(convert):
    x, kernel = torch.randint(300, 305, (9, 2)).float(), Formula(cityblock, s=2)
    assert torch.equal(kernel(convert(x)).to_dense(), kernel(x).to_dense())


def test_bad_points_give_nan():
    assert kme.mmd2([0.0, float("inf")], [1.0], Formula(cityblock, s=1)).isnan()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, y, s: x - y, ValueError, r"gives 3.*\.sum\(-1\)"),
        (lambda x, y, s: ((x - y) * s).sum(-1), ValueError, r"\[3, 2\] entries"),
        (lambda x, y, s: x[..., 3], ValueError, "outside a vector of 3"),
        (lambda x, y, s: (x - y).sum(0), ValueError, "dim=-1; got 0"),
        (lambda x, y, s: x[:, 0], ValueError, "one feature"),
        (lambda x, y, s: torch.erf(x), AttributeError, "cannot use 'erf'.*exp"),
        (lambda x, y, s: x if x | y > 0 else y, TypeError, "torch.where"),
        (lambda x, y, s: 1.0, TypeError, "must return an expression"),
        (lambda x, y, s: (x | y) * nn.Parameter(torch.ones(())).exp(), ValueError, "stale"),
    ],
)
def test_bad_formulas(function, error, message):
    with pytest.raises(error, match=message):
        Formula(function, s=[1.0, 2.0])(torch.randn(4, 3)).sum()


def test_bad_parameters():
    with pytest.raises(ValueError, match="'training'"):
        Formula(lambda x, y, training: x | y, training=1.0)
    kernel = Formula(cityblock, s=1.0)
    kernel.s = torch.ones(3)
    with pytest.raises(ValueError, match="s had 1 entries"):
        kernel(torch.randn(4, 3))


def test_solves():
    _, ours, theirs = problem("cityblock", torch.float64, n=60, m=60)
    shifted = twin(cityblock, theirs[0], theirs[0], s=theirs[2]) + 0.1 * torch.eye(60, dtype=torch.float64)
    actual = Formula(cityblock, s=ours[2])(ours[0]).solve(ours[1], shift=0.1)
    expected = torch.linalg.solve(shifted, theirs[1])
    assert_value(actual, expected, 100.0)
    assert_same_gradients(actual, expected, ours, theirs, torch.float64)
    with pytest.raises(ValueError, match="symmetric"):
        Formula(lopsided, s=0.0)(ours[0]).solve(ours[1], shift=0.1)


@pytest.mark.parametrize(
    "use",
    [
        lambda k, x, y: kme.two_sample_test(x, y, k, 49, torch.Generator().manual_seed(0)).null,
        lambda k, x, y: kme.independence_test(x, y, k, k, 49, torch.Generator().manual_seed(0)).null,
        lambda k, x, y: (kme.Embedding(k, x) - kme.Embedding(k, y)).norm(),
        lambda k, x, y: kme.mercer(k, x, 3).eigenvalues,
        lambda k, x, y: kme.nn.KernelRidge(k).fit(x, y)(y),
        lambda k, x, y: kme.nn.ConditionalMeanEmbedding(k, k, ridge=0.01).fit(x, y)(y)(x),
    ],
)
def test_upper_layers_match_the_built_in_kernel(use):
    x, y = torch.randn(2, 40, 2, dtype=torch.float64)
    torch.testing.assert_close(use(Formula(gaussian, s=0.8), x, y), use(Gaussian(0.8), x, y))
