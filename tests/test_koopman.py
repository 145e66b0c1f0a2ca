"""The Koopman layer, against the dense formulas, known spectra and kooplearn."""

import copy
import io
import math

import numpy as np
import pytest
import scipy.signal
import torch
from kooplearn.kernel import KernelRidge
from torch.testing import assert_close

from benchmarks.studies import slow_modes
from tests import oracle
from torchkme import Embedding
from torchkme.features import _transfer
from torchkme.kernels import Delta, Energy, Gaussian, Laplace, Linear
from torchkme.nn.operators import _koopman
from torchkme.nn.operators._koopman import Koopman
from torchkme.solvers import Cholesky, ConjugateGradient, Nystrom


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def autoregression(n):
    """x <- 0.8 x + 0.6 z, whose eigenvalues are 0.8^j."""
    return torch.from_numpy(scipy.signal.lfilter([0.6], [1, -0.8], randn(n + 50))[50:, None])


def spiral(n):
    """Irreversible, so that the operator and its adjoint differ."""
    states = scipy.signal.lfilter([0.5], [1, -0.9 * np.exp(0.5j)], torch.view_as_complex(randn(n, 2)))
    return torch.view_as_real(torch.from_numpy(states))


def on_circle(angles):
    return torch.stack([angles.cos(), angles.sin()], 1)


def dense_regression(gram, x, y, ridge, rank=None):
    """The (n, n) matrix from an observable's values at y to its forecast's coefficients at x."""
    n = len(x)
    K, identity = gram(x, x) / n, torch.eye(n, dtype=torch.float64, device=x.device)
    if rank is None:
        return torch.linalg.inv(K + ridge * identity) / n
    values, vectors = torch.linalg.eig(torch.linalg.solve(K + ridge * identity, gram(y, y) / n @ K))
    U = vectors[:, values.real.argsort(descending=True)[:rank]].real
    U = U / (U * (K @ (K + ridge * identity) @ U)).sum(0).sqrt()
    return U @ U.T @ K / n


def leading(matrix, count):
    values = torch.linalg.eigvals(matrix)
    return values[values.abs().argsort(descending=True, stable=True)[:count]]


@pytest.mark.parametrize("rank", [None, 5])
@pytest.mark.parametrize("path", ["factor", "chunks", "matrix-free", "landmarks"])
def test_every_path_is_the_dense_formula(path, rank, monkeypatch, device):
    if path == "matrix-free":
        monkeypatch.setattr(_koopman, "_MOST_CENTRES", 8)
    if path == "chunks":
        monkeypatch.setattr(_transfer, "_CHUNK_ENTRIES", 1000)
    states, z = spiral(122).to(device), randn(5, 2).to(device)
    x, y, solver = states[:-2], states[2:], Nystrom(states) if path == "landmarks" else None
    model = Koopman(Gaussian(1.0), ridge=1e-3, rank=rank, lag=2, solver=solver).fit(states)
    A = dense_regression(oracle.gaussian, x, y, 1e-3, rank)
    step = A @ oracle.gaussian(y, x)
    forecast = oracle.gaussian(z, x) @ step @ step @ A

    values, functions = model.eigenvalues(5), model.eigenfunctions(5, z)
    assert_close(values, leading(step, 5))
    # Off the data, a factor's remainder of 1e-12 enters by its root.
    assert_close(functions * values, (oracle.gaussian(z, x) @ A + 0j) @ model.eigenfunctions(5, y), atol=1e-6, rtol=0)
    assert_close(model.eigenfunctions(5, x).abs().square().mean(0).cpu(), torch.ones(5).double())
    assert_close(model.timescales(5, dt=0.1)[1:], -0.2 / values[1:].abs().log())
    assert model.timescales(5)[0] == math.inf
    assert_close(model(z, 3), forecast @ (y - y.mean(0)) + y.mean(0))
    assert_close(model.evolve(torch.sin, 3)(z).T, forecast @ y.sin())
    measures = Embedding(None, z, randn(2, 5).to(device))
    assert_close(model.propagate(measures, 3).weights, measures.weights @ forecast)
    assert_close(model.propagate(z, 3).expect(), (forecast @ y).mean(0))


@pytest.mark.parametrize("settings", [{}, {"rank": 6}, {"solver": Nystrom(100)}], ids=["ridge", "rank", "landmarks"])
def test_autoregression_has_powers_and_hermite_functions(settings):
    model, z = Koopman(**settings).fit(autoregression(2000).float()), torch.linspace(-2.5, 2.5, 50)
    values = model.eigenvalues(4)
    assert values.dtype == torch.complex64
    assert ((values - 0.8 ** torch.arange(4)).abs() < torch.tensor([0.0005, 0.038, 0.077, 0.13])).all()
    assert torch.cosine_similarity(model.eigenfunctions(2, z)[:, 1].real, z, 0).abs() > 0.97
    assert (model(z, 2)[10:40, 0] - 0.64 * z[10:40]).abs().max() < 0.15


@pytest.mark.parametrize("name", ["Prinz potential", "Ornstein-Uhlenbeck"])
def test_the_defaults_find_slow_timescales(name):
    model = Koopman()
    ratios = slow_modes.ratios(model, slow_modes.SYSTEMS[name](100_000))
    assert (ratios - 1).abs().max() < 0.15
    assert model.timescales(1).item() == math.inf


def test_fast_columns_in_large_units_hide_no_slow_mode():
    states, timescales = slow_modes.among_fast_columns(slow_modes.prinz, 8000)
    alone = slow_modes.ratios(Koopman(), (states[:, :1], timescales))
    model = Koopman()
    assert_close(slow_modes.ratios(model, (states, timescales)), alone, rtol=0.15, atol=0)
    fast, later = states[:-1, 4], model(states[:-1])[:, 4]
    assert (later @ fast / (fast @ fast)).item() == pytest.approx(math.exp(-1 / 2), abs=0.05)


@pytest.mark.parametrize("solver", [None, Cholesky(), Nystrom(300)], ids=lambda s: type(s).__name__)
def test_the_defaults_do_not_overfit_noise(solver):
    states, held_out = randn(2, 400, 6)
    forecast = Koopman(solver=solver).fit(states)(held_out[:-1])
    assert (forecast - held_out[1:]).square().mean() < 1.2


@pytest.mark.parametrize("n", [300, 5000, 20_000])
def test_a_far_successor_makes_no_spurious_mode(n):
    for _ in range(8):
        x = torch.randn(n)
        moduli = Koopman().fit(x, 0.8 * x + 0.6 * torch.randn(n)).eigenvalues(2).abs()
        assert_close(moduli, torch.tensor([1.0, 0.8]), atol=0.01 + 2.5 / n**0.5, rtol=0)


def test_given_settings_are_kept():
    states = autoregression(300)
    assert Koopman(ridge=0.03).fit(states).fitted.ridge == 0.03
    assert Koopman(Gaussian(0.7)).fit(states).fitted.kernel.bandwidth == 0.7
    plain = Koopman(Gaussian(), ridge=1e-4).fit(states).fitted
    assert plain.kernel.bandwidth.item() == pytest.approx(oracle.median(states))
    assert plain.landmarks is None


def test_the_score_is_vamp2_and_ranks_models():
    states, held_out = autoregression(5000), autoregression(5000)
    model = Koopman().fit(states)
    assert model.score(held_out, count=3).item() == pytest.approx(1 + 0.8**2 + 0.64**2, abs=0.08)
    assert_close(model.score(held_out[:-1], held_out[1:]), model.score([held_out]))
    assert Koopman(Gaussian(0.05), ridge=1e-2).fit(states).score(held_out) < model.score(held_out) - 0.1


def test_gradients_through_the_chosen_settings_are_derivatives():
    states = spiral(60).requires_grad_()
    assert torch.autograd.gradcheck(lambda states: Koopman().eigenvalues(2, states).abs(), states, fast_mode=True)


@pytest.mark.parametrize("settings", [{}, {"rank": 4}, {"solver": Nystrom(150)}], ids=["ridge", "rank", "landmarks"])
def test_wide_float32_states_give_the_float64_results(settings, monkeypatch):
    monkeypatch.setattr(_koopman, "_MOST_CENTRES", 16)
    states = (spiral(300) @ randn(2, 40) + randn(300, 40)).float()
    narrow, wide = [Koopman(Gaussian(8.0), ridge=1e-3, **settings).fit(x) for x in (states, states.double())]
    assert_close(narrow.eigenvalues(3), wide.eigenvalues(3).to(torch.complex64), atol=1e-5, rtol=0)
    assert_close(narrow(states[:9], 2), wide(states[:9], 2).float(), atol=1e-4, rtol=0)
    if not settings:
        x, y = states[:-1], states[1:]
        step = dense_regression(lambda a, b: oracle.gaussian(a, b, 8.0), x, y, 1e-3) @ oracle.gaussian(y, x, 8.0)
        assert_close(wide.eigenvalues(3), leading(step, 3))


def test_progress_bars(capsys):
    Koopman(progress=True).fit(autoregression(50)).eigenvalues(2)
    shown = capsys.readouterr().err
    assert "Choosing a model" in shown and "Fitting" in shown


def test_circle_rotation_has_the_harmonics_that_turn_forward():
    angles, held_out = torch.arange(501).double(), 2 * math.pi * torch.rand(100).double()
    model = Koopman(Gaussian(1.0), ridge=1e-8).fit(on_circle(angles))
    orders = torch.tensor([0, 1, -1, 2, -2, 3, -3])
    assert_close(model.eigenvalues(7), (1j * orders.double()).exp(), atol=3e-6, rtol=0)
    ratios = model.eigenfunctions(7, on_circle(held_out)) / (1j * orders * held_out[:, None]).exp()
    assert_close(ratios, ratios[:1].sgn().expand(100, 7), atol=1e-5, rtol=0)
    assert model.residuals(7, on_circle(held_out), on_circle(held_out + 1), deterministic=True).max() < 3e-6
    swapped = model.residuals(2, on_circle(held_out + 1), on_circle(held_out), deterministic=True)
    assert swapped[1].item() == pytest.approx(1.68, abs=0.01)
    assert_close(model.propagate([[1.0, 0.0]], 2).expect(), on_circle(angles[2:3])[0], atol=1e-5, rtol=0)
    assert_close(model([[1.0, 0.0]], 2, torch.view_as_complex), (1j * angles[2:3]).exp(), atol=1e-5, rtol=0)


def test_residuals_flag_the_spurious_modes_of_the_logistic_map():
    x = (math.pi * torch.rand(2, 2000).double()).sin().square()
    y = 4 * x * (1 - x)
    residuals = Koopman().fit(x[0], y[0]).residuals(3, x[1], y[1], deterministic=True)
    assert residuals[0] < 0.01 and (residuals[1:] > 0.7).all()


def test_residuals_see_through_noise():
    model, held_out = Koopman().fit(autoregression(2000)), autoregression(2000)
    raw = model.residuals(3, held_out, deterministic=True)
    assert_close(raw[1:], torch.tensor([0.6, 0.768]).double(), atol=0.06, rtol=0)
    assert model.residuals(3, held_out).max() < 0.15
    noise = Koopman(Gaussian(0.2), ridge=1e-4).fit(randn(100))
    assert noise.residuals(3, randn(2000))[1:].min() > 0.15


@pytest.mark.filterwarnings("ignore")
def test_agrees_with_kooplearn():
    states = spiral(300)
    theirs = KernelRidge(6, kernel="rbf", gamma=0.125, alpha=1e-4, lag_time=2, random_state=0).fit(states.numpy()).eig()
    ours = Koopman(Gaussian(2.0), ridge=1e-4, rank=6, lag=2).fit(states).eigenvalues(6)
    assert_close(np.sort_complex(ours.numpy()), np.sort_complex(theirs))


def test_rough_kernels_use_the_given_solver(monkeypatch):
    monkeypatch.setattr(_koopman, "_MOST_CENTRES", 16)
    states, solver = spiral(60).float(), ConjugateGradient()
    x, y = states[:-1], states[1:]
    expected = leading(dense_regression(oracle.laplace, x, y, 1e-4) @ oracle.laplace(y, x), 3)
    assert_close(
        Koopman(Laplace(1.0), ridge=1e-4, solver=solver).fit(states).eigenvalues(3), expected.to(torch.complex64)
    )
    assert solver.report.iterations


def test_no_pair_spans_a_join():
    parts = [spiral(40), spiral(2), spiral(25) + 1]
    x, y = torch.cat([part[:-3] for part in parts]), torch.cat([part[3:] for part in parts])
    expected = Koopman(Gaussian(1.0)).fit(x, y).eigenvalues(3)
    assert_close(Koopman(Gaussian(1.0), lag=3).fit([part.numpy() for part in parts]).eigenvalues(3), expected)
    assert_close(Koopman(Gaussian(1.0), lag=3).eigenvalues(3, context=parts), expected)
    assert_close(Koopman(Gaussian(1.0)).eigenvalues(3, context=(x, y)), expected)


def test_linear_and_label_kernels_give_the_classical_estimates():
    x, matrix = randn(50, 2) + 1, torch.tensor([[0.9, 0.3], [0.0, -0.5]]).double()
    model = Koopman(Linear(), ridge=0).fit(x, x @ matrix.T)
    assert_close(model.eigenvalues(3), torch.tensor([0.9, -0.5, 0]).to(torch.complex128))
    assert model.timescales(1).item() == pytest.approx(-1 / math.log(0.9))  # it has no constant mode
    assert_close(model(x, 2), x @ (matrix @ matrix).T)
    labels = [2**40 + label for label in (0, 0, 0, 1, 0, 0, 1, 1, 0)]  # stays with chances 3/5 and 1/3
    assert_close(Koopman(Delta(), ridge=0).fit(labels).eigenvalues(2).real, torch.tensor([1, 3 / 5 + 1 / 3 - 1]))


def test_forecasts_follow_an_offset_and_the_form_of_input():
    states = (64 * spiral(200)).round()
    expected = Koopman().fit(states)(states[:5], 4).float()
    assert_close(Koopman().fit(states.float() + 1e4)(states[:5].float() + 1e4, 4) - 1e4, expected, atol=5e-3, rtol=0)
    for given in (states.long(), states.half(), states.tolist()):
        with torch.autocast("cpu"):
            assert_close(Koopman().fit(given)(given[:5], 4), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"rank": 3}, {"solver": Nystrom(5)}], ids=["ridge", "rank", "landmarks"])
def test_context_is_differentiable_and_stores_nothing(settings):
    def outputs(states, z, bandwidth, ridge):
        model = Koopman(Gaussian(bandwidth), ridge=ridge, **settings)
        results = model(z, 2, context=states), model.eigenvalues(3, states), model.propagate(z, 2, states).expect()
        assert model.fitted is None
        return results

    inputs = [t.clone().requires_grad_() for t in (spiral(10), randn(2, 2), *torch.tensor([1.0, 0.05]).double())]
    assert torch.autograd.gradcheck(outputs, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(outputs, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_eigenvalue_gradients_survive_a_low_rank_factor(dtype):
    states, bandwidth = autoregression(200).to(dtype).requires_grad_(), torch.tensor(1.0).double().requires_grad_()
    x, y, gram = states[:-1], states[1:], lambda a, b: oracle.gaussian(a, b, bandwidth)
    dense = leading(dense_regression(gram, x, y, 1e-4) @ gram(y, x), 2)
    ours = Koopman(Gaussian(bandwidth), ridge=1e-4).eigenvalues(2, context=states)
    gradients = [torch.autograd.grad(values[1].abs(), (states, bandwidth)) for values in (ours, dense)]
    for actual, expected in zip(*gradients, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("settings", [{}, {"rank": 4, "lag": 2, "solver": Nystrom(30)}], ids=["ridge", "landmarks"])
def test_state_survives_saving_copying_and_casting(settings, device):
    states, buffer = spiral(100).float().requires_grad_(), io.BytesIO()
    model = Koopman(**settings).fit(states)
    z = states[:4].detach().requires_grad_()

    def outputs(model, z):
        return model(z, 2), model.eigenvalues(3), model.eigenfunctions(3, z), model.timescales(3)

    expected = outputs(model, z)
    expected[0].sum().backward()
    assert states.grad is None and z.grad.abs().sum() > 0
    torch.save(model.state_dict(), buffer)
    fresh = Koopman()
    fresh.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert_close(outputs(fresh, z), expected)
    with pytest.raises(ValueError, match="trajectory holds 1 NaN"):
        model.fit([0.0, math.nan, 1.0])
    moved = outputs(copy.deepcopy(model).to(device, torch.float64), z.to(device))
    assert moved[0].dtype == torch.float64
    assert_close(moved, expected, check_dtype=False, check_device=False, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Koopman(ridge=-1), ValueError, "ridge.*-1"),
        (lambda: Koopman(lag=0), ValueError, "lag.*0"),
        (lambda: Koopman(rank=1.5), ValueError, "rank.*1.5"),
        (lambda: Koopman(Energy()), ValueError, "positive definite"),
        (lambda: Koopman().eigenvalues(2), RuntimeError, "fit first"),
        (lambda: Koopman(lag=5).fit(randn(5)), ValueError, "more than lag=5"),
        (lambda: Koopman(lag=2).fit(randn(5), randn(5)), ValueError, "lag=1"),
        (lambda: Koopman().fit(randn(5), randn(4)), ValueError, "same number of rows"),
        (lambda: Koopman().fit([randn(5, 2), randn(5, 3)]), ValueError, r"trajectory\[1\]"),
        (lambda: Koopman().fit(list(randn(9, 2))), ValueError, "torch.stack"),
        (lambda: Koopman().fit(randn(5)).eigenvalues(5), ValueError, "count.*at most 4"),
        (lambda: Koopman().fit(randn(5))(randn(2, 3)), ValueError, "x_new"),
        (lambda: Koopman().fit(randn(5))(randn(2), steps=0), ValueError, "steps.*0"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
