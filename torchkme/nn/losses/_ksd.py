"""The kernel Stein discrepancy as a loss."""

from functools import partial

from torch import Tensor

from torchkme._inputs import ArrayLike
from torchkme._state import Stateful
from torchkme.gram import Group
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import kernel_or_default
from torchkme.statistics import PointFunction, ksd2, score_of


class KSDLoss(Stateful):
    """The squared kernel Stein discrepancy between a sample and a density; see :func:`torchkme.ksd2`.

    Gradients reach the sample, which trains a sampler, and the density's parameters, which fits a model without
    its normalising constant. Give the density by exactly one of ``score`` and ``log_density``.

    Args:
        score: The function or module ``x -> grad log p(x)``.
        kernel: A smooth radial kernel; by default a Gaussian with the median bandwidth.
        log_density: The function or module ``x -> log p(x)``, up to a constant. Each row's value must depend on
            that row alone.
        unbiased: Leaves out the pairs of a point with itself. The result can then be negative.
        distributed: The value of the global batch; see :func:`torchkme.mmd2`.

    Shape:
        x is (n, d) or (n,). The result is a scalar.

    Example:
        >>> KSDLoss(log_density=lambda x: -x.square().sum(1) / 2, kernel=Gaussian(1.0))(torch.zeros(1, 2)).item()
        2.0
    """

    def __init__(
        self,
        score: PointFunction | None = None,
        kernel: Kernel | None = None,
        *,
        log_density: PointFunction | None = None,
        unbiased: bool = False,
        distributed: bool = False,
    ) -> None:
        super().__init__()
        given = [function for function in (score, log_density) if function is not None]
        if len(given) != 1 or not callable(given[0]) or isinstance(given[0], Kernel):
            raise ValueError(
                f"Give exactly one of score and log_density, as a function of the points; got {score=} and "
                f"{log_density=}. The kernel is the second argument."
            )
        self.score, self.log_density = score, log_density
        self.kernel = kernel_or_default(kernel, own=True)
        self.unbiased, self.distributed = unbiased, distributed

    def forward(self, x: ArrayLike, group: Group = None) -> Tensor:
        score = partial(score_of, self.log_density) if self.score is None else self.score  # type: ignore[arg-type]
        return ksd2(x, score, self.kernel, unbiased=self.unbiased, distributed=self.distributed, group=group)
