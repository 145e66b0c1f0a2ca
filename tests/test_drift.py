import copy
import math

import pytest
import torch

from benchmarks.studies.problems import series
from tests import oracle
from tests.cases import KERNELS
from tests.test_features import reloaded
from torchkme.kernels import Delta, Gaussian
from torchkme.stream import DriftDetector
from torchkme.stream._windows import looked_up_pair_sums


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
    [
        ({"window": 1}, "window"),
        ({"window": 60}, "10 windows"),
        ({"mean_time": 60}, "mean_time"),
        ({"block": 0}, "block"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        DriftDetector(torch.randn(500), **options)


@pytest.mark.parametrize("window", [7, 300])  # the longer one is too large for dense tiles
def test_default_statistic_is_the_largest_standardised_mmd(window, device):
    units = torch.tensor([1.0, 50.0])
    reference, x = torch.randn(10 * window, 2) * units, (torch.randn(window + 9, 2) + 0.5) * units
    detector = DriftDetector(reference.to(device), window=window, mean_time=2 * window)
    statistics = torch.cat([detector.update(chunk.to(device)).statistics for chunk in x.split([1, window, 8])]).cpu()
    state = {name: tensor.cpu() for name, tensor in detector.state_dict().items()}
    bandwidths = [unit * s for unit, scales in zip(state["units"], state["scales"], strict=True) for s in scales if s]
    values = []
    for bandwidth, baseline in zip(bandwidths, state["baseline"], strict=True):
        old, new = reference / bandwidth, x[-window:] / bandwidth
        inside = (oracle.gaussian(new, new).sum() - window) / (window * (window - 1))
        values.append(inside - 2 * oracle.gaussian(new, old).mean() + baseline)
    assert statistics[-1].item() == pytest.approx((torch.stack(values) / state["spreads"]).max().item(), rel=1e-3)
    assert values[0].item() == pytest.approx(
        oracle.mmd2(oracle.gaussian, reference / bandwidths[0], x[-window:] / bandwidths[0], True).item(), abs=1e-5
    )


def test_looked_up_sums_are_those_of_each_window(device):
    table = torch.rand(20, 20, 3, device=device)
    table = (table + table.transpose(0, 1)) * (1 - torch.eye(20, device=device))[..., None]
    rows = torch.randperm(20, device=device).view(2, 10)
    expected = [[table[w][:, w].sum((0, 1)) for w in pair.unfold(0, 5, 1)[1:]] for pair in rows]
    expected = torch.stack([torch.stack(block) for block in expected]).permute(2, 0, 1)
    torch.testing.assert_close(looked_up_pair_sums(table, rows[:, :5], rows[:, 5:]).float(), expected)


def test_a_shift_in_small_units_is_found_and_named():
    units = torch.tensor([1e-3, 1.0, 1e3])
    reference, x = torch.randn(500, 3) * units, (torch.randn(20, 3) + torch.tensor([3, 0, 0])) * units
    assert not DriftDetector(reference, Gaussian(), window=20, mean_time=1000).update(x).drifted
    report = DriftDetector(reference, window=20, mean_time=1000).update(x)
    assert report.alarms == [19] and report.block == 1 and 1e-4 < report.bandwidths[0][0] < 1e-2


def test_false_alarms_on_a_series_come_at_the_stated_rate():
    def rate(block):
        detector = DriftDetector(series(3000, 0.9), window=30, mean_time=400, block=block)
        assert (detector.block == 1) == (block == 1)
        return len(detector.update(series(12_000, 0.9)).alarms) / 30

    assert 1 / 1.5 < sum(rate(None) for _ in range(6)) / 6 < 1.5 and rate(1) > 5


def test_a_sorted_reference_is_shuffled_and_a_random_walk_refused():
    assert DriftDetector(torch.randn(300).sort().values, window=10, mean_time=50).block == 1
    with pytest.raises(ValueError, match=r"reference stay correlated.*too long"):
        DriftDetector(torch.randn(1000).cumsum(0))


def test_state_moves_between_adaptive_and_plain_detectors():
    x, build = torch.randn(30, 2), lambda kernel: DriftDetector(torch.randn(60, 2), kernel, window=5, mean_time=10)
    plain = build(Gaussian())
    assert torch.equal(reloaded(plain, build(None)).update(x).statistics[4:], plain.update(x).statistics[4:])
