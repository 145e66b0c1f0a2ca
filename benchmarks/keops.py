"""KeOps and GeomLoss, as their own documentation uses them."""

from collections.abc import Callable

from torch import Tensor


def mmd_losses(bandwidth: float) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    import pykeops
    from geomloss import SamplesLoss
    from pykeops.torch import LazyTensor

    pykeops.set_verbose(False)
    geomloss = SamplesLoss("gaussian", blur=bandwidth, backend="online")

    def mean(x: Tensor, y: Tensor) -> Tensor:
        return (-LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))).exp().sum(1).sum() / (len(x) * len(y))

    def keops(x: Tensor, y: Tensor) -> Tensor:
        x, y = x / (2**0.5 * bandwidth), y / (2**0.5 * bandwidth)
        return mean(x, x) + mean(y, y) - 2 * mean(x, y)

    return {"KeOps": keops, "GeomLoss": lambda x, y: 2 * geomloss(x, y)}
