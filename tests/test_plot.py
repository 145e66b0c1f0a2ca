"""Each picture shows the numbers that it was given."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import torchkme as kme
from tests import oracle
from torchkme.kernels import Gaussian


@pytest.fixture
def ax():
    return Figure().subplots()


def embeddings(d):
    x, y = torch.randn(40, d, requires_grad=True), torch.randn(30, d) + 2
    return [kme.Embedding(Gaussian(1.0), sample) for sample in (x, y)]


def test_witness_curve(ax):
    first, second = embeddings(1)
    assert kme.plot.witness(first, second, ax) is ax
    grid, drawn = torch.tensor(ax.lines[1].get_xydata()).split(1, 1)
    x, y = first.atoms.detach(), second.atoms
    gap = oracle.gaussian(grid, x).mean(1) - oracle.gaussian(grid, y).mean(1)
    torch.testing.assert_close(drawn[:, 0], gap / oracle.mmd2(oracle.gaussian, x, y).sqrt(), atol=1e-5, rtol=0)


def test_witness_map_is_highest_on_the_first_sample(ax):
    first, second = (kme.Embedding(Gaussian(1.0), [point]) for point in ([0.0, 9.0], [4.0, 0.0]))
    highest = kme.plot.witness(first, second, ax).collections[0].get_paths()[-1]
    assert highest.contains_point((0, 9))
    with pytest.raises(ValueError, match="1 or 2 dimensions"):
        kme.plot.witness(*embeddings(3), ax)


def test_null_distribution(ax):
    result = kme.two_sample_test(torch.randn(30), torch.randn(30), permutations=99)
    assert kme.plot.null_distribution(result, ax) is ax
    assert sum(bar.get_height() for bar in ax.patches) == 99
    assert ax.lines[0].get_xdata()[0] == result.statistic


def test_koopman_spectrum(ax):
    angles = torch.arange(200.0)
    model = kme.nn.Koopman(Gaussian(1.0), ridge=1e-6).fit(torch.stack([angles.cos(), angles.sin()], 1))
    points = kme.plot.koopman_spectrum(model, ax, count=3).collections[0].get_offsets()
    np.testing.assert_allclose(sorted(np.arctan2(points[:, 1], points[:, 0])), [-1, 0, 1], atol=1e-3)


def test_drift_trace(ax):
    detector = kme.stream.DriftDetector(torch.randn(200), window=10, mean_time=100)
    reports = [detector.update(torch.randn(25) + shift) for shift in (0, 3)]
    trace, threshold, alarms = kme.plot.drift_trace(reports, ax).lines
    assert (trace.get_xdata() == np.arange(50)).all()
    assert threshold.get_ydata()[0] == detector.threshold
    assert alarms.get_xdata().tolist() == reports[0].alarms + reports[1].alarms != []
