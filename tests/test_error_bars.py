"""The variances, quantiles, probabilities and draws of a conditional, against known distributions."""

from functools import cache

import pytest
import torch
from torch.testing import assert_close

from tests.test_model_selection import series
from torchkme import Embedding
from torchkme.features import _distributions
from torchkme.features._held_out import SmallRegression
from torchkme.kernels import Gaussian
from torchkme.nn import ConditionalMeanEmbedding, KernelRidge
from torchkme.solvers import Nystrom


def deviation(x):
    return 0.05 + 0.5 * x[:, 1].sigmoid().pow(2)


def uneven(n):
    """The mean depends on one column, and the noise on the other."""
    x = 2 * torch.randn(n, 2)
    return x, x[:, 0].sin() + deviation(x) * torch.randn(n)


@cache
def fitted():
    torch.manual_seed(0)
    return ConditionalMeanEmbedding().fit(*uneven(600))


def covered(bounds, y):
    return ((bounds[0, :, 0] <= y) & (y <= bounds[1, :, 0])).float()


def test_variances_and_intervals_follow_the_noise():
    layer, (x, y) = fitted(), uneven(4000)
    ratios, inside = layer.variance(x)[:, 0].sqrt() / deviation(x), covered(layer.quantile(x, [0.05, 0.95]), y)
    for half in (x[:, 1] < 0, x[:, 1] >= 0):
        assert 0.85 < inside[half].mean() < 0.95
        assert 0.8 < ratios[half].median() < 1.3
    assert layer.variance(100 * x).min() > 0
    assert_close(layer.quantile(x, 0.05), layer.quantile(x, [0.05, 0.5])[0])
    assert (layer.quantile(x, torch.linspace(0, 1, 11)).diff(dim=0) >= 0).all()


def test_draws_follow_the_quantiles_and_their_generator():
    layer, (x, y) = fitted(), uneven(1500)
    before, draws = torch.get_rng_state(), layer.sample(x, 100, generator=1)
    assert torch.equal(draws, layer.sample(x, 100, generator=1)) and torch.equal(before, torch.get_rng_state())
    assert 0.85 < covered(draws.quantile(torch.tensor([0.05, 0.95]), 1), y).mean() < 0.95
    assert (draws[:, 0] < layer.quantile(x, 0.3)).float().mean().item() == pytest.approx(0.3, abs=0.04)


def test_a_boolean_gives_a_probability():
    layer, (x, y) = fitted(), uneven(1000)
    chances = layer.expect(x, lambda y: y[:, 0] > 0)
    assert chances.min() == 0 and chances.max() == 1 and (chances - (y > 0).float()).square().mean() < 0.1
    assert_close(layer.expect(x, lambda y: y[:, 0] <= 0), 1 - chances, atol=1e-3, rtol=0)
    twice = Embedding(None, x[:2], [1.0, 1.0])  # which is no distribution
    assert layer.expect(twice, lambda y: y[:, 0] > -9).item() == pytest.approx(2)


def test_a_shape_that_changes_with_x_is_followed():
    x = torch.rand(700) * 2 - 1
    y = torch.where(x > 0, torch.randint(2, (700,)) * 2 - 1 + 0.05 * torch.randn(700), torch.randn(700))
    draws = ConditionalMeanEmbedding(Gaussian(0.3), ridge=1e-3).fit(x, y).sample([-0.6, 0.6], 500)[..., 0]
    middle = (draws.abs() < 0.5).float().mean(1)
    assert middle[0] > 0.25 and middle[1] < 0.05


def test_repeated_rows_and_lasting_noise_do_not_narrow_the_intervals():
    x, (x_new, y_new) = series(500, 2, 0.97), uneven(2000)
    layer = ConditionalMeanEmbedding().fit(x, x[:, 0] + 0.5 * series(500, 1, 0.9)[:, 0])
    assert covered(layer.quantile(x_new / 2, [0.05, 0.95]), x_new[:, 0] / 2 + 0.5 * torch.randn(2000)).mean() > 0.8
    x, y = uneven(200)
    assert covered(layer.fit(x.repeat(3, 1), y.repeat(3)).quantile(x_new, [0.05, 0.95]), y_new).mean() > 0.84


def test_labels_are_drawn_as_labels(device):
    x = torch.randn(400, device=device)
    y = 3 + 4 * (torch.rand_like(x) < (2 * x).sigmoid())
    layer, queries = ConditionalMeanEmbedding().fit(x, y), x.new_tensor([-1.0, 0.0, 1.0])
    chances, draws = (2 * queries).sigmoid(), layer.sample(queries, 200)[..., 0]
    assert draws.unique().tolist() == [3, 7]
    assert_close((draws == 7).float().mean(1), chances, atol=0.1, rtol=0)
    assert_close(layer.variance(queries)[:, 0], 16 * chances * (1 - chances), atol=1.0, rtol=0)
    assert layer.quantile(queries[[0, 2]], 0.5).flatten().tolist() == [3, 7]


def test_several_outputs_keep_their_units_and_their_correlation(device):
    x, noise = torch.randn(2, 300, device=device)
    y = torch.stack([x + 0.3 * noise, 1e3 * (noise + 0.3 * torch.randn_like(x))], 1)
    layer = ConditionalMeanEmbedding(solver=Nystrom(30)).fit(x, y)
    assert_close(layer.variance(x[:1] * 0)[0], x.new_tensor([0.09, 1.09e6]), rtol=0.35, atol=0)
    assert layer.sample(x[:1], 500)[0].T.corrcoef()[0, 1] > 0.85


@pytest.mark.parametrize("n", [1, 2, 3, 6])
def test_few_rows_and_no_queries(n):
    layer = ConditionalMeanEmbedding().fit(torch.randn(n), torch.randn(n))
    assert layer.variance([0.0]).isfinite().all() and layer.sample([0.0], 2).shape == (1, 2, 1)
    assert layer.quantile(torch.zeros(0, 1), [0.1, 0.9]).shape == (2, 0, 1)


def test_gradients_reach_the_queries_and_a_saved_state_gives_the_same():
    x, y = uneven(60)
    layer, restored = ConditionalMeanEmbedding().fit(x.double(), y.double()), ConditionalMeanEmbedding()
    assert torch.autograd.gradcheck(lambda rows: layer.quantile(rows, 0.8), x[:2].double().requires_grad_())
    restored.load_state_dict(layer.state_dict())
    assert_close(restored.variance(x), layer.variance(x))
    assert_close(layer.variance(x, context=(x.double(), y.double())), layer.variance(x))


def test_bad_queries():
    with pytest.raises(ValueError, match="level must"):
        fitted().quantile(torch.zeros(1, 2), 95)
    with pytest.raises(TypeError, match="must be points"):
        fitted().variance(Embedding(None, torch.randn(3, 2)))


@pytest.mark.parametrize("block", [1, 4])
def test_held_out_residuals_equal_refits(block):
    x, y = (part.double().reshape(14, -1) for part in uneven(14))
    residuals, uncertainties = SmallRegression(Gaussian(1.0), x, y, 0.1).held_out(block)
    for rows in torch.arange(14).split(block):
        kept = ~torch.isin(torch.arange(14), rows)
        ridge = KernelRidge(Gaussian(1.0), ridge=0.1 / int(kept.sum())).fit(x[kept], y[kept])
        assert_close(residuals[rows], y[rows] - ridge(x[rows]))
        assert_close(uncertainties[rows], SmallRegression(Gaussian(1.0), x[kept], y[kept], 0.1).uncertainties(x[rows]))


@pytest.mark.parametrize("solver", [None, Nystrom(60)])
def test_many_rows_are_calibrated_by_refits(solver, monkeypatch):
    monkeypatch.setattr(_distributions, "_MOST_RESIDUALS", 400)
    layer, (x, y) = ConditionalMeanEmbedding(Gaussian(1.5), ridge=1e-4, solver=solver).fit(*uneven(700)), uneven(3000)
    assert 0.86 < covered(layer.quantile(x, [0.05, 0.95]), y).mean() < 0.94
