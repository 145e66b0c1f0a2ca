"""The Bayes layers with no settings, and draws from signed weights, against exact posteriors."""

import pytest
import torch
from torch.testing import assert_close

from benchmarks.studies import posteriors
from torchkme import Embedding
from torchkme.nn import KernelBayesFilter, KernelBayesRule
from torchkme.nn.operators import _bayes


@pytest.mark.parametrize(
    ("problem", "noise"),
    [
        ("One parameter", 1.0),
        ("One parameter", 0.1),
        ("One parameter", 0.01),
        ("Three parameters", 0.1),
        ("A prior of a quarter the width", 0.01),
        ("The filter", 0.01),
    ],
)
def test_variances_and_intervals_hold(problem, noise):
    ratio, share_within, error, coverage = posteriors.summary([posteriors.PROBLEMS[problem](1000, noise)])
    assert 0.8 < ratio < 1.25 and share_within > 0.8 and error < 0.3 and 0.83 < coverage < 0.96


def test_a_slow_state_is_not_taken_for_lasting_noise():
    ratio, _, error, _ = posteriors.summary([posteriors.filtering(1000, 1.0, decay=0.98)])
    assert 0.8 < ratio < 1.25 and error < 0.3


def test_a_chain_gets_narrower_than_the_kernel():
    theta, observed = torch.randn(2000, 1), 0.5 + torch.randn(20)
    last = KernelBayesRule().fit(theta, theta + torch.randn_like(theta)).sequential(observed)[-1]
    assert (last.expect(torch.square) - last.expect() ** 2).item() * 21 == pytest.approx(1, abs=0.35)
    assert last.expect().item() == pytest.approx(observed.sum().item() / 21, abs=0.1)


def test_two_modes_stay_apart():
    theta = torch.randn(1000, 1)
    draws = KernelBayesRule().fit(theta, theta**2 + 0.1 * torch.randn_like(theta)).sample([1.0], 2000)
    assert ((draws.abs() - 1).abs() < 0.3).float().mean() > 0.95
    assert (draws > 0).float().mean().item() == pytest.approx(0.5, abs=0.1)


def test_every_way_of_reading_a_batch_agrees(monkeypatch, device):
    monkeypatch.setattr(_bayes, "_CHUNK_ENTRIES", 1000)
    theta = torch.randn(200, 3, dtype=torch.float64, device=device)
    theta[:, 1], theta[:, 2] = theta[:, 1] > 0, 7  # a choice of model, and a constant
    y = theta[:, :2] + 0.3 * torch.randn_like(theta[:, :2])
    rule = KernelBayesRule().fit(theta, y)
    weights = rule(y[:5]).weights
    assert_close(rule(y[:5]).expect(), weights @ theta, atol=1e-4, rtol=0)
    assert_close(rule(y[:5]).expect(torch.sin), weights @ theta.sin())
    assert_close(rule(y[:5])[3].weights, weights[3])
    assert_close(rule(y[:5])[1:3].expect(), rule(y[1:3]).expect())
    draws = rule.sample(y[:5], 50)
    assert draws.shape == (5, 50, 3) and draws[..., 1:].unique().tolist() == [0, 1, 7]


def test_a_run_can_be_filtered_in_pieces():
    states = torch.randn(300, 1, dtype=torch.float64).cumsum(0).sin()
    observations = states + 0.1 * torch.randn_like(states)
    tracker = KernelBayesFilter().fit(states[:290], observations[:290])
    resumed = tracker(observations[295:], prior=tracker.predict(tracker(observations[290:295])[-1]))
    assert_close(resumed.weights, tracker(observations[290:]).weights[5:])


def test_draws_follow_the_weights(device):
    atoms = torch.tensor([0.0, 1.0, 5.0], device=device)
    plain, before = Embedding(None, atoms, [2.0, 6.0, 0.0]), torch.get_rng_state()
    draws = plain.sample(4000, generator=1)
    assert draws.shape == (4000, 1) and draws.unique().tolist() == [0, 1]
    assert draws.mean().item() == pytest.approx(0.75, abs=0.03)
    assert torch.equal(draws, plain.sample(4000, generator=1)) and torch.equal(before, torch.get_rng_state())
    with pytest.raises(ValueError, match="positive sum"):
        (plain - plain).sample(3)


def test_draws_from_signed_weights_have_their_moments():
    atoms = torch.linspace(-8, 8, 200)
    weights = 2 * (-(atoms**2) / 2).softmax(0) - (-(atoms**2) / 3).softmax(0)  # of variance 2 - 1.5
    draws = Embedding(None, atoms, weights).sample(10_000)
    assert (draws.mean().item(), draws.var().item()) == pytest.approx((0, 0.5), abs=0.03)
