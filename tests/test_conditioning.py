"""The conditional embedding, the Bayes rule and the filter, against dense formulas and known answers."""

import math

import pytest
import torch
from torch.testing import assert_close

from tests import oracle
from torchkme import Embedding
from torchkme.kernels import Delta, Energy, Gaussian
from torchkme.nn import ConditionalMeanEmbedding, KernelBayesFilter, KernelBayesRule
from torchkme.solvers import Cholesky, ConjugateGradient, Nystrom


def linear_pairs(n, device="cpu", dtype=torch.float32):
    x = torch.randn(n, 1, device=device, dtype=dtype)
    return x, 0.8 * x + 0.6 * torch.randn_like(x)


def moments(embedding):
    mean = embedding.expect()
    return mean[..., 0], (embedding.expect(torch.square) - mean**2)[..., 0]


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("solver", [Cholesky(), ConjugateGradient(), Nystrom(80)], ids=lambda s: type(s).__name__)
def test_every_route_gives_the_dense_weights(center, solver, device):
    (x, y), x_new = linear_pairs(80, device, torch.float64), torch.randn(5, 1, device=device).double()
    K, k, identity = oracle.gaussian(x, x), oracle.gaussian(x, x_new), torch.eye(80, device=device).double()
    H = identity - center / 80
    weights = (
        center / 80 + H @ torch.linalg.solve(H @ K @ H + 0.8 * identity, H @ (k - center * K.mean(1)[:, None]))
    ).T
    layer = ConditionalMeanEmbedding(Gaussian(1.0), ridge=0.01, center=center, solver=solver).fit(x, y)
    prior = Embedding(Gaussian(3.0), x_new, torch.randn(2, 5, device=device).double())
    pairs = [
        (layer(x_new).weights, weights),
        (layer(x_new).mass, weights.sum(1)),
        (layer(x_new)[-1].weights, weights[-1]),
        (layer(x_new)[[3, 1]].weights, weights[[3, 1]]),
        (torch.stack([member.weights for member in layer(x_new)]), weights),
        (layer.expect(x_new), weights @ y),
        (layer.expect(x_new, lambda y: y[:, 0] ** 2), weights @ y[:, 0] ** 2),
        (layer.expect(x_new, lambda y: (1j * y).exp()), (weights + 0j) @ (1j * y).exp()),
        (layer(prior).weights, prior.weights @ weights),
        (layer(prior).expect(), prior.weights @ weights @ y),
        (layer(prior[0]).weights, prior.weights[0] @ weights),
        (layer.expect(prior[0]), prior.weights[0] @ weights @ y),
    ]
    for actual, expected in pairs:
        assert_close(actual, expected, atol=1e-4 if isinstance(solver, Nystrom) else 1e-8, rtol=0)


def test_an_expectation_solves_for_no_weights():
    many = ConditionalMeanEmbedding(ridge=1e-3).fit(*linear_pairs(3000))(torch.zeros(10**6))
    assert len(many) == 10**6
    assert many[:1000].expect().shape == (1000, 1)
    with pytest.raises(ValueError, match=r"GiB.*expect"):
        _ = many.weights


def test_weights_that_are_first_read_without_gradients_keep_them():
    x_new = torch.zeros(2, requires_grad=True)
    conditional = ConditionalMeanEmbedding(ridge=1e-3).fit(*linear_pairs(50))(x_new)
    with torch.no_grad():
        _ = conditional.weights
    assert torch.autograd.grad(conditional.expect().sum(), x_new)[0].min() > 0.3


@pytest.mark.parametrize(
    ("mean", "deviation", "bound"), [(lambda x: 0.8 * x, 0.6, 0.09), (lambda x: (2 * x).sin(), 0.3, 0.1)]
)
def test_defaults_are_close_to_the_exact_conditional(mean, deviation, bound):
    x, x_new = torch.randn(500, 1), torch.randn(200, 1)
    conditional = ConditionalMeanEmbedding().fit(x, mean(x) + deviation * torch.randn(500, 1))(x_new)
    s, atoms, weights = conditional.kernel.bandwidth.item(), conditional.atoms, conditional.weights.double()
    width = math.hypot(s, deviation)
    cross = s / width * (oracle.gaussian(mean(x_new), atoms, width) * weights).sum(1)
    own = (weights @ oracle.gaussian(atoms, atoms, s) * weights).sum(1)
    assert (own - 2 * cross + s / math.hypot(width, deviation)).mean().sqrt() < bound


def test_samples_and_the_sum_and_chain_rules():
    first, second = (ConditionalMeanEmbedding().fit(*linear_pairs(2000)) for _ in range(2))
    samples = first.sample([1.0, -1.0], 100)
    assert_close(samples.mean(1)[:, 0], torch.tensor([0.8, -0.8]), atol=0.08, rtol=0)
    assert_close(samples.var(1)[:, 0], torch.tensor([0.36, 0.36]), atol=0.08, rtol=0)
    composed = torch.nn.Sequential(first, second)(torch.tensor([1.0]))
    assert_close(torch.cat(moments(composed)), torch.tensor([0.64, 1 - 0.64**2]), atol=0.08, rtol=0)
    joint = first.joint(0.5 + 0.5 * torch.randn(2000))
    assert_close(joint.expect(), torch.tensor([0.5, 0.4]), atol=0.06, rtol=0)
    assert joint.expect(lambda pairs: pairs.prod(1)).item() == pytest.approx(0.4, abs=0.06)


def test_labels_on_either_side():
    labels = torch.randint(3, (300,))
    values = labels + 0.2 * torch.randn(300)
    means = ConditionalMeanEmbedding(Delta()).fit(labels + 2**60, values).expect(torch.arange(3) + 2**60)
    assert_close(means[:, 0], torch.arange(3.0), atol=0.08, rtol=0)
    chances = ConditionalMeanEmbedding(kernel_y=Delta()).fit(values, labels)([0.0, 1.0, 2.0])(torch.arange(3))
    assert_close(chances, torch.eye(3), atol=0.08, rtol=0)
    with pytest.raises(ValueError, match="kernel_y"):
        ConditionalMeanEmbedding(kernel_y=Energy())


def simulations(n, device="cpu", dtype=torch.float32):
    theta = 2 * torch.randn(n, 1, device=device, dtype=dtype)
    return theta, theta + torch.randn_like(theta)


def dense_update(K, L, prior_values, likelihoods):
    identity = torch.eye(len(K), dtype=K.dtype, device=K.device)
    ratio = torch.linalg.solve(K + 0.5 * identity, prior_values).clamp_min(0)
    D = (ratio / ratio.mean()).sqrt().diag()
    weights = D @ torch.linalg.solve(D @ L @ D + 5 * identity, D @ likelihoods)
    return weights / weights.sum(0)


@pytest.mark.parametrize("solver", [None, Cholesky(), ConjugateGradient()], ids=lambda s: type(s).__name__)
def test_the_rule_gives_the_dense_weights(solver, device, monkeypatch):
    monkeypatch.setattr(KernelBayesRule, "_fewest_rows_to_factor", 0)  # so that the default takes the low-rank path
    theta, y = simulations(150, device, torch.float64)
    prior, observed = 1 + 0.5 * torch.randn_like(theta), torch.tensor([[0.0], [2.0]], device=device).double()
    s, t = oracle.median(theta) / 2, oracle.median(y) / 2
    K, L, likelihoods = oracle.gaussian(theta, theta, s), oracle.gaussian(y, y, t), oracle.gaussian(y, observed, t)
    expected = dense_update(K, L, oracle.gaussian(theta, prior, s).mean(1), likelihoods).T
    rule = KernelBayesRule(kernel_observation=Gaussian(t), ridge=5 / 150, solver=solver).fit(theta, y)
    assert_close(rule(observed, prior).weights, expected)
    assert_close(rule(observed, prior)[1].expect(), expected[1] @ theta)
    assert_close(rule(observed, prior).expect(), expected @ theta)
    second = dense_update(K, L, K @ expected[0], likelihoods[:, 1])
    assert_close(rule.sequential(observed, prior).weights, torch.stack([expected[0], second]))
    assert_close(rule(observed[[1]], rule(observed[[0]], prior)).weights[0], second)
    assert_close(rule(observed.flip(0), rule(observed, prior)).weights[0], second)


def test_the_conjugate_posterior_under_a_shifted_prior():
    rule, observed = KernelBayesRule().fit(*simulations(2000)), torch.tensor([0.0, 1.0, 2.0])
    exact_ratio = rule(observed, ratio=lambda theta: (theta**2 / 8 - 2 * (theta - 1) ** 2).exp())
    for posterior in (rule(observed, prior=1 + 0.5 * torch.randn(2000)), exact_ratio):
        assert_close(moments(posterior), (0.8 + 0.2 * observed, torch.full((3,), 0.2)), atol=0.06, rtol=0)
    assert_close(moments(rule(observed)), (0.8 * observed, torch.full((3,), 0.8)), atol=0.15, rtol=0)
    mean, variance = moments(rule.sequential(observed)[-1])
    assert (mean.item(), variance.item()) == pytest.approx((3 / 3.25, 1 / 3.25), abs=0.1)


def test_a_large_column_hides_no_other():
    theta, y = simulations(500)
    y, units = torch.cat([y, torch.randn(500, 1)], 1), torch.tensor([1, 1e4])
    plain = KernelBayesRule().fit(theta, y)(y[:5]).expect()
    assert_close(KernelBayesRule().fit(theta, y * units)(y[:5] * units).expect(), plain, atol=1e-3, rtol=0)


def test_many_summaries_are_not_all_outside_the_data():
    theta = torch.randn(1100, 1)
    y = theta + torch.randn(1100, 20)
    means = KernelBayesRule().fit(theta[:1000], y[:1000])(y[1000:]).expect()
    assert (means - theta[1000:]).square().mean().sqrt() < 0.35


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rule: rule([0.0, 30.0]), "Row 1 of observed lies outside"),
        (lambda rule: rule.sequential([0.0, 0.0, 30.0]), "Row 2 of observed lies outside"),
        (lambda rule: rule([0.0], prior=12 + torch.randn(50)), "prior lies outside"),
        (lambda rule: rule([0.0], prior=[1e4]), "prior lies outside"),
        (lambda rule: rule([0.0], prior=Embedding(None, [0.0, 1.0], [1.0, -1.0])), "prior must be a distribution"),
        (lambda rule: rule([0.0], prior=[math.nan]), "prior holds"),
        (lambda rule: rule([0.0], prior=torch.zeros(3, 2)), "prior and a training row"),
        (lambda rule: rule([0.0], prior=rule([0.0, 1.0])), "one row of observed each"),
        (lambda rule: rule.sequential([0.0], prior=rule([0.0, 1.0])), "one distribution"),
        (lambda rule: rule([math.nan]), "observed holds"),
        (lambda rule: rule([0.0], ratio=lambda theta: theta > 99), "ratio must be positive somewhere"),
        (lambda rule: rule([0.0], [0.0], ratio=torch.exp), "not both"),
    ],
)
def test_the_rule_refuses(call, message):
    with pytest.raises(ValueError, match=message):
        call(KernelBayesRule().fit(*simulations(200)))


LINE = torch.tensor([[0.9]]), 0.5
SPIRAL = 0.9 * torch.tensor([[math.cos(0.5), -math.sin(0.5)], [math.sin(0.5), math.cos(0.5)]]), 0.25


def run(steps, dynamics, noise):
    states = [torch.randn(len(dynamics))]
    for kick in 0.19**0.5 * torch.randn(steps - 1, len(dynamics)):
        states.append(dynamics @ states[-1] + kick)
    states = torch.stack(states)
    return states, states[:, :1] + noise**0.5 * torch.randn(steps, 1)


def kalman(observed, dynamics, noise):
    identity = torch.eye(len(dynamics))
    mean, covariance, means, variances = torch.zeros(len(dynamics)), identity, [], []
    for y in observed[:, 0]:
        if not y.isnan():
            gain = covariance[0] / (covariance[0, 0] + noise)
            mean, covariance = mean + gain * (y - mean[0]), covariance - gain.outer(covariance[0])
        means.append(mean)
        variances.append(covariance.diagonal())
        mean, covariance = dynamics @ mean, dynamics @ covariance @ dynamics.T + 0.19 * identity
    return torch.stack(means), torch.stack(variances)


@pytest.mark.parametrize(("system", "gap"), [(LINE, 0.2), (SPIRAL, 0.32)], ids=["line", "spiral"])
def test_the_filter_follows_kalman_through_gaps(system, gap):
    tracker, (states, observed) = KernelBayesFilter().fit(*run(2000, *system)), run(200, *system)
    observed[50:55] = observed[::17] = math.nan
    beliefs, (means, variances) = tracker(observed), kalman(observed, *system)
    assert ((beliefs.expect() - means).square() / variances).mean().sqrt() < gap
    assert (beliefs.expect() - states).norm() < 1.08 * (means - states).norm()
    assert (moments(beliefs)[1] / variances[:, 0]).median().item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("solver", [None, Cholesky()], ids=lambda s: type(s).__name__)
def test_the_filter_gives_the_dense_weights_and_resumes(solver, device):
    runs = [[part.to(device).double() for part in run(steps, *LINE)] for steps in (70, 50)]
    tracker = KernelBayesFilter(Gaussian(0.5), Gaussian(0.6), ridge=5 / 118, solver=solver)
    tracker.fit(*map(list, zip(*runs, strict=True)))
    previous, x = torch.cat([states[:-1] for states, _ in runs]), torch.cat([states[1:] for states, _ in runs])
    y, observed = torch.cat([y[1:] for _, y in runs]), x.new_tensor([[0.5], [math.nan], [0.0], [-0.5]])
    K, L, belief, expected = oracle.gaussian(x, x, 0.5), oracle.gaussian(y, y, 0.6), x.new_ones(118), []
    dynamics = oracle.gaussian(previous, previous, 0.5) + 0.5 * torch.eye(118, device=device)
    for row in observed:
        if not row.isnan():
            belief = dense_update(K, L, K @ belief, oracle.gaussian(y, row[None], 0.6)[:, 0])
        expected.append(belief / belief.sum())
        belief = torch.linalg.solve(dynamics, oracle.gaussian(previous, x, 0.5) @ belief)
    assert_close(tracker(observed).weights, torch.stack(expected))
    for cut in (1, 2):
        resumed = tracker(observed[cut:], prior=tracker.predict(tracker(observed[:cut])[-1]))
        assert_close(resumed.weights, torch.stack(expected[cut:]))


def test_the_filter_refuses():
    states, _ = run(100, *SPIRAL)
    tracker = KernelBayesFilter().fit(states, states)
    with pytest.raises(ValueError, match="Row 1 of observed is partly NaN"):
        tracker([[0.0, 0.0], [0.0, math.nan]])
    with pytest.raises(ValueError, match="Row 1 of observed lies outside"):
        tracker([[0.0, 0.0], [0.0, 50.0]])
    with pytest.raises(ValueError, match="as many runs"):
        tracker.fit([states, states], [states])
    with pytest.raises(ValueError, match="at least 2 row"):
        tracker.fit(states[:1], states[:1])


def test_a_kernel_assigned_later_replaces_the_default():
    rule = KernelBayesRule()
    rule.kernel_theta = Gaussian(3.0)
    assert rule.fit(*linear_pairs(60)).fitted.kernel_theta.bandwidth == 3


@pytest.mark.parametrize("layer", [ConditionalMeanEmbedding, KernelBayesRule])
def test_a_result_outlives_changes_to_its_queries(layer):
    fitted, queries = layer().fit(*linear_pairs(60)), torch.zeros(3, 1)
    expected, result = fitted(queries).expect(), fitted(queries)
    queries += 1
    assert_close(result.expect(), expected)


def test_the_filter_names_the_malformed_argument():
    with pytest.raises(ValueError, match=r"observations\.flatten"):
        KernelBayesFilter().fit(torch.randn(9, 2), torch.randn(9, 2, 2))
