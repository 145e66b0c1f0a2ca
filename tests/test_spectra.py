"""Mercer's decomposition, kernel PCA, and PCA of distributions."""

import math

import numpy as np
import pytest
import torch
from sklearn.decomposition import KernelPCA
from torch.testing import assert_close

import torchkme as kme
from tests import oracle
from torchkme import Embedding, GaussianEmbedding
from torchkme.embedding import _collections, _spectra
from torchkme.kernels import Delta, Energy, Gaussian, Laplace, Linear
from torchkme.solvers import _krylov

UNIT = Gaussian(1.0)
GOLDEN = ((math.sqrt(5) - 1) / 2) ** (2 * torch.arange(10.0).double() + 1)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def centred(K):
    return K - K.mean(0) - K.mean(1, keepdim=True) + K.mean()


def hermite_function(j, x):
    a, c = 0.25, math.sqrt(5) / 4
    polynomial = torch.from_numpy(np.polynomial.hermite.hermval(math.sqrt(2 * c) * x.numpy(), [0] * j + [1]))
    return (c / a) ** 0.25 / math.sqrt(2**j * math.factorial(j)) * (-(c - a) * x**2).exp() * polynomial


def test_mercer_under_quadrature_is_the_closed_form():
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    values, functions = kme.mercer(UNIT, nodes, 40, weights)
    z = torch.linspace(-2, 2, 21, dtype=torch.float64)
    at = functions(z)
    assert_close(values[:10], GOLDEN, atol=1e-14, rtol=0)
    assert_close(at[:8].abs(), torch.stack([hermite_function(j, z) for j in range(8)]).abs(), atol=1e-10, rtol=0)
    assert_close(at.T * values @ at, oracle.gaussian(z[:, None], z[:, None]), atol=1e-11, rtol=0)
    basis = values[:8].sqrt() * functions[:8]
    assert_close(basis.inner(basis), torch.eye(8).double())
    f = Embedding(UNIT, z[::5], randn(5))
    coordinates = Embedding(UNIT, nodes, weights / weights.sum()).expect(f(nodes)[:, None] * functions(nodes).T)
    assert_close((coordinates[:18].square() / values[:18]).sum(), f.squared_norm(), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("n", "error"), [(2000, 0.02), (50_000, 0.004)])
def test_mercer_of_a_sample_approaches_it(n, error):
    x = torch.randn(n)
    values, functions = kme.mercer(UNIT, x, 10)
    assert values.dtype == torch.float32 and (values - GOLDEN).abs().max() < error
    z = torch.linspace(-1, 1, 9).double()
    assert_close(functions[1](z).abs(), hermite_function(1, z).abs(), atol=10 * error, rtol=0)


CASES = {
    "smooth": (UNIT, oracle.gaussian, 1),
    "rough": (Laplace(1.0), oracle.laplace, 3),
    "narrow": (Gaussian(0.4), lambda x, y: oracle.gaussian(x, y, 0.4), 6),
    "wide": (Gaussian(100.0), lambda x, y: oracle.gaussian(x, y, 100.0), 20),
    "energy": (Energy(), oracle.energy, 3),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float64, 1e-9)])
@pytest.mark.parametrize("name", CASES)
def test_matrix_free_spectra_match_eigh(name, dtype, tolerance, device):
    kernel, gram, d = CASES[name]
    x = torch.randn(400, d, device=device).to(dtype)
    K, pca = gram(x, x) / 400, kme.kernel_pca(kernel, x, 6)
    results = [(centred(K), pca.eigenvalues, pca.scores / pca.eigenvalues.sqrt())]
    if kernel.is_positive_definite:
        values, functions = kme.mercer(kernel, x, 6)
        results.append((K, values, functions(x).T))
    for matrix, values, vectors in results:
        values, vectors = values.double(), vectors.double() / 20
        assert_close(values, torch.linalg.eigvalsh(matrix).flip(0)[:6], rtol=tolerance, atol=0)
        assert_close(vectors.T @ vectors, torch.eye(6, device=device).double(), atol=10 * tolerance, rtol=0)
        assert (matrix @ vectors - vectors * values).norm(dim=0).max() < tolerance * values[0]
    assert (pca.transform(x) - pca.scores).norm() < 2 * tolerance * pca.scores.norm()


def test_a_good_start_needs_few_sweeps(monkeypatch):
    sweeps, multiply = [], _spectra._Problem.multiply
    monkeypatch.setattr(_spectra._Problem, "multiply", lambda *args: sweeps.append(args[1].dtype) or multiply(*args))
    kme.kernel_pca(None, torch.randn(3000, 1), 10)
    assert not sweeps
    kme.kernel_pca(None, torch.randn(3000, 8) / torch.arange(1, 9).sqrt(), 10)
    assert 0 < len(sweeps) <= 5 and set(sweeps) == {torch.float32}


def test_kernel_pca_agrees_with_scikit_learn():
    x, z = randn(300, 4), randn(7, 4)
    ours, theirs = kme.kernel_pca(Gaussian(2.0), x.numpy(), 5), KernelPCA(5, kernel="rbf", gamma=1 / 8).fit(x)
    assert_close(300 * ours.eigenvalues, torch.from_numpy(theirs.eigenvalues_))
    assert_close(ours.transform(z), torch.from_numpy(theirs.transform(z)))


@pytest.mark.parametrize("n", [50, 400])
def test_ranks_beyond_the_kernel_give_zeros(n):
    x = torch.randn(n, 2) + 1e3
    pca = kme.kernel_pca(Linear(), x, 4)
    assert_close(pca.eigenvalues[:2], torch.linalg.eigvalsh(x.double().T.cov(correction=0)).flip(0).float())
    assert_close(pca.transform(x), pca.scores, atol=1e-4, rtol=0)
    assert not pca.eigenvalues[2:].any() and not pca.transform(x)[:, 2:].any()
    assert not kme.kernel_pca(None, torch.ones(n), 2).scores.any()
    labels = torch.tensor([0] * (n - 3) + [1, 2, 2])
    assert_close(kme.mercer(Delta(), labels, 4).eigenvalues, torch.tensor([n - 3, 2, 1, 0]) / n)


def test_weights_count_as_repeated_rows():
    x, counts = randn(300, 3), torch.randint(3, (300,))
    weighted, repeated = kme.mercer(UNIT, x, 4, counts), kme.mercer(UNIT, x.repeat_interleave(counts, 0), 4)
    assert_close(weighted.eigenvalues, repeated.eigenvalues)
    assert_close(weighted.eigenfunctions(x).abs(), repeated.eigenfunctions(x).abs())


def test_principal_coordinates_hold_the_whole_mmd():
    x, y = randn(12, 3), randn(9, 3) + 1
    coordinates = kme.kernel_pca(UNIT, torch.cat([x, y]), 21).components.inner(Embedding(UNIT, x) - Embedding(UNIT, y))
    assert_close(coordinates.square().sum(), oracle.mmd2(oracle.gaussian, x, y), atol=1e-13, rtol=0)


def test_derivatives_to_second_order():
    def spectra(x, weights, bandwidth):
        values, functions = kme.mercer(Gaussian(bandwidth), x, 2, weights)
        pca = kme.kernel_pca(Gaussian(bandwidth), x, 2)
        return values, functions(x[:2]), pca.eigenvalues, pca.transform(x[:2] + 1)

    inputs = [t.requires_grad_() for t in (randn(7, 2), torch.rand(7).double() + 0.5, torch.tensor(1.2).double())]
    assert torch.autograd.gradcheck(spectra, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(spectra, inputs, fast_mode=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-8)])
def test_matrix_free_gradients_match_eigh(dtype, tolerance):
    x, target = (torch.randn(300, 4) * torch.tensor([2, 1.5, 1, 0.5])).to(dtype), randn(300, 3)

    def dense(x):
        values, vectors = torch.linalg.eigh(centred(oracle.gaussian(x, x, 2.0)))
        return (vectors[:, -3:] * values[-3:].sqrt()).flip(1)

    ours, expected = [
        torch.func.grad(lambda x, scores=scores: (scores(x).square() * target).sum())(x)
        for scores in (lambda x: kme.kernel_pca(Gaussian(2.0), x, 3).scores, dense)
    ]
    assert (ours - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("pairs", [0, 1000, 2**22])
def test_mmd_matrix_and_pca_of_samples(pairs, monkeypatch, device):
    monkeypatch.setattr(_collections, "_PAIRS_PER_CALL", pairs)
    samples = [(randn(5 + i, 2) + i).to(device) for i in range(5)]
    bandwidth = oracle.median(*samples)
    squares = [[oracle.mmd2(lambda a, b: oracle.gaussian(a, b, bandwidth), x, y) for x in samples] for y in samples]
    expected = torch.tensor(squares, device=device).sqrt()
    assert_close(kme.mmd_matrix(samples), expected)
    values, scores = kme.distribution_pca(samples, 5)
    assert_close(oracle.distances(scores, scores), expected)
    assert_close(values, scores.var(0, correction=0))


def test_mmd_matrix_of_batches_and_gaussians():
    batch = Embedding(UNIT, randn(9, 1), torch.rand(4, 9).double())
    for members in (batch, list(batch), [batch[0], GaussianEmbedding(UNIT, randn(1)), batch[1]]):
        expected = torch.tensor([[(left - right).squared_norm() for left in members] for right in members])
        assert_close(kme.mmd_matrix(members).square(), expected)


def test_half_precision_and_autocast_change_nothing():
    def results(x):
        pca = kme.kernel_pca(None, x, 2)
        return pca.transform(x), kme.mercer(None, x, 2).eigenvalues, kme.mmd_matrix(x.chunk(3))

    x = torch.randn(300, 5).half()
    with torch.autocast("cpu"):
        actual = results(x)
    assert_close(actual, results(x.float()))


def test_derivatives_of_collections():
    def summaries(sets):
        return kme.mmd_matrix(sets, UNIT), *kme.distribution_pca(sets, 2, UNIT)

    assert torch.autograd.gradcheck(summaries, randn(4, 3, 2).requires_grad_(), fast_mode=True)


def test_non_convergence_raises(monkeypatch):
    monkeypatch.setattr(_krylov, "_MOST_PRODUCTS", 1)
    with pytest.raises(kme.solvers.ConvergenceError, match="residual of"):
        kme.mercer(Laplace(1.0), randn(400, 5), 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kme.mercer(UNIT, randn(5), 6), "rank.*at most 5.*6"),
        (lambda: kme.mercer(Energy(), randn(5), 2), "positive definite"),
        (lambda: kme.mercer(UNIT, randn(2), 1, [2, -1]), "not negative"),
        (lambda: kme.kernel_pca(UNIT, [0, math.nan], 1), "x holds 1 NaN"),
        (lambda: kme.mercer(UNIT, randn(10**5), 10**5), "GiB.*lower rank"),
        (lambda: kme.mmd_matrix([Embedding(None, randn(5)), Embedding(None, randn(5))]), "resolve"),
        (lambda: kme.mmd_matrix([randn(5, 2), randn(5, 3)], UNIT), r"distributions\[1\]"),
        (lambda: kme.mmd_matrix([]), "distributions must be"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
