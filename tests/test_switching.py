"""The lines of docs/switching.md, as they stand there, against the libraries that they replace."""

import pytest
import torch

from tests import oracle
from tests.test_docs import BLOCK, ROOT


@pytest.fixture
def page():
    names = {}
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


def test_domain_adaptation(page):
    mean = torch.pdist(torch.cat([page["x"], page["y"]])).square().mean()

    def kernel(a, b):
        return sum((-oracle.squared_distances(a, b) / (mean * 2**i)).exp() for i in range(-2, 3))

    assert page["dan"].item() == pytest.approx(oracle.mmd2(kernel, page["x"], page["y"]).item(), rel=1e-9)
