"""The CPU's routes in linear time, forced, against the float64 oracle. The contract suite runs on them too."""

from functools import partial

import numpy as np
import pytest
import torch

import torchkme as kme
from tests import conftest, oracle
from tests.cases import KERNELS, assert_same_gradients, assert_value, leaves
from tests.test_contract import DTYPES, check_mmd, check_product, make
from torchkme.kernels import Delta, Energy, Gaussian, InverseMultiquadric, Laplace, Linear

pytestmark = pytest.mark.skipif("cpu" not in conftest.BACKENDS, reason="needs the C++ core")
SMOOTH = ["gaussian", "gaussian_scales", "imq", "rq", "rq_fractional", "rq_steep"]
ROUGH = ["energy", "laplace", "matern32", "matern52", "laplace_scales"]


def check(name, x, y, bandwidth):
    check_product(name, x, y, bandwidth)
    check_product(name, x, None, bandwidth, columns=1)
    check_mmd(name, x, y, bandwidth)
    check_mmd(name, x, y, bandwidth, unbiased=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "d"), [*[(name, d) for name in SMOOTH for d in (1, 2)], ("gaussian", 3)])
def test_grid(routes, name, d, dtype):
    x, y, bandwidth = make(170, 153, d, dtype, "offset", per_feature=d == 2)
    check(name, x, y + 0.2, bandwidth)
    assert set(routes) <= {"Grid", "Levels"}


def test_far_apart_bandwidths_take_several_grids(routes):
    scales = [0.5**octave for octave in range(6)]
    ours, theirs = leaves(torch.rand(900, 2), torch.rand(700, 2) + 0.1, torch.tensor(0.8))
    actual = kme.mmd2(ours[0], ours[1], Gaussian(ours[2], scales=scales))
    expected = sum(oracle.mmd2(partial(oracle.gaussian, bandwidth=theirs[2] * s), *theirs[:2]) for s in scales) / 6
    assert_value(actual, expected, 4.0)
    assert_same_gradients(actual, expected, ours, theirs, torch.float32)
    assert routes == ["Levels"]


@pytest.mark.parametrize("instruction_set", [*getattr(conftest, "OLDER_INSTRUCTION_SETS", ()), None])
@pytest.mark.parametrize(("d", "dtype"), [(d, dtype) for d in (1, 2, 3, 4) for dtype in DTYPES])
def test_grid_on_each_instruction_set(routes, request, monkeypatch, instruction_set, d, dtype):
    if instruction_set:
        conftest.use_instruction_set(instruction_set, request, monkeypatch)
    x, y, bandwidth = make(101, 67, d, dtype)
    check_mmd("gaussian", x, y + 0.2, 2 * bandwidth)
    assert set(routes) == {"Grid"}


@pytest.mark.parametrize("instruction_set", [*getattr(conftest, "OLDER_INSTRUCTION_SETS", ()), None])
@pytest.mark.parametrize(
    ("d", "dtype"), [(1, torch.float32), (2, torch.float32), (2, torch.float64), (3, torch.float32)]
)
def test_many_points_in_each_cell(request, monkeypatch, instruction_set, d, dtype):
    if instruction_set:
        conftest.use_instruction_set(instruction_set, request, monkeypatch)
    request.getfixturevalue("routes")
    x, y = torch.rand(40_001, d, dtype=dtype) * 0.7, torch.rand(9, d, dtype=dtype) * 0.7
    x[3] = 1e4
    check_product("gaussian", x, y, torch.tensor(1.0).double(), columns=1)
    check_product("gaussian", y, x, torch.tensor(1.0).double(), columns=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("data", ["offset", "far_clusters", "near_duplicates", "ties"])
@pytest.mark.parametrize("name", ROUGH)
def test_sorted(routes, name, data, dtype):
    x, y, bandwidth = make(170, 153, 1, dtype, "plain" if data == "ties" else data)
    check(name, *([(3 * x).round(), (3 * y).round()] if data == "ties" else [x, y + 0.2]), bandwidth)
    assert set(routes) == {"Sorted"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "d"), [("gaussian", 1), ("gaussian", 3), ("imq", 2), ("laplace", 1)])
@pytest.mark.parametrize("tails", ["one outlier", "cauchy"])
def test_far_points_are_swept(routes, tails, name, d, dtype):
    x, y, bandwidth = make(300, 200, d, dtype)
    if tails == "cauchy":
        x, y = x / torch.randn_like(x[:, :1]) ** 2, y / torch.randn_like(y[:, :1]) ** 2
    else:
        x[7, 0], y[3], y[4] = 1e12, -1e5, -1e5 + 0.5
    check(name, x, y, bandwidth)
    assert "sweep" not in routes


@pytest.mark.parametrize("bandwidth", [0.003, 30.0, 1000.0])
def test_narrow_and_wide_bandwidths(routes, bandwidth):
    x, y, _ = make(900, 800, 1, torch.float32)
    check("gaussian", x, y + 0.2, torch.tensor(bandwidth, dtype=torch.float64))
    assert set(routes) == {"Grid"}


@pytest.mark.parametrize("case", ["isolated", "repeated", "apart"])
def test_results_below_the_grids_error_go_to_the_sweep(routes, case):
    x = {"isolated": torch.arange(200.0) * 7, "repeated": torch.arange(200.0) % 3 * 7}.get(case, torch.rand(200))
    check_product("gaussian", x[:, None], x[:, None] + 7 if case == "apart" else None, torch.tensor(1.0).double())
    assert "sweep" in routes


@pytest.mark.parametrize("kernel", [Gaussian(1.0), 2.0 * Gaussian(1.0)])
def test_sums_far_from_the_data_keep_their_digits(routes, kernel):
    x, queries = torch.randn(500, 2).double(), torch.linspace(0, 20, 200).double()[:, None].expand(-1, 2)
    expected = oracle.gaussian(queries, x).sum(1) * kernel(x[:1]).sum()
    torch.testing.assert_close(kernel(queries, x).sum(1), expected, rtol=1e-5, atol=0)
    assert set(routes) == {"Grid"}


def test_many_repeated_rows_do_not_drift():
    x, y = torch.tensor([0.3, 1.1]).repeat(200_000), torch.tensor([0.1, 0.9, 1.7]).repeat(100_000)
    expected = oracle.mmd2(oracle.gaussian, x[:2, None], y[:3, None])
    assert_value(kme.mmd2(x, y, Gaussian(1.0)), expected, 0.1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("estimator", ["biased", "unbiased", "weighted"])
@pytest.mark.parametrize(
    ("left", "d", "right", "e", "route"),
    [
        ("gaussian", 1, "gaussian", 1, "Grid"),
        ("gaussian", 2, "imq", 1, "Grid"),
        ("gaussian", 2, "linear", 3, "Grid"),
        ("gaussian", 2, "labels", 2, "Grid"),
        ("energy", 1, "energy", 1, "Sorted"),
        ("laplace", 1, "labels", 1, "Sorted"),
    ],
)
def test_hsic(routes, left, d, right, e, route, estimator, dtype):
    x, _, bandwidth = make(150, 1, d, dtype, "offset")
    y = 2 * (x[:, :1] - 1000) + torch.randn(150, e, dtype=dtype)
    x, y = [(8 * part).round() / 8 for part in (x, y)] if route == "Sorted" else (x, y)  # with ties
    ours, theirs = leaves(x, y, bandwidth, torch.rand(150, dtype=dtype))
    K = KERNELS[left][1](theirs[0], theirs[0], theirs[2])
    if right == "labels":
        second, kernel = y.round().clamp(-1, 1), Delta()
        L = oracle.delta(second, second)
    else:
        second, kernel, L = ours[1], KERNELS[right][0](2.0), KERNELS[right][1](theirs[1], theirs[1], 2.0)
    if estimator == "weighted":
        actual = kme.hsic(ours[0], second, KERNELS[left][0](ours[2]), kernel, weights=ours[3])
        p = theirs[3] / theirs[3].sum()
        H = torch.eye(150, dtype=p.dtype) - p
        expected = p @ ((H @ K @ H.T) * (H @ L @ H.T)) @ p
    else:
        actual = kme.hsic(ours[0], second, KERNELS[left][0](ours[2]), kernel, unbiased=estimator == "unbiased")
        expected = oracle.hsic(K, L, estimator == "unbiased")
    assert_value(actual, expected, 0.01 * K.abs().max() * L.abs().max())
    assert_same_gradients(actual, expected, ours, theirs, dtype)
    assert route in routes and "sweep" not in routes


@pytest.mark.parametrize("kernel", [Gaussian(1.0), Energy()])
def test_tiny_hsic_of_many_rows_keeps_its_digits(kernel):
    """On a product of two small samples the variables are exactly independent, but for one more row."""
    a, b = torch.randn(2, 400).double()
    counts = torch.ones(400 * 400).double().index_fill(0, torch.tensor(0), 2)
    x, y = a.repeat_interleave(400), b.repeat(400)
    K, L = [kernel(side).to_dense() for side in (a, b)]
    change = counts.reshape(400, 400) / counts.sum()
    change = change - change.sum(1, keepdim=True) * change.sum(0)
    expected = (change * (K @ change @ L)).sum()
    actual = kme.hsic(torch.cat([x, x[:1]]).float(), torch.cat([y, y[:1]]).float(), kernel, kernel)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-2)


@pytest.mark.parametrize(("name", "route"), [("energy", "Sorted"), ("matern32", "Sorted"), ("gaussian", "Grid")])
def test_slices_under_vmap(routes, name, route):
    build, twin = KERNELS[name]
    ours, theirs = leaves(torch.randn(6, 90, 1), torch.randn(70, 1) + 0.3, 0.5 + torch.rand(6))
    actual = torch.vmap(lambda x, s: kme.mmd2(x, ours[1], build(s)))(ours[0], ours[2])
    problems = zip(theirs[0], theirs[2], strict=True)
    expected = torch.stack([oracle.mmd2(lambda a, b, s=s: twin(a, b, s), x, theirs[1]) for x, s in problems])
    assert_value(actual, expected, 4.0)
    assert_same_gradients(actual, expected, ours, theirs, torch.float32)
    assert set(routes) == {route}


def test_distance_covariance_under_vmap(routes):
    ours, theirs = leaves(torch.randn(4, 60, 1), torch.randn(60, 1))
    actual = torch.vmap(lambda x: kme.hsic(x, ours[1], Energy(), Energy()))(ours[0])
    expected = torch.stack([oracle.hsic(oracle.energy(x, x), oracle.energy(theirs[1], theirs[1])) for x in theirs[0]])
    assert_value(actual, expected, 1.0)
    assert_same_gradients(actual, expected, ours, theirs, torch.float32)
    assert "sweep" not in routes


def test_terms_go_different_ways(routes):
    x, y, bandwidth = make(100, 90, 2, torch.float32)
    check("sum", x, y + 0.2, bandwidth)
    assert set(routes) == {"Grid", "sweep"}


@pytest.mark.parametrize("kernel", [Gaussian(1.0), Laplace(1.0)])
def test_many_columns_go_in_blocks(routes, monkeypatch, kernel):
    monkeypatch.setattr("torchkme._backends.routes.reductions.MOST_NUMBERS", 300)
    x, vectors = torch.randn(80, 1), torch.randn(80, 23)
    assert_value(kernel(x) @ vectors, kernel(x.double()).to_dense() @ vectors.double(), vectors.abs().sum(0))
    assert "sweep" not in routes


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("kernel", [Gaussian(1.0), InverseMultiquadric(1.0), Laplace(1.0), Energy()])
def test_a_bad_cell_gives_nan_in_linear_time(routes, kernel, bad):
    x, y = torch.randn(2, 500, 1)
    x[5] = bad
    assert kme.mmd2(x, y, kernel).isnan() and kme.hsic(x, y, kernel, Linear()).isnan()
    assert routes[0] != "sweep"
    assert kernel(x, y).sum(1).isfinite().sum() >= 499


@pytest.mark.parametrize(
    ("n", "d", "kernel", "is_linear"),
    [(200, 2, Gaussian(1.0), False), (30_000, 3, Gaussian(1.0), True), (30_000, 1, Energy(), True)],
)
def test_the_choice_and_its_bits(monkeypatch, n, d, kernel, is_linear):
    backend, sweeps = kme._backends.get_backend("cpu", torch.device("cpu")), []
    monkeypatch.setattr(
        backend.router, "sweep", partial(lambda sweep, *a: sweeps.append(a) or sweep(*a), backend._sweep)
    )
    x, y = torch.randn(n, d, requires_grad=True), torch.randn(n, d)
    results = [(loss := kme.mmd2(x, y, kernel), *torch.autograd.grad(loss, x)) for _ in range(2)]
    assert all(map(torch.equal, *results))
    assert not sweeps or not is_linear


def test_the_core_checks_what_it_is_given():
    core = kme._backends.get_backend("cpu", torch.device("cpu")).router.core
    points, row = np.zeros((1, 5, 1)), np.zeros((1, 5))
    layout = (1, 8, (9,), 1, np.zeros((1, 1)), np.ones((1, 1)))
    assert not core.spread(layout, points + 1e300, None, None).any()
    assert not core.spread(layout, points, points + 7, None).any()
    for call in (
        lambda: core.spread((1, 8, (3,), *layout[3:]), points, None, None),
        lambda: core.spread(layout, points, None, points[:, :4]),
        lambda: core.gather(layout, points, None, None, np.zeros((1, 1, 8)), True, True),
        lambda: core.line_sums(1, [], row, np.full((1, 5), 5), np.ones((1, 1)), None, row[None], True),
        lambda: core.plane_sums(1, row, row.astype(int), row[:, :4], row.astype(int), row[None], True),
    ):
        with pytest.raises(ValueError):
            call()


@pytest.mark.parametrize("kernel", [Gaussian(1.0), Laplace(1.0), None])
def test_permutation_tests_get_the_same_null(request, monkeypatch, kernel):
    x, y = torch.randn(300).double(), torch.randn(260).double() + 0.2
    swept = kme.two_sample_test(x, y, kernel, 99, generator=0)
    routes = request.getfixturevalue("routes")
    monkeypatch.setattr("torchkme.significance._blocks._LONG_BLOCK", 1)
    torch.testing.assert_close(
        kme.two_sample_test(x, y, kernel, 99, generator=0).null, swept.null, rtol=1e-7, atol=1e-9
    )
    assert set(routes) == {"Sorted" if isinstance(kernel, Laplace) else "Grid"}


@pytest.mark.parametrize(("ridge", "most_iterations"), [(1e-3, 1000), (1e-6, 1000), (1e-4, 12)])
def test_a_solve_needs_no_factor_unless_plain_iterations_fall_short(monkeypatch, ridge, most_iterations):
    from torchkme.solvers import _conjugate_gradient as module

    built, build = [], module.low_rank_preconditioner
    monkeypatch.setattr(module, "low_rank_preconditioner", lambda *given: built.append(1) or build(*given))
    x, b = torch.randn(40_000, 1), torch.randn(40_000)
    K, solver = Gaussian(0.2)(x), kme.solvers.ConjugateGradient(max_iterations=most_iterations)
    solution = K.solve(b, 40_000 * ridge, solver).double()
    residual = oracle.gaussian(x[:100], x, 0.2) @ solution + 40_000 * ridge * solution[:100] - b[:100]
    assert residual.norm() <= 3e-4 * b[:100].norm() and bool(built) == (most_iterations == 12)


def test_a_large_batch_goes_in_parts(routes, monkeypatch):
    monkeypatch.setattr("torchkme._backends.routes.router._NUMBERS_AT_ONCE", 400)
    test_slices_under_vmap(routes, "energy", "Sorted")
    assert len(routes) == 2
