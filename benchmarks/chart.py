"""``python -m benchmarks.chart``: redraws the README's chart from the table in benchmarks/results.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
CASES = [
    "MMD n=128 d=16",
    "MMD n=4096 d=64",
    "MMD n=4096 d=512",
    "MMD n=1000000 d=2",
    "Distance covariance of 100000 scalars",
    "HSIC n=4096 d=64 and 8",
    "KSD from a score n=4096 d=16",
    "Formula MMD n=1900 d=12",
    "Ridge fit n=10000 d=8",
    "kernel_pca n=10000 d=8, rank 10",
    "two_sample_test n=2048 d=64, 500 permutations",
    "StreamingMMD 10^7 rows d=64",
]


def main() -> None:
    lines = Path(__file__).with_name("results.md").read_text().splitlines()
    rows = {cells[1]: cells for cells in ([cell.strip() for cell in line.split("|")] for line in lines if "|" in line)}
    ratios = [float(rows[case][4].split("x")[0]) for case in CASES]
    peers = [re.sub(r" [\d.]+ m?s$", "", rows[case][3]) for case in CASES]

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    ax = figure.subplots()
    bars = ax.barh(CASES, [ratio - 1 for ratio in ratios], left=1, height=0.7)
    ax.bar_label(bars, [f"{ratio:g}x {peer}" for ratio, peer in zip(ratios, peers, strict=True)], padding=4)
    ax.set(xscale="log", xlim=(1, 3 * max(ratios)), xlabel="times as fast as the fastest peer, on 2 CPU cores")
    ax.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
