"""Each regime with its real tile shapes, and each way of cutting a sweep into programs."""

import math

import pytest
import torch

import torchkme as kme
from tests import oracle
from tests.cases import assert_gradient, assert_same_gradients, assert_value, leaves
from tests.test_contract import check_mmd, check_product, make
from tests.triton import setups
from torchkme._backends.triton import launch
from torchkme.kernels import Delta, Gaussian, Laplace, Linear

NEVER = 2**62
FLOAT, DOUBLE = torch.float32, torch.float64


def listed(launches):
    """How many tiles the tensor cores gave up."""
    return sum(int(arguments["lists"][:count, 0].sum()) for kind, count, arguments in launches if kind == "tensor")


def check_sum(x, y=None, build=Gaussian, twin=oracle.gaussian, bandwidth=1.0):
    """The sum of a matrix and its gradient in x: one sweep."""
    (ours,), (theirs,) = leaves(x)
    actual, gram = build(bandwidth)(ours, y).sum(), twin(theirs, theirs if y is None else y, bandwidth)
    assert_value(actual, gram.sum(), gram.numel() * gram.abs().max())
    assert_same_gradients(actual, gram.sum(), [ours], [theirs], actual.dtype)


@pytest.mark.parametrize(("n", "d"), [(513, 1), (257, 5), (129, 8)])
def test_narrow_points(configure, launches, n, d):
    configure(least_tensor_work=NEVER)
    x, y, _ = make(n, 66, d, DOUBLE if d == 8 else FLOAT)
    check_sum(x, y)
    assert [(kind, programs) for kind, programs, _ in launches] == [("exact", 2)]


@pytest.mark.parametrize("pairs", ["all", "off_diagonal", "upper", "lower"])
def test_tiles_on_both_sides_of_the_diagonal(configure, pairs):
    table = {"narrow": setups.Shape(32, 16, 4, step=8), "resident 32": setups.Shape(32, 64, 4)}
    configure(table=setups._LARGE_TILES | table | {"block": setups.Shape(32, 32, 4, features=32)}, few_rows=0)
    for d in (2, 20):
        x, _, bandwidth = make(97, 1, d, FLOAT)
        K, gram = Gaussian(bandwidth)(x), oracle.gaussian(x, x, bandwidth)
        if pairs != "all":
            K = K.off_diagonal() if pairs == "off_diagonal" else K.triu() if pairs == "upper" else K.triu().T
            gram = gram.triu(1) * (pairs != "lower") + gram.tril(-1) * (pairs != "upper")
        assert_value(K.sum(), gram.sum(), gram.numel())
        assert_value(K.to_dense(), gram, 1.0)


def test_wide_points_by_differences(configure, launches):
    configure(least_tensor_work=NEVER)
    x, y, bandwidth = make(33, 35, 9, FLOAT, per_feature=True)
    check_product("gaussian", x, y, bandwidth, columns=9)
    assert {kind for kind, _, _ in launches} == {"exact"}


@pytest.mark.parametrize("capability", [None, (8, 0)])
@pytest.mark.parametrize(("d", "dtype"), [(16, FLOAT), (33, FLOAT), (128, FLOAT), (129, FLOAT), (17, DOUBLE)])
def test_tensor_cores(configure, launches, capability, d, dtype):
    configure(capability)
    check_sum(make(129, 1, d, dtype)[0])
    assert [kind for kind, _, _ in launches] == ["tensor", "repair"]
    assert listed(launches) == 0


@pytest.mark.parametrize("columns", [40, 150])
def test_many_columns(configure, columns):
    x, y, bandwidth = make(65, 70, 2, FLOAT)
    vectors = torch.randn(70, columns) * torch.logspace(-15, 15, columns)
    gram = oracle.gaussian(x, y, bandwidth)
    assert_value(Gaussian(bandwidth)(x, y) @ vectors, gram @ vectors.double(), vectors.abs().sum(0))


def test_dot_products_of_features_in_any_units(configure):
    units = torch.logspace(-9, 9, 20)
    x, y = torch.randn(40, 20) * units, torch.randn(50, 20) / units
    gram = oracle.linear(x, y)
    assert_value(Linear()(x, y).to_dense(), gram, gram.abs().max())


@pytest.mark.parametrize(("d", "e"), [(100, 70), (130, 12)])
def test_two_wide_factors(configure, launches, d, e):
    x = make(70, 1, d, FLOAT)[0]
    y = x[:, :e] + 0.1 * torch.randn(70, e)
    (ours,), (theirs,) = leaves(x)
    actual = kme.hsic(ours, y, Gaussian(1.0), Laplace(1.0), unbiased=True)
    expected = oracle.hsic(oracle.gaussian(theirs, theirs), oracle.laplace(y, y), unbiased=True)
    assert_value(actual, expected, 0.01)
    assert_same_gradients(actual, expected, [ours], [theirs], FLOAT)
    assert listed(launches) == 0


def test_many_outputs_narrow_a_streamed_tile(configure):
    x = make(96, 1, 130, FLOAT)[0]
    y = x + 0.1 * torch.randn_like(x)
    (ours,), (theirs,) = leaves(x)
    actual = kme.hsic(ours, y, Gaussian(1.0, learnable=True), Gaussian(1.0, learnable=True))
    expected = oracle.hsic(oracle.gaussian(theirs, theirs), oracle.gaussian(y, y))
    assert_same_gradients(actual, expected, [ours], [theirs], FLOAT)


def test_only_tiles_with_close_pairs_are_repaired(configure, launches):
    x, y, _ = make(129, 300, 16, FLOAT)
    y[200] = x[70] + 1e-5
    check_sum(x, y, Laplace, oracle.laplace)
    assert listed(launches) == 1


def test_a_wide_smooth_kernel_needs_no_repair(configure, launches):
    x, y, _ = make(64, 70, 16, FLOAT, "near_duplicates")
    check_sum(x, y)
    assert listed(launches) == 0


def test_close_pairs_that_another_factor_picks_out(configure):
    x, labels = make(64, 1, 16, FLOAT, "near_duplicates")[0], torch.arange(64)[:, None] // 2
    (ours,), (theirs,) = leaves(x)
    actual = (Gaussian(1.0)(ours) * Delta()(labels)).sum()
    expected = (oracle.gaussian(theirs, theirs) * oracle.delta(labels, labels)).sum()
    assert_same_gradients(actual, expected, [ours], [theirs], FLOAT)


def test_waves_bound_the_lists(configure, launches, monkeypatch):
    monkeypatch.setattr(launch, "_WAVE_BYTES", 56)
    configure((8, 0))
    x, y, _ = make(130, 330, 9, FLOAT)
    y[70], y[200], y[329] = x[0], x[100], x[129]
    check_sum(x, y, Laplace, oracle.laplace)
    assert [programs for kind, programs, _ in launches if kind == "tensor"] == [2, 1]
    assert listed(launches) == 3


@pytest.mark.parametrize("dtype", [FLOAT, DOUBLE])
def test_wide_gradients_over_several_groups(configure, launches, dtype):
    x, y, _ = make(40, 700, 130, dtype)
    y[600] = x[0] + 1e-5
    check_sum(x, y, Laplace, oracle.laplace)
    assert listed(launches) == 1


@pytest.mark.parametrize("d", [16, 130])
def test_a_narrow_gaussian_keeps_the_digits_of_its_tiny_gradient(configure, d):
    (x, y), (twin, _) = leaves(*make(40, 200, d, FLOAT)[:2])
    bandwidth = torch.cdist(x, y).min().item() / 7
    (actual,) = torch.autograd.grad(Gaussian(bandwidth)(x, y.detach()).sum(), x)
    (expected,) = torch.autograd.grad(oracle.gaussian(twin, y.detach(), bandwidth).sum(), twin)
    assert 0 < (actual - expected).norm() < 1e-4 * expected.norm() < 1e-10


def test_outliers_leave_the_others_their_digits(configure):
    x, y, bandwidth = make(40, 50, 12, FLOAT)
    x[0], x[1] = 2.0**36, -(2.0**36)
    check_sum(x, y, bandwidth=bandwidth)


@pytest.mark.parametrize("kernel", [Gaussian(1.0), Linear()])
def test_a_bad_query_spoils_only_its_own_row(configure, kernel):
    x, y, _ = make(40, 50, 12, FLOAT)
    vectors = torch.randn(50, 10)
    expected = kernel(x, y) @ vectors
    x[3, 5] = math.nan
    expected[3] = math.nan
    torch.testing.assert_close(kernel(x, y) @ vectors, expected, equal_nan=True)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_cell_gives_a_nan_loss(configure, bad):
    x, y, _ = make(40, 50, 12, FLOAT)
    y[49, 11] = bad
    assert Gaussian(1.0)(x, y).sum().isnan()


@pytest.mark.parametrize(("programs", "private"), [(5, 0), (100, 1)])
def test_few_rows_against_many(configure, launches, programs, private):
    configure(programs=programs)
    check_sum(*make(3, 65 * 32 if private else 150, 1, FLOAT)[:2])
    assert [(count >= 5, arguments["private"]) for _, count, arguments in launches] == [(True, private)]


@pytest.mark.parametrize("d", [2, 12])
def test_deterministic_programs_share_no_cell(configure, launches, deterministic, device, d):
    table = setups.for_small_problems(device).table
    configure(programs=8, table=table | {name: setups.Shape(64, 64, 4) for name in ("resident 32", "resident 256")})
    (x, y, bandwidth), twins = leaves(torch.randn(2, 70, d), torch.randn(520, d), torch.tensor([2.0, 3.0]))
    with torch.no_grad():
        y[300] = twins[1][300] = x[1, 69]
    actual = torch.vmap(lambda x, s: Laplace(s)(x, y).sum())(x, bandwidth)
    expected = torch.stack([oracle.laplace(twins[0][i], twins[1], twins[2][i]).sum() for i in range(2)])
    assert_value(actual, expected, 70 * 520)
    assert_same_gradients(actual, expected, [x, y, bandwidth], twins, FLOAT)
    assert all(arguments["private"] for _, _, arguments in launches)
    assert max(arguments["splits"] for _, _, arguments in launches) > 1


def test_symmetry_saves_sweeps(configure, launches):
    x, y, bandwidth = make(20, 30, 2, FLOAT)
    kme.mmd2(x.requires_grad_(), y, Gaussian(bandwidth)).backward()
    assert len(launches) == 3
    check_mmd("gaussian", x, y, bandwidth)
    assert len(launches) == 3 + 4


def test_lower_precision_only_on_request(configure, launches, request):
    (x, y), (twin, _) = leaves(*make(40, 50, 30, FLOAT)[:2])
    (expected,) = torch.autograd.grad(oracle.gaussian(twin, y.detach()).sum(), twin)
    assert_gradient(torch.autograd.grad(Gaussian(1.0)(x, y.detach()).sum(), x)[0], expected, FLOAT)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    (cheap,) = torch.autograd.grad(Gaussian(1.0)(x, y.detach()).sum(), x)
    assert (cheap - expected).norm() < 2**-10 * expected.norm()
    assert [arguments["packed_x"].shape[2] for kind, _, arguments in launches if kind == "tensor"] == [2, 1]
