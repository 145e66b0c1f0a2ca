"""A regulariser for conditional independence: CIRCE (Pogodin et al., 2023)."""

from typing import Annotated, Literal

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_all_paired, as_comparable, as_sample, beside, check_count, working_dtype
from torchkme._numerics import with_bad_rows
from torchkme.features.tuning import choose, is_default, target_features
from torchkme.gram import Group, LazyGram, Total, fused, reducer_for
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import resolved, solvable
from torchkme.nn._fitted import FittedModule, State, ridge_or_rule
from torchkme.nn.operators import KernelRidge
from torchkme.solvers import Nystrom, Solver


@fused
def _circe(Kx: LazyGram, Kz: LazyGram, residuals: Tensor) -> Total:
    return (Kx * Kz).weighted(residuals).average(distinct=True)


class Residuals(State):
    """The features ``k(y, landmarks) @ whitening`` of y, and their regression on z."""

    kernel_y: Annotated[Kernel, "landmarks"]
    kernel_z: Annotated[Kernel, "points"]
    landmarks: Annotated[Tensor, "m e"]
    whitening: Annotated[Tensor, "m rank"]
    points: Annotated[Tensor, "n c"]
    coefficients: Annotated[Tensor, "n rank"]
    intercept: Annotated[Tensor, "rank"]

    def forward(self, y: Tensor, z: Tensor) -> Tensor:
        at_y = self.kernel_y.forward(*as_comparable(y, self.landmarks, ("y", "the fitted y")))
        at_z = self.kernel_z.forward(*as_comparable(z, self.points, ("z", "the fitted z")))
        residuals = at_y @ self.whitening - at_z @ self.coefficients - self.intercept
        return with_bad_rows(with_bad_rows(residuals, y), z).to(working_dtype(y, z))


class ConditionalIndependenceLoss(FittedModule[Residuals]):
    """Near 0 when x is independent of y given z, and positive otherwise.

    :meth:`fit` regresses features of y on z once, ahead of training. A step then measures how much x and z together
    still say about the residuals r: the mean of ``k(x_i, x_j) k(z_i, z_j) r_i.r_j`` over all pairs with i != j.
    Like every unbiased estimate, that can be slightly negative. No step solves anything.

    Args:
        kernel_x: By default a Gaussian with the median bandwidth of each batch.
        kernel_y: Positive definite, and frozen by the fit. Use ``Delta()`` for labels.
        kernel_z: The same for z. It is chosen as that of :class:`KernelRidge` is.
        ridge: Of the regression; see :class:`KernelRidge`.
        rank: The most features of y to keep. Labels need one for each class.
        solver: Of the regression. ``Nystrom`` makes a step's cost independent of the number of fitted rows.
        distributed: The value of the global batch; see :func:`torchkme.mmd2`. Give every rank the same fit.

    Shape:
        x is (n, d), y is (n, e) and z is (n, c). The result is a scalar.

    Example:
        >>> z = torch.randn(500, 1)
        >>> x, y = z + torch.randn(500, 1), z + torch.randn(500, 1)
        >>> penalty = ConditionalIndependenceLoss().fit(y, z)(x[:128], y[:128], z[:128])
    """

    state_type = Residuals
    data_names = ("y", "z")
    takes_text_values = True

    def __init__(
        self,
        kernel_x: Kernel | None = None,
        kernel_y: Kernel | None = None,
        kernel_z: Kernel | None = None,
        *,
        ridge: float | Literal["auto", "loo"] = "auto",
        rank: int = 64,
        solver: Solver | Nystrom | None = None,
        distributed: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_x = solvable(kernel_x, "kernel_x")
        self.kernel_y, self.kernel_z = solvable(kernel_y, "kernel_y"), solvable(kernel_z, "kernel_z")
        self.ridge = ridge_or_rule(ridge)
        self.rank, self.solver, self.distributed = check_count(rank, "rank"), solver, distributed

    def fit(self, y: ArrayLike, z: ArrayLike) -> "ConditionalIndependenceLoss":
        """Learns how y depends on z, from rows drawn like those of training."""
        return self._fit(y, z)

    def forward(self, x: ArrayLike, y: ArrayLike, z: ArrayLike, group: Group = None) -> Tensor:
        fitted, reducer = self.fitted, reducer_for(self.distributed, group)
        if fitted is None:
            raise RuntimeError("This ConditionalIndependenceLoss has no regression yet. Call fit(y, z) first.")
        x, y, z = reducer.gather(x=x, y=y, z=z)
        z = beside(as_sample(z, "z"), fitted.points, ("z", "the fitted z"))
        x, y, z = as_all_paired([as_sample(x, "x", min_rows=2), y, z], ("x", "y", "z"))
        return _circe(self.kernel_x.gram(x, None, reducer), fitted.kernel_z.gram(z, None, reducer), fitted(y, z))

    def _solve(self, y: Tensor, z: Tensor) -> Residuals:
        kernel_y, dtype = resolved(self.kernel_y, y), working_dtype(y, z)
        features, pivots, _ = target_features(kernel_y(y), self.rank)
        identity = torch.eye(len(pivots), dtype=features.dtype, device=y.device)
        whitening = torch.linalg.solve_triangular(features[pivots].T, identity, upper=True)
        kernel_z, ridge, z = self.kernel_z, self.ridge, as_sample(z, "z")
        if ridge == "auto" or (ridge != "loo" and ridge > 0 and is_default(kernel_z)):
            # On y itself, as the features of repeated rows can differ by rounding.
            kernel_z, ridge = choose(
                kernel_z, z, y, kernel_y=kernel_y, ridge=None if ridge == "auto" else float(ridge)
            )[:2]
        regression = KernelRidge(kernel_z, ridge=ridge, solver=self.solver)
        function = regression.fit(z, features.to(dtype))._state()
        return Residuals(
            kernel_y=kernel_y,
            kernel_z=function.kernel,
            landmarks=y[pivots],
            whitening=whitening.to(dtype),
            points=function.points,
            coefficients=function.coefficients,
            intercept=function.intercept,
        )
