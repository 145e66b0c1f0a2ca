"""Every backend against the float64 oracle: kernel x dtype x awkward shape x awkward data."""

from functools import partial

import pytest
import torch

import torchkme as kme
from tests import oracle
from tests.cases import DATA, KERNELS, assert_same_gradients, assert_value, leaves
from torchkme.kernels import Gaussian, Laplace

DTYPES = [torch.float32, torch.float64]
# One off the tile sizes of every backend, and widths on both sides of each change of method.
SHAPES = [
    (1, 1, 1),
    (2, 97, 3),
    (49, 47, 4),
    (65, 63, 8),
    (33, 129, 9),
    (95, 50, 17),
    (50, 31, 65),
    (17, 49, 259),
]


def make(n, m, d, dtype, data="plain", per_feature=False):
    bandwidth = 0.6 + torch.rand(d if per_feature else (), dtype=torch.float64)
    return DATA[data](n, d).to(dtype), DATA[data](m, d).to(dtype), bandwidth


def check_product(name, x, y, bandwidth, columns=2):
    """K @ v and its gradients; y = None is the symmetric matrix."""
    build, twin = KERNELS[name]
    points = [x] if y is None else [x, y]
    ours, theirs = leaves(*points, bandwidth, torch.randn(len(points[-1]), columns, dtype=x.dtype))
    gram = twin(theirs[0], theirs[-3], theirs[-2])
    actual, expected = build(ours[-2])(*ours[:-2]) @ ours[-1], gram @ theirs[-1]
    assert actual.dtype == torch.promote_types(x.dtype, torch.float32)
    assert_value(actual, expected, gram.abs().max() * theirs[-1].abs().sum(0))
    assert_same_gradients(actual, expected, ours, theirs, actual.dtype)


def check_mmd(name, x, y, bandwidth, unbiased=False):
    build, twin = KERNELS[name]
    ours, theirs = leaves(x, y, bandwidth)
    kernel, pooled = (lambda a, b: twin(a, b, theirs[2])), torch.cat([x, y])
    actual = kme.mmd2(ours[0], ours[1], build(ours[2]), unbiased=unbiased)
    expected = oracle.mmd2(kernel, theirs[0], theirs[1], unbiased)
    assert_value(actual, expected, 4 * kernel(pooled, pooled).abs().max())
    assert_same_gradients(actual, expected, ours, theirs, actual.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("d", [3, 20])
@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel(backend, name, d, dtype):
    x, y, bandwidth = make(70, 53, d, dtype)
    check_product(name, x, y, bandwidth)
    check_mmd(name, x, 1.5 * y + 0.2, bandwidth, unbiased=d == 3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "m", "d"), SHAPES)
def test_awkward_shapes(backend, n, m, d, dtype):
    x, y, bandwidth = make(n, m, d, dtype)
    check_product("gaussian", x, y, bandwidth, columns=1)
    check_product("polynomial", x, y, bandwidth, columns=3)
    check_mmd("matern32", x, y + 0.2, bandwidth)


@pytest.mark.parametrize("columns", [1, 7, 70])
def test_symmetric_product(backend, columns):
    x, _, bandwidth = make(131, 1, 12, torch.float32)
    check_product("gaussian", x, None, bandwidth, columns)


@pytest.mark.parametrize("d", [2, 13])
def test_several_blocks(backend, d):
    x, y, bandwidth = make(1030, 600, d, torch.float32)
    check_product("gaussian", x, None, bandwidth)
    check_mmd("gaussian", x, y + 0.2, bandwidth, unbiased=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("d", [2, 20, 130])
@pytest.mark.parametrize("data", ["offset", "far_clusters", "near_duplicates"])
@pytest.mark.parametrize("name", ["gaussian", "laplace"])
def test_cancellation(backend, name, data, d, dtype):
    x, y, bandwidth = make(67, 101, d, dtype, data)
    check_product(name, x, y, bandwidth)
    check_mmd(name, x, y, bandwidth)


@pytest.mark.parametrize("d", [2, 20])
def test_near_duplicates_at_their_own_scale(backend, d):
    x, y, bandwidth = make(67, 101, d, torch.float32, "near_duplicates")
    check_product("gaussian", x, y, 2e-4 * bandwidth)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("data", ["plain", "far_clusters"])
@pytest.mark.parametrize("d", [1, 3, 20])
def test_per_feature_bandwidth(backend, d, data, dtype):
    x, y, bandwidth = make(67, 101, d, dtype, data, per_feature=True)
    check_product("gaussian", x, y, bandwidth)
    check_mmd("laplace", x, y + 0.2, bandwidth)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("d", [3, 40])
def test_half_precision(backend, d, dtype):
    x, y, bandwidth = make(67, 50, d, dtype)
    check_product("gaussian", x, y, bandwidth)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize(
    ("left", "right"),
    [("gaussian", "gaussian"), ("energy", "linear"), ("sum", "imq"), ("product", "laplace")],
)
def test_hsic(backend, left, right, unbiased, dtype):
    x, _, bandwidth = make(101, 1, 20, dtype)
    ours, theirs = leaves(x, 3 * x[:, :2] + torch.randn(101, 2, dtype=dtype), bandwidth)
    K, L = KERNELS[left][1](theirs[0], theirs[0], theirs[2]), KERNELS[right][1](theirs[1], theirs[1], 2.0)
    actual = kme.hsic(ours[0], ours[1], KERNELS[left][0](ours[2]), KERNELS[right][0](2.0), unbiased=unbiased)
    expected = oracle.hsic(K, L, unbiased)
    assert actual.dtype == dtype
    assert_value(actual, expected, 0.01 * K.abs().max() * L.abs().max())
    assert_same_gradients(actual, expected, ours, theirs, dtype)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("bandwidth", [1.0, 10.0])
def test_tiny_hsic_keeps_three_digits(backend, bandwidth, unbiased):
    x, y = torch.randn(2, 1000, 1)
    expected = oracle.hsic(oracle.gaussian(x, x, bandwidth), oracle.gaussian(y, y, bandwidth), unbiased)
    actual = kme.hsic(x, y, Gaussian(bandwidth), Gaussian(bandwidth), unbiased=unbiased)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-3, abs=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("d", [2, 20])
@pytest.mark.parametrize("data", DATA)
def test_each_entry(backend, data, d, dtype):
    x, y, bandwidth = make(67, 101, d, dtype, data)
    ours, theirs = leaves(x, y, bandwidth)
    actual, expected = Laplace(ours[2])(*ours[:2]).to_dense(), oracle.laplace(*theirs)
    assert_value(actual, expected, 1.0)
    assert_same_gradients(actual, expected, ours, theirs, dtype)
    symmetric = Laplace(bandwidth)(x).to_dense()
    assert_value(symmetric, oracle.laplace(x, x, bandwidth), 1.0)
    assert (symmetric.diagonal() == 1).all()


@pytest.mark.parametrize(("n", "m"), [(101, 101), (50, 131), (131, 50)])
def test_triangles(backend, n, m):
    x, y, bandwidth = make(n, m, 3, torch.float32)
    ours, theirs = leaves(x, y, torch.randn(m, 2), torch.randn(n, 2))
    K, gram = Gaussian(bandwidth)(*ours[:2]), oracle.gaussian(*theirs[:2], bandwidth)
    actual = torch.cat([K.triu() @ ours[2], K.triu().T @ ours[3], K.off_diagonal() @ ours[2]])
    upper, off_diagonal = gram.triu(1), gram.triu(1) + gram.tril(-1)
    expected = torch.cat([upper @ theirs[2], upper.T @ theirs[3], off_diagonal @ theirs[2]])
    assert_value(actual, expected, min(n, m) / 2)
    assert_same_gradients(actual, expected, ours, theirs, torch.float32)


@pytest.mark.parametrize("data", ["plain", "offset", "far_clusters"])
@pytest.mark.parametrize("d", [2, 20])
def test_second_derivatives(backend, d, data):
    x, y, bandwidth = make(53, 50, d, torch.float32, data)
    ours, theirs = leaves(x, y, bandwidth)

    def penalty(loss, inputs):
        return sum(gradient.square().sum() for gradient in torch.autograd.grad(loss, inputs[:2], create_graph=True))

    actual = penalty(kme.mmd2(ours[0], ours[1], Gaussian(ours[2])), ours)
    expected = penalty(oracle.mmd2(partial(oracle.gaussian, bandwidth=theirs[2]), *theirs[:2]), theirs)
    assert_same_gradients(actual, expected, ours, theirs, torch.float32)


@pytest.mark.parametrize("d", [3, 20])
def test_batch_of_problems(backend, d):
    ours, theirs = leaves(torch.randn(5, 51, d) / d**0.5, torch.randn(40, d) / d**0.5, 0.5 + torch.rand(5))
    actual = torch.vmap(lambda x, s: kme.mmd2(x, ours[1], Gaussian(s)))(ours[0], ours[2])
    problems = zip(theirs[0], theirs[2], strict=True)
    expected = torch.stack([oracle.mmd2(partial(oracle.gaussian, bandwidth=s), x, theirs[1]) for x, s in problems])
    assert_value(actual, expected, 4.0)
    assert_same_gradients(actual, expected, ours, theirs, torch.float32)


@pytest.mark.parametrize("d", [1, 20])
def test_median(backend, d):
    x, y, _ = make(90, 61, d, torch.float32, "offset")
    assert Gaussian().resolve(x, y).bandwidth.item() == pytest.approx(oracle.median(x, y), rel=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "count", "d"), [(0, 5, 2), (1, 1, 1), (1001, 131, 3), (130, 47, 70)])
@pytest.mark.parametrize("weighted", [False, True])
def test_fourier_sums(backend, n, count, d, dtype, weighted):
    points, frequencies = DATA["offset"](n, d).to(dtype), 2 * torch.randn(count, d, dtype=dtype)
    origin = torch.full((d,), 1000, dtype=dtype)
    phases = (points.double() - 1000) @ frequencies.double().T
    weights = 2 * torch.rand(n, dtype=dtype) - 1 if weighted else None
    actual = kme._backends.get_backend(backend, points.device).fourier_sums(points, origin, frequencies, weights)
    column = weights.double()[:, None] if weighted else 1
    assert actual.dtype == torch.float64
    assert_value(actual.to(dtype), torch.stack([phases.cos() * column, phases.sin() * column]).sum(1), n)


def test_same_bits_every_time(backend, request):
    if backend == "triton":
        request.getfixturevalue("deterministic")
    x, y = torch.randn(300, 10, requires_grad=True), torch.randn(250, 10)
    results = [(loss := kme.mmd2(x, y), *torch.autograd.grad(loss, x)) for _ in range(3)]
    assert all(torch.equal(a, b) for result in results for a, b in zip(result, results[0], strict=True))
