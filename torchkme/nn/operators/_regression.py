"""Ridge regression as a linear map from targets to a function, and its transpose. Every layer is built on it."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import torch
from torch import Tensor

from torchkme._autograd import carries_gradient, differentiating
from torchkme._columns import columns_of, named
from torchkme._inputs import ArrayLike, to_widest, widest_dtype, working_dtype
from torchkme._text import check_not_text
from torchkme.embedding import Embedding
from torchkme.features import KernelExpansion, cross_gram, expanded
from torchkme.gram import LazyGram
from torchkme.kernels import Kernel, RadialKernel, has_encoder
from torchkme.kernels.arguments import with_wide_settings
from torchkme.nn._fitted import State
from torchkme.solvers import RidgeSystem, Solver

_DELICATE_RIDGE = 5e-4  # float32 gradients through a solve are off by about 5e-8 over the ridge
_TINY_RIDGE = 9e-7
_Self = TypeVar("_Self", bound="FunctionState")


class FunctionState(State):
    """A fitted function. For scalar targets the coefficients are (p,) and the intercept is a scalar."""

    kernel: Annotated[Kernel, "points"]
    points: Annotated[Tensor, "n d"]
    coefficients: Annotated[Tensor, "n *e"]
    intercept: Annotated[Tensor, "*e"]

    @classmethod
    def of(
        cls: type[_Self], function: KernelExpansion, shape: Sequence[int], dtype: torch.dtype, **settings: Tensor | None
    ) -> _Self:
        """The intercept keeps the ``dtype`` of the data, which is that of the results."""
        kernel, points, coefficients, intercept = function
        coefficients, intercept = coefficients.reshape(-1, *shape), intercept.reshape(shape).to(dtype)
        return cls(kernel=kernel, points=points, coefficients=coefficients, intercept=intercept, **settings)

    def forward(self, x_new: ArrayLike) -> Tensor:
        queries = self.kernel.ordered(x_new, "x_new", 0)
        values = expanded(cross_gram(self.kernel, queries, self.points, "x_new"), self.coefficients, self.intercept)
        return values.to(working_dtype(queries, self.intercept))

    def embedding(self) -> Embedding:
        return Embedding(self.kernel, self.points, self.coefficients.t())


class ExactRegression:
    """A regression on all rows; see :class:`~torchkme.solvers.RidgeSystem`."""

    def __init__(
        self, kernel: Kernel, x: Tensor, shift: Tensor, center: bool, solver: Solver, importance: Tensor | None = None
    ) -> None:
        self.kernel, self.points, self.shift = kernel, x, shift
        self.gram: Any = kernel(x)
        self.system = RidgeSystem(self.gram, shift, center, solver, importance)

    def fit(self, targets: Tensor) -> KernelExpansion:
        dtype = torch.promote_types(self.gram.dtype, working_dtype(check_not_text(targets, "y")))
        precision = widest_dtype(targets.device) if self.magnifies_rounding(targets, 0) else dtype
        coefficients, intercept = self.system.fit(targets.to(precision))
        return KernelExpansion(self.kernel, self.points, coefficients, intercept.to(dtype))

    def weights(self, values: Tensor, mass: Tensor) -> Tensor:
        return self.system.weights(values, mass)

    def magnifies_rounding(self, source: Tensor, ridge: float = _TINY_RIDGE) -> bool:
        """Whether a right-hand side from this source needs float64: below this ridge, or for a delicate gradient."""
        if self.gram.dtype == widest_dtype(source.device):
            return False
        if differentiating() and any(map(carries_gradient, [source, self.shift, *self.gram.operands()])):
            ridge = _DELICATE_RIDGE
        return ridge > 0 and _is_below(ridge, self.kernel, self.points, self.shift, self.gram)


def for_gradients(kernel: Kernel, x: Tensor, shift: Tensor, on_landmarks: bool = False) -> tuple[Kernel, Tensor]:
    """The kernel and the points of a solve, in float64 where float32 would lose the digits of their gradients.

    Those are differences of terms that grow as the ridge falls, and on landmarks are large at any ridge. A network in
    the kernel keeps its own dtype.
    """
    if not (x.is_floating_point() and differentiating()) or x.dtype == widest_dtype(x.device):
        return kernel, x
    if not isinstance(kernel, RadialKernel) and has_encoder(kernel):
        return kernel, x
    if not (on_landmarks or _is_below(_DELICATE_RIDGE, kernel, x, shift)):
        return kernel, x
    if not any(map(carries_gradient, [x, *kernel.parameters(), *kernel.buffers()])):
        return kernel, x
    return with_wide_settings(kernel), named(to_widest(x), columns_of(x))


def _is_below(ridge: float, kernel: Kernel, x: Tensor, shift: Tensor, gram: LazyGram | None = None) -> bool:
    """Whether the system's ridge is smaller, in units of ``k(x, x)``."""
    try:
        if isinstance(kernel, RadialKernel):
            return float(shift.detach()) < ridge * len(x)
        return float(shift.detach()) < ridge * float((kernel(x) if gram is None else gram).detach().trace())
    except RuntimeError:  # under vmap, each task has its own
        return True
