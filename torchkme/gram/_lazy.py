"""A Gram matrix that is never stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import and_
from typing import Any, Literal

import torch
from torch import Tensor

from torchkme._backends.terms import Operand, Pairs, Term, Terms, points_of, to_slots, to_tensors
from torchkme._inputs import (
    ArrayLike,
    as_floating,
    as_tensor,
    as_transposed,
    beside,
    check_fits,
    on_device,
    to_widest,
    working_dtype,
)
from torchkme.gram import _algebra as algebra
from torchkme.gram._centring import Centring, about_origin, centred, less_offsets
from torchkme.gram._normalized import NormalizedGram, positive_terms
from torchkme.gram._reductions import LOCAL, Reducer, dense, half_product, has_cheap_products, margins
from torchkme.gram._total import Total
from torchkme.solvers import Inverse, Solver

Rows = slice | Tensor


# torch.compile can pass a frozen dataclass to `K @ v`; an ordinary object breaks the graph.
@dataclass(frozen=True, eq=False, repr=False)
class LazyGram:
    """The matrix ``K[i, j] = k(x[i], y[j])``, held as its points. Calling a kernel makes one.

    Every operation takes memory linear in n + m, except :meth:`to_dense`, and is differentiable to any order
    in the points, the vectors and the kernel's parameters. ``K + L``, ``K - L``, ``K * L`` and ``0.5 * K`` are
    elementwise, and lazy matrices again.

    Example:
        >>> K = Gaussian(1.0)(torch.randn(1000, 3))
        >>> (K @ torch.ones(1000)).shape
        torch.Size([1000])
    """

    terms: Terms
    positive_definite: bool = False  # of the kernel; the matrix is so if it is also symmetric
    # It may share the work among ranks. Torch 2.10 cannot compile an object as a default.
    reducer: Reducer = field(default_factory=lambda: LOCAL)
    centring: Centring | None = None

    __array_ufunc__ = None  # so that NumPy leaves `array @ K` to __rmatmul__

    @property
    def shape(self) -> tuple[int, int]:
        first = self.terms[0].factors[0]
        sizes: Any = first.x.shape[-2], first.y.shape[-2]
        return torch.Size(sizes) if isinstance(first.x, Tensor) else sizes  # type: ignore[return-value]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of results: float64 for float64 points, else float32."""
        return working_dtype(*points_of(self.terms))

    @property
    def device(self) -> torch.device:
        device: torch.device = self.terms[0].factors[0].x.device
        return device

    @property
    def is_symmetric(self) -> bool:
        """Whether rows and columns are the very same points, as in ``k(x)``."""
        return all(term.is_symmetric() for term in self.terms)

    @property
    def is_radial(self) -> bool:
        """Whether it is one function of the distance, with no multiplier."""
        (first, *others), gain = self.terms[0].factors, self.terms[0].gain
        return len(self.terms) == 1 and not others and gain is None and first.argument == "distance"

    @property
    def is_linear(self) -> bool:
        """Whether it is a multiple of ``x[i] . y[j]``."""
        first, *others = self.terms[0].factors
        return len(self.terms) == 1 and len(others) == 0 and first.is_linear(through_origin=True)

    @property
    def has_linear_part(self) -> bool:
        """Whether it is such a multiple, or a sum that holds one."""
        return any(self._with((term,)).is_linear for term in self.terms)

    @property
    def T(self) -> "LazyGram":
        return self._with(tuple([term.transposed() for term in self.terms]), self.positive_definite)

    def __repr__(self) -> str:
        return f"LazyGram(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    # Reductions.

    def __matmul__(self, vectors: ArrayLike) -> Tensor:
        """``K @ v`` for v of shape (m,) or (m, c)."""
        if not self._holds_tensors():
            return self.reducer.product(self.terms, self._as_columns(vectors, 1))
        vectors = as_tensor(vectors)
        result = self.reducer.product(self.terms, self._as_columns(vectors, 1))
        return result[..., 0] if vectors.ndim == 1 else result

    def __rmatmul__(self, vectors: ArrayLike) -> Tensor:
        return (self.T @ as_transposed(vectors)).transpose(0, -1)

    def bilinear(self, left: ArrayLike, right: ArrayLike | None = None) -> Tensor:
        """``left' K right`` (its trace, for several columns), in one sweep with its gradients.

        ``right`` defaults to ``left``; a symmetric matrix is then swept over one triangle only.
        """
        return self.weighted(left, right).sum()

    def solve(self, b: ArrayLike, shift: Tensor | float = 0.0, solver: Solver | None = None) -> Tensor:
        """``(K + shift I)^-1 b`` for b of shape (n,) or (n, c); see :class:`torchkme.solvers.Inverse`.

        The result is float64 where no float32 vector meets the solver's tolerance.
        """
        return Inverse(self, shift, solver)(b)

    def sum(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """The sum of all entries, or the sums along ``dim``."""
        if dim is None:
            return self.total().value()
        return _shaped(self.reducer.row_sums(self._with_rows_along(dim).terms), dim, keepdim)

    def log_sum(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """The logarithm of :meth:`sum`, which stays accurate where all the entries underflow. Zeros give ``-inf``.

        Raises:
            ValueError: If entries may be negative, as under ``Linear()`` or ``Energy()``, or after centring.

        Example:
            >>> Gaussian(1.0)([0.0], [100.0, 200.0]).log_sum(1)
            tensor([-5000.])
        """
        matrix = self if dim is None else self._with_rows_along(dim)
        log_sums = matrix._positive()._log_row_sums()
        return (log_sums.logsumexp((0, 1)) if dim is None else _shaped(log_sums, dim, keepdim)).to(self.dtype)

    def mean(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """The mean of all entries, or the means along ``dim``."""
        return self.average().value() if dim is None else self.sum(dim, keepdim) / self.shape[dim]

    def margins(self) -> tuple[Tensor, Tensor]:
        """``K.sum(1)`` and ``K.sum(0)`` from one sweep, without derivatives."""
        rows, columns = [torch.ones(size, 1, dtype=self.dtype, device=self.device) for size in self.shape]
        along_rows, along_columns = margins(self.terms, (rows, columns))
        return along_rows[:, 0], along_columns[:, 0]

    def half_product(self, vectors: Tensor) -> Tensor:
        """``H @ vectors``, without derivatives, for some H such that ``H + H'`` is the matrix off its diagonal.

        It is all that ``vectors' K vectors`` needs. A sweep takes one triangle for H, which halves its work.

        Raises:
            ValueError: If the matrix is not symmetric.
        """
        if not self.is_symmetric:
            raise ValueError(f"half_product needs a symmetric matrix, as kernel(x) is; got {self}.")
        return half_product(self.off_diagonal().terms, self._as_columns(vectors, 1))

    def has_cheap_products(self) -> bool:
        """Whether ``K @ v`` costs far less than a visit to every pair, so that a solver need not spare products."""
        return has_cheap_products(self.terms)

    def total(self) -> Total:
        """The sum of all entries as a :class:`Total`, which can be taken together with those of other matrices."""
        return Total(self.terms, self.reducer, self._stationary(None, None, False))

    def average(self, p: ArrayLike | None = None, q: ArrayLike | None = None, *, distinct: bool = False) -> Total:
        """The mean entry as a :class:`Total`, with row i drawn with probability ``p[i]`` and column j with ``q[j]``.

        Absent probabilities are uniform. With ``distinct``, it is the mean given that i != j.
        """
        terms = algebra.restricted(self.terms, "distinct") if distinct else self.terms
        stationary = self._stationary(p, q, distinct)
        if p is None and q is None:
            return Total(tuple([term._replace(mean=int(distinct)) for term in terms]), self.reducer, stationary)
        rows = self._probabilities(p, 0)
        columns = rows if q is p else self._probabilities(q, 1)
        terms = algebra.weighted(terms, rows, columns)
        if distinct:
            terms = algebra.scaled(terms, 1 / (1 - (rows * columns).sum()))
        return Total(terms, self.reducer, stationary)

    def diagonal(self) -> Tensor:
        """``k(x[i], y[i])``, in linear time."""
        count = min(self.shape)
        if not algebra.has_formula(self.terms):
            square = self.terms if self.shape[0] == self.shape[1] else self._map(lambda rows: rows[:count])
            return dense(algebra.on_diagonal(square))[:, 0]

        def each(shared: Operand) -> Operand:
            return None if shared is None else shared.expand(count, *shared.shape)

        # A batch of 1 x 1 matrices, for which the tiled backend's whole-batch calls are the fastest form.
        terms = [
            term._replace(
                factors=tuple([factor._replace(metric=each(factor.metric)) for factor in term.factors]),
                gain=each(term.gain),
                coefficient=term.coefficient if term.pairs == "all" else 0,
            )
            for term in self._map(lambda rows: rows[:count, None])
        ]
        return dense(tuple(terms), backend="torch")[:, 0, 0]

    def trace(self) -> Tensor:
        """The sum of the diagonal of a square matrix, in linear time."""
        if algebra.has_formula(self.terms):
            return self.diagonal().sum()
        return self.reducer.form(algebra.on_diagonal(self.terms))

    def to_dense(self) -> Tensor:
        """The explicit (n, m) matrix. Refuses one of more than 8 GiB."""
        check_fits("A Gram matrix", self.shape, self.dtype, "Use K @ v, K.sum() or K.solve(), or slice K first.")
        return dense(self.terms)

    def centers_to_rounding(self) -> Tensor | bool:
        """Whether all rows have the same point, so that :meth:`centered` leaves rounding in place of zeros."""
        if self.is_linear:
            return False  # its points are centred, and exactly
        points = [factor.x.detach() for term in self.terms for factor in term.factors]
        constant: Tensor = reduce(and_, [rows.eq(rows[:1]).all() for rows in points])
        return constant

    # Other lazy matrices.

    def __getitem__(self, index: Rows | tuple[Rows, Rows]) -> "LazyGram":
        """``K[rows]`` or ``K[rows, columns]``: the submatrix, by slices, index vectors or masks."""
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        if any(not isinstance(part, slice) and as_tensor(part).ndim != 1 for part in (rows, columns)):
            raise ValueError(f"A LazyGram takes slices and index vectors, got {index!r}. Use K[i : i + 1].")
        if any(term.pairs != "all" for term in self.terms):
            raise ValueError("Slice a LazyGram before taking its triu() or off_diagonal() part.")
        take_rows = algebra.once_each(lambda tensor: tensor[rows])
        same = rows is columns or (isinstance(rows, slice) and isinstance(columns, slice) and rows == columns)
        take_columns = take_rows if same else algebra.once_each(lambda tensor: tensor[columns])
        return self._with(self._map(take_rows, take_columns), self.positive_definite)

    def off_diagonal(self) -> "LazyGram":
        """The matrix with zeros on its diagonal."""
        return self._restricted("distinct")

    def triu(self) -> "LazyGram":
        """The part strictly above the diagonal. Its products cost half of the whole matrix's."""
        return self._restricted("upper")

    def weighted(self, left: ArrayLike, right: ArrayLike | None = None) -> "LazyGram":
        """Each entry times ``left[i] . right[j]``. ``right`` defaults to ``left``."""
        rows = self._as_columns(left, 0)
        same = right is None and (not self._holds_tensors() or self.shape[0] == self.shape[1])
        columns = rows if same else self._as_columns(left if right is None else right, 1)
        if self._holds_tensors() and rows.shape[-1] != columns.shape[-1]:
            raise ValueError(f"left and right differ in columns: {tuple(rows.shape)} and {tuple(columns.shape)}.")
        return self._with(algebra.weighted(self.terms, rows, columns), self.positive_definite and same)

    def log_weighted(self, left: ArrayLike | None = None, right: ArrayLike | None = None) -> "LazyGram":
        """Each entry times ``exp(left[i] + right[j])``, however large or small that is. None stands for zeros.

        An infinite number masks its row or column.

        Example:
            >>> Gaussian(1.0)([0.0], [100.0, 200.0]).log_weighted(right=[5000.0, 0.0]).sum()
            tensor(1.)
        """
        rows = self._as_shifts(left, 0)
        same = right is left and self.shape[0] == self.shape[1]
        terms = algebra.shifted(self.terms, rows, rows if same else self._as_shifts(right, 1))
        return self._with(terms, self.positive_definite and same)

    def normalize(self, dim: int | Literal["both"]) -> NormalizedGram:
        """The matrix over its sums along ``dim``, which stays accurate where all the entries underflow.

        With ``dim=1`` each row sums to 1, and with ``dim=0`` each column. ``"both"`` gives the root of the product of
        those two matrices. A row or column of zeros stays so.

        Raises:
            ValueError: If entries may be negative; see :meth:`log_sum`.

        Example:
            >>> Gaussian(1.0)([0.0], [100.0, 200.0]).normalize(1) @ torch.tensor([3.0, 7.0])
            tensor([3.])
        """
        if dim != "both" and dim not in (-2, -1, 0, 1):
            raise ValueError(f"dim must be 0, 1 or 'both', got {dim!r}.")
        return NormalizedGram(self._positive(), dim if dim == "both" else dim % 2)

    def centered(self, weights: ArrayLike | None = None, *, distinct: bool = False) -> "LazyGram":
        """The matrix less its row and column means, ``H K H``. It takes one sweep for the means.

        For a product with a kernel that is not radial, the result is float64, in which its parts can cancel.

        Args:
            weights: The means are under these probabilities, one for each row of a square matrix.
            distinct: Leaves the diagonal out of the means and of the result, as unbiased estimators need.
        """
        if weights is not None and distinct:
            raise ValueError("centered takes weights or distinct=True, not both.")
        if self._holds_tensors() and distinct and not self.shape[0] == self.shape[1] > 2:
            raise ValueError(f"distinct=True needs a square matrix with 3 rows or more, got {self}.")
        if weights is not None:
            self._as_columns(weights, 1)  # they serve both sides
        terms, offsets = centred(
            self.terms, None if weights is None else self._as_columns(weights, 0), distinct, self.reducer
        )
        centring = Centring(weights, distinct, offsets)
        return LazyGram(terms, self.positive_definite and not distinct, self.reducer, centring)

    def less_offsets(self, rows: Tensor, columns: Tensor) -> "LazyGram":
        """``K[i, j] - rows[i] - columns[j]``, for (n, 1) and (m, 1) offsets: a block of a larger centred matrix."""
        matrix = self.centrable()
        cast = algebra.once_each(lambda offsets: offsets.to(matrix.dtype))
        if len(matrix.terms) == 1 and matrix.terms[0].gain is None and matrix.terms[0].coefficient == 1:
            return self._with(less_offsets(matrix.terms[0], cast(rows), cast(columns)))
        return self._with((*matrix.terms, Term((algebra.offset_factor(cast(rows), cast(columns)),))))

    def less_level(self, level: Tensor) -> "LazyGram":
        """A square matrix less a scalar, in the dtype of :meth:`centrable`."""
        half = self.terms[0].factors[0].x.new_zeros(self.shape[0], 1).to(self.dtype) + level / 2
        return self.less_offsets(half, half)

    def centrable(self) -> "LazyGram":
        """The matrix in a dtype that survives centring: as it is for one function of the distance, else float64."""
        return self if self.is_radial else self.widened()

    def in_own_units(self) -> tuple["LazyGram", Tensor | float]:
        """The matrix over a constant that keeps its squares within float32's range, and that constant."""
        changed = algebra.in_own_units(self.terms)
        return (self, 1.0) if changed is None else (self._with(changed[0], self.positive_definite), changed[1])

    def __add__(self, other: "LazyGram") -> "LazyGram":
        if not isinstance(other, LazyGram):
            return NotImplemented
        return self._joined(other, self.terms + other.terms)

    def __sub__(self, other: "LazyGram") -> "LazyGram":
        return self + other.__neg__() if isinstance(other, LazyGram) else NotImplemented

    def __neg__(self) -> "LazyGram":
        return self._with(algebra.repeated(self.terms, -1))

    def __mul__(self, other: "LazyGram | NormalizedGram | Tensor | float") -> "LazyGram":
        """The elementwise product with another lazy matrix, or a multiple."""
        if isinstance(other, LazyGram):
            both = None if self.centring is None or other.centring is None else self.centring.times(other.centring)
            return self._joined(other, algebra.multiplied(self.terms, other.terms), both)
        return self * other.as_gram() if isinstance(other, NormalizedGram) else self.scaled(other)

    __rmul__ = __mul__

    def scaled(self, other: Tensor | float) -> "LazyGram":
        """``K * other`` for a scalar, as a call that ``torch.compile`` can follow."""
        if not self._holds_tensors():
            return self._with(algebra.scaled(self.terms, self.terms[0].factors[0].x.new_ones(1, 1).sum() * other))
        gain = other if isinstance(other, Tensor) else torch.ones((), dtype=torch.float64) * other
        if gain.ndim:
            raise ValueError(f"A LazyGram multiplies by a scalar or a LazyGram, got shape {tuple(gain.shape)}.")
        positive = self.positive_definite and (isinstance(other, Tensor) or other >= 0)
        return self._with(algebra.scaled(self.terms, on_device(as_floating(gain), self.device)), positive)

    def operands(self) -> list[Tensor]:
        """The tensors that the matrix is made of, each once."""
        return to_slots(self.terms)[1]

    def with_operands(self, operands: Sequence[Tensor]) -> "LazyGram":
        """The same formula on other tensors, in the order of :meth:`operands`."""
        return self._with(to_tensors(to_slots(self.terms)[0], operands), self.positive_definite)

    def widened(self) -> "LazyGram":
        """The same matrix, evaluated in float64 on every device that has it."""
        return self._with(algebra.mapped(self.terms, to_widest), self.positive_definite)

    def detach(self) -> "LazyGram":
        return self._with(algebra.mapped(self.terms, lambda operand: operand.detach()), self.positive_definite)

    def _with(self, terms: Terms, positive_definite: bool = False) -> "LazyGram":
        return LazyGram(terms, positive_definite, self.reducer)

    def _joined(self, other: "LazyGram", terms: Terms, centring: Centring | None = None) -> "LazyGram":
        if self._holds_tensors() and (self.shape, self.device) != (other.shape, other.device):
            raise ValueError(f"Lazy matrices must match in shape and device, got {self} and {other}.")
        reducer = other.reducer if self.reducer is LOCAL else self.reducer
        return LazyGram(terms, self.positive_definite and other.positive_definite, reducer, centring)

    def _with_rows_along(self, dim: int) -> "LazyGram":
        if dim not in (-2, -1, 0, 1):
            raise ValueError(f"dim must be 0 or 1, got {dim}.")
        return self if dim % 2 else self.T

    def _positive(self) -> "LazyGram":
        return self._with(positive_terms(self.terms), self.positive_definite)

    def _log_row_sums(self) -> Tensor:
        points = self.terms[0].factors[0].y
        return self.reducer.softmax(self.terms, points.new_empty((points.shape[0], 0)))[1]

    def _as_shifts(self, log_weights: ArrayLike | None, dim: int) -> Tensor | None:
        if log_weights is None:
            return None
        column = self._as_columns(log_weights, dim)
        if column.shape[1] != 1:
            raise ValueError(f"log_weighted takes one number for each row or column, got shape {tuple(column.shape)}.")
        return -to_widest(column)

    def _restricted(self, pairs: Pairs) -> "LazyGram":
        return self._with(algebra.restricted(self.terms, pairs))

    def _map(self, rows: Callable[[Tensor], Tensor], columns: Callable[[Tensor], Tensor] | None = None) -> Terms:
        columns = rows if columns is None else columns
        return tuple(
            [
                Term(tuple([factor.map_sides(rows, columns) for factor in term.factors]), *term[1:])
                for term in self.terms
            ]
        )

    def _holds_tensors(self) -> bool:
        """False while a formula is recorded, when there are no sizes to check."""
        return isinstance(self.terms[0].factors[0].x, Tensor)

    def _stationary(self, p: ArrayLike | None, q: ArrayLike | None, distinct: bool) -> tuple[Tensor, ...]:
        """The offsets in which a total under these weights is stationary."""
        centring = self.centring
        if centring is None or centring.matrices != 2 or p is not centring.weights or q is not centring.weights:
            return ()
        return centring.offsets if centring.distinct or not distinct else ()

    def _probabilities(self, given: ArrayLike | None, dim: int) -> Tensor:
        if given is not None:
            return self._as_columns(given, dim)
        one = self.terms[0].factors[0].x.new_ones(self.shape[dim], 1)
        uniform: Tensor = one.to(self.dtype) / self.shape[dim]
        return uniform

    def _as_columns(self, given: Any, dim: int) -> Tensor:
        first = self.terms[0].factors[0]
        points = first.y if dim else first.x
        if not isinstance(points, Tensor):
            return given
        vectors, size = beside(as_tensor(given), points, ("the vector", "the matrix")), points.shape[-2]
        columns = vectors[:, None] if vectors.ndim == 1 else vectors
        if columns.shape[:-1] != points.shape[:-1] or vectors.is_complex():
            raise ValueError(
                f"A matrix of shape {tuple(self.shape)} takes real vectors of shape ({size},) or ({size}, c), "
                f"got {vectors.dtype} of shape {tuple(vectors.shape)}."
            )
        return columns if columns.is_floating_point() else columns.to(self.dtype)


def _shaped(column: Tensor, dim: int, keepdim: bool) -> Tensor:
    """An (n, 1) result of a reduction along ``dim``, in the shape that torch would give it."""
    if not keepdim:
        return column.squeeze(1)
    return column if dim % 2 else column.T


def for_differences(*grams: LazyGram, weights: Tensor | None = None) -> list[LazyGram]:
    """Blocks of one kernel that give any difference of distributions the same norm, and cancel less in it.

    They differ from the given ones by offsets of rows and columns. ``weights`` are the first block's probabilities.
    """
    moved = about_origin([gram.terms for gram in grams], weights)
    return [gram._with(terms) for gram, terms in zip(grams, moved, strict=True)]
