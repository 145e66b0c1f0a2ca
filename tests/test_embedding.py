"""Embeddings, their algebra, and herding."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchkme as kme
from tests import oracle
from torchkme import Embedding, GaussianEmbedding
from torchkme.embedding import _herding
from torchkme.kernels import Delta, Energy, Gaussian, Laplace, Linear, Matern, Polynomial, TensorProduct

UNIT = Gaussian(1.0)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def signed(n, d=2, batch=(), kernel=UNIT):
    return Embedding(kernel, randn(n, d), randn(*batch, n))


@pytest.mark.parametrize("left", [(), (3,)])
@pytest.mark.parametrize("right", [(), (1,), (5,)])
def test_operations_match_dense_algebra(left, right, device):
    mu, nu, z = signed(17, batch=left).to(device), signed(9, batch=right).to(device), randn(6, 2).to(device)
    w, v = mu.weights, nu.weights
    assert_close(mu(z), w @ oracle.gaussian(mu.atoms, z))
    assert_close(mu.inner(nu), torch.inner(w @ oracle.gaussian(mu.atoms, nu.atoms), v))
    assert_close(mu.norm(), (w @ oracle.gaussian(mu.atoms, mu.atoms) * w).sum(-1).sqrt())
    assert_close(mu.expect(), w @ mu.atoms)
    assert_close(mu.expect(lambda x: x[:, :, None] * x[:, None]), torch.einsum("...n,na,nb", w, mu.atoms, mu.atoms))
    assert_close(mu.expect(nu), mu.inner(nu))
    if not (left and right):
        assert_close((0.3 * mu - nu / 2)(z), 0.3 * mu(z) - nu(z) / 2)


def test_batches_index_mix_and_scale():
    batch, z = signed(8, batch=(4,)), randn(3, 2)
    assert len(batch) == 4 and len(batch[1:3]) == 2 and batch[-1].batch_shape == ()
    assert_close(torch.stack([member(z) for member in batch]), batch(z))
    assert_close(sum(batch)(z), batch(z).sum(0))
    assert sum(batch).atoms is batch.atoms
    mixing = randn(2, 4)
    assert_close((mixing @ batch)(z), mixing @ batch(z))
    assert_close((batch / batch.mass).mass, torch.ones(4).double())
    assert_close((np.float64(2) * batch)(z), 2 * batch(z))


def test_difference_is_the_mmd_and_the_witness_attains_it():
    x, y = randn(30, 2), randn(20, 2) + 1
    mu, nu = Embedding(UNIT, x), Embedding(Gaussian(1.0), y)
    distance = oracle.mmd2(oracle.gaussian, x, y).sqrt()
    witness = mu.witness(nu)
    assert_close((mu - nu).norm(), distance)
    assert_close(witness.norm().item(), 1.0)
    assert_close(mu.expect(witness) - nu.expect(witness), distance)
    assert_close((Embedding(Energy(), x) - Embedding(Energy(), y)).squared_norm(), oracle.mmd2(oracle.energy, x, y))


def test_zero_has_norm_and_witness_zero_with_finite_gradients():
    x = randn(5, 2).requires_grad_()
    mu = Embedding(UNIT, x)
    total = (mu - mu).norm() + mu.witness(mu)(x).sum()
    assert total == 0 and torch.autograd.grad(total, x)[0].isfinite().all()


def test_linear_kernel_functions_are_vectors():
    f, z = signed(7, 3, kernel=Linear()), randn(4, 3)
    slope = f.weights @ f.atoms
    assert_close(f(z), z @ slope)
    assert_close(f.norm(), slope.norm())


def test_products_factorise_and_marginals_drop_columns():
    a, b, c, d = signed(4), signed(5, 1, kernel=Laplace(2.0)), signed(3), signed(6, 1, kernel=Laplace(2.0))
    assert_close(a.product(b).inner(c.product(d)), a.inner(c) * b.inner(d))
    assert_close(a.product(b).marginal(0)(c.atoms), b.mass * a(c.atoms))
    assert_close(a.product(b).marginal(1)(d.atoms), a.mass * b(d.atoms))


def test_joint_less_the_product_of_its_marginals_is_hsic():
    x, labels = randn(20, 2), torch.randint(3, (20,))
    pair = kme.joint(x, labels, None, Delta())
    gap = pair - pair.marginal(0).product(pair.marginal(1))
    K, L = oracle.gaussian(x, x, oracle.median(x)), oracle.delta(labels[:, None], labels[:, None])
    assert_close(gap.squared_norm(), oracle.hsic(K, L))


def test_one_median_kernel_serves_both_halves_of_a_joint():
    x, y, kernel = randn(20, 2), 100 * randn(20, 1), Gaussian()
    pair = kme.joint(x, y, kernel, kernel)
    assert_close([pair.marginal(i).kernel.bandwidth.item() for i in (0, 1)], [oracle.median(x), oracle.median(y)])


def test_pushforward_and_convolution():
    mu, nu, z = signed(6), signed(4), randn(5, 2)
    assert_close(mu.pushforward(torch.sin)(z), oracle.gaussian(z, mu.atoms.sin()) @ mu.weights)
    assert_close(mu.pushforward(lambda x: x[:, 0] > 0, Delta())([True]), mu.weights[mu.atoms[:, 0] > 0].sum()[None])
    shifted = sum(weight * mu(z - atom) for atom, weight in zip(nu.atoms, nu.weights, strict=True))
    assert_close(mu.convolve(nu)(z), shifted, atol=1e-14, rtol=0)
    pixels = Embedding(UNIT, torch.tensor([200], dtype=torch.uint8))
    assert pixels.convolve(pixels).atoms.item() == 400


def test_first_and_second_derivatives():
    def measures(x, w, y, bandwidth):
        kernel = Gaussian(bandwidth)
        mu, nu = Embedding(kernel, x, w), Embedding(kernel, y)
        return (mu - nu).norm(), mu.convolve(nu)(y), mu.product(nu).norm(), (w * mu).norm(), mu.inner(nu)

    inputs = [t.requires_grad_() for t in (randn(3, 2), randn(3), randn(2, 2), torch.tensor(1.3).double())]
    assert torch.autograd.gradcheck(measures, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(measures, inputs, fast_mode=True)


def test_median_is_fixed_in_a_copy_that_shares_learnable_parameters():
    kernel, x = Gaussian(learnable=True), randn(20, 2)
    mu = Embedding(kernel, x)
    mu.norm().backward()
    assert kernel.bandwidth == "median" and kernel.log_stretch.grad > 0
    assert_close(mu.kernel.bandwidth.item(), oracle.median(x))
    with pytest.raises(ValueError, match=r"median.*resolve\(x, y\)"):
        mu - Embedding(kernel, 2 * x)


@pytest.mark.parametrize(
    "other", [Gaussian(2.0), Laplace(1.0), Gaussian(1.0, scales=(1, 2)), 2 * UNIT, Gaussian([1.0, 2.0]), UNIT * UNIT]
)
def test_different_kernels_do_not_combine(other):
    mu, nu = signed(3), signed(3, kernel=other)
    for combine in (mu.__add__, mu.__sub__, mu.inner, mu.convolve):
        with pytest.raises(ValueError, match="same kernel"):
            combine(nu)


def test_copies_keep_their_values_and_still_combine():
    mu = signed(5, kernel=0.1 * Matern(0.3) + Polynomial(2))
    for twin in (copy.deepcopy(mu), pickle.loads(pickle.dumps(mu))):
        assert_close(twin.inner(mu), mu.squared_norm())


def test_usual_forms_of_input_agree():
    x, w = torch.randint(9, (6, 2)), torch.tensor([1, 0, 2, 1, 3, 1])
    clean = Embedding(UNIT, x.float(), w.float())
    expected = clean(x), clean.expect(), clean.norm(), clean.mass, clean.convolve(clean).norm()
    assert clean.mass == 8
    for atoms, weights in [(x, w), (x.numpy(), w.numpy()), (x.tolist(), w.tolist()), (x.half(), w.bfloat16())]:
        with torch.autocast("cpu"):
            mu = Embedding(UNIT, atoms, weights)
            assert_close((mu(x), mu.expect(), mu.norm(), mu.mass, mu.convolve(mu).norm()), expected)


def test_vmap_and_compile():
    def distance(x):
        return (Embedding(UNIT, x) - Embedding(UNIT, x + 1)).norm()

    sets = randn(3, 5, 2)
    expected = torch.stack([oracle.mmd2(oracle.gaussian, x, x + 1).sqrt() for x in sets])
    assert_close(torch.vmap(distance)(sets), expected)
    assert_close(torch.compile(distance, fullgraph=True, backend="eager")(sets[0]), expected[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Embedding(UNIT, randn(4, 2), randn(3)), ValueError, r"weights.*\(4,\).*\(3,\)"),
        (lambda: Embedding(UNIT, randn(0, 2)), ValueError, "atoms needs at least"),
        (lambda: Embedding(randn(4, 2), UNIT), TypeError, "kernel must be"),
        (lambda: signed(4)(randn(2, 3)), ValueError, "points and atoms.*columns"),
        (lambda: signed(4).expect(lambda x: x[:2]), ValueError, "g must give one row"),
        (lambda: len(signed(4)), TypeError, "single embedding"),
        (lambda: signed(4, batch=(2,)) + signed(4, batch=(3,)), ValueError, "2 and 3"),
        (lambda: signed(4) * signed(4), TypeError, "inner"),
        (lambda: signed(4).inner(randn(4, 2)), TypeError, "must be an embedding"),
        (lambda: signed(4).marginal(0), ValueError, "pushforward"),
        (lambda: Embedding(Energy(), randn(4, 2)).norm(), ValueError, "no norm"),
        (lambda: signed(10**5).product(signed(10**5)), ValueError, "GiB.*herd"),
        (lambda: signed(10**5).convolve(signed(10**5)), ValueError, "GiB.*herd"),
        (lambda: kme.joint(torch.randn(2), [2**40, 2**40 + 1], None, Delta()), ValueError, "y holds integers"),
        (lambda: signed(4).herd(0), ValueError, "count.*0"),
        (lambda: Embedding(UNIT, [0.0, 1.0], [1, -1]).herd(3), ValueError, "positive sum"),
        (lambda: Embedding(UNIT, [0.0, math.nan]).herd(3), ValueError, "atoms holds 1 NaN"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("kernel", "characteristic", "bounded", "moment"),
    [
        (Matern(1.0), True, True, 0),
        (Delta(), True, True, 0),
        (Energy(), True, False, 1),
        (Linear(), False, False, 1),
        (2 * Polynomial(3) + UNIT, True, False, 3),
        (Polynomial(2) * Linear(), False, False, 3),
        (TensorProduct(UNIT, Delta(), 1), True, True, 0),
        (TensorProduct(UNIT, Polynomial(2), 1), False, False, 2),
    ],
)
def test_kernels_describe_themselves(kernel, characteristic, bounded, moment):
    assert (kernel.is_characteristic, kernel.is_bounded, kernel.required_moment) == (characteristic, bounded, moment)


def test_a_polynomial_without_offset_confuses_mirrored_points():
    distances = [(Embedding(k, [1.0]) - Embedding(k, [-1.0])).norm() for k in (Polynomial(2, 1, 0), Polynomial(2))]
    assert distances[0] == 0 and distances[1] > 2


@pytest.mark.parametrize("stored_bytes", [0, 2**20])
def test_each_herding_step_lowers_the_mmd_most(stored_bytes, monkeypatch, device):
    monkeypatch.setattr(_herding, "_STORED_BYTES", stored_bytes)
    x, weights = randn(25, 2).to(device), torch.rand(2, 25).double().to(device)
    herds, K = Embedding(Polynomial(3), x, weights).herd(6), oracle.polynomial(x, x)
    for herd, target in zip(herds, weights / weights.sum(1, keepdim=True), strict=True):
        counts = torch.zeros_like(target)
        for step, index in enumerate(herd.indices):
            gaps = (counts + torch.eye(25, device=device)) / (step + 1) - target
            squares = (gaps @ K * gaps).sum(1)
            assert index == squares.argmin()
            counts[index] += 1
        assert_close(herd.mmd, squares.min().sqrt())
        assert_close(herd.atoms, x[herd.indices])
    assert_close(herds(x), torch.stack([herd(x) for herd in herds]))


def test_herding_a_gaussian_reaches_the_known_distances():
    target, grid = GaussianEmbedding(UNIT, torch.zeros(1).double()), torch.linspace(-5, 5, 1001, dtype=torch.float64)
    reached = [target.herd(count, grid).mmd.item() for count in (10, 50, 100, 200)]
    assert reached == pytest.approx([0.052, 0.0088, 0.0037, 0.0023], rel=0.02)


def test_herding_signed_weights_samples_the_conditional():
    x = randn(500, 1)
    y, width = 0.8 * x + 0.6 * randn(500, 1), oracle.median(x)
    system = oracle.gaussian(x, x, width) + 0.5 * torch.eye(500)
    weights = torch.linalg.solve(system, oracle.gaussian(x, torch.ones(1, 1), width))[:, 0]
    herd = Embedding(Gaussian(oracle.median(y) / 2), y, 0.7 * weights).herd(100)
    assert weights.clamp(max=0).sum() < -0.1 and herd.mmd < 0.021
    assert abs(herd.atoms.mean() - 0.8) < 0.1 and abs(herd.atoms.var() - 0.36) < 0.1


def test_herding_reports_a_target_that_no_distribution_is_near():
    herd = Embedding(UNIT, [0.0, 1.0], [1.5, -0.5]).herd(200, torch.linspace(-5, 5, 1001))
    assert herd.mmd.item() == pytest.approx(0.369, abs=1e-3)


def test_float32_compression_reports_its_distance_and_passes_gradients():
    x = torch.randn(9000, 2, requires_grad=True)  # too many for a stored matrix
    mu = Embedding(UNIT, x)
    herd = mu.herd(100)
    exact = (herd.to(torch.float64).with_weights([0.01] * 100) - Embedding(UNIT, x.detach().double())).norm().item()
    assert herd.mmd.item() == pytest.approx(exact, rel=1e-2) and exact < 0.25 * math.sqrt((1 - 1 / 3) / 100)
    assert_close(torch.autograd.grad(herd.expect().sum(), x)[0].sum().item(), 2.0)
