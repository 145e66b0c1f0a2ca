"""Losses: the estimators as modules that own their kernels."""

from torch import Tensor, nn

from torchkme._inputs import ArrayLike
from torchkme.kernels import Kernel
from torchkme.kernels._default import kernel_or_default
from torchkme.statistics import cka, hsic, mmd2


class MMDLoss(nn.Module):
    """The squared MMD between two samples; see :func:`torchkme.mmd2`.

    Shape:
        x is (n, d) and y is (m, d). The result is a scalar.
    """

    def __init__(self, kernel: Kernel | None = None, *, unbiased: bool = False) -> None:
        super().__init__()
        self.kernel = kernel_or_default(kernel, own=True)
        self.unbiased = unbiased

    def forward(self, x: ArrayLike, y: ArrayLike) -> Tensor:
        return mmd2(x, y, self.kernel, unbiased=self.unbiased)


class _DependenceLoss(nn.Module):
    def __init__(
        self, kernel_x: Kernel | None = None, kernel_y: Kernel | None = None, *, unbiased: bool = False
    ) -> None:
        super().__init__()
        self.kernel_x = kernel_or_default(kernel_x, "kernel_x", own=True)
        self.kernel_y = kernel_or_default(kernel_y, "kernel_y", own=True)
        self.unbiased = unbiased


class HSICLoss(_DependenceLoss):
    """The dependence between paired samples; see :func:`torchkme.hsic`.

    Shape:
        x is (n, d) and y is (n, e). The result is a scalar.
    """

    def forward(self, x: ArrayLike, y: ArrayLike) -> Tensor:
        return hsic(x, y, self.kernel_x, self.kernel_y, unbiased=self.unbiased)


class CKALoss(_DependenceLoss):
    """The alignment of paired samples; see :func:`torchkme.cka`.

    Minimise it to remove dependence, or ``1 - loss`` to match two representations.
    """

    def forward(self, x: ArrayLike, y: ArrayLike) -> Tensor:
        return cka(x, y, self.kernel_x, self.kernel_y, unbiased=self.unbiased)
