"""Weighted atoms with a kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchkme._columns import columns_of, named, places_of, settled
from torchkme._inputs import (
    ArrayLike,
    Randomness,
    as_comparable,
    as_generator,
    as_paired,
    as_sample,
    check_count,
    check_finite,
    check_fits,
    check_same_device,
    on_one_device,
    widest_dtype,
    without_half,
    working_dtype,
)
from torchkme._numerics import clamp_rounding, safe_sqrt
from torchkme._text import check_not_text, is_text
from torchkme.embedding._element import Element
from torchkme.embedding._fitness import selection_step
from torchkme.embedding._herding import greedy_indices
from torchkme.embedding.values import Observable, as_tensor_like, values_at, weighted_sum
from torchkme.features import draws
from torchkme.kernels import Delta, Kernel, TensorProduct
from torchkme.kernels.arguments import kernel_or_default, resolved, with_constant_medians

_NO_MASS = 1e-5  # of the summed magnitudes of the weights


class Embedding(Element):
    """``sum_i weights[i] k(atoms[i], .)``: the mean embedding of a measure, and equally a function in the RKHS.

    Embeddings of one kernel add, subtract and scale. Everything is differentiable in the atoms, the weights and the
    kernel's parameters, and takes memory linear in the number of atoms.

    Args:
        kernel: None means ``Gaussian("median")``. A median is taken on the atoms that have weight, with its
            gradient, and kept in a copy of the kernel.
        atoms: A sample.
        weights: Of any sign and sum, and kept as given; by default ``1 / n``. A matrix makes a batch of embeddings
            on shared atoms, which has a ``len`` and can be indexed.

    Shape:
        atoms is (n, d), or (n,) for scalars. weights is (n,) or (batch, n); a batch puts its axis first in results.

    Example:
        >>> mu, nu = Embedding(Gaussian(1.0), [0.0, 1.0]), Embedding(Gaussian(1.0), [0.0, 1.0, 2.0])
        >>> (mu - nu).squared_norm()
        tensor(0.1179)
    """

    def __init__(self, kernel: Kernel | None, atoms: ArrayLike, weights: ArrayLike | None = None) -> None:
        kernel = kernel_or_default(kernel)
        self.atoms = without_half(kernel.ordered(atoms, "atoms"))
        n, is_weighted = self.atoms.shape[0], weights is not None
        if weights is None:
            weights = torch.full((n,), 1 / n, dtype=working_dtype(self.atoms), device=self.atoms.device)
        weights = as_tensor_like(weights, self.atoms, "weights")
        if weights.ndim not in (1, 2) or weights.shape[-1] != n or weights.is_complex():
            raise ValueError(
                f"weights must be real, of shape ({n},) or (batch, {n}), got {weights.dtype} {tuple(weights.shape)}."
            )
        weights, atoms = on_one_device(weights, self.atoms, ("weights", "atoms"))
        self.atoms = settled(atoms)  # they must stay with their weights
        self._weights = weights.to(working_dtype(weights, self.atoms))
        present = weights.reshape(-1, n).any(0) if is_weighted and not kernel.is_resolved else None
        self.kernel = resolved(kernel, self.atoms, present=present)

    # A subclass that computes its weights on demand overrides these three, and `expect` if it has a cheaper way.

    @property
    def weights(self) -> Tensor:
        return self._weights

    @property
    def batch_shape(self) -> torch.Size:
        """``(batch,)``, or ``()`` for a single embedding."""
        return self.weights.shape[:-1]

    def __getitem__(self, index: Any) -> "Embedding":
        len(self)  # refuses a single embedding
        return self.with_weights(self.weights[index, :])

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("A single embedding has no len() or members. For its number of atoms, use len(mu.atoms).")
        return self.batch_shape[0]

    def __iter__(self) -> Iterator["Embedding"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        batch = f", batch={len(self)}" if self.batch_shape else ""
        return f"{type(self).__name__}({self.kernel}, atoms={tuple(self.atoms.shape)}{batch})"

    @property
    def mass(self) -> Tensor:
        """The sum of the weights."""
        return self.weights.sum(-1)

    def with_weights(self, weights: ArrayLike) -> "Embedding":
        """The same kernel and atoms, with other weights."""
        return Embedding(self.kernel, self.atoms, weights)

    def ordered_as(self, kernel: Kernel, name: str) -> "Embedding":
        """The same measure, with its atoms' columns in the order in which that kernel reads them."""
        places = places_of(self.kernel.columns, kernel.columns, name, "the data given before")
        return self if places is None else Embedding(kernel, self.atoms[:, places], self.weights)

    def detach(self) -> "Embedding":
        """The same embedding, with its atoms, weights and any median cut from the graph."""
        return Embedding(with_constant_medians(self.kernel), self.atoms.detach(), self.weights.detach())

    def to(self, *args: Any, **kwargs: Any) -> "Embedding":
        """Moves or casts the atoms and weights, as ``Tensor.to`` does. Integer atoms keep their dtype."""
        weights = self.weights.to(*args, **kwargs)
        atoms = self.atoms.to(weights if self.atoms.is_floating_point() else weights.device)
        return Embedding(self.kernel, atoms, weights)

    def __call__(self, points: ArrayLike) -> Tensor:
        """The function's values at (m, d) points, of shape (m,) or (batch, m)."""
        gram = self.kernel(*as_comparable(self.kernel.ordered(points, "points", 0), self.atoms, ("points", "atoms"), 0))
        return (gram @ self.weights.t()).t()

    def expect(self, g: Observable | None = None) -> Tensor:
        """``sum_i weights[i] g(atoms[i])``, for a function of the (n, d) atoms or its values. By default the mean."""
        return weighted_sum(self.weights, values_at(self.atoms, g, "g"))

    def inner(self, other: Element) -> Tensor:
        """The RKHS inner product. As in ``torch.inner``, two batches give the matrix of all pairs."""
        self._check_same_space(other)
        if not isinstance(other, Embedding):
            return self.expect(other)
        other = other.ordered_as(self.kernel, "other")
        if not self.batch_shape and not other.batch_shape:
            gram = self.kernel(*as_comparable(self.atoms, other.atoms, ("atoms", "other.atoms")))
            return gram.bilinear(self.weights, other.weights)
        # The smaller batch goes through the Gram matrix.
        return self.expect(other) if self.batch_shape.numel() > other.batch_shape.numel() else other.expect(self).t()

    def squared_norm(self) -> Tensor:
        """``self.inner(self)``, for each member of a batch. ``(mu - nu).squared_norm()`` is the biased ``mmd2``."""
        if not (self.kernel.is_positive_definite or (self.kernel.is_conditionally_positive and self._massless().all())):
            raise ValueError(
                f"{self.kernel} is not positive definite, so this embedding of mass {self.mass.tolist()} has no norm. "
                "Under Energy(), differences of distributions have one."
            )
        if self.batch_shape:
            squared = (self(self.atoms) * self.weights).sum(-1)
            return clamp_rounding(squared)
        return self.kernel.gram(self.atoms).weighted(self.weights).total().value(nonnegative=True)

    def __add__(self, other: Any) -> "Embedding":
        if not isinstance(other, Embedding):
            return NotImplemented
        self._check_same_space(other)
        other = other.ordered_as(self.kernel, "other")
        left, right = self._aligned_weights(other)
        if self.atoms is other.atoms:
            return self.with_weights(left + right)
        atoms = torch.cat(as_comparable(self.atoms, other.atoms, ("atoms", "other.atoms")))
        return Embedding(self.kernel, atoms, torch.cat([left, right], -1))

    def __mul__(self, factor: Tensor | float) -> "Embedding":
        """A multiple. A vector of factors gives a batch, or scales each member of one."""
        if isinstance(factor, Element):
            raise TypeError(
                "Embeddings multiply by numbers. Use mu.inner(nu), or mu.product(nu) for independent pairs."
            )
        if not isinstance(factor, int | float):
            factor = as_tensor_like(factor, self.weights)
            factor = factor[:, None] if factor.ndim else factor
        return self.with_weights(self.weights * factor)

    def __rmatmul__(self, coefficients: ArrayLike) -> "Embedding":
        """``coefficients @ batch``: a mixture of the members, or one for each row of a matrix."""
        coefficients = as_tensor_like(coefficients, self.weights)
        if coefficients.shape[-1:] != (len(self),):
            raise ValueError(f"A batch of {len(self)} takes as many coefficients, got {tuple(coefficients.shape)}.")
        return self.with_weights(weighted_sum(coefficients, self.weights))

    def pushforward(self, g: Observable, kernel: Kernel | None = None) -> "Embedding":
        """The distribution of ``g(X)``: the atoms move and keep their weights. ``kernel`` defaults to this one."""
        atoms = as_sample(values_at(self.atoms, g, "g"), "g(atoms)")
        return Embedding(self.kernel if kernel is None else kernel, atoms, self.weights)

    def convolve(self, other: "Embedding") -> "Embedding":
        """The distribution of ``X + Y`` for independent X and Y, with one atom for each pair of atoms."""
        self._check_same_space(check_embedding(other, "other"))
        x, y = as_comparable(self.atoms, other.ordered_as(self.kernel, "other").atoms, ("atoms", "other.atoms"))
        weights = self._pair_weights(other, x.shape[1], "A convolution")
        x = x if x.is_floating_point() else check_not_text(x, "atoms").long()  # narrow integers would wrap
        return Embedding(self.kernel, (x[:, None] + y).flatten(0, 1), weights)

    def product(self, other: "Embedding") -> "Embedding":
        """The joint distribution of independent X and Y, with one atom for each pair. The kernels may differ."""
        x, y = self.atoms, check_embedding(other, "other").atoms
        weights = self._pair_weights(other, x.shape[1] + y.shape[1], "A product")
        return joint(x.repeat_interleave(len(y), 0), y.repeat(len(x), 1), self.kernel, other.kernel, weights)

    def marginal(self, variable: int) -> "Embedding":
        """The distribution of x (``variable=0``) or y (``variable=1``) in a :func:`joint` or a :meth:`product`."""
        if not isinstance(self.kernel, TensorProduct):
            raise ValueError(
                f"marginal needs a TensorProduct kernel, as joint() gives, got {self.kernel}. "
                "To keep some columns, use pushforward(lambda atoms: atoms[:, columns])."
            )
        if variable not in (0, 1):
            raise ValueError(f"variable must be 0 for x or 1 for y, got {variable!r}.")
        atoms = self.atoms.tensor_split([self.kernel.split], 1)[variable]
        return Embedding((self.kernel.left, self.kernel.right)[variable], atoms, self.weights)

    def select(self, fitness: Observable | None = None, *, log_fitness: Observable | None = None) -> "Embedding":
        """One generation of selection: weights in proportion to ``weights * fitness``, of mass 1.

        With a likelihood for the fitness, this is Bayes' rule on the atoms.

        Args:
            fitness: A function of the atoms, or its values, none negative.
            log_fitness: Its logarithm instead, which may be of any size.
        """
        return self.with_weights(selection_step(self.atoms, self.weights, fitness, log_fitness).after())

    def herd(self, count: int, candidates: ArrayLike | None = None) -> "Herd":
        """``count`` equally weighted points, each chosen to bring their embedding closest to this one.

        It draws a deterministic sample from signed weights, and compresses a large sample. The weights are
        scaled to mass 1 first.

        Args:
            count: The number of points. A candidate may be taken more than once.
            candidates: The (m, d) points to choose from; by default the atoms.
        """
        check_finite(atoms=self.atoms, weights=self.weights)
        if candidates is None:
            candidates = self.atoms
        return Herd.of(self, count, candidates, self.weights.abs().sum(-1))

    def sample(self, count: int, generator: Randomness = None) -> Tensor:
        """``count`` random draws, (count, d) or (batch, count, d), without gradient.

        Atoms are drawn by their weights. If some weights are negative, the draws come from the others and are then
        moved to the embedding's mean and covariance. They stay within the range of the atoms, and columns with few
        distinct values do not move.

        Raises:
            ValueError: If the weights do not have a positive sum.
        """
        check_finite(atoms=self.atoms, weights=self.weights)
        if (self._massless() | (self.mass < 0)).any():
            raise ValueError(
                f"sample needs weights with a positive sum, got a mass of {self.mass.min():.3g}. "
                "A difference of distributions has no sample."
            )
        points = draws(torch.atleast_2d(self.weights), self.atoms, check_count(count, "count"), as_generator(generator))
        return points if self.batch_shape else points[0]

    def _massless(self) -> Tensor:
        return ~(self.mass.abs() > _NO_MASS * self.weights.abs().sum(-1))

    def _aligned_weights(self, other: "Embedding") -> tuple[Tensor, Tensor]:
        """Both sets of weights, with one batch shape."""
        if self.batch_shape == other.batch_shape:
            return self.weights, other.weights
        if self.batch_shape and other.batch_shape:
            raise ValueError(f"Batches must have the same length, got {len(self)} and {len(other)}.")
        batch = self.batch_shape or other.batch_shape
        return self.weights.expand(*batch, -1), other.weights.expand(*batch, -1)

    def _pair_weights(self, other: "Embedding", columns: int, what: str) -> Tensor:
        check_same_device(self.atoms, other.atoms, ("atoms", "other.atoms"))
        left, right = self._aligned_weights(other)
        shape = (left.shape[-1] * right.shape[-1], columns + left.shape[:-1].numel())
        remedy = "Compress each side with herd() first. The distance of a joint from its marginals' product is hsic."
        check_fits(f"{what}'s table of atoms and weights", shape, working_dtype(left, right), remedy)
        return (left[..., :, None] * right[..., None, :]).flatten(-2)


def check_embedding(value: Embedding, name: str) -> Embedding:
    if not isinstance(value, Embedding):
        raise TypeError(
            f"{name} must be an Embedding, with atoms and weights, got {type(value).__name__}. "
            "Make one with Embedding(kernel, sample), or by herd()."
        )
    return value


class Herd(Embedding):
    """The equally weighted points that :meth:`Embedding.herd` chose.

    Attributes:
        points: Of shape (count, d), where they are the atoms, or (batch, count, d). The first t are the herd of size t.
        indices: Their rows among the candidates.
        mmd: The distance to the target, without gradient. It stays large if no distribution on the candidates is near.
    """

    def __init__(self, kernel: Kernel, points: Tensor, indices: Tensor, mmd: Tensor) -> None:
        self.points, self.indices, self.mmd = points, indices, mmd
        if indices.ndim == 1:
            super().__init__(kernel, points)
            return
        # The members of a batch share the distinct points that any of them took.
        distinct, slots = indices.unique(return_inverse=True)
        places = torch.arange(slots.numel(), device=slots.device)
        first = torch.empty_like(distinct).scatter_reduce(0, slots.flatten(), places, "amin", include_self=False)
        counts = slots.new_zeros(len(slots), len(distinct)).scatter_add_(1, slots, torch.ones_like(slots))
        super().__init__(kernel, points.flatten(0, 1)[first], counts.to(working_dtype(points)) / slots.shape[1])

    def __getitem__(self, index: Any) -> "Herd":
        len(self)  # refuses a single embedding
        return Herd(self.kernel, self.points[index, :], self.indices[index, :], self.mmd[index])

    @staticmethod
    def of(target: Element, count: int, candidates: ArrayLike, magnitude: Tensor) -> "Herd":
        """Herds any element whose weights' absolute values sum to ``magnitude``."""
        count, kernel = check_count(count, "count"), target.kernel
        candidates = kernel.ordered(candidates, "candidates")
        check_finite(candidates=candidates)
        with torch.no_grad():
            if not (target.mass > _NO_MASS * magnitude).all():
                raise ValueError(
                    f"herd needs weights with a positive sum, got a mass of {target.mass.min():.3g}. "
                    "A difference of distributions has no sample."
                )
            target, wide = target / target.mass, widest_dtype(candidates.device)
            values = target(candidates)
            indices = greedy_indices(kernel(candidates), torch.atleast_2d(values), count)
            indices = indices.reshape(*values.shape[:-1], count)
        herd = Herd(kernel, candidates[indices], indices, values.new_zeros(values.shape[:-1]))
        with torch.no_grad():
            if isinstance(target, Embedding) and target.atoms is candidates:  # the values spare a second sweep
                own = (herd(herd.atoms).to(wide) * herd.weights).sum(-1)
                between = values.gather(-1, indices).to(wide).mean(-1)
                herd.mmd = safe_sqrt(own - 2 * between + (values.to(wide) * target.weights).sum(-1)).to(values.dtype)
            else:
                herd.mmd = (herd - target).norm()
        return herd


def joint(
    x: ArrayLike,
    y: ArrayLike,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    weights: ArrayLike | None = None,
) -> Embedding:
    """The embedding of paired samples under the :class:`~torchkme.kernels.TensorProduct` of two kernels.

    Args:
        x: A sample of shape (n, d).
        y: A sample of shape (n, e), whose row i was observed with row i of x.
        kernel_x: By default a Gaussian whose bandwidth is the median distance in x.
        kernel_y: The same for y.
        weights: As for :class:`Embedding`.

    Returns:
        An :class:`Embedding` whose atoms hold the columns of x, then those of y.

    Raises:
        ValueError: If the rows differ in number, or the atoms' dtype would round an integer.

    Example:
        >>> joint(torch.randn(9, 2), torch.randn(9, 3)).marginal(1).atoms.shape
        torch.Size([9, 3])
    """
    x, y = map(without_half, as_paired(x, y))
    (x, kernel_x), (y, kernel_y) = _joinable(x, kernel_x, "kernel_x"), _joinable(y, kernel_y, "kernel_y")
    names = (columns_of(x) or ()) + (columns_of(y) or ())
    atoms = named(torch.cat([x, y], 1), names if len(set(names)) == x.shape[1] + y.shape[1] else None)
    if atoms.is_floating_point() and not (x.is_floating_point() and y.is_floating_point()):
        name, whole = ("y", y) if x.is_floating_point() else ("x", x)
        if not torch.equal(whole.to(atoms.dtype).to(whole.dtype), whole):
            raise ValueError(
                f"{name} holds integers up to {whole.abs().max()}, which {atoms.dtype} atoms would round. "
                f"Subtract an offset, or number the labels with {name}.unique(return_inverse=True)."
            )
    return Embedding(TensorProduct(kernel_x, kernel_y, x.shape[1]), atoms, weights)


def _joinable(sample: Tensor, kernel: Kernel | None, name: str) -> tuple[Tensor, Kernel]:
    """Text must stand beside floats, so each code becomes two numbers that float32 holds exactly."""
    kernel = kernel_or_default(kernel, name, own=True)
    if not (is_text(sample) and isinstance(kernel := kernel.for_text(), Delta)):
        return check_not_text(kernel.ordered(sample, name)), kernel
    codes = sample.long()
    return (torch.cat([codes, codes >> 24], 1) & 0xFFFFFF).float(), kernel
