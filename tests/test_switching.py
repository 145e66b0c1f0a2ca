"""The lines of docs/switching.md, as they stand there, against the libraries that they replace or dense twins."""

import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import laplacian_kernel
from torch.testing import assert_close

import torchkme as kme
from tests import losses, oracle
from tests.test_docs import BLOCK, ROOT


@pytest.fixture(scope="module")
def page():
    names = {}
    torch.manual_seed(0)
    exec("\n".join(BLOCK.findall((ROOT / "docs/switching.md").read_text())), names)
    return names


@pytest.mark.parametrize("name", ["gaussian", "laplacian", "energy"])
def test_geomloss(page, name):
    theirs = pytest.importorskip("geomloss").SamplesLoss(name, blur=2.0, backend="tensorized")
    # GeomLoss clamps squared distances at 1e-8, which lifts each point's distance from itself to 1e-4.
    assert page[f"geomloss_{name}"].item() == pytest.approx(theirs(page["x"], page["y"]).item(), abs=1e-6)


def test_dcor(page):
    dcor = pytest.importorskip("dcor")
    for name in ("energy_distance", "distance_covariance_sqr", "u_distance_covariance_sqr", "distance_correlation_sqr"):
        assert page[name].item() == pytest.approx(getattr(dcor, name)(page["x"].numpy(), page["y"].numpy()), rel=1e-8)


def test_kid(page):
    theirs = pytest.importorskip("torchmetrics.image.kid").poly_mmd
    assert page["kid"].item() == pytest.approx(theirs(page["x"], page["y"]).item(), rel=1e-9)


def test_cmmd(page):
    expected = oracle.mmd2(lambda a, b: (-oracle.squared_distances(a, b) / 200).exp(), page["x"], page["y"])
    assert page["cmmd"].item() == pytest.approx(1000 * expected.item(), rel=1e-9)


def ladder_of(x, y):
    mean = torch.pdist(torch.cat([x, y])).square().mean()
    return lambda a, b: sum((-oracle.squared_distances(a, b) / (mean * 2**i)).exp() for i in range(-2, 3))


def test_domain_adaptation(page):
    assert_close(page["dan"], oracle.mmd2(ladder_of(page["x"], page["y"]), page["x"], page["y"]))


def test_lmmd(page):
    x, y, labels, probabilities = [page[name] for name in ("x", "y", "labels", "probabilities")]
    classes = sorted(set(labels.tolist()) & set(probabilities.argmax(1).tolist()))
    assert 1 < len(classes) < 10
    P, Q = (labels[:, None] == torch.tensor(classes)).double(), probabilities[:, classes]
    signed, pooled = torch.cat([P / P.sum(0), -Q / Q.sum(0)]), torch.cat([x, y])
    assert_close(page["lmmd"], (signed @ signed.T * ladder_of(x, y)(pooled, pooled)).sum() / len(classes))


def test_sigreg(page):
    def epps_pulley(knots):
        projected = page["x"] @ torch.nn.functional.normalize(page["directions"]).T
        normal, empirical = (-knots.square() / 2).exp(), (1j * projected[..., None] * knots).exp().mean(0)
        return len(projected) * 2 * torch.trapezoid((empirical - normal).abs().square() * normal, knots).mean()

    assert_close(page["sigreg"], epps_pulley(torch.linspace(0, 8, 81, dtype=torch.float64)))
    assert 0.98 < epps_pulley(torch.linspace(0, 3, 17, dtype=torch.float64)) / page["sigreg"] < 1


def test_rdm(page):
    x, y, Z = page["x"], page["y"], torch.as_tensor(page["centres"])
    Kxx, Kxz, Kzz, Kzy = [oracle.gaussian(a, b, 3.0) for a, b in [(x, x), (x, Z), (Z, Z), (Z, y)]]
    weights = torch.linalg.solve(Kzz, Kzy.mean(1))
    assert_close(page["rdm"], Kxx.mean() - 2 * Kxz.mean(0) @ weights + weights @ Kzz @ weights, rtol=1e-5, atol=0)


def test_drifting(page):
    x, y = page["x"], page["y"]
    logits = torch.cat([oracle.distances(x, y), oracle.distances(x, x) + 1e6 * torch.eye(len(x))], 1) / -0.05
    positive, negative = (logits.softmax(0) * logits.softmax(1)).sqrt().split([len(y), len(x)], 1)
    expected = (positive * negative.sum(1, keepdim=True)) @ y - (negative * positive.sum(1, keepdim=True)) @ x
    assert_close(page["drift"], expected, rtol=1e-8, atol=1e-14)


def test_minibatch_cka(page):
    grams = [(a @ a.T, (a + b) @ (a + b).T) for a, b in zip(page["x"].split(50), page["y"].split(50), strict=True)]
    kl, kk, ll = [sum(oracle.hsic(pair[i], pair[j], True) for pair in grams) for i, j in [(0, 1), (0, 0), (1, 1)]]
    assert_close(page["minibatch_cka"], kl / (kk * ll).sqrt())


def test_alibi_detect(page):
    x, y, n = page["x"], page["y"], len(page["x"])
    variance = oracle.squared_distances(x, x).flatten().sort().values[n + (n * n - n) // 2 - 1] / 2
    assert_close(page["alibi"], oracle.mmd2(lambda a, b: oracle.gaussian(a, b, variance.sqrt()), x, y, True))
    assert_close(page["alibi"], kme.mmd2(x, y, kme.kernels.Gaussian(scales=[2**-0.5]).resolve(x), unbiased=True))


def test_ignite(page):
    def gram(batch):
        squared = oracle.squared_distances(batch, batch)
        return (-squared / (2 * squared.quantile(0.5))).exp()

    squares = [oracle.mmd2(lambda a, b: oracle.gaussian(a, b, 2.0), *batch, True) for batch in page["batches"]]
    assert_close(page["ignite_mmd"], (sum(squares) / 4).sqrt())
    values = [oracle.hsic(gram(a), gram(b), True) for a, b in page["batches"]]
    assert min(values) < 0 < max(values)
    assert_close(page["ignite_hsic"], sum(value for value in values if value > 0) / 4, rtol=1e-8, atol=0)


def test_scikit_learn(page):
    x, y = page["x"], page["y"]
    theirs = KernelRidge(alpha=2.0, kernel="rbf", gamma=0.1).fit(x.numpy(), x[:, 0].sin().numpy())
    assert_close(page["ridge"](y).numpy(), theirs.predict(y.numpy()))
    with kme.use_backend("torch"):
        assert_close(page["laplacian"](x, y).to_dense().numpy(), laplacian_kernel(x.numpy(), y.numpy(), gamma=0.1))


def test_other_conventions(page):
    x, y = page["x"], page["y"]
    assert_close(page["without_the_half"](x, y).to_dense(), (-oracle.squared_distances(x, y) / 4).exp())
    H, (K, L) = torch.eye(200).double() - 1 / 200, [losses.gram(z, oracle.median(z)) for z in (x, y)]
    assert_close(page["gretton_hsic"], (K @ H @ L @ H).trace() / 199**2)
    x, y = H @ x, H @ y
    assert_close(page["linear_cka"], (x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm()))
