"""``python -m benchmarks.sweep``: times the neighbours of each launch shape, and prints the best table."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

import torchkme as kme
from benchmarks import dense
from benchmarks.suites.losses import two_samples
from torchkme._backends import get_backend
from torchkme._backends.triton.packing import ROW_MULTIPLE
from torchkme._backends.triton.shapes import Shape
from torchkme.kernels import Gaussian, Laplace

# regime: the loss, kernel, n, d and dtype of a problem that takes it
PROBLEMS = {
    "narrow 4": (kme.mmd2, Gaussian, 65536, 3, torch.float32),
    "narrow 12": (kme.mmd2, Laplace, 32768, 8, torch.float32),
    "narrow": (kme.mmd2, Laplace, 8192, 8, torch.float64),
    "block": (kme.mmd2, Gaussian, 1024, 128, torch.float32),
    "resident 32": (kme.mmd2, Gaussian, 32768, 16, torch.float32),
    "resident 64": (kme.mmd2, Gaussian, 32768, 64, torch.float32),
    "resident 128": (kme.mmd2, Gaussian, 32768, 128, torch.float32),
    "resident 256": (kme.hsic, Gaussian, 32768, 128, torch.float32),
    "streamed": (kme.mmd2, Gaussian, 16384, 768, torch.float32),
    "double": (kme.mmd2, Gaussian, 8192, 128, torch.float64),
}


def neighbours(regime: str, shape: Shape) -> Iterator[Shape]:
    """The shape, then those one change away."""
    rows, columns, warps, stages, features = shape[:5]
    changes: list[dict[str, int]] = [{}, {"rows": rows // 2}, {"rows": 2 * rows}]
    changes += [{"rows": rows // 2, "warps": warps // 2}, {"rows": 2 * rows, "warps": 2 * warps}]
    changes += [{"columns": columns // 2}, {"columns": 2 * columns}]
    changes += [{"features": features // 2}, {"features": 2 * features}] * bool(features)
    on_tensor_cores = stages > 1
    changes += [
        {"stages": stages - 1},
        {"stages": stages + 1},
        {"registers": 128},
        {"registers": 168},
    ] * on_tensor_cores
    changes += [{"group": shape.group // 2}, {"group": 2 * shape.group}] * bool(shape.group)
    for change in changes:
        other = shape._replace(**change)
        # A repair's block must divide every tensor-core tile, and that must divide the padding.
        sides = (other.rows, other.columns)
        if on_tensor_cores and not (min(sides) >= 32 and max(sides) <= ROW_MULTIPLE and other.features != 8):
            continue
        if regime != "block" or max(sides) <= 32:
            yield other


def step(regime: str, device: torch.device) -> Callable[[], tuple[torch.Tensor, torch.Tensor]]:
    loss, kernel, n, d, dtype = PROBLEMS[regime]
    kernels = [kernel(d**0.5).to(device)] * (2 if loss is kme.hsic else 1)
    return dense.step(loss, *two_samples(n, d, device, dtype), *kernels)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("The sweep needs a CUDA GPU, and torch sees none.")
    device = torch.device("cuda", torch.cuda.current_device())
    backend = get_backend("triton", device)
    native, best = backend.hardware, {}
    for regime, shape in native.table.items():
        call, milliseconds = step(regime, device), {}
        backend.hardware = native
        expected = call()[1]
        for other in neighbours(regime, shape):
            backend.hardware = replace(native, table=native.table | {regime: other})
            try:
                error = (call()[1] - expected).norm() / expected.norm()
            except OutOfResources:
                continue
            if not error < 1e-4:
                raise SystemExit(f"{regime}: {other} changes the gradient by {error:.1e}.")
            milliseconds[other] = do_bench(call, return_mode="median")
            print(f"{regime}: {other} {milliseconds[other]:.3f} ms", flush=True)
        best[regime] = min(milliseconds, key=milliseconds.__getitem__)
    print(f"\nFor {torch.cuda.get_device_name(device)}, in torchkme/_backends/triton/shapes.py:")
    print(*[f'    "{regime}": {shape},' for regime, shape in best.items()], sep="\n")


if __name__ == "__main__":
    main()
