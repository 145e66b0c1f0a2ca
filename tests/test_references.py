"""MMDLoss against a fixed reference: encoders that see it once, and the choice of landmarks."""

import copy

import pandas as pd
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from torch.testing import assert_close

import torchkme as kme
from tests import oracle
from tests.test_training import reloaded
from torchkme.kernels import Deep, Delta, Energy, Formula, Gaussian, Laplace, Linear, TensorProduct
from torchkme.nn import MMDLoss


def encoder(inputs=4):
    layers = torch.nn.Linear(inputs, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout(), torch.nn.Tanh()
    return torch.nn.Sequential(*layers)


DEEP = {
    "alone": lambda: Deep(encoder()),
    "nested": lambda: Deep(encoder(), Deep(encoder(3), Laplace("median_per_feature", learnable=True))),
    "guarded": lambda: Deep(encoder()) * Gaussian() + 0.1 * Gaussian(),
    "two encoders": lambda: 0.5 * Deep(encoder(), Linear()) + Deep(encoder()),
    "joint": lambda: TensorProduct(Deep(encoder(3)), None, 3),
    "conditionally positive": lambda: Deep(encoder(), Energy()),
}


def rows_seen(loss):
    """The list to which each call of an encoder, or of a later copy of it, adds its number of rows."""
    seen = []
    for part in loss.modules():
        if isinstance(part, Deep):
            part.encoder.register_forward_hook(lambda module, rows, features: seen.append(len(features)))
    return seen


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("name", DEEP)
def test_a_deep_reference_is_encoded_once_and_in_batches(name, unbiased, device):
    loss = MMDLoss(DEEP[name](), unbiased=unbiased).to(device)
    x, reference = torch.randn(30, 4, device=device).requires_grad_(), torch.randn(600, 4, device=device) + 0.5
    kernel = copy.deepcopy(loss.kernel).eval().resolve(reference)
    encoders, seen = sum(isinstance(part, Deep) for part in loss.modules()), rows_seen(loss)
    loss.fit(reference)
    assert max(seen) <= 256
    assert 600 <= sum(seen) / encoders <= 602
    assert not loss.kernel.is_resolved or name == "conditionally positive"
    seen.clear()
    value, expected = loss(x), kme.mmd2(x, reference, kernel, unbiased=unbiased)
    assert seen == [30] * encoders
    assert_close(*[(result, *torch.autograd.grad(result, x)) for result in (value, expected)])
    assert reloaded(loss, MMDLoss(DEEP[name](), unbiased=unbiased).to(device))(x) == value
    assert_close(loss.double()(x.double()).float(), value)


@pytest.mark.parametrize("name", ["alone", "guarded"])
def test_a_deep_reference_under_transforms(name):
    x, loss = torch.randn(2, 30, 4), MMDLoss(DEEP[name]()).fit(torch.randn(300, 4), landmarks=20)
    expected = torch.stack([loss(batch) for batch in x])
    assert_close(torch.vmap(loss)(x), expected)
    assert_close(torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")(x[0]), expected[0])
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(loss(x[0]), expected[0], rtol=0.1, atol=0)


@pytest.mark.parametrize("name", ["alone", "guarded"])
def test_deep_landmarks_report_their_error(name):
    x, reference, kernel = torch.randn(50, 4) + 0.3, torch.randn(600, 4), DEEP[name]()
    exact = MMDLoss(kernel).fit(reference)(x).sqrt()
    chosen, given = [MMDLoss(kernel).fit(reference, landmarks) for landmarks in (20, reference[:20])]
    assert chosen.fitted.error < given.fitted.error / 2
    for loss in (chosen, given):
        assert len(loss.fitted.atoms) <= 20
        assert abs(loss(x).sqrt() - exact) <= loss.fitted.error


def test_a_deep_reference_reads_frames_by_name_and_tokens_as_integers():
    x, reference = [pd.DataFrame(torch.randn(n, 4).numpy(), columns=list("abcd")) for n in (30, 90)]
    loss = MMDLoss(Deep(encoder())).fit(reference, reference[:9])
    assert loss(x[list("dabc")]) == loss(x.to_numpy())
    assert loss(x) == MMDLoss(loss.kernel).fit(reference, reference[list("dabc")][:9])(x)
    with pytest.raises(ValueError, match="same number of columns"):
        loss(torch.randn(5, 3))
    tokens, kernel = torch.randint(50, (300, 5)), Deep(torch.nn.EmbeddingBag(50, 6))
    compressed = MMDLoss(kernel).fit(tokens, 40)
    assert abs(compressed(tokens[:20]).sqrt() - kme.mmd(tokens[:20], tokens, kernel.resolve(tokens))) < 0.01


def test_a_subclass_with_values_of_its_own_keeps_them():
    class Doubled(Deep):
        def blocks(self, *samples):
            return super().blocks(*[2 * sample for sample in samples])

    (x, reference), kernel = torch.randn(2, 40, 4), Doubled(torch.nn.Tanh(), Gaussian(1.0))
    assert_close(MMDLoss(kernel).fit(reference)(x), kme.mmd2(x, reference, kernel))


def test_an_encoder_that_overflows_leaves_the_earlier_fit():
    x, loss = torch.rand(20, 2), MMDLoss(Deep(torch.log))
    before = loss.fit(x)(x / 2)
    with pytest.raises(ValueError, match=r"encoder\(reference\) holds"):
        loss.fit(-x)
    assert loss(x / 2) == before


def test_given_landmarks_get_the_weights_of_the_projection():
    x, reference, points = torch.randn(30, 3), torch.randn(500, 3), 2 * torch.randn(12, 3)
    loss = MMDLoss(Gaussian(1.0)).fit(reference, points.double().numpy())
    weights = torch.linalg.solve(oracle.gaussian(points, points), oracle.gaussian(points, reference).mean(1))
    between, within = oracle.gaussian(x, points) @ weights, weights @ oracle.gaussian(points, points) @ weights
    assert torch.equal(loss.fitted.atoms, points)
    assert_close(loss(x), (oracle.gaussian(x, x).mean() - 2 * between.mean() + within).float())
    assert_close(MMDLoss(Gaussian(1.0)).fit(reference, points.repeat(2, 1))(x), loss(x))
    for landmarks, message in [(points[:, :2], "landmarks must have"), (points / 0, "landmarks holds"), (0.5, "whole")]:
        with pytest.raises(ValueError, match=message):
            loss.fit(reference, landmarks)


@pytest.mark.parametrize("scales", [(0.25,), (1.0,), (1 / 8, 1 / 4, 1 / 2, 1)])
def test_chosen_landmarks_beat_k_means_centres(scales):
    images = torch.tensor(load_digits().data).float()[torch.randperm(1797)]
    x, reference, kernel = images[:200].requires_grad_(), images[200:].detach(), Gaussian(scales=scales)
    centres = KMeans(80, random_state=0).fit(reference).cluster_centers_
    fits = [MMDLoss(kernel).fit(reference, landmarks) for landmarks in (None, 80, centres)]
    exact, ours, theirs = [torch.autograd.grad(loss(x), x)[0] for loss in fits]
    assert fits[1].fitted.error < fits[2].fitted.error
    assert (ours - exact).norm() < 0.9 * (theirs - exact).norm()


def test_the_choice_leaves_no_gradient_behind():
    reference, loss = torch.randn(400, 8, requires_grad=True), MMDLoss(Gaussian(learnable=True))
    loss.fit(reference, 20)
    assert reference.grad is loss.kernel.log_stretch.grad is None


def test_landmarks_keep_labels_whole():
    labels = torch.randint(3, (600, 1))
    reference = torch.cat([torch.randn(600, 2), labels], 1)
    atoms = MMDLoss(TensorProduct(Gaussian(), Delta(), 2)).fit(reference, 15).fitted.atoms
    assert set(atoms[:, 2].tolist()) == {0, 1, 2}
    for sample in (labels, labels + 2**60, [f"class {label}" for label in labels[:, 0].tolist()]):
        assert MMDLoss(Delta()).fit(sample, 5).fitted.error < 1e-5


def test_a_formula_keeps_its_landmarks_among_the_rows():
    reference = torch.rand(200, 2)
    with kme.use_backend("torch"):
        atoms = MMDLoss(Formula(lambda x, y: (x.sqrt() * y.sqrt()).sum(-1))).fit(reference, 5).fitted.atoms
    assert oracle.delta(atoms, reference).any(1).all()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_the_choice_is_repeatable_in_any_mode_and_draws_no_random_number(mode):
    reference = torch.randn(400, 8)
    state, expected = torch.get_rng_state(), MMDLoss().fit(reference, 20).fitted
    with mode():
        assert_close(MMDLoss().fit(reference.clone(), 20).fitted.atoms, expected.atoms, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("offset", [1e2, 1e4])
@pytest.mark.parametrize("kernel", [Linear(), Deep(torch.nn.Identity(), 0.5 * Linear()), Linear() + Gaussian(2.0)])
def test_the_error_bounds_a_linear_kernel_far_from_the_origin(kernel, offset):
    x, reference = torch.randn(30, 5) + offset + 0.5, torch.randn(600, 5) + offset
    loss = MMDLoss(kernel).fit(reference, landmarks=10)
    value = loss(x)
    assert value.dtype == torch.float32
    assert (value.sqrt() - kme.mmd(x.double(), reference.double(), kernel)).abs() <= loss.fitted.error + 1e-3
    assert loss.fitted.error < 0.5
    assert_close(torch.compile(loss, fullgraph=True, backend="eager")(x), value)


def test_an_encoder_is_never_given_a_single_row():
    x, reference = torch.randn(30, 4), torch.randn(257, 4)
    kernel = Deep(lambda rows: rows[..., None].tanh().squeeze(), Gaussian(1.0))  # as after pooling
    assert_close(MMDLoss(kernel).fit(reference)(x), kme.mmd2(x, reference, kernel))
