"""KernelRidge, its landmark solver, KernelMachine and GaussianProcess."""

import pytest
import torch
from sklearn import gaussian_process, kernel_approximation, kernel_ridge, linear_model
from torch.nn import functional
from torch.testing import assert_close

from tests import oracle
from torchkme.features import _landmark_regression
from torchkme.kernels import Gaussian
from torchkme.nn import ConditionalMeanEmbedding, GaussianProcess, KernelMachine, KernelRidge
from torchkme.solvers import Cholesky, ConjugateGradient, ConvergenceError, Nystrom

each_centring = pytest.mark.parametrize("center", [True, False])


def data(n=200, d=2, dtype=torch.float64, device="cpu"):
    x = torch.randn(n, d, dtype=dtype, device=device)
    return x, (2 * x[:, 0]).sin() + 0.3 * torch.randn_like(x[:, 0]), torch.randn(30, d, dtype=dtype, device=device)


def centred_ridge(gram, cross, y, shift):
    identity = torch.eye(len(y), dtype=gram.dtype, device=gram.device)
    H = identity - 1 / len(y)
    return y.mean(0) + (cross - gram.mean(0)) @ H @ torch.linalg.solve(H @ gram @ H + shift * identity, H @ y)


@pytest.mark.parametrize("solver", [Cholesky, ConjugateGradient])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-4), (torch.float64, 1e-9)])
def test_ridge_agrees_with_scikit_learn(solver, dtype, tolerance):
    x, y, x_new = data(dtype=dtype)
    y = torch.stack([y, x[:, 1]], 1)
    theirs = kernel_ridge.KernelRidge(alpha=200 * 1e-3, kernel="rbf", gamma=1 / 8).fit(x.double(), y.double())
    ours = KernelRidge(Gaussian(2.0), ridge=1e-3, center=False, solver=solver()).fit(x, y)(x_new)
    assert ours.dtype == dtype
    assert_close(ours.double(), torch.from_numpy(theirs.predict(x_new.double())), atol=tolerance, rtol=0)


def test_the_centred_form_has_an_intercept(device):
    x, y, x_new = data(dtype=torch.float32, device=device)
    expected = centred_ridge(oracle.gaussian(x, x), oracle.gaussian(x_new, x), y.double(), 0.2).float()
    model = KernelRidge(Gaussian(1.0), ridge=1e-3)
    assert_close(model.fit(x, y + 300)(x_new) - 300, expected, atol=2e-4, rtol=0)
    assert_close(model.function()(x_new) + model.fitted.intercept, model(x_new))


def test_the_ridges_follow_the_size_of_the_kernel():
    x, y, x_new = data()
    assert_close(KernelRidge(1e8 * Gaussian()).fit(x, y)(x_new), KernelRidge(Gaussian()).fit(x, y)(x_new))


@pytest.mark.parametrize(("noise", "error"), [(0, 2e-3), (0.3, 0.04)])
def test_defaults_fit_float32_data_beyond_the_subsample(noise, error, device):
    x, x_new = torch.randn(4000, device=device), torch.linspace(-2, 2, 50, device=device)
    model = KernelRidge().fit(x, (2 * x).sin() + noise * torch.randn_like(x))
    assert (model(x_new) - (2 * x_new).sin()).square().mean().sqrt() < error


@pytest.mark.parametrize("solver", [None, Nystrom(3)])
@pytest.mark.parametrize("n", [1, 2, 20])
def test_degenerate_data(n, solver):
    assert_close(KernelRidge(solver=solver).fit(torch.randn(n), torch.full((n,), 3.0))([0.5]), torch.tensor([3.0]))
    y = torch.randn(n)
    assert_close(KernelRidge(solver=solver).fit(torch.ones(n), y)([1.0])[0], y.mean(), atol=1e-3, rtol=0)


@each_centring
def test_landmarks_agree_with_scikit_learn(center):
    x, y, x_new = data(500, 3)
    features = kernel_approximation.Nystroem(gamma=0.5, n_components=40, random_state=0).fit(x)
    theirs = linear_model.Ridge(500 * 1e-4, fit_intercept=center).fit(features.transform(x), y + 3)
    model = KernelRidge(Gaussian(1.0), ridge=1e-4, center=center, solver=Nystrom(features.components_))
    assert_close(model.fit(x, y + 3)(x_new), torch.from_numpy(theirs.predict(features.transform(x_new))))


def test_landmarks_on_every_row_are_exact_even_if_repeated(device):
    x, y, x_new = data(device=device)
    exact = KernelRidge(Gaussian(1.0), ridge=1e-3).fit(x, y)(x_new)
    for landmarks in (1000, x.repeat(2, 1)):
        model = KernelRidge(Gaussian(1.0), ridge=1e-3, solver=Nystrom(landmarks))
        assert_close(model.fit(x, y)(x_new), exact, atol=1e-4, rtol=0)


@each_centring
def test_iterating_on_landmarks_reaches_the_direct_solution(center, monkeypatch, device):
    x, y, _ = data(20_000, 3, torch.float32, device)
    y, model = torch.stack([y + 3, 0 * y], 1), KernelRidge(ridge=1e-6, center=center, solver=Nystrom(60))
    direct = model.fit(x, y)(x)
    monkeypatch.setattr(_landmark_regression, "pays_to_iterate", lambda *sizes: True)
    assert (model.fit(x, y)(x) - direct).norm() < 2e-4 * direct.norm()
    assert 0 < model.solver.report.iterations < 30  # over two rounds of refinement
    assert torch.equal(model(x), model.float()(x))
    with pytest.raises(ConvergenceError, match="residual"):
        KernelRidge(ridge=1e-6, solver=Nystrom(10, tolerance=1e-30)).fit(x[:2000], y[:2000])


@each_centring
def test_a_stream_does_not_depend_on_its_chunks(center, device):
    x, y, x_new = data(300, device=device)
    model = KernelRidge(Gaussian(1.0), ridge=1e-4, center=center, solver=Nystrom(x[:30].cpu()))
    expected, sizes = model.fit(x, y + 100)(x_new), [0, 1, 250, 0, 49]
    streamed = model.fit_stream(zip(x.requires_grad_().split(sizes), (y + 100).split(sizes), strict=True))(x_new)
    assert_close(streamed, expected)
    assert not streamed.requires_grad
    for chunks, message in [([], "at least one row"), ([(x, y), (x, y / 0)], "y holds"), ([(x, y), (x, x)], "shape")]:
        with pytest.raises(ValueError, match=message):
            model.fit_stream(chunks)
    assert torch.equal(model(x_new), streamed)


@pytest.mark.parametrize(
    "settings", [{"kernel": None}, {"ridge": "loo"}, {"solver": Nystrom(5)}, {"solver": None}], ids=str
)
def test_a_stream_refuses_what_would_depend_on_its_chunks(settings):
    settings = {"kernel": Gaussian(1.0), "ridge": 0.1, "solver": Nystrom([0.0, 1.0]), **settings}
    with pytest.raises(ValueError, match="needs a"):
        KernelRidge(**settings).fit_stream([(torch.randn(5), torch.randn(5))])


@each_centring
def test_logistic_machine_agrees_with_scikit_learn(center):
    x, y, _ = data(150)
    eigenvalues, eigenvectors = torch.linalg.eigh(oracle.gaussian(x, x))
    features = eigenvectors * eigenvalues.clamp_min(0).sqrt()
    theirs = linear_model.LogisticRegression(C=1 / 0.15, fit_intercept=center, solver="newton-cholesky", tol=1e-12)
    theirs.fit(features, y > 0.3)
    for labels in (y > 0.3, (y - 0.3).sign().long()[:, None]):
        model = KernelMachine("logistic", Gaussian(1.0), ridge=1e-3, center=center).fit(x, labels)
        assert_close(model(x), torch.from_numpy(theirs.decision_function(features)))
        assert model.function().norm().item() == pytest.approx(torch.from_numpy(theirs.coef_).norm().item())
        assert model.solver.report.iterations <= 10


def test_a_squared_loss_gives_ridge_regression(device):
    x, y, x_new = data(dtype=torch.float32, device=device)
    machine = KernelMachine(lambda f, y: (f - y) ** 2 / 2, Gaussian(), ridge=1e-3, solver=ConjugateGradient())
    assert_close(machine.fit(x, y)(x_new), KernelRidge(Gaussian(), ridge=1e-3).fit(x, y)(x_new), atol=5e-4, rtol=0)


@pytest.mark.parametrize("ridge", [1e-2, 1e-6])
@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1, 1e4), (1000, 0)])
def test_huber_is_optimal_at_any_scale(ridge, scale, offset):
    x, y, _ = data(100)
    model = KernelMachine("huber", Gaussian(1.0), ridge=ridge).fit(x, y := y * scale + offset)
    coefficients = model.fitted.coefficients
    slopes = (oracle.gaussian(x, x) @ coefficients + model.fitted.intercept - y).clamp(-1, 1)
    assert (slopes + 100 * ridge * coefficients).norm() < 1e-6 * slopes.norm()
    assert slopes.sum().abs() < 1e-6 * slopes.norm()


def test_huber_ignores_outliers():
    x, y, x_new = data(300, 1, torch.float32)
    y[::20] = 1000
    x_new = x_new.clamp(-1.5, 1.5)
    assert (KernelMachine("huber").fit(x, y)(x_new) - (2 * x_new[:, 0]).sin()).abs().mean() < 0.2


@pytest.mark.parametrize(
    ("loss", "ridge", "message"),
    [
        ("hinge", 1e-3, "loss must be 'logistic'"),
        ("logistic", 1e-3, "logistic loss needs y"),
        ("huber", 0, "ridge must be positive"),
        (functional.mse_loss, 1e-3, "reduction='none'"),
        (lambda f, y: (f - y).cos(), 1e-3, "convex"),
        (lambda f, y: (f - y).abs(), 1e-3, "smooth"),
    ],
)
def test_bad_losses(loss, ridge, message):
    with pytest.raises((ValueError, ConvergenceError), match=message):
        KernelMachine(loss, ridge=ridge).fit(*data(10)[:2])


@pytest.mark.parametrize("solver", [Cholesky, ConjugateGradient])
def test_gaussian_process_agrees_with_scikit_learn(solver):
    x, y, x_new = data()
    kernel = 4 * gaussian_process.kernels.RBF(0.7)
    theirs = gaussian_process.GaussianProcessRegressor(kernel, alpha=0.09, optimizer=None).fit(x, y)
    mean, covariance = map(torch.from_numpy, theirs.predict(x_new, return_cov=True))
    ours = GaussianProcess(4 * Gaussian(0.7), noise=0.09, center=False, solver=solver()).fit(x, y)(x_new)
    assert_close((ours.mean, ours.variance, ours.covariance), (mean, covariance.diagonal(), covariance))


def test_tiny_variances_keep_their_digits_in_float32(device):
    x = torch.linspace(0, 1, 200, device=device)[:, None]
    posterior, gram = GaussianProcess(Gaussian(1.0), noise=1e-8).fit(x, x.sin())(x), oracle.gaussian(x, x)
    exact = 1 - (gram * torch.linalg.solve(gram + 1e-8 * torch.eye(200, device=device).double(), gram)).sum(0)
    assert_close(posterior.variance, exact.float(), rtol=1e-3, atol=0)
    assert_close(posterior.mean, x.sin(), atol=3e-4, rtol=0)
    assert (posterior.sample(5) - posterior.mean).abs().max() < 1e-3


def test_the_variance_is_never_negative():
    x = torch.linspace(0, 5, 12)
    variance = GaussianProcess(Gaussian(1.0), noise=0).fit(x, x)(x).variance
    assert (variance >= 0).all() and variance.max() < 1e-9


def test_draws_have_the_stated_moments(device):
    grid, process = torch.linspace(-3, 3, 200, device=device), GaussianProcess(Gaussian(1.0), noise=0.01)
    prior = process.prior(grid)
    assert_close(prior.covariance, oracle.gaussian(grid[:, None], grid[:, None]).float())
    for values in (prior, process.fit(grid[::60], grid[::60])(grid)):
        draws = values.sample(8000)
        assert_close((draws.mean(0), draws.T.cov()), (values.mean, values.covariance), atol=0.07, rtol=0)
    before = torch.get_rng_state()
    assert torch.equal(*[prior.sample(2, torch.Generator().manual_seed(1)) for _ in range(2)])
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(ValueError, match="GiB"):
        process.prior(torch.zeros(10**5, device=device)).sample(1)


def test_process_values_outlive_changes_to_their_queries():
    process, queries = GaussianProcess(noise=0.1).fit(torch.randn(20), torch.randn(20)), torch.zeros(3, 1)
    expected, values = process(queries).mean, process(queries)
    queries += 1
    assert_close(values.mean, expected)


@pytest.mark.parametrize("loss", ["logistic", "huber"])
def test_named_losses_refuse_several_outputs(loss):
    with pytest.raises(ValueError, match="one y per row"):
        KernelMachine(loss).fit(torch.randn(9, 2), torch.ones(9, 2))


def blobs(n, dtype=torch.float64):
    x = torch.randn(n, 2, dtype=dtype)
    logits = 3 * torch.stack([x[:, 0], x[:, 1].abs() - 0.5, -x[:, 0]], 1)
    return x, torch.distributions.Categorical(logits=logits).sample(), logits


@each_centring
@pytest.mark.parametrize("solver", [Cholesky, ConjugateGradient])
def test_several_classes_agree_with_scikit_learn(center, solver):
    (x, labels, _), weights = blobs(90), torch.rand(90, dtype=torch.float64)
    eigenvalues, eigenvectors = torch.linalg.eigh(oracle.gaussian(x, x))
    features = eigenvectors * eigenvalues.clamp_min(0).sqrt()
    theirs = linear_model.LogisticRegression(C=1 / 0.09, fit_intercept=center, solver="newton-cg", tol=1e-12)
    theirs.fit(features, labels, weights / weights.mean())
    model = KernelMachine("logistic", Gaussian(1.0), ridge=1e-3, center=center, solver=solver())
    assert_close(model.fit(x, 2 * labels + 3, weights)(x).softmax(1), torch.from_numpy(theirs.predict_proba(features)))
    assert model.fitted.classes.tolist() == [3, 5, 7] and model.solver.report.iterations <= 12
    restored = KernelMachine("logistic", Gaussian(1.0))
    restored.load_state_dict(model.state_dict())
    assert_close((restored(x), restored.fitted.classes), (model(x), model.fitted.classes))


def test_gradients_pass_through_several_classes():
    def logits(x, bandwidth, ridge):
        return KernelMachine("logistic", Gaussian(bandwidth), ridge=ridge)(x[:2] + 1, context=(x, torch.arange(9) % 3))

    inputs = [part.double().requires_grad_() for part in (torch.randn(9, 2), *torch.tensor([0.7, 0.05]))]
    assert torch.autograd.gradcheck(logits, inputs, fast_mode=True)


@pytest.mark.parametrize("copies", [1, 2])
def test_the_machine_tunes_itself_on_raw_columns(copies, device):
    (x, labels, _), (x_new, _, logits) = ([part.to(device) for part in blobs(n, torch.float32)] for n in (250, 1000))
    x, x_new = (
        torch.cat([part, torch.randn_like(part)], 1) * part.new_tensor([1e-3, 1, 1e4, 5]) for part in (x, x_new)
    )
    x, labels, chances = x.repeat(copies, 1), labels.repeat(copies), logits.softmax(1)
    assert (KernelMachine("logistic").fit(x, labels)(x_new).softmax(1) - chances).abs().mean() < 0.06
    assert (KernelMachine("logistic").fit(x, labels == 1)(x_new).sigmoid() - chances[:, 1]).abs().mean() < 0.08


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_huber_tunes_itself_at_any_scale(scale):
    x, y, x_new = data(200)
    predictions = KernelMachine("huber").fit(x, scale * (y + 100))(x_new.clamp(-2, 2)) / scale - 100
    assert (predictions - (2 * x_new[:, 0].clamp(-2, 2)).sin()).square().mean().sqrt() < 0.13


THROUGH_A_SOLVE = {
    "ridge": lambda kernel, x_new, **context: KernelRidge(kernel, ridge=1e-6)(x_new, **context),
    "iterative": lambda kernel, x_new, **context: KernelRidge(kernel, ridge=1e-6, solver=ConjugateGradient())(
        x_new, **context
    ),
    "landmarks": lambda kernel, x_new, **context: KernelRidge(kernel, ridge=1e-6, solver=Nystrom(25))(x_new, **context),
    "weights": lambda kernel, x_new, **context: ConditionalMeanEmbedding(kernel, ridge=1e-6)(x_new, **context)([0.0]),
    "machine": lambda kernel, x_new, **context: KernelMachine("huber", kernel, ridge=1e-6)(x_new, **context),
    "process": lambda kernel, x_new, **context: GaussianProcess(kernel, noise=2e-4)(x_new, **context).mean,
}


@pytest.mark.parametrize("predict", THROUGH_A_SOLVE.values(), ids=THROUGH_A_SOLVE)
def test_float32_gradients_keep_their_digits_at_a_tiny_ridge(predict, device):
    def gradients(dtype):
        x, y, x_new, bandwidth = inputs = [part.detach().to(dtype).requires_grad_() for part in given]
        result = predict(Gaussian(bandwidth), x_new, context=(x, y))
        assert result.dtype == dtype
        return torch.autograd.grad(result.square().mean(), inputs)

    given = [*data(dtype=torch.float32, device=device), torch.tensor(1.5)]
    for narrow, wide in zip(gradients(torch.float32), gradients(torch.float64), strict=True):
        assert (narrow - wide).norm() < 1e-4 * wide.norm()


@pytest.mark.parametrize("n", [1, 3])
def test_huber_does_not_cycle_between_equal_losses(n):
    x = torch.arange(float(n))
    assert_close(KernelMachine("huber", Gaussian(1.0), ridge=1e-6).fit(x, x + 2)(x), x + 2, atol=1e-3, rtol=0)
