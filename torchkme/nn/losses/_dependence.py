"""Measures of dependence, as modules that own their kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torchkme._inputs import ArrayLike
from torchkme._state import Stateful
from torchkme.gram import Group
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import kernel_or_default
from torchkme.statistics import cka, dhsic, hsic


class _PairedLoss(Stateful):
    def __init__(
        self,
        kernel_x: Kernel | None = None,
        kernel_y: Kernel | None = None,
        *,
        unbiased: bool = False,
        distributed: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_x = kernel_or_default(kernel_x, "kernel_x", own=True)
        self.kernel_y = kernel_or_default(kernel_y, "kernel_y", own=True)
        self.unbiased, self.distributed = unbiased, distributed


class HSICLoss(_PairedLoss):
    """The dependence between paired samples. For the arguments, see :func:`torchkme.hsic`.

    Shape:
        x is (n, d), y is (n, e) and weights is (n,). The result is a scalar.

    Example:
        >>> penalty = HSICLoss(kernel_y=Delta())(torch.randn(64, 8), torch.randint(2, (64,)))
    """

    def forward(self, x: ArrayLike, y: ArrayLike, group: Group = None, *, weights: ArrayLike | None = None) -> Tensor:
        return hsic(
            x,
            y,
            self.kernel_x,
            self.kernel_y,
            unbiased=self.unbiased,
            weights=weights,
            distributed=self.distributed,
            group=group,
        )


class CKALoss(_PairedLoss):
    """The alignment of paired samples. For the arguments, see :func:`torchkme.cka`.

    Minimise it to remove dependence, or ``1 - loss`` to match two representations.

    Shape:
        x is (n, d) and y is (n, e). The result is a scalar.

    Example:
        >>> mismatch = 1 - CKALoss(Linear(), Linear())(torch.randn(64, 8), torch.randn(64, 32))
    """

    def forward(self, x: ArrayLike, y: ArrayLike, group: Group = None) -> Tensor:
        return cka(
            x, y, self.kernel_x, self.kernel_y, unbiased=self.unbiased, distributed=self.distributed, group=group
        )


class DHSICLoss(Stateful):
    """The joint dependence among several variables. For the arguments, see :func:`torchkme.dhsic`.

    Shape:
        variables is a list of samples of shape (n, d_p) or (n,). The result is a scalar.

    Example:
        >>> entanglement = DHSICLoss()(torch.randn(64, 3).unbind(1))
    """

    def __init__(self, kernels: Sequence[Kernel | None] | Kernel | None = None, *, distributed: bool = False) -> None:
        super().__init__()
        self.kernels: nn.Module
        if isinstance(kernels, Sequence):
            self.kernels = nn.ModuleList([kernel_or_default(kernel, "Each of kernels", own=True) for kernel in kernels])
        else:
            self.kernels = kernel_or_default(kernels, "kernels", own=True)
        self.distributed = distributed

    def forward(self, variables: Sequence[ArrayLike], group: Group = None) -> Tensor:
        kernels: Any = self.kernels
        return dhsic(
            variables,
            kernels if isinstance(kernels, Kernel) else list(kernels),
            distributed=self.distributed,
            group=group,
        )
