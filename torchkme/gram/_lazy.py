"""A Gram matrix that is never stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchkme._backends.profiles import IDENTITY
from torchkme._backends.terms import Factor, Operand, Term, Terms, to_slots, to_tensors
from torchkme._inputs import (
    ArrayLike,
    as_floating,
    as_tensor,
    check_fits,
    check_same_device,
    on_device,
    working_dtype,
)
from torchkme.gram._algebra import multiplied, on_diagonal, restricted, scaled, weighted, widened
from torchkme.gram._reductions import dense, form, product
from torchkme.solvers import Inverse, Solver

Rows = slice | Tensor


# torch.compile can pass a frozen dataclass to `K @ v`; an ordinary object breaks the graph.
@dataclass(frozen=True, eq=False, repr=False)
class LazyGram:
    """The matrix ``K[i, j] = k(x[i], y[j])``, held as its points. Calling a kernel makes one.

    Every operation takes memory linear in n + m, except :meth:`to_dense`, and is differentiable to any order
    in the points, the vectors and the kernel's parameters.

    Example:
        >>> K = Gaussian(1.0)(torch.randn(1000, 3))
        >>> (K @ torch.ones(1000)).shape
        torch.Size([1000])
    """

    terms: Terms
    positive_definite: bool = False  # of the kernel; the matrix is so if it is also symmetric

    __array_ufunc__ = None  # so that NumPy leaves `array @ K` to __rmatmul__

    @property
    def shape(self) -> torch.Size:
        first = self.terms[0].factors[0]
        return torch.Size((first.x.shape[0], first.y.shape[0]))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of results: float64 for float64 points, else float32."""
        return working_dtype(*[factor.x for term in self.terms for factor in term.factors])

    @property
    def device(self) -> torch.device:
        device: torch.device = self.terms[0].factors[0].x.device
        return device

    @property
    def is_symmetric(self) -> bool:
        """Whether rows and columns are the very same points, as in ``k(x)``."""
        return all(term.is_symmetric() for term in to_slots(self.terms)[0])

    @property
    def T(self) -> "LazyGram":
        return LazyGram(tuple([term.transposed() for term in self.terms]), self.positive_definite)

    def __repr__(self) -> str:
        return f"LazyGram(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __matmul__(self, vectors: ArrayLike) -> Tensor:
        """``K @ v`` for v of shape (m,) or (m, c)."""
        vectors = as_tensor(vectors)
        result = product(self.terms, self._as_columns(vectors, 1))
        return result[:, 0] if vectors.ndim == 1 else result

    def __rmatmul__(self, vectors: ArrayLike) -> Tensor:
        return (self.T @ as_tensor(vectors).transpose(0, -1)).transpose(0, -1)

    def bilinear(self, left: ArrayLike, right: ArrayLike | None = None) -> Tensor:
        """``left' K right`` (its trace, for several columns), in one sweep with its gradients.

        ``right`` defaults to ``left``; a symmetric matrix is then swept over one triangle only.
        """
        rows = self._as_columns(as_tensor(left), 0)
        same = right is None and self.shape[0] == self.shape[1]
        columns = rows if same else self._as_columns(as_tensor(left if right is None else right), 1)
        if rows.shape[1] != columns.shape[1]:
            raise ValueError(f"left and right differ in columns: {tuple(rows.shape)} and {tuple(columns.shape)}.")
        return form(weighted(self.terms, rows, columns))

    def solve(self, b: ArrayLike, shift: Tensor | float = 0.0, solver: Solver | None = None) -> Tensor:
        """``(K + shift I)^-1 b`` for b of shape (n,) or (n, c); see :class:`torchkme.solvers.Inverse`.

        The result is float64 where no float32 vector meets the solver's tolerance.
        """
        return Inverse(self, shift, solver)(b)

    def sum(self, dim: int | None = None) -> Tensor:
        """The sum of all entries, or the sums along ``dim``."""
        if dim is None:
            return form(self.terms)
        if dim not in (-2, -1, 0, 1):
            raise ValueError(f"dim must be 0 or 1, got {dim}.")
        return (self if dim % 2 else self.T) @ torch.ones(self.shape[dim], dtype=self.dtype, device=self.device)

    def mean(self, dim: int | None = None) -> Tensor:
        """The mean of all entries, or the means along ``dim``."""
        return self.sum(dim) / (self.shape[0] * self.shape[1] if dim is None else self.shape[dim])

    def diagonal(self) -> Tensor:
        """``k(x[i], y[i])``, in linear time."""
        return dense(self.diagonal_terms())[:, 0]

    def diagonal_terms(self) -> Terms:
        """The diagonal as terms of shape (n, 1), which a form can take along with others."""
        count = min(self.shape[0], self.shape[1])
        if all(factor.argument != "formula" for term in self.terms for factor in term.factors):
            return on_diagonal(self.terms if self.shape[0] == self.shape[1] else self._map(lambda rows: rows[:count]))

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
        entries = dense(terms, backend="torch")[:, 0]
        return (Term((Factor("dot", IDENTITY, entries, entries.new_ones(1, 1)),)),)

    def to_dense(self) -> Tensor:
        """The explicit (n, m) matrix. Refuses one of more than 8 GiB."""
        check_fits("A Gram matrix", self.shape, self.dtype, "Use K @ v, K.sum() or K.solve(), or slice K first.")
        return dense(self.terms)

    def __getitem__(self, index: Rows | tuple[Rows, Rows]) -> "LazyGram":
        """``K[rows]`` or ``K[rows, columns]``: the submatrix, by slices, index vectors or masks."""
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        if any(not isinstance(part, slice) and as_tensor(part).ndim != 1 for part in (rows, columns)):
            raise ValueError(f"A LazyGram takes slices and index vectors, got {index!r}. Use K[i : i + 1].")
        if any(term.pairs != "all" for term in self.terms):
            raise ValueError("Slice a LazyGram before taking its triu() or off_diagonal() part.")
        take_rows = _once_each(lambda tensor: tensor[rows])
        same = rows is columns or (isinstance(rows, slice) and isinstance(columns, slice) and rows == columns)
        take_columns = take_rows if same else _once_each(lambda tensor: tensor[columns])
        return LazyGram(self._map(take_rows, take_columns), self.positive_definite)

    def off_diagonal(self) -> "LazyGram":
        """The matrix with zeros on its diagonal."""
        return LazyGram(restricted(self.terms, "distinct"))

    def triu(self) -> "LazyGram":
        """The part strictly above the diagonal. Its products cost half of the whole matrix's."""
        return LazyGram(restricted(self.terms, "upper"))

    def __add__(self, other: "LazyGram") -> "LazyGram":
        if not isinstance(other, LazyGram):
            return NotImplemented
        return LazyGram(self.terms + other.terms, self._check_alike(other))

    def __mul__(self, other: "LazyGram | Tensor | float") -> "LazyGram":
        """The elementwise product with another lazy matrix, or a multiple."""
        if isinstance(other, LazyGram):
            return LazyGram(multiplied(self.terms, other.terms), self._check_alike(other))
        gain = other if isinstance(other, Tensor) else torch.ones((), dtype=torch.float64) * other
        if gain.ndim:
            raise ValueError(f"A LazyGram multiplies by a scalar or a LazyGram, got shape {tuple(gain.shape)}.")
        positive = self.positive_definite and (isinstance(other, Tensor) or other >= 0)
        return LazyGram(scaled(self.terms, on_device(as_floating(gain), self.device)), positive)

    __rmul__ = __mul__

    def operands(self) -> list[Tensor]:
        """The tensors that the matrix is made of, each once."""
        return to_slots(self.terms)[1]

    def with_operands(self, operands: Sequence[Tensor]) -> "LazyGram":
        """The same formula on other tensors, in the order of :meth:`operands`."""
        return LazyGram(to_tensors(to_slots(self.terms)[0], operands), self.positive_definite)

    def widened(self) -> "LazyGram":
        """The same matrix, evaluated in float64 on every device that has it."""
        return LazyGram(widened(self.terms), self.positive_definite)

    def detach(self) -> "LazyGram":
        return self.with_operands([operand.detach() for operand in self.operands()])

    def _map(self, rows: Callable[[Tensor], Tensor], columns: Callable[[Tensor], Tensor] | None = None) -> Terms:
        return tuple(
            [
                Term(tuple([factor.map_sides(rows, columns or rows) for factor in term.factors]), *term[1:])
                for term in self.terms
            ]
        )

    def _as_columns(self, vectors: Tensor, dim: int) -> Tensor:
        if vectors.ndim not in (1, 2) or vectors.shape[0] != self.shape[dim] or vectors.is_complex():
            raise ValueError(
                f"A matrix of shape {tuple(self.shape)} takes real vectors of shape ({self.shape[dim]},) or "
                f"({self.shape[dim]}, c), got {vectors.dtype} of shape {tuple(vectors.shape)}."
            )
        check_same_device(vectors, self.terms[0].factors[0].x, ("the vector", "the matrix"))
        if not vectors.is_floating_point():
            vectors = vectors.to(self.dtype)
        return vectors[:, None] if vectors.ndim == 1 else vectors

    def _check_alike(self, other: "LazyGram") -> bool:
        """Returns whether both are positive definite."""
        if (self.shape, self.device) != (other.shape, other.device):
            raise ValueError(f"Lazy matrices must match in shape and device, got {self} and {other}.")
        return self.positive_definite and other.positive_definite


def _once_each(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """``change``, giving one result for one tensor, so that symmetric matrices stay recognisably so."""
    done: list[tuple[Tensor, Tensor]] = []

    def lookup(tensor: Tensor) -> Tensor:
        for known, result in done:
            if known is tensor:
                return result
        done.append((tensor, change(tensor)))
        return done[-1][1]

    return lookup
