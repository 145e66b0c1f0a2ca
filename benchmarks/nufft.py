"""The Gaussian MMD and its gradient by FINUFFT, as an expert in few dimensions would write it."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def mmd_step(x: Tensor, y: Tensor, bandwidth: float, upsampling: float) -> Callable[[], tuple[Tensor, Tensor]]:
    """One transform of the signed weights gives the value, and one back for each two columns the gradient.

    The box, the plans and the kernel's spectrum are made once, as they could be for a whole run. In float32 the
    tolerance and the reach are the loosest that meet our contract for gradients.
    """
    import finufft

    (n, d), is_double = x.shape, x.dtype is torch.float64
    real, tolerance, reach = (np.float64, 1e-10, 7.2) if is_double else (np.float32, 2e-5, 5.2)
    complex_type, points = np.result_type(real, np.complex64), torch.cat([x, y]).numpy()
    periods = np.ptp(points, axis=0) + reach * bandwidth
    modes = [2 * math.ceil(reach * period / (2 * math.pi * bandwidth)) + 1 for period in periods]
    axes = [
        (np.arange(count) - count // 2) * (2 * math.pi / period) for count, period in zip(modes, periods, strict=True)
    ]
    frequencies = np.stack(np.meshgrid(*axes, indexing="ij"))
    spectrum = np.exp(-(frequencies**2).sum(0) * bandwidth**2 / 2) * (math.tau**0.5 * bandwidth / periods).prod()
    slopes = np.concatenate([2j / n * frequencies * spectrum, np.zeros_like(spectrum)[None]])
    slopes = (slopes[0:d:2] + 1j * slopes[1::2]).astype(complex_type)  # two real fields in one complex one
    options = {
        "eps": tolerance,
        "dtype": complex_type.name,
        "upsampfac": upsampling,
        "nthreads": torch.get_num_threads(),
    }
    forward = finufft.Plan(1, modes, isign=-1, **options)
    backward = finufft.Plan(2, modes, n_trans=len(slopes), isign=1, **options)
    weights = np.concatenate([np.full(n, 1 / n), np.full(len(y), -1 / len(y))]).astype(complex_type)
    scales, angles = (2 * math.pi / periods).astype(real)[:, None], np.empty((d, len(points)), real)

    def call() -> tuple[Tensor, Tensor]:
        np.multiply(x.numpy().T, scales, out=angles[:, :n])
        np.multiply(y.numpy().T, scales, out=angles[:, n:])
        forward.setpts(*angles)
        transform = forward.execute(weights)
        backward.setpts(*angles[:, :n])
        packed = backward.execute(slopes * transform).reshape(len(slopes), n)
        gradient = np.stack([part for pair in packed for part in (pair.real, pair.imag)][:d], 1)
        return torch.tensor((np.abs(transform) ** 2 * spectrum).sum(), dtype=x.dtype), torch.from_numpy(gradient)

    return call


def mmd_steps(x: Tensor, y: Tensor, bandwidth: float) -> dict[str, Callable[[], tuple[Tensor, Tensor]]]:
    """Its smaller FFT, with wider kernels, reaches only nine digits."""
    upsamplings = (2.0,) if x.dtype is torch.float64 else (2.0, 1.25)
    return {"FINUFFT" + f" {u}" * (u != 2): mmd_step(x, y, bandwidth, u) for u in upsamplings}
