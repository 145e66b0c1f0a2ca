"""A stream changes shape but keeps its mean and covariance. Detect the change, then confirm it with a test."""

import argparse
import math

import matplotlib.pyplot as plt
import torch

import torchkme as kme

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="calibrate to a shorter time between false alarms")
parser.add_argument("--output", default="drift.png", help="the picture to write")
options = parser.parse_args()
torch.manual_seed(0)

CHANGE = 3000


def cloud(n: int) -> torch.Tensor:
    return torch.randn(n, 2)


def ring(n: int) -> torch.Tensor:
    """Mean 0 and unit covariance, like the cloud."""
    angle = math.tau * torch.rand(n)
    return math.sqrt(2 * 0.95) * torch.stack([angle.cos(), angle.sin()], 1) + math.sqrt(0.05) * cloud(n)


reference, stream = cloud(10_000), torch.cat([cloud(CHANGE), ring(1000)])
detector = kme.stream.DriftDetector(reference, window=100, mean_time=2000 if options.quick else 50_000)
reports = [detector.update(batch) for batch in stream.split(250)]
alarms = [row for report in reports for row in report.alarms]
print(f"The change is at row {CHANGE}; alarms at {alarms}")

# The rows that raised an alarm were picked for looking odd, so the test takes later ones.
result = kme.two_sample_test(reference[:1000], stream[-100:])
print(result)

figure, (points, trace, null) = plt.subplots(1, 3, figsize=(12, 3.4), width_ratios=(1, 2, 1.2), layout="constrained")
points.scatter(*reference[:600].T, s=4, color="0.6", label="reference")
points.scatter(*stream[-400:].T, s=4, color="C3", label="after the change")
points.set(title="Same mean and covariance", aspect="equal", xlim=(-3.5, 3.5), ylim=(-3, 4.3))
points.legend(loc="upper left", markerscale=2)

trace.axvline(CHANGE, color="0.6", linewidth=0.8, label="change")
kme.plot.drift_trace(reports, trace).set_title("DriftDetector")
kme.plot.null_distribution(result, null).set_title("two_sample_test")
figure.savefig(options.output, dpi=100)
