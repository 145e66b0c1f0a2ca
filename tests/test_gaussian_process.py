"""What a Gaussian process learns, its likelihood, and its variances on many rows."""

import math

import pytest
import torch
from sklearn import gaussian_process
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from tests import oracle
from torchkme.kernels import Gaussian, Matern
from torchkme.nn import GaussianProcess
from torchkme.solvers import Automatic, ConjugateGradient, ConvergenceError, Inverse, _determinant, _quadratic


def table(n, noise=0.3, dtype=torch.float32):
    x = torch.randn(n, 3, dtype=dtype)
    return x * torch.tensor([1e-2, 1e3, 1]), (2 * x[:, 0]).sin() + noise * torch.randn(n, dtype=dtype)


def coverage(process, x, y):
    values = process(x)
    return ((y - values.mean).abs() < 1.96 * (values.variance + process.fitted.noise).sqrt()).float().mean(0)


def dense_likelihood(gram, noise, residuals):
    covariance = gram + noise * torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    normal = torch.distributions.MultivariateNormal(torch.zeros_like(gram[0]), covariance)
    return normal.log_prob(residuals.reshape(len(gram), -1).T).sum()


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (40, 1000), (1e-9, 0)])
def test_it_learns_its_settings_on_raw_columns(scale, offset, device):
    (x, y), (x_new, y_new) = ([part.to(device) for part in table(n)] for n in (300, 2000))
    process = GaussianProcess().fit(x, scale * y + offset)
    assert process.fitted.noise.item() == pytest.approx((0.3 * scale) ** 2, rel=0.25)
    assert 0.9 < coverage(process, x_new, scale * y_new + offset) < 0.98
    assert ((process(x_new).mean - offset) / scale - y_new).std() < 0.33
    far = process(x_new[:1] + 1e9)
    assert_close((far.mean, far.variance), (process.prior(x_new[:1]).mean, process.prior(x_new[:1]).variance))


def test_outputs_in_different_units_each_have_their_own_intervals():
    (x, y), (x_new, y_new) = table(600), table(2000)
    y, y_new = (torch.stack([part, 1e4 * (part + 0.1 * torch.randn_like(part))], 1) for part in (y, y_new))
    process, restored = GaussianProcess().fit(x, y), GaussianProcess()
    assert ((coverage(process, x_new, y_new) - 0.94).abs() < 0.04).all()
    restored.load_state_dict(process.state_dict())
    values = restored(x_new[:4])
    assert_close(values.sample(4000).var(0), process(x_new[:4]).variance, rtol=0.15, atol=0)
    assert_close(values.covariance.diagonal().T, values.variance)
    fit, gram = process.fitted, process.fitted.kernel(x).widened().to_dense()
    expected = sum(
        dense_likelihood(fit.scales[j] * gram, fit.noise[j], (y - fit.intercept)[:, j].double()) for j in (0, 1)
    )
    assert process.log_marginal_likelihood().item() == pytest.approx(expected.item(), rel=1e-4)


def test_repeated_rows_give_the_posterior_of_the_rows_given_once():
    (x, y), (x_new, _) = table(100, dtype=torch.float64), table(20)
    once, twice = (GaussianProcess().fit(x.repeat(k, 1), y.repeat(k)) for k in (1, 2))
    assert_close(*[(process(x_new).mean, process(x_new).variance, process.fitted.noise) for process in (once, twice)])


def test_what_is_given_is_kept():
    x, y = table(200)
    x = x[:, :1] * 100
    explicit = GaussianProcess(2 * Gaussian(0.7)).fit(x, y).fitted
    assert (explicit.kernel.gain, explicit.kernel.kernel.bandwidth) == (2, 0.7)
    for fitted in (explicit, GaussianProcess(Matern()).fit(x, y).fitted):
        assert fitted.noise.item() == pytest.approx(0.09, rel=0.3)
    assert GaussianProcess(Gaussian(0.7)).fit(x, 100 * y).fitted.noise.item() == pytest.approx(900, rel=0.3)
    held = GaussianProcess(noise=900).fit(x, 100 * y)
    assert held.fitted.noise == 900 and held.fitted.kernel.gain > 1000


@pytest.mark.parametrize("solver", [Automatic, ConjugateGradient])
def test_the_likelihood_agrees_with_scikit_learn(solver):
    x, y = torch.randn(80, 2, dtype=torch.float64), torch.randn(80, 2, dtype=torch.float64)
    theirs = gaussian_process.GaussianProcessRegressor(4 * gaussian_process.kernels.RBF(0.7), alpha=0.2, optimizer=None)
    process = GaussianProcess(4 * Gaussian(0.7), noise=0.2, center=False, solver=solver())
    expected = theirs.fit(x, y).log_marginal_likelihood_value_
    assert process.log_marginal_likelihood((x, y)).item() == pytest.approx(expected, rel=1e-9)
    assert process.fit(x, y).log_marginal_likelihood().item() == pytest.approx(expected, rel=1e-9)


def test_a_weight_divides_the_noise():
    (x, y, weights), queries = torch.rand(3, 30, dtype=torch.float64), torch.rand(4, 1, dtype=torch.float64)
    process = GaussianProcess(Gaussian(0.5), noise=0.1, center=False).fit(x, y, weights)
    gram, cross = oracle.gaussian(x[:, None], x[:, None], 0.5), oracle.gaussian(x[:, None], queries, 0.5)
    assert_close(process.log_marginal_likelihood(), dense_likelihood(gram, 0.1 / weights, y))
    assert_close(
        process(queries).variance, 1 - (cross * torch.linalg.solve(gram + (0.1 / weights).diag(), cross)).sum(0)
    )


def test_the_likelihood_has_every_derivative():
    def likelihood(x, y, bandwidth, noise):
        return GaussianProcess(Gaussian(bandwidth), noise=noise).log_marginal_likelihood((x, y + 5))

    inputs = [part.double().requires_grad_() for part in (torch.randn(9, 2), torch.randn(9), *torch.tensor([0.7, 0.1]))]
    assert gradcheck(likelihood, inputs, fast_mode=True) and gradgradcheck(likelihood, inputs, fast_mode=True)
    with pytest.raises(ConvergenceError, match="shift of 0"):
        GaussianProcess(Gaussian(1.0), noise=0).log_marginal_likelihood((torch.zeros(5), torch.zeros(5)))


@pytest.mark.parametrize(("rank", "gap", "share"), [(1024, 1e-3, 1e-3), (64, 12.0, 0.15)])
def test_the_estimated_likelihood_is_close_and_repeatable(rank, gap, share, monkeypatch, device):
    def value_and_gradient():
        settings = torch.tensor([1.0, 2.0, 0.05], dtype=torch.float64, requires_grad=True)
        process = GaussianProcess(settings[1] * Gaussian(settings[0]), noise=settings[2])
        value = process.log_marginal_likelihood((x, y))
        return value.item(), torch.autograd.grad(value, settings)[0]

    x = torch.randn(700, 3, device=device, dtype=torch.float64)
    y = x[:, 0].sin() + 0.3 * torch.randn_like(x[:, 0])
    exact = value_and_gradient()
    monkeypatch.setattr(_determinant, "_EXACT_ROWS", 0)
    monkeypatch.setattr(_determinant, "_RANK", rank)
    estimate = value_and_gradient()
    assert abs(estimate[0] - exact[0]) < gap and estimate[0] == value_and_gradient()[0]
    assert_close(estimate[1], exact[1], rtol=share, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-8)])
def test_variances_beyond_a_dense_factor_take_no_full_solve(dtype, tolerance, monkeypatch, device):
    x, queries = torch.randn(2, 900, 5, dtype=dtype, device=device)
    queries[:3] += 4
    gram, cross = oracle.gaussian(x, x, 1.5), oracle.gaussian(x, queries[:100], 1.5)
    exact = 1 - (cross * torch.linalg.solve(gram + 0.05 * torch.eye(900, device=device).double(), cross)).sum(0)
    process = GaussianProcess(Gaussian(1.5), noise=0.05).fit(x, x[:, 0])
    monkeypatch.setattr(Automatic, "choose", lambda self, matrix, columns: ConjugateGradient())
    monkeypatch.setattr(Inverse, "__call__", None)
    assert_close(process(queries[:100]).variance, exact.to(dtype), rtol=tolerance, atol=0)


def test_the_dense_factor_is_checked(monkeypatch):
    x = torch.randn(50, 2)
    process = GaussianProcess(Gaussian(1.0), noise=0.1).fit(x, x[:, 0])
    expected, plain = process(x).variance, _quadratic.shifted_cholesky
    assert process.solver.report.residual < 1e-10
    monkeypatch.setattr(_quadratic, "shifted_cholesky", lambda dense, shift: plain(dense, shift) * math.sqrt(2))
    assert_close(process.fit(x, x[:, 0])(x).variance, expected)


def test_a_factor_in_bands_gives_the_dense_variances_and_their_gradients(monkeypatch):
    def variances():
        values = GaussianProcess(Gaussian(1.0), noise=0.1).fit(x, x[:, 0])(queries)
        return values.variance, values.covariance, torch.autograd.grad(values.variance.sum(), queries)[0]

    x, queries = torch.randn(100, 2, dtype=torch.float64), torch.randn(9, 2, dtype=torch.float64, requires_grad=True)
    expected = variances()
    monkeypatch.setattr(_quadratic, "DENSE_ROWS", 50)
    monkeypatch.setattr(_quadratic, "_BAND", 32)
    monkeypatch.setattr(_quadratic, "Inverse", lambda *system: None)
    assert_close(variances(), expected)
