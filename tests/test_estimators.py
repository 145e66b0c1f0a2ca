"""KSD, dHSIC, weighted and linear HSIC, CKA and the power objective: known answers and naive twins."""

import pytest
import torch
from torch.testing import assert_close

import torchkme as kme
from tests import cases, losses, oracle
from torchkme import kernels
from torchkme.kernels import Delta, Gaussian, Linear


def _check(ours, twin, *tensors, magnitude=1.0):
    inputs, twins = cases.leaves(*tensors)
    actual, expected = ours(*inputs), twin(*twins)
    cases.assert_value(actual, expected, magnitude)
    cases.assert_same_gradients(actual, expected, inputs, twins, actual.dtype)


def test_ksd_of_a_shifted_normal():
    # The estimate has sd 0.019 at 1,000 rows, so 0.004 here.
    value = kme.ksd2(torch.randn(20_000) + 0.5, torch.neg, Gaussian(1.0), unbiased=True)
    assert value == pytest.approx(0.14434, abs=0.013)
    assert kme.ksd2(torch.randn(20_000), torch.neg, Gaussian(1.0), unbiased=True).abs() < 3e-4


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("name", ["gaussian", "imq", "rq", "gaussian_scales"])
def test_ksd_is_the_stein_operator(name, unbiased, backend):
    make, twin = cases.KERNELS[name]
    _check(
        lambda x, g: kme.ksd2(x, g, make(1.3), unbiased=unbiased),
        lambda x, g: losses.ksd2(lambda a, b: twin(a, b, 1.3), x, g, unbiased),
        torch.randn(53, 4),
        torch.randn(53, 4),
        magnitude=10,
    )


@pytest.mark.parametrize("data", cases.DATA)
def test_ksd_with_a_sum_and_bandwidths_per_feature(data):
    _check(
        lambda x, g, s: kme.ksd2(x, g, 0.3 * Gaussian(s) + kernels.InverseMultiquadric(2.0)),
        lambda x, g, s: losses.ksd2(
            lambda a, b: 0.3 * oracle.gaussian(a, b, s) + oracle.inverse_multiquadric(a, b, 2.0), x, g
        ),
        cases.DATA[data](40, 15).float(),
        torch.randn(40, 15),
        torch.rand(15) + 0.5,
        magnitude=30,
    )


@pytest.mark.parametrize(("nu", "curvature"), [(1.5, 3), (2.5, 5 / 3)])
def test_ksd_with_matern_kernels(nu, curvature):
    x, kernel = torch.randn(9, 2, dtype=torch.float64), kernels.Matern(1.0, nu)
    pairs = [x[[i, j]] for i in range(9) for j in range(i)]
    # The naive root has no second derivative at 0, so the twin sees distinct points only.
    distinct = sum(losses.ksd2(lambda a, b: oracle.matern(a, b, 1.0, nu), pair, -pair, True) for pair in pairs)
    diagonal = x.square().sum() + curvature * x.numel()
    assert_close(kme.ksd2(x, torch.neg, kernel), (2 * distinct + diagonal) / 81)


@pytest.mark.parametrize("kernel", [kernels.Laplace(), kernels.Energy(), Delta(), Linear(), Gaussian() * Gaussian()])
def test_ksd_refuses_other_kernels(kernel):
    with pytest.raises(ValueError, match="twice differentiable"):
        kme.ksd2(torch.randn(5, 2), torch.neg, kernel)


def test_ksd_refuses_a_log_density_for_the_score():
    with pytest.raises(ValueError, match="log_density"):
        kme.ksd2(torch.randn(5, 2), lambda x: -x.square().sum(1))


def test_dhsic_sees_what_pairs_cannot():
    x, y = torch.tensor([1, 1, -1, -1]), torch.tensor([1, -1, 1, -1])
    assert kme.dhsic([x, y, x * y], [Delta()] * 3) == 1 / 8
    assert kme.dhsic([x, x * y], Delta()) == 0


def test_dhsic_of_two_variables_is_hsic():
    x, y = torch.randn(2, 30, 2)
    assert kme.dhsic([x, y]) == kme.hsic(x, y)


@pytest.mark.parametrize("moving", [(), (2,), (0, 1, 2, 3)])
def test_dhsic_keeps_its_digits_when_tiny(moving, backend):
    variables = [torch.randn(300, 2).requires_grad_(index in moving) for index in range(4)]
    value, expected = kme.dhsic(variables, Gaussian(30.0)), losses.dhsic([losses.gram(v, 30.0) for v in variables])
    assert expected < 1e-6
    assert_close(value, expected.float(), rtol=1e-4, atol=0)
    if moving:
        inputs = [variables[index] for index in moving]
        cases.assert_same_gradients(value, expected, inputs, inputs, torch.float32)


def test_dhsic_refuses_bad_arguments():
    x = torch.randn(6, 3)
    for arguments, message in [
        ((x,), "unbind"),
        (([x],), "two or more"),
        (([x, x, x[:5]],), r"variables\[2\]"),
        (([x, x, x], [Delta()]), "one kernel for each"),
        (([x, x, x], kernels.Energy()), "positive definite"),
    ]:
        with pytest.raises(ValueError, match=message):
            kme.dhsic(*arguments)


@pytest.mark.parametrize("name", ["gaussian", "energy", "linear", "sum", "product"])
def test_an_hsic_weight_is_a_count(name):
    x, y, counts = torch.randn(20, 2), torch.randn(20, 3), torch.randint(4, (20,))
    kernel = cases.KERNELS[name][0](1.0)
    repeated = kme.hsic(x.repeat_interleave(counts, 0), y.repeat_interleave(counts, 0), kernel, kernel)
    assert_close(kme.hsic(x, y, kernel, kernel, weights=counts), repeated, rtol=1e-5, atol=0)


def test_weighted_hsic_keeps_its_digits_when_tiny():
    x, y, weights = torch.randn(1000, 1), torch.randn(1000, 1), torch.rand(1000)
    expected = losses.weighted_hsic(losses.gram(x, 10.0), losses.gram(y, 10.0), weights.double())
    assert_close(kme.hsic(x, y, Gaussian(10.0), Gaussian(10.0), weights=weights), expected.float(), rtol=1e-3, atol=0)
    with pytest.raises(ValueError, match="biased HSIC only"):
        kme.hsic(x, y, weights=weights, unbiased=True)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("width", [4, 50])
@pytest.mark.parametrize("name", ["hsic", "cka"])
def test_linear_kernels_by_covariances_or_by_pairs(name, width, unbiased):
    x = torch.randn(30, width)
    _check(
        lambda x, y: getattr(kme, name)(x, y, Linear(), Linear(), unbiased=unbiased),
        lambda x, y: getattr(oracle, name)(*[oracle.linear(v - 100, v - 100) for v in (x, y)], unbiased),
        x + 100,
        x.sin() + torch.randn(30, width) + 100,
    )


@pytest.mark.parametrize("name", ["gaussian", "laplace", "polynomial", "sum", "product"])
@pytest.mark.parametrize("statistic", ["power", "cka", "dhsic"])
def test_gradients_reach_points_and_bandwidths(statistic, name, backend):
    make, twin = cases.KERNELS[name]
    ours, theirs = {
        "power": (kme.mmd_power, lambda x, y, k: losses.mmd_power(k, x, y)),
        "cka": (lambda x, y, k: kme.cka(x, y, k, k, unbiased=True), lambda x, y, k: oracle.cka(k(x, x), k(y, y), True)),
        "dhsic": (
            lambda x, y, k: kme.dhsic([x, y, x * y], k),
            lambda x, y, k: losses.dhsic([k(v, v) for v in (x, y, x * y)]),
        ),
    }[statistic]
    x = torch.randn(70, 2, dtype=torch.float64)
    _check(
        lambda x, y, s: ours(x, y, make(s)),
        lambda x, y, s: theirs(x, y, lambda a, b: twin(a, b, s)),
        x,
        x + torch.randn_like(x) + 1,
        torch.tensor(1.2, dtype=torch.float64),
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", losses.NAMES)
def test_one_bad_cell_gives_nan(name, bad):
    for side in (0, 1):
        batch = torch.randn(2, 9, 3)
        batch[side, 4, 1] = bad
        assert losses.table(batch.device, batch.dtype)[name][0](*batch.requires_grad_()).isnan()


@pytest.mark.parametrize("name", losses.NAMES)
def test_constant_input_has_finite_gradients(name):
    x, y = torch.ones(9, 3, requires_grad=True), torch.randn(9, 3)
    value = losses.table(x.device, x.dtype)[name][0](x, y)
    assert torch.autograd.grad(value, x)[0].isfinite().all()
    is_pairwise_dependence = name.endswith(("hsic", "cka")) and name != "dhsic"
    assert value.abs() < 1e-7 if is_pairwise_dependence else value.isfinite()


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.bfloat16])
def test_usual_dtypes_give_the_value_of_clean_input(dtype):
    x, y, z = torch.randint(9, (3, 4, 30)).mT
    conditional = kme.nn.ConditionalIndependenceLoss(ridge=0.1)
    for loss in [
        lambda x, y, z: kme.ksd2(x, y),
        lambda x, y, z: kme.dhsic([x, y, z]),
        lambda x, y, z: kme.hsic(x, y, weights=z[:, 0]),
        lambda x, y, z: kme.cka(x, y, Linear(), Linear()),
        lambda x, y, z: kme.mmd_power(x, y),
        lambda x, y, z: kme.nn.MMDLoss().fit(y, landmarks=9)(x),
        lambda x, y, z: conditional.fit(y, z)(x, y, z),
    ]:
        clean = loss(x.float(), y.float(), z.float())
        assert_close(loss(x.to(dtype), y.to(dtype), z.to(dtype)), clean)
        assert_close(loss(x.numpy(), y.numpy(), z.numpy()), clean)


def test_cka_keeps_the_sign_of_an_indefinite_kernel():
    x = torch.randn(30, 2, dtype=torch.float64)
    y, indefinite = x + 0.1 * torch.randn_like(x), kernels.Energy() * kernels.Energy()
    sizes = kme.hsic(x, x, indefinite, indefinite) * kme.hsic(y, y)
    expected = kme.hsic(x, y, indefinite) / sizes.sqrt()
    assert expected < 0
    assert_close(kme.cka(x, y, indefinite), expected)
