"""Awkward but ordinary input to the kernels and losses: the right number, or an error that names the cause."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch

import torchkme as kme
from tests import oracle
from torchkme.kernels import Delta, Energy, Gaussian, Laplace, Linear, Matern, Polynomial, RationalQuadratic

UNIT = Gaussian(1.0)
LOSSES = [kme.mmd2, kme.mmd, kme.hsic, kme.cka]


@pytest.mark.parametrize(
    ("x", "y", "unbiased", "expected"),
    [
        ([0, 1], [0, 1], False, 0.0),
        ([0, 1], [0, 1], True, -0.3934693),
        ([0, 1], [0, 1, 2], False, 0.1179333),
        ([0, 1], [0, 1, 2], True, -0.2623129),
        ([0], [0, 1], False, 0.1967347),
    ],
)
def test_small_samples(backend, x, y, unbiased, expected):
    assert kme.mmd2(x, y, UNIT, unbiased=unbiased).item() == pytest.approx(expected, abs=2e-7)


def test_small_hsic(backend):
    assert kme.hsic([0, 1], [0, 1], UNIT, UNIT).item() == pytest.approx(0.0387045, abs=1e-7)


def test_biased_values_are_never_negative():
    for _ in range(30):
        x = torch.randn(60, 3)
        assert kme.mmd2(x, x[torch.randperm(60)]) >= 0


def test_the_lift_to_zero_keeps_the_curvature():
    x = torch.randn(5, 1, dtype=torch.float64)
    actual = torch.func.hessian(lambda z: kme.mmd2(z, x.flip(0), UNIT))(x)
    torch.testing.assert_close(actual, torch.func.hessian(lambda z: oracle.mmd2(oracle.gaussian, z, x))(x))


def test_root_at_zero():
    x = torch.randn(200, 5, requires_grad=True)
    distance = kme.mmd(x, x.detach().clone())
    assert distance == 0
    assert torch.autograd.grad(distance, x)[0].isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kme.mmd2([0.0], [0.0, 1.0], unbiased=True), "x needs at least 2"),
        (lambda: kme.hsic([0, 1, 2], [0, 1, 2], unbiased=True), "x needs at least 4"),
        (lambda: kme.mmd2(torch.ones(3, 2), torch.ones(0, 2)), "y needs at least 1"),
        (lambda: kme.mmd2(torch.ones(8, 1), torch.ones(8, 3)), r"\(8, 1\) and \(8, 3\)"),
        (lambda: kme.hsic(torch.ones(8, 1), torch.ones(7, 1)), r"\(8, 1\) and \(7, 1\)"),
        (lambda: kme.mmd2(torch.ones(8, 3, 4), torch.ones(8, 3, 4)), r"\(8, 3, 4\).*flatten\(1\).*vmap"),
        (lambda: kme.mmd2(torch.ones(2), torch.ones(2, device="meta")), "cpu.*meta"),
        (lambda: kme.mmd2(torch.ones(2, dtype=torch.cfloat), torch.ones(2)), "real"),
        (lambda: kme.mmd2([0, 1], [0, 1], x_weights=[1, 2, 3]), r"x_weights.*\(3,\)"),
        (lambda: kme.mmd2(torch.ones(4, 3), torch.ones(4, 3), Gaussian([1.0, 2.0])), "2 entries"),
        (lambda: Gaussian()([0.0, 1.0], [2.0]), "resolve"),
        (lambda: Gaussian(0), "bandwidth.*0"),
        (lambda: Gaussian(-1.0), "bandwidth.*-1"),
        (lambda: Gaussian(math.nan), "bandwidth.*nan"),
        (lambda: Gaussian("mean"), "bandwidth.*mean"),
        (lambda: Gaussian(scales=(1, 0)), "scales"),
        (lambda: Matern(1.0, nu=1), "nu"),
        (lambda: RationalQuadratic(1.0, alpha=0), "alpha"),
        (lambda: Polynomial(2.5), "degree"),
        (lambda: -1 * UNIT, "multiplier"),
        (lambda: UNIT([0.0, 1.0]) @ torch.ones(3), r"\(2, 2\).*\(3,\)"),
        (lambda: UNIT(torch.zeros(10**6)).to_dense(), r"3,725.3 GiB.*K @ v"),
        (lambda: kme.use_backend("cuda").__enter__(), "one of auto"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_number_is_not_a_kernel():
    with pytest.raises(TypeError, match="kernel must be a kernel"):
        kme.mmd2([0.0], [1.0], 1.0)


def test_ties_in_the_median(backend):
    assert Gaussian().resolve([0, 0, 0, 0, 0.001]).bandwidth.item() == pytest.approx(0.001)
    rare = torch.zeros(20_000)
    rare[torch.randperm(20_000)[:20]] = 0.001
    assert Gaussian().resolve(rare).bandwidth.item() == pytest.approx(0.001)
    assert Gaussian().resolve(torch.ones(7, 2)).bandwidth == 1


@pytest.mark.parametrize("kernel", [None, Linear(), Energy(), Laplace()])
@pytest.mark.parametrize("unbiased", [False, True])
def test_constant_input(kernel, unbiased):
    x, y = torch.ones(30, 2, requires_grad=True), torch.randn(30, 3, requires_grad=True)
    for statistic in (kme.hsic, kme.cka):
        value = statistic(x, y, kernel, kernel, unbiased=unbiased)
        assert value.item() == pytest.approx(0, abs=1e-12)
        assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(value, (x, y)))


def test_weights_are_counts():
    x, y = torch.randn(4, 2, dtype=torch.float64), torch.randn(5, 2, dtype=torch.float64)
    repeated = kme.mmd2(x[[0, 0, 1, 3, 3, 3]], y, UNIT)
    torch.testing.assert_close(kme.mmd2(x, y, UNIT, x_weights=[2, 1, 0, 3]), repeated, rtol=1e-12, atol=0)
    uniform = kme.mmd2(x, y, UNIT, unbiased=True, y_weights=np.full(5, 7))
    torch.testing.assert_close(uniform, oracle.mmd2(oracle.gaussian, x, y, unbiased=True))


@pytest.mark.parametrize("unbiased", [False, True])
def test_gradients_reach_weights(unbiased):
    x, y = torch.randn(2, 4, 2, dtype=torch.float64)
    weights = tuple(torch.rand(4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(
        lambda p, q: kme.mmd2(x, y, UNIT, unbiased=unbiased, x_weights=p, y_weights=q), weights
    )


@pytest.mark.parametrize(("dtype", "start"), [(torch.float16, 300), (torch.float32, 10_000), (torch.int64, 2**40)])
def test_neighbours_far_from_the_origin(backend, dtype, start):
    x, y = torch.tensor([start], dtype=dtype), torch.tensor([start + 1], dtype=dtype)
    with torch.autocast("cpu", torch.bfloat16):
        value = UNIT(x, y).sum()
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(0.6065307, abs=2e-7)


def test_half_inputs_under_another_autocast_dtype():
    x, y = torch.randn(2, 9, 2).half()
    with torch.autocast("cpu", torch.bfloat16):
        actual = kme.mmd2(x, y)
    torch.testing.assert_close(actual, kme.mmd2(x.float(), y.float()))


def test_gradients_keep_their_own_dtypes():
    x, kernel = torch.randn(9, 2).half().requires_grad_(), Gaussian(1.0, learnable=True)
    kme.mmd2(x, torch.randn(7, 2).half(), kernel).backward()
    assert (x.grad.dtype, kernel.log_stretch.grad.dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t.to(torch.uint8),
        lambda t: t.long().tolist(),
        lambda t: t.numpy(),
        lambda t: t.flip(0).numpy()[::-1],
        lambda t: np.broadcast_to(t.numpy(), t.shape),
        lambda t: t.T.contiguous().T,
        lambda t: t.repeat_interleave(2, 1)[:, ::2],
        lambda t: t.bfloat16(),
    ],
)
def test_usual_forms_give_the_clean_result(loss, convert):
    x, y = torch.randint(256, (2, 20, 3)).float()
    torch.testing.assert_close(loss(convert(x), convert(y)), loss(x, y))


def test_booleans_and_mixed_dtypes():
    x, flags = torch.randn(20, 1), torch.rand(20) < 0.5
    torch.testing.assert_close(kme.hsic(x, flags), kme.hsic(x, flags.float()))
    torch.testing.assert_close(kme.mmd2(x, flags), kme.mmd2(x, flags.float()))
    assert kme.mmd2(x, x.double()).dtype == kme.hsic(x, x.double()).dtype == torch.float64


@pytest.mark.parametrize(
    "labels",
    [
        torch.tensor([2**62, 2**62 + 1, 2**62, -(2**62), 0]),
        torch.tensor([0.0, -0.0, 1e-40, 1.0, 1.0 + 2**-23]),
        torch.tensor([True, False, True]),
        torch.randint(2, (70, 5)) * 2**33 + 2**50,
    ],
)
def test_delta_is_exact(backend, labels):
    labels = labels.to(torch.get_default_device())
    rows = labels.reshape(len(labels), -1)
    assert torch.equal(Delta()(labels).to_dense().double(), oracle.delta(rows, rows))


def test_coincident_points(backend):
    x = torch.tensor([0.0, 0.0, 1.0], requires_grad=True)
    (gradient,) = torch.autograd.grad(Laplace(1.0)(x).sum(), x)
    torch.testing.assert_close(gradient, torch.tensor([2, 2, -4]) / math.e)


@pytest.mark.parametrize(("kernel", "expected"), [(UNIT, -1), (Matern(1.0, 1.5), -3), (Matern(1.0, 2.5), -5 / 3)])
def test_curvature_at_coincidence(backend, kernel, expected):
    x = torch.tensor([0.7], requires_grad=True)
    (slope,) = torch.autograd.grad(kernel(x, x.detach()).sum(), x, create_graph=True)
    assert torch.autograd.grad(slope, x)[0].item() == pytest.approx(expected, rel=1e-6)


def test_strided_operands_and_upstream(backend):
    x, y = torch.randn(5, 30).T.requires_grad_(), torch.randn(1, 5).expand(20, 5)
    v, upstream = torch.randn(40, 6)[::2, ::2], torch.randn(1, 3).expand(30, 3)
    strided = UNIT(x, y) @ v
    clean = UNIT(x.contiguous(), y.contiguous()) @ v.contiguous()
    torch.testing.assert_close(strided, clean)
    torch.testing.assert_close(
        torch.autograd.grad(strided, x, upstream), torch.autograd.grad(clean, x, upstream.contiguous())
    )


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("kernel", [None, Laplace(1.0), Polynomial(2), Delta()])
def test_one_bad_cell_gives_nan(backend, kernel, bad):
    x, y = torch.randn(2, 6, 2)
    y[3, 1] = bad
    values = [kme.mmd2(x, y, kernel, unbiased=True), kme.mmd(x, y, kernel), kme.cka(x, y, kernel, kernel)]
    assert torch.stack(values).isnan().all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_bad_upstream_gradients_pass_through(backend, bad):
    x, y = torch.randn(6, 2, requires_grad=True), torch.randn(6, 2)
    for result in (kme.mmd2(x, y), kme.hsic(x, y), UNIT(x, y) @ y):
        assert not torch.autograd.grad(result, x, torch.full_like(result, bad))[0].isfinite().any()


@pytest.mark.parametrize("bandwidth", ["median", "median_per_feature", 0.7, [1.0, 2.0]])
def test_kernels_survive_saving(bandwidth):
    def build():
        return 0.5 * Gaussian(bandwidth, learnable=True) + Laplace() * Polynomial(2)

    x, y = torch.randn(2, 12, 2)
    kernel = build().resolve(x)
    torch.nn.init.normal_(next(kernel.parameters()))
    file, fresh = io.BytesIO(), build()
    torch.save(kernel.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for restored in (fresh, copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))):
        assert torch.equal(restored(x, y).to_dense(), kernel(x, y).to_dense())
    assert {tensor.dtype for tensor in fresh.double().state_dict().values() if tensor.is_floating_point()} == {
        torch.float64
    }
