"""The kernels with a bandwidth. In each formula r is the Euclidean distance and s the bandwidth."""

from collections.abc import Sequence

from torch import Tensor

from torchkme._inputs import check_positive
from torchkme.gram import LOCAL, Factor, LazyGram, Profile, Term
from torchkme.kernels._bandwidth import Bandwidth, RadialKernel

_GAUSSIAN = Profile("exp", rates=(0.5,))
_GAUSSIAN_TEXT = _GAUSSIAN.encode()


class Gaussian(RadialKernel):
    """``exp(-r^2 / (2 s^2))``. For the arguments, see :class:`RadialKernel`."""

    def __init__(
        self, bandwidth: Bandwidth = "median", *, learnable: bool = False, scales: Sequence[float] = (1.0,)
    ) -> None:
        super().__init__(_GAUSSIAN, bandwidth, learnable, scales)


def gaussian_gram(x: Tensor, y: Tensor, precision: Tensor | None, gain: Tensor) -> LazyGram:
    """``gain * exp(-sum_k precision_k (x_k - y_k)^2 / 2)``. All four may have the same leading axes of a batch."""
    return LazyGram((Term((Factor("distance", _GAUSSIAN_TEXT, x, y, precision),), gain),), True, LOCAL)


class Matern(RadialKernel):
    """With ``u = sqrt(2 nu) r / s``: ``exp(-u)`` times 1, ``1 + u`` or ``1 + u + u^2 / 3``, for nu 0.5, 1.5 or 2.5."""

    def __init__(
        self,
        bandwidth: Bandwidth = "median",
        nu: float = 1.5,
        *,
        learnable: bool = False,
        scales: Sequence[float] = (1.0,),
    ) -> None:
        if nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, got {nu}. Gaussian is the limit of large nu.")
        shape = Profile("matern", float(nu), weights=(1 / 3 if nu == 2.5 else 1.0,), rates=(2 * float(nu),))
        super().__init__(shape, bandwidth, learnable, scales)
        self.nu = nu

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if isinstance(self, Laplace) else f", nu={self.nu}")


class Laplace(Matern):
    """``exp(-r / s)``."""

    def __init__(
        self, bandwidth: Bandwidth = "median", *, learnable: bool = False, scales: Sequence[float] = (1.0,)
    ) -> None:
        super().__init__(bandwidth, 0.5, learnable=learnable, scales=scales)


class RationalQuadratic(RadialKernel):
    """``(1 + r^2 / (2 alpha s^2))^-alpha``: a mixture of Gaussians of all widths, with heavy tails."""

    def __init__(
        self,
        bandwidth: Bandwidth = "median",
        alpha: float = 1.0,
        *,
        learnable: bool = False,
        scales: Sequence[float] = (1.0,),
    ) -> None:
        alpha = check_positive(alpha, "alpha")
        super().__init__(Profile("power", -alpha, 1.0, rates=(0.5 / alpha,)), bandwidth, learnable, scales)
        self.alpha = alpha

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if isinstance(self, InverseMultiquadric) else f", alpha={self.alpha}")


class InverseMultiquadric(RationalQuadratic):
    """``(1 + r^2 / s^2)^(-1/2)``."""

    def __init__(
        self, bandwidth: Bandwidth = "median", *, learnable: bool = False, scales: Sequence[float] = (1.0,)
    ) -> None:
        super().__init__(bandwidth, 0.5, learnable=learnable, scales=scales)
