"""``python -m benchmarks.instructions``: instructions per pair in the main loops on sm_90. It needs no GPU."""

from collections import Counter
from collections.abc import Callable

import torch
import triton

from benchmarks.offline import Kernel, kernels_of
from torchkme._backends import get_backend
from torchkme._backends.triton.exact import UNROLL
from torchkme.kernels import Gaussian

CAPABILITY = 90


def gaussian_sum(d: int, gradient: bool, n: int = 256) -> Callable[[], object]:
    return lambda: Gaussian(1.0)(torch.ones(n, d, requires_grad=gradient), torch.ones(256, d)).sum()


def fourier_sums(d: int) -> Callable[[], object]:
    points = torch.ones(256, d)
    return lambda: get_backend("triton", points.device).fourier_sums(points, points[0], points)


# name: (call, d, the fewest arithmetic instructions for a pair)
# By differences: d subtractions, d multiply-adds, the bandwidth, exp2 and the sum; d more for a gradient.
# On tensor cores: two to expand the distance, one to watch it, exp2 and the sum; three more to split the weight.
# Fourier: d for the phase on the ordinary cores, three to reduce it, cos, sin and two sums.
LOOPS = {
    "Value, d=3": (gaussian_sum(3, False), 3, 9),
    "Value and gradient, d=3": (gaussian_sum(3, True), 3, 12),
    "Value, d=64": (gaussian_sum(64, False), 64, 5),
    "Value and gradient, d=16": (gaussian_sum(16, True), 16, 8),
    "Value and gradient, d=64": (gaussian_sum(64, True), 64, 8),
    "Value and gradient, d=128": (gaussian_sum(128, True), 128, 8),
    "Value and gradient, d=768": (gaussian_sum(768, True), 768, 8),
    "Value and gradient, d=128, by differences": (gaussian_sum(128, True, n=16), 128, 3 * 128 + 3),
    "Fourier sums, d=3": (fourier_sums(3), 3, 10),
    "Fourier sums, d=64": (fourier_sums(64), 64, 7),
}


def per_pair(kernel: Kernel, d: int) -> Counter[str]:
    """What one thread issues for a tile, over its pairs in that tile."""
    shape = kernel.shape
    if shape.step:
        columns, counts = UNROLL * shape.step, kernel.opcodes(kernel.hot_loops[0])
    else:
        around = [loop for loop in kernel.loops if kernel.hot_loops[0].start in loop]
        tiles = around[-2] if shape.features else around[-1]
        columns, counts = shape.columns, kernel.shortest_round(tiles)
        for loop in kernel.hot_loops * bool(shape.features):
            for _ in range(d // shape.features - (loop.start in tiles)):
                counts += kernel.opcodes(loop)
    pairs = shape.rows * columns / (32 * shape.warps)
    return Counter({opcode: count / pairs for opcode, count in counts.items()})


def main() -> None:
    print(f"Triton {triton.__version__}, sm_{CAPABILITY}\n")
    print("| Loop | Issued | Minimum | Special-function | Tensor-core time | Registers | Shared KB |")
    print("|---" * 7 + "|")
    for name, (call, d, minimum) in LOOPS.items():
        (kernel,) = [kernel for kernel in kernels_of(call, CAPABILITY) if kernel.role in ("exact", "tensor")]
        counts = per_pair(kernel, d)
        # A processor issues 128 instructions in the time of 2048 half-precision multiply-adds.
        products = (kernel.role == "tensor") * (6 if "gradient" in name else 3)
        cells = [name, f"{counts.total():.1f}", minimum, f"{counts['MUFU']:.2f}", f"{products * d / 16:g}"]
        print("|", " | ".join(map(str, [*cells, kernel.registers, kernel.shared_bytes // 1024])), "|", flush=True)


if __name__ == "__main__":
    main()
