"""Ridge regression on landmarks, from data in memory or from a stream."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchkme._columns import columns_of, in_order
from torchkme._inputs import ArrayLike, as_paired, as_tensor, check_finite, working_dtype
from torchkme._state import reusable
from torchkme.features._function import KernelExpansion
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import resolved
from torchkme.solvers import LandmarkBasis, NormalEquations, Nystrom, pays_to_iterate, solve_directly, solve_iteratively


class LandmarkRegression:
    """The same regression among the functions on the landmarks; see :class:`~torchkme.solvers.Nystrom`."""

    def __init__(
        self, kernel: Kernel, x: Tensor, landmarks: Tensor, ridge: Tensor, center: bool, solver: Nystrom
    ) -> None:
        self.kernel, self.x, self.points, self.ridge = kernel, x, landmarks, ridge
        self.center, self.solver, self.differentiable = center, solver, torch.is_grad_enabled()
        self.factorisation: tuple[LandmarkBasis, Tensor] | None = None

    def fit(self, targets: Tensor, once: bool = False) -> KernelExpansion:
        """``once`` says that no gradient and no other fit will follow, so the full factorisation need not pay."""
        targets = targets.to(working_dtype(targets, self.x))
        mean = targets.mean(0) * self.center
        if once and targets.dtype == torch.float32 and pays_to_iterate(len(self.x), len(self.points), len(mean)):
            coefficients, level = solve_iteratively(self._equations(), self.x, targets - mean)
        else:
            basis, means = self._factorised()
            targets = targets.to(means.dtype)
            centred = targets - targets.mean(0) * self.center
            right = self.kernel(self.points, self.x) @ centred / len(self.x)
            coefficients = solve_directly(basis, right, self.solver, mean.dtype)
            level = (means * coefficients).sum(0)
        return KernelExpansion(self.kernel, self.points, coefficients, (mean - level * self.center).to(mean.dtype))

    def weights(self, values: Tensor, mass: Tensor) -> Tensor:
        basis, means = self._factorised()
        right = values.to(means.dtype) - means * (mass * self.center)
        weights: Tensor = self.kernel(self.x, self.points) @ solve_directly(basis, right, self.solver, values.dtype)
        return (weights + (mass - weights.mean(0)) * self.center) / len(self.x)

    def _equations(self) -> NormalEquations:
        return NormalEquations(self.kernel, self.points, self.ridge, self.center, self.solver)

    def _factorised(self) -> tuple[LandmarkBasis, Tensor]:
        if self.factorisation is None:
            with reusable(self.differentiable):
                equations = self._equations().add(self.x, self.solver.progress)
                self.factorisation = equations.factorise()[0], equations.means()
        return self.factorisation


def fit_chunks(
    kernel: Kernel, chunks: Iterable[Sequence[ArrayLike]], ridge: Tensor, center: bool, solver: Nystrom
) -> tuple[KernelExpansion, torch.Size]:
    """The fit from one pass over the chunks, and the shape of one target."""
    pairs = _checked(tqdm(chunks, desc="Chunks") if solver.progress else chunks)
    if (first := next(pairs, None)) is None:
        raise ValueError("chunks must hold at least one row, got none.")
    head = kernel.ordered(first[0], "x")
    kernel = resolved(kernel, head)  # which notes any column names
    landmarks, shape, dtype = solver.landmarks_for(head), first[1].shape[1:], working_dtype(*first)
    equations = NormalEquations(kernel, landmarks, ridge, center, solver)
    origin = first[1][0].reshape(-1).to(equations.wide) * center  # sums about it lose fewer digits
    total, right = torch.zeros_like(origin), origin.new_zeros(len(landmarks), len(origin))
    for x, y in chain([first], pairs):
        if y.shape[1:] != shape:
            raise ValueError(f"y must keep rows of shape {tuple(shape)}, got a chunk of shape {tuple(y.shape)}.")
        x, y = kernel.ordered(x, "x"), in_order(y, columns_of(first[1]), "y")
        targets = y.reshape(len(y), -1).to(equations.wide) - origin
        right += kernel(landmarks, x) @ targets
        total += targets.sum(0)
        equations.add(x)
    means, mean = equations.means(), total / equations.count * center
    coefficients = solve_directly(equations.factorise()[0], right / equations.count - means * mean, solver, dtype)
    intercept = (origin + mean - (means * coefficients).sum(0)) * center
    return KernelExpansion(kernel, landmarks, coefficients, intercept.to(dtype)), shape


def _checked(chunks: Iterable[Sequence[ArrayLike]]) -> Iterator[tuple[Tensor, Tensor]]:
    """The chunks that hold rows."""
    for x, y in chunks:
        y = as_tensor(y, "y")
        x = as_paired(x, y, min_rows=0)[0]
        check_finite(x=x, y=y)
        if len(x):
            yield x, y
