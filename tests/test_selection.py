"""Selection, the replicator flow, the Price equation and the natural gradient."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchkme as kme
from torchkme import Covariance, Embedding, SecondMoment
from torchkme.kernels import Gaussian

UNIT = Gaussian(1.0)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def normal(mean=0.0):
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    return Embedding(UNIT, nodes + mean, weights)


@pytest.fixture
def population(device):
    return Embedding(UNIT, randn(12, 2), randn(12).softmax(0)).to(device)


def fitness(x):
    return x.square().sum(1)


def test_a_generation_is_a_step_of_the_covariance_operator(population):
    x, p = population.atoms, population.weights
    mean, selected = p @ fitness(x), population.select(fitness)
    assert_close(selected.weights, p * fitness(x) / mean)
    stepped = population + Covariance(x, None, UNIT, weights=p)(fitness) / mean
    assert_close(stepped(x), selected(x), atol=1e-15, rtol=0)
    assert_close((population + SecondMoment(x, None, UNIT, weights=p)(fitness) / mean).mass.item(), 2.0)
    assert_close(population.select(log_fitness=fitness(x).log()).weights, selected.weights)


def test_log_fitness_of_any_size_is_stable():
    weights = torch.tensor([1.0, 3.0, 0.0, 1.0], requires_grad=True)
    for offset in (-1e6, 1e6):
        scores = torch.tensor([offset, offset, 1e30, -math.inf], requires_grad=True)
        selected = Embedding(UNIT, torch.arange(4), weights).select(log_fitness=scores)
        assert_close(selected.weights, torch.tensor([0.25, 0.75, 0, 0]))
        assert_close(torch.autograd.grad(selected.expect(), scores)[0], torch.tensor([-0.1875, 0.1875, 0, 0]))


def test_price_equation_in_both_forms(population):
    x, p, trait = population.atoms, population.weights, Embedding(UNIT, randn(3, 2), randn(3)).to(population.atoms)
    f, g, later = fitness(x), trait(x), trait(x.sin())
    scalar, operator = kme.price(population, f, trait, later), kme.price_operator(population, f, torch.sin)
    assert_close(scalar.selection, (p @ (f * g) - (p @ f) * (p @ g)) / (p @ f))
    assert_close(scalar.transmission, p @ (f * (later - g)) / (p @ f))
    assert_close(scalar.total, population.select(f).pushforward(torch.sin).expect(trait) - population.expect(trait))
    for part in ("selection", "transmission", "total"):
        assert_close(getattr(operator, part).inner(trait), getattr(scalar, part))
    assert_close(kme.price(population, f).total, population.select(f).expect() - population.expect())


@pytest.mark.parametrize("strength", [1e-5, 1.0, 30.0])
def test_float32_keeps_its_digits_under_weak_selection_and_offsets(strength):
    x, p = torch.randn(70_000, 2) + 1000, torch.rand(70_000)
    scores = strength * (x[:, 0] - 1000) + 3 * strength

    def results(mu, scores):
        changes = [kme.price(mu, log_fitness=scores).total, kme.price(mu, scores.exp().clamp(max=1e30)).total]
        operators = kme.price_operator(mu, log_fitness=scores).selection, kme.replicator_velocity(mu, scores + 50)
        return *changes, *[operator.weights for operator in operators]

    wide, before = x.double(), p.double() / p.double().sum()
    fitness, rates = scores.exp().clamp(max=1e30).double(), (scores + 50).double()
    change = (before.log() + scores).softmax(0) - before
    expected = (
        change @ wide,
        (before * fitness / (before @ fitness) - before) @ wide,
        change,
        before * (rates - before @ rates),
    )
    for actual, reference in zip(results(Embedding(UNIT, x, p), scores), expected, strict=True):
        assert actual.dtype == torch.float32 and (actual - reference).norm() <= 1e-5 * reference.norm()


def test_replicator_flow_solves_its_equation(population):
    x, rate, step = population.atoms, population.atoms[:, 0], 1e-5
    path = kme.replicator_flow(population, rate, [0.7 - step, 0.7, 0.7 + step])
    velocity, p = kme.replicator_velocity(path[1], rate), path.weights[1]
    assert_close(p, (population.weights.log() + 0.7 * rate).softmax(0))
    assert_close(((path[2] - path[0]) / (2 * step))(x), velocity(x), atol=1e-9, rtol=0)
    assert_close(velocity.expect(fitness), p @ (rate * fitness(x)) - (p @ rate) * (p @ fitness(x)))
    twice = population.select(fitness).select(fitness)
    assert_close(kme.replicator_flow(population, fitness(x).log(), 2).weights, twice.weights)


def test_exponential_selection_shifts_a_gaussian():
    for population, error in [(normal(), 1e-12), (Embedding(UNIT, randn(2000)), 0.02)]:
        assert abs(population.select(lambda x: (0.5 * x).exp()).expect() - 0.5) < 4 * error
        for divergence in kme.selection_kl(population, log_fitness=lambda x: 0.5 * x):
            assert abs(divergence - 0.125) < error


def test_divergences_when_atoms_die_out():
    forward, reverse = kme.selection_kl(Embedding(UNIT, [0, 1, 2]), [0, 1, 1])
    assert forward.item() == pytest.approx(math.log(1.5)) and reverse == math.inf
    forward, reverse = kme.selection_kl(Embedding(UNIT, [0, 1, 2], [0, 1, 1]), [0, 1, 3])
    assert forward.item() == pytest.approx(0.25 * math.log(0.5) + 0.75 * math.log(1.5))
    assert reverse.item() == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))


def test_natural_gradient_known_answers(device):
    assert_close(kme.natural_gradient(normal(2.0).to(device), torch.square).item(), 4.0)
    three = Embedding(UNIT, randn(3), [[1, 1, 1], [1, 2, 5]]).to(device)
    gradient = kme.natural_gradient(three, lambda x: -((x - 1) ** 2), lambda x: torch.cat([x, 1e-9 * x**2, x**0], 1))
    assert_close(gradient.cpu(), torch.tensor([[2, -1e9, 0]] * 2).double())


def test_a_small_natural_step_moves_the_statistics_as_selection_does(population):
    gradient, rate = kme.natural_gradient(population, fitness), 1e-6
    stepped = population.select(log_fitness=lambda x: rate * x @ gradient)
    selected = kme.price(population, log_fitness=lambda x: rate * fitness(x))
    assert_close(stepped.expect() - population.expect(), selected.total, rtol=1e-4, atol=0)


def test_batches_equal_their_members_and_derivatives_hold():
    def results(x, weights, scores):
        mu = Embedding(UNIT, x, weights)
        changes = kme.price(mu, scores, None, torch.sin).total, kme.replicator_velocity(mu, scores)(x)
        steps = mu.select(log_fitness=scores).weights, kme.natural_gradient(mu, scores)
        return *changes, *steps, *kme.selection_kl(mu, scores)

    x, weights, scores = [t.requires_grad_() for t in (randn(5, 2), randn(3, 5).exp(), randn(5).exp())]
    assert_close([part[1] for part in results(x, weights, scores)], list(results(x, weights[1], scores)))
    assert torch.autograd.gradcheck(results, (x, weights, scores), fast_mode=True)


@pytest.mark.parametrize(
    ("weights", "arguments", "error", "message"),
    [
        ([1, 1], {"fitness": [1, -1]}, ValueError, "fitness must be.*-1.*log_fitness"),
        ([1, 1], {"fitness": [1, math.inf]}, ValueError, "log_fitness"),
        ([1, 1], {"log_fitness": [1, math.nan]}, ValueError, "log_fitness must not be NaN"),
        ([1, 0], {"fitness": [0, 1]}, ValueError, "none survives"),
        ([1, 1], {"log_fitness": [-math.inf] * 2}, ValueError, "none survives"),
        ([2, -1], {"fitness": [1, 1]}, ValueError, "herd"),
        ([1, 1], {"fitness": [[1, 1], [1, 1]]}, ValueError, "one real number per atom"),
        ([1, 1], {}, TypeError, "exactly one"),
    ],
)
def test_bad_input_is_explained(weights, arguments, error, message):
    with pytest.raises(error, match=message):
        Embedding(UNIT, [0, 1], weights).select(**arguments)
