"""The kernel on pairs."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from torchkme._inputs import check_count
from torchkme.gram import multiplied
from torchkme.kernels._bandwidth import RadialKernel
from torchkme.kernels._base import Blocks, Combination, Kernel, Pool, View, blocks_of
from torchkme.kernels.arguments import kernel_or_default


class TensorProduct(Combination):
    """``kernel_x(x, x') * kernel_y(y, y')`` on rows that hold x and y side by side: the kernel of joint distributions.

    Args:
        kernel_x: Acts on the first ``split`` columns, and takes its median there. None is ``Gaussian("median")``.
        kernel_y: Acts on the other columns.
        split: The number of columns of x.

    Example:
        >>> TensorProduct(Gaussian(1.0), Delta(), split=2)(torch.randn(5, 3)).shape
        torch.Size([5, 5])
    """

    def __init__(self, kernel_x: Kernel | None, kernel_y: Kernel | None, split: int) -> None:
        kernel_x = kernel_or_default(kernel_x, "kernel_x", own=True)
        kernel_y = kernel_or_default(kernel_y, "kernel_y", own=True)
        super().__init__(kernel_x, kernel_y)
        self.split = check_count(split, "split")
        self.is_conditionally_positive = self.is_positive_definite
        self.is_characteristic = self.is_positive_definite and kernel_x.is_characteristic and kernel_y.is_characteristic

    @property
    def required_moment(self) -> float:
        return self.left.required_moment + self.right.required_moment

    def pooled_blocks(self, samples: Sequence[Tensor], pool: Pool) -> Blocks:
        xs, ys = self._halves(samples)
        left, right = blocks_of(self.left, xs, pool), blocks_of(self.right, ys, pool)
        return lambda i, j: multiplied(left(i, j), right(i, j))

    def unresolved_parts(self, view: View = list) -> Iterator[tuple[RadialKernel, View]]:
        yield from self.left.unresolved_parts(lambda samples: self._halves(view(samples))[0])
        yield from self.right.unresolved_parts(lambda samples: self._halves(view(samples))[1])

    def _halves(self, samples: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if samples[0].shape[1] <= self.split:
            raise ValueError(
                f"split={self.split} leaves no column for y in points of shape {tuple(samples[0].shape)}. "
                "Pass torch.cat([x, y], 1)."
            )
        return [sample[:, : self.split] for sample in samples], [sample[:, self.split :] for sample in samples]

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"split": self.split}

    def extra_repr(self) -> str:
        return f"split={self.split}"
