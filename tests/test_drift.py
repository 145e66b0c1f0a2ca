import copy
import math

import pytest
import torch

from tests import oracle
from tests.cases import KERNELS
from tests.test_features import reloaded
from torchkme.kernels import Delta
from torchkme.stream import DriftDetector


@pytest.mark.parametrize("name", ["gaussian", "energy", "sum", "product"])
def test_statistics_are_each_windows_mmd_in_any_chunking(name, device):
    kernel, twin = KERNELS[name][0](1.0), lambda a, b: KERNELS[name][1](a, b, 1.0)
    reference, x = torch.randn(75, 2), torch.randn(50, 2)
    x[20:] += 3
    detector = DriftDetector(reference, kernel, window=7, mean_time=50)
    parts = copy.deepcopy(detector)
    reports, whole = [parts.update(chunk.to(device)) for chunk in x.split([0, 1, 3, 30, 1, 15])], detector.update(x)
    expected = [oracle.mmd2(twin, reference, x[stop - 7 : stop], True).item() for stop in range(7, 51)]
    expected = torch.tensor([math.nan] * 6 + expected, dtype=torch.float64)
    for statistics in (whole.statistics, torch.cat([report.statistics for report in reports]).cpu()):
        torch.testing.assert_close(statistics, expected, rtol=1e-5, atol=1e-6, equal_nan=True)
    assert [alarm for report in reports for alarm in report.alarms] == whole.alarms
    assert whole.alarms[-1] - whole.alarms[-2] == 7 and reports[-1].start == 35


@pytest.mark.parametrize("dimension", [1, 30])
def test_false_alarms_come_at_the_stated_rate(dimension):
    detector = DriftDetector(torch.randn(2000, dimension), window=10, mean_time=200)
    assert 150 < 100_000 / len(detector.update(torch.randn(100_000, dimension)).alarms) < 250


def test_a_shift_is_found_within_a_window():
    detector = DriftDetector(torch.randn(1000, 3), window=20, mean_time=1000)
    assert not detector.update(torch.randn(40, 3)).drifted
    assert 40 <= detector.update(torch.randn(20, 3) + 1).alarms[0] < 60


@pytest.mark.parametrize("kernel", [None, Delta()])
def test_a_constant_stream_raises_no_alarm_until_it_changes(kernel):
    detector = DriftDetector(torch.ones(100, dtype=torch.long), kernel, window=10, mean_time=20)
    assert not detector.update([1] * 100).drifted and detector.update([2] * 3).drifted


def test_state_is_saved_kept_on_errors_and_reset():
    detector, x = DriftDetector(torch.randn(100), window=10, mean_time=50), torch.randn(60) + 1
    first = detector.update(x[:25])
    restored = reloaded(detector, DriftDetector(torch.randn(50), window=5, mean_time=10))
    with pytest.raises(ValueError, match="NaN"):
        detector.update([0.0, math.nan])
    ours, theirs = detector.update(x[25:]), restored.update(x[25:])
    assert torch.equal(ours.statistics, theirs.statistics) and ours.alarms == theirs.alarms != []
    detector.reset()
    torch.testing.assert_close(detector.update(x[:25]).statistics, first.statistics, equal_nan=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"window": 1}, "window"), ({"window": 60}, "10 windows"), ({"mean_time": 60}, "mean_time")],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        DriftDetector(torch.randn(500), **options)
