"""The KeOps backend. Each new formula compiles for seconds, so the cases are few, and share formulas where they can."""

import os
import subprocess
import sys
from functools import partial, reduce
from operator import mul
from pathlib import Path

import pytest
import torch

import torchkme as kme
from tests import oracle
from tests.cases import DATA, KERNELS, assert_same_gradients, assert_value, leaves
from tests.formulas import check_formula, cityblock, problem, twin
from tests.test_contract import check_mmd, check_product, make
from torchkme._backends.keops import runtime
from torchkme.kernels import Formula, Gaussian


@pytest.fixture
def keops():
    with kme.use_backend("keops"):
        yield


@pytest.fixture
def launches(monkeypatch):
    """The calls that reach KeOps."""
    calls, run = [], runtime.run
    monkeypatch.setattr(runtime, "run", lambda *args: calls.append(args) or run(*args))
    return calls


@pytest.mark.parametrize("data", DATA)
def test_contract(keops, data):
    x, y, bandwidth = make(67, 101, 3, torch.float32, data)
    check_product("laplace", x, y, bandwidth)
    check_mmd("laplace", x, y, bandwidth)


def test_every_family_of_profiles(keops, launches, device):
    """As one product, which makes one formula."""
    names = ["gaussian_scales", "matern52", "rq_steep", "energy", "polynomial"]
    x, _, bandwidth = make(70, 1, 4, torch.float64, per_feature=True)
    ours, theirs = leaves(x.to(device), bandwidth.to(device))
    kernel = reduce(mul, [KERNELS[name][0](ours[1]) for name in names])
    actual = kernel(ours[0]).off_diagonal().sum()
    expected = reduce(mul, [KERNELS[name][1](theirs[0], *theirs) for name in names]).sum()  # -r is 0 on the diagonal
    assert launches
    assert_value(actual, expected, 0.0)
    assert_same_gradients(actual, expected, ours, theirs, torch.float64)


def test_tiny_hsic_keeps_three_digits(keops):
    x, y = torch.randn(2, 1000, 1)
    expected = oracle.hsic(oracle.gaussian(x, x, 10.0), oracle.gaussian(y, y, 10.0))
    assert kme.hsic(x, y, Gaussian(10.0), Gaussian(10.0)).item() == pytest.approx(expected.item(), rel=1e-3, abs=0)


def test_triangle_in_strips_of_rows(keops, monkeypatch):
    monkeypatch.setattr("torchkme._backends.keops.sums._PAIRS_PER_CALL", 1)
    x, y, v = torch.randn(600, 2), torch.randn(530, 2), torch.randn(530, 3)
    assert_value(Gaussian(1.0)(x, y).triu() @ v, oracle.gaussian(x, y).triu(1) @ v.double(), v.abs().sum(0))


@pytest.mark.parametrize("name", ["smooth", "piecewise", "matrices"])
def test_every_primitive(keops, launches, name, device):
    check_formula(name, lambda k, x, y: k(x, y.detach()).sum(), dtype=torch.float64, device=device)
    assert launches


def test_a_formula_too_deep_for_keops_runs_on_tiles():
    x = torch.randn(6, 250)
    kernel = Formula(lambda x, y: sum(x[k] * y[k] for k in range(250)))
    assert_value(kernel(x).sum(), oracle.linear(x, x).sum(), 36 * 250.0)


def test_formulas_that_ignore_a_point(keops):
    x, y = torch.randn(5, 2), torch.randn(7, 2)
    assert_value(Formula(lambda x, y: x.sum(-1))(x, y).sum(), 7 * x.sum(), 35.0)
    assert_value(Formula(lambda x, y: y.sum(-1))(x, y).sum(1), y.sum().expand(5), 7.0)


def test_auto_gives_keops_the_formulas_alone(launches, monkeypatch):
    monkeypatch.setitem(kme._backends._AUTOMATIC["auto-formula"], "cpu", "keops")  # as on a GPU
    _, ours, theirs = problem("cityblock")
    loss = partial(kme.mmd2, ours[0], ours[1].detach(), Formula(cityblock, s=ours[2]) + Gaussian(ours[2]))
    loss()
    launches.clear()  # compiling launches once more
    actual = loss()
    assert len(launches) == 3  # one sweep for each block, gradients included
    expected = oracle.mmd2(
        lambda x, y: twin(cityblock, x, y, s=theirs[2]) + oracle.gaussian(x, y, theirs[2]),
        theirs[0],
        theirs[1].detach(),
    )
    assert_value(actual, expected, 8.0)
    assert_same_gradients(actual, expected, ours, theirs, torch.float32)


def test_second_derivatives():
    def penalty(k, x, y):
        return torch.autograd.grad(k(x, x).sum(), x, create_graph=True)[0].square().sum()

    check_formula("cityblock", penalty)


def test_batch_of_problems():
    def use(k, x, y):
        return torch.vmap(lambda x: k(x, x).sum())(torch.stack([x[:29], y]))

    check_formula("cityblock", use)


def test_compiled_graph():
    _, (x, _, s), _ = problem("cityblock")
    kernel = Formula(cityblock, s=s)
    values = [torch.compile(lambda x: kernel(x).sum(), fullgraph=True, backend="aot_eager")(x), kernel(x).sum()]
    torch.testing.assert_close(*[(value, *torch.autograd.grad(value, (x, s))) for value in values])


@pytest.mark.parametrize("backend", ["keops", "torch"])
def test_no_allocation_is_quadratic(backend):
    _, (x, _, s), _ = problem("cityblock", n=2000)
    with kme.use_backend(backend), torch.profiler.profile(profile_memory=True) as profile:
        Formula(cityblock, s=s)(x).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 2000**2 / 4


SCRIPT = """
import sys, warnings
import torchkme as kme
kernel = kme.kernels.Formula(lambda x, y: (-x.sqdist(y) / 2).exp())
assert "pykeops" not in sys.modules
kme._backends._AUTOMATIC["auto-formula"]["cpu"] = "keops"  # as on a GPU
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    values = [kernel([0.0, 1.0]).mean().item() for _ in range(2)]
print(*[f"{value:.6f}" for value in values], *[warning.message for warning in caught], sep="\\n")
"""


def run_script(script, **environment):
    command, root = [sys.executable, "-c", script], Path(__file__).parents[1]
    result = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True, check=True)
    return (result.stdout + result.stderr).splitlines()


def test_first_use_prints_nothing_and_a_broken_cache_is_rebuilt(tmp_path):
    assert run_script(SCRIPT, KEOPS_CACHE_FOLDER=str(tmp_path)) == ["0.803265"] * 2
    modules, indexes = list(tmp_path.rglob("*.so")), list(tmp_path.rglob("*.pkl"))
    assert modules and indexes
    for path in modules + indexes[:1]:  # as an interrupted job leaves them
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert run_script(SCRIPT, KEOPS_CACHE_FOLDER=str(tmp_path)) == ["0.803265"] * 2


@pytest.mark.parametrize(
    ("prelude", "environment", "reason"),
    [("", {"PATH": "", "CXX": ""}, "C++ compiler"), ("import sys; sys.modules['keopscore'] = None", {}, "imported")],
)
def test_without_keops_a_formula_runs_on_tiles_with_one_warning(prelude, environment, reason):
    *values, warning = run_script(prelude + SCRIPT, **environment)
    assert values == ["0.803265"] * 2
    assert reason in warning and "tiled backend" in warning
