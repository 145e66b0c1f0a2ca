"""What is particular to formulas on the C++ core: its own functions, its tiles and its limits."""

import pytest
import torch

import torchkme as kme
from tests import conftest
from tests.cases import assert_same_gradients, assert_value, leaves
from tests.formulas import FORMULAS, check_formula, cityblock, twin
from torchkme.kernels import Formula

pytestmark = pytest.mark.skipif("cpu" not in conftest.BACKENDS, reason="needs the C++ core")
FUNCTIONS = ["exp", "log", "log1p", "sqrt", "reciprocal", "tanh", "atan", "asin", "acos", "sin", "cos", "abs"]


@pytest.fixture(autouse=True, params=[*getattr(conftest, "OLDER_INSTRUCTION_SETS", ()), None])
def _core(request, monkeypatch):
    if request.param:
        conftest.use_instruction_set(request.param, request, monkeypatch)
    with kme.use_backend("cpu"):
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_over_its_range(name, dtype):
    is_periodic, eps = name in ("sin", "cos"), torch.finfo(dtype).eps
    sizes = torch.cat([torch.logspace(-20, 1 if is_periodic else 20, 300), torch.linspace(0, 3, 301)])
    x = torch.cat([sizes, -sizes[sizes > 0], torch.tensor([torch.inf, -torch.inf, torch.nan])]).to(dtype)
    actual = Formula(lambda x, y: getattr(x[0] * y[0], name)())(x, torch.ones(1, dtype=dtype)).to_dense()[:, 0]
    expected = getattr(x.double(), name)().to(dtype)
    # An exponential magnifies the rounding of its argument; zeros of the others lie where it was rounded.
    relative = (4 + x.abs().clamp(max=1000) / 2 if name == "exp" else 4) * eps
    absolute = 10 * eps if name in ("sin", "cos", "acos") else 1e-37
    is_close = (actual - expected).abs() <= relative * expected.abs() + absolute
    assert torch.where(expected.isfinite(), is_close, actual.isclose(expected, equal_nan=True)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_whole_and_partial_tiles(name, dtype):
    def use(k, x, y):
        return torch.cat([k(x, x) @ x, k(x, y) @ y, k(y, x).T @ y])

    check_formula(name, use, dtype=dtype, n=113, m=101)


@pytest.mark.parametrize("d", [1, 300])
def test_any_width(d):
    ours, theirs = leaves(torch.randn(60, d), torch.randn(50, d), torch.full((d,), float(d)))
    actual, expected = Formula(cityblock, s=ours[2])(*ours[:2]).sum(1), twin(cityblock, *theirs[:2], s=theirs[2]).sum(1)
    assert_value(actual, expected, 50.0)
    assert_same_gradients(actual, expected, ours, theirs, torch.float32)


@pytest.mark.parametrize("function", [lambda x, y, s: x[0] * s, lambda x, y, s: -y[1].exp() * s, lambda x, y, s: s * s])
def test_formulas_that_ignore_a_point(function):
    ours, theirs = leaves(torch.randn(60, 2), torch.randn(50, 2), torch.tensor(0.7))
    actual = Formula(function, s=ours[2])(*ours[:2]).to_dense()
    expected = function(theirs[0].T[:, :, None], theirs[1].T[:, None], theirs[2]).expand(60, 50)
    assert_value(actual, expected, 10.0)
    assert_same_gradients(actual, expected, ours, theirs, torch.float32)


def test_a_very_long_formula_runs_on_tiles(monkeypatch):
    monkeypatch.setattr("torchkme._backends.formulas.instructions._MOST_SCALARS", 1)
    kme._backends.cpu.program_of.cache_clear()
    check_formula("cityblock", lambda k, x, y: k(x, y) @ y)
    kme._backends.cpu.program_of.cache_clear()
