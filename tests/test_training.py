"""Losses that keep state or learn: bandwidths, deep kernels, references and conditional independence."""

import copy
import io

import pytest
import torch
from sklearn.datasets import load_digits
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchkme as kme
from benchmarks.studies import regularisers
from tests import losses, oracle
from torchkme.kernels import Deep, Delta, Energy, Gaussian
from torchkme.nn import ConditionalIndependenceLoss, KSDLoss, MMDLoss


def reloaded(module, fresh):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


def maximise(objective, parameters, steps, rate):
    optimiser = torch.optim.Adam(parameters, rate, maximize=True)
    for _ in range(steps):
        optimiser.zero_grad()
        objective().backward()
        optimiser.step()


def test_running_median_follows_train_and_eval(device):
    loss, (x, y) = MMDLoss(Gaussian("running_median")).to(device), torch.randn(2, 30, 2, device=device)
    median = oracle.median(x, y)
    assert_close(loss.eval()(x, y), kme.mmd2(x, y))
    assert loss.kernel.bandwidth == "running_median"
    first, second = loss.train()(x.requires_grad_(), y), loss(2 * x, 2 * y)
    (first + second).backward()
    assert_close(second, kme.mmd2(2 * x, 2 * y, Gaussian(1.1 * median)))
    loss(x * torch.inf, y)
    for still in (loss.eval(), reloaded(loss, MMDLoss(Gaussian("running_median"))).eval()):
        assert_close(still(5 * x, y), kme.mmd2(5 * x, y, Gaussian(1.1 * median)))
        assert still.kernel.resolve(y).bandwidth.item() == pytest.approx(1.1 * median)


def test_running_median_under_checkpointing():
    loss, (x, y) = MMDLoss(Gaussian("running_median")), torch.randn(2, 30, 2)
    loss(3 * x.requires_grad_(), y)
    twin = copy.deepcopy(loss)
    assert_close(*[torch.autograd.grad(v, x) for v in (checkpoint(loss, x, y, use_reentrant=False), twin(x, y))])
    assert loss.kernel.bandwidth == twin.kernel.bandwidth
    with pytest.raises(RuntimeError, match="has moved"):
        (checkpoint(loss, x, y, use_reentrant=False) + loss(2 * x, y)).backward()


def test_running_median_needs_eval_under_torch_func():
    loss, (x, y) = MMDLoss(Gaussian("running_median")), torch.randn(2, 3, 9, 2)
    for call in (lambda: torch.func.grad(loss)(x[0], y[0]), lambda: torch.vmap(loss)(x, y)):
        with pytest.raises(RuntimeError, match=r"in-?place"):
            call()
    assert_close(torch.func.grad(loss.eval())(x[0], y[0]), torch.func.grad(kme.mmd2)(x[0], y[0]))


def test_running_median_compiles():
    loss, twin = [MMDLoss(Gaussian("running_median", learnable=True)) for _ in range(2)]
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (9, 20):
        x, y = n * torch.randn(2, n, 3)
        compiled(x, y).backward()
        twin(x, y).backward()
    assert_close(loss.state_dict(), twin.state_dict())
    assert_close(loss.kernel.log_stretch.grad, twin.kernel.log_stretch.grad)


def test_deep_kernel_is_its_kernel_on_features(device):
    encoder = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Tanh()).to(device)
    kernel, (x, y) = Deep(encoder), torch.randn(2, 30, 4, device=device)
    value, expected = kme.mmd2(x, y[:20], kernel), kme.mmd2(encoder(x), encoder(y[:20]))
    assert_close(value, expected)
    assert_close(*[torch.autograd.grad(result, list(kernel.parameters())) for result in (value, expected)])
    features = encoder(x), encoder(y)
    assert_close(kernel.resolve(x, y)(x, y).to_dense(), oracle.gaussian(*features, oracle.median(*features)).float())
    assert not kernel.is_resolved
    assert (kernel * Gaussian() + 0.1 * Gaussian()).is_characteristic


def test_a_learnt_kernel_finds_the_one_column_that_differs():
    def draw(n):
        x, y = torch.randn(2, n, 10)
        return x, y * torch.tensor([0.4] + 9 * [1.0])

    kernel, held_out = Deep(torch.nn.Linear(10, 2), Gaussian(1.0)), draw(1000)
    maximise(lambda: kme.mmd_power(*draw(200), kernel), kernel.parameters(), 150, 0.03)
    assert kme.mmd_power(*held_out, kernel) > 2 * kme.mmd_power(*held_out)
    assert kernel.encoder.weight.norm(dim=0).argmax() == 0


def test_ksd_fits_an_unnormalised_model():
    class Energy(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x)[:, 0] - x.square().sum(1) / 2

    loss, x = KSDLoss(log_density=Energy(2, 1, bias=False)), torch.randn(500, 2) + torch.tensor([2.0, -1.0])
    maximise(lambda: -loss(x), loss.parameters(), 100, 0.1)
    assert_close(loss.log_density.weight[0], torch.tensor([2.0, -1.0]), rtol=0, atol=0.15)


def test_ksd_loss_takes_a_score_or_a_log_density():
    x = torch.randn(30)
    assert_close(KSDLoss(log_density=torch.distributions.Normal(0, 1).log_prob)(x), KSDLoss(torch.neg)(x))
    for arguments in [{}, {"score": torch.neg, "log_density": torch.neg}, {"score": Gaussian()}]:
        with pytest.raises(ValueError, match="exactly one"):
            KSDLoss(**arguments)
    with pytest.raises(ValueError, match="one value for each"):
        KSDLoss(log_density=torch.mean)(x)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("kernel", [Gaussian(), Energy(), Gaussian(1.0) + kme.kernels.Linear()])
def test_a_whole_reference_is_exact(kernel, unbiased):
    x, reference = torch.randn(30, 2), torch.randn(200, 2) + 0.5
    loss = MMDLoss(kernel, unbiased=unbiased).fit(reference)
    assert_close(loss(x), kme.mmd2(x, reference, kernel.resolve(reference), unbiased=unbiased))
    assert loss.fitted.error == 0
    assert_close(loss(x, x + 1), kme.mmd2(x, x + 1, kernel, unbiased=unbiased))


@pytest.mark.parametrize("d", [2, 20])
def test_landmarks_report_their_error(d, device):
    x, reference, kernel = (
        torch.randn(50, d, device=device) + 0.3,
        torch.randn(1500, d, device=device),
        Gaussian(d**0.5),
    )
    loss = MMDLoss(kernel).fit(reference, landmarks=60)
    atoms, weights, error = loss.fitted.atoms, loss.fitted.weights[:, 0].double(), loss.fitted.error.item()
    assert len(atoms) <= 60
    of_mass_one = kme.Embedding(kernel, atoms.double(), weights / weights.sum())
    expected = (of_mass_one - kme.Embedding(kernel, reference.double())).squared_norm()
    difference = kme.Embedding(kernel, atoms.double(), weights / len(atoms)) - kme.Embedding(kernel, reference.double())
    assert error == pytest.approx(difference.norm().item(), rel=1e-3)
    assert error <= expected.sqrt() < kme.mmd(reference[:60], reference, kernel) / 2
    assert abs(loss(x).sqrt() - kme.mmd(x, reference, kernel)) <= error
    unbiased = reloaded(loss, MMDLoss(kernel, unbiased=True).to(device))
    assert abs(unbiased(x) - kme.mmd2(x, reference, kernel, unbiased=True)) <= 2 * error * loss(x).sqrt() + error**2


@pytest.mark.parametrize("kernel", [Gaussian(2.0), kme.kernels.Linear()])
def test_spare_landmarks_do_not_cost_accuracy(kernel):
    x, reference = torch.randn(50, 2), torch.randn(2000, 2)
    loss = MMDLoss(kernel).fit(reference, landmarks=256)
    assert loss.fitted.weights.abs().mean() < 2
    assert loss.fitted.error**2 < torch.finfo(torch.float32).eps  # too small to show in the loss
    assert abs(loss(x).sqrt() - kme.mmd(x.double(), reference, kernel)) < loss.fitted.error + 1e-6


def test_a_reference_is_a_snapshot_and_survives_a_failed_fit():
    x, reference, loss = torch.randn(30, 2), torch.randn(200, 2), MMDLoss(Gaussian(learnable=True))
    with pytest.raises(ValueError, match="fit"):
        loss(x)
    before = loss.fit(reference)(x)
    reference[0] = torch.nan
    loss.kernel.log_stretch.data += 1
    with pytest.raises(ValueError, match="NaN"):
        loss.fit(reference)
    assert loss(x) == before == reloaded(loss, MMDLoss(Gaussian(learnable=True)))(x)
    with pytest.raises(ValueError, match="positive definite"):
        MMDLoss(Energy()).fit(x, landmarks=5)


def confounded(n, leak=0.0, device=None):
    z, noise_x, noise_y = torch.randn(3, n, 1, device=device)
    return z.square() + 0.3 * noise_x + leak * noise_y, z.square() + z + 0.5 * noise_y, z


def test_conditional_independence_ignores_a_common_cause(device):
    loss = ConditionalIndependenceLoss().fit(*confounded(1000, device=device)[1:])
    independent, leaking = confounded(2000, device=device), confounded(2000, 0.5, device)
    floor = 0.2 / 1000  # the regression's own error: the residuals' variance over the fitted rows
    assert loss(*independent).abs() < 2 * floor
    assert kme.hsic(*independent[:2]) > loss(*leaking) > 8 * floor
    assert reloaded(loss, ConditionalIndependenceLoss().to(device))(*leaking) == loss(*leaking)


def test_conditional_independence_of_labels():
    z = torch.randint(3, (3000,))
    y, noise = torch.rand(3000) < (z + 1) / 4, torch.randn(3000)
    loss = ConditionalIndependenceLoss(None, Delta(), Delta()).fit(y[:1000], z[:1000])
    assert loss(z + noise, y, z).abs() < loss(z + noise + 2 * y, y, z) / 10


def test_conditional_independence_matches_the_exact_embedding():
    (_, fit_y, fit_z), batch = confounded(200), confounded(100, 0.5)
    loss = ConditionalIndependenceLoss(Gaussian(1.0), Gaussian(1.0), Gaussian(1.0), ridge=1e-3)
    with pytest.raises(RuntimeError, match="fit"):
        loss(*batch)
    expected = losses.circe(*batch, fit_y, fit_z, 1e-3, oracle.gaussian, oracle.gaussian)
    assert_close(loss.fit(fit_y, fit_z)(*batch), expected.float(), rtol=5e-3, atol=0)


@pytest.mark.parametrize(
    ("penalty", "weight"),
    [
        (kme.nn.HSICLoss(kernel_y=Delta()), 100),
        (kme.nn.HSICLoss(Gaussian("running_median"), Delta()), 100),
        (kme.nn.CKALoss(kernel_y=Delta()), 10),
        (regularisers.between_groups(), 10),
    ],
)
def test_a_heavy_penalty_removes_a_nuisance_and_keeps_the_classifier(penalty, weight):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    train, test = [(images[rows].float() / 16, labels[rows]) for rows in (order[:1200], order[1200:])]
    accuracy, probe = regularisers.outcome(penalty, weight, train, test, steps=600)
    assert accuracy > 0.85
    assert probe < 0.8  # without the penalty, it is above 0.9


def test_the_default_loss_sees_detail_that_the_median_alone_misses():
    centres = 3 * torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]]).repeat(50, 1)
    sharp, blurred = [centres + spread * torch.randn(200, 2) for spread in (0.05, 0.5)]
    assert MMDLoss(unbiased=True)(blurred, sharp) > 0.015 > 10 * kme.mmd2(blurred, sharp)


def test_a_saved_reference_keeps_its_scales():
    x, reference = torch.randn(30, 2), torch.randn(200, 2)
    for loss in (MMDLoss().fit(reference), MMDLoss(Gaussian()).fit(reference)):
        assert reloaded(reloaded(loss, MMDLoss()), MMDLoss())(x) == loss(x)
