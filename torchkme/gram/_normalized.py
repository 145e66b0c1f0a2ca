"""Gram matrices over their row or column sums, and which matrices have such sums."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from torchkme._autograd import constant_when_compiled, is_readable
from torchkme._backends.profiles import IDENTITY, decode
from torchkme._backends.terms import Factor, Term, Terms
from torchkme._inputs import ArrayLike, as_tensor, as_transposed, to_widest
from torchkme.gram._algebra import scaled, shifted

if TYPE_CHECKING:
    from torchkme.gram._lazy import LazyGram


@dataclass(frozen=True, eq=False, repr=False)  # as LazyGram is, for torch.compile
class NormalizedGram:
    """What :meth:`LazyGram.normalize` returns. It has the methods and operators of a :class:`LazyGram`.

    With ``dim=1``, ``N @ v`` finds the sums in the sweep of the product. Anything else takes a sweep for them first:
    to use them more than once, call :meth:`as_gram`.
    """

    matrix: "LazyGram"
    dim: int | Literal["both"]

    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.matrix.dtype

    @property
    def device(self) -> torch.device:
        return self.matrix.device

    @property
    def T(self) -> "NormalizedGram":
        return NormalizedGram(self.matrix.T, self.dim if self.dim == "both" else 1 - self.dim)

    def as_gram(self) -> "LazyGram":
        """The same matrix as a :class:`LazyGram`, which holds the sums."""
        matrix = self.matrix
        if self.dim == 1:
            return matrix._with(shifted(matrix.terms, matrix._log_row_sums(), None))
        if self.dim == 0:
            return matrix._with(shifted(matrix.terms, None, matrix.T._log_row_sums()))
        rows, is_symmetric = matrix._log_row_sums() / 2, matrix.is_symmetric
        columns = rows if is_symmetric else matrix.T._log_row_sums() / 2
        return matrix._with(shifted(matrix.terms, rows, columns), matrix.positive_definite and is_symmetric)

    def __matmul__(self, vectors: ArrayLike) -> Tensor:
        if self.dim != 1:
            return self.as_gram().__matmul__(vectors)
        vectors = as_tensor(vectors)
        means, _ = self.matrix.reducer.softmax(self.matrix.terms, self.matrix._as_columns(vectors, 1))
        return means.squeeze(1) if vectors.ndim == 1 else means

    def __rmatmul__(self, vectors: ArrayLike) -> Tensor:
        return self.T.__matmul__(as_transposed(vectors)).transpose(0, -1)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(type(self.matrix), name):
            raise AttributeError(f"NormalizedGram has no attribute {name!r}.")
        return getattr(self.as_gram(), name)

    def __getitem__(self, index: Any) -> "LazyGram":
        return self.as_gram()[index]

    def __mul__(self, other: Any) -> "LazyGram":
        return self.as_gram().__mul__(other)

    def __add__(self, other: "LazyGram | NormalizedGram") -> "LazyGram":
        return self.as_gram().__add__(other.as_gram() if isinstance(other, NormalizedGram) else other)

    def __neg__(self) -> "LazyGram":
        return self.as_gram().__neg__()

    def __sub__(self, other: "LazyGram | NormalizedGram") -> "LazyGram":
        return self.__add__(other.__neg__())

    def __rsub__(self, other: "LazyGram") -> "LazyGram":
        return other.__add__(self.__neg__())

    __rmul__, __radd__ = __mul__, __add__

    def __repr__(self) -> str:
        return f"NormalizedGram({self.matrix}, dim={self.dim!r})"


def positive_terms(terms: Terms) -> Terms:
    """The same matrix with its gains moved into shifts, so that they may have any size.

    Raises if an entry may be negative. Where the signs of weights and gains cannot be read, a negative one gives NaN.
    """
    return tuple([_positive(term) for term in terms])


def _positive(term: Term) -> Term:
    weights = [factor for factor in term.factors if _holds_weights(factor)]
    others = [factor for factor in term.factors if not _holds_weights(factor)]
    if any(factor.argument == "formula" for factor in others):
        raise ValueError(
            "log_sum and normalize need positive entries, and cannot tell the sign of a Formula or keep it from "
            "underflowing. Use K.sum(dim).log(), or divide by K.sum(dim)."
        )
    if term.coefficient < 0 or _holds_weights(term.factors[0]) or not all(map(_is_positive, others)):
        raise ValueError(
            "log_sum and normalize need positive entries, but this matrix may have negative ones: it has a Linear, "
            "Polynomial, Energy or Stein kernel, or was centred or subtracted. Use a radial kernel, such as Gaussian."
        )
    if not weights and term.gain is None:
        return term
    signed = [side for factor in weights for side in (factor.x, factor.y) if side.numel()]
    signed += [] if term.gain is None else [term.gain]
    least = torch.stack([to_widest(part.detach().amin()) for part in signed]).amin() if signed else None
    if least is not None and not is_readable(least):
        (term,) = scaled((term,), least.clamp(max=0).sqrt() + 1)
    elif least is not None and least < 0:
        raise ValueError(
            f"log_sum and normalize need positive entries, but a weight, a multiplier or a point of a Linear kernel is "
            f"{least.item():.3g}. For signed weights w, use K.normalize(1) @ w."
        )
    if term.gain is None:
        return term
    gain = to_widest(term.gain)
    unit = gain.detach().clamp(min=torch.finfo(gain.dtype).tiny)
    return shifted((term._replace(gain=gain / unit),), None, -unit.log().expand(term.factors[0].y.shape[0], 1))[0]


def _holds_weights(factor: Factor) -> bool:
    return factor.argument == "dot" and factor.profile == IDENTITY and factor.x_offset is None


def _is_positive(factor: Factor) -> bool:
    return factor.x_offset is None and _is_never_negative(factor.argument, factor.profile)


@constant_when_compiled
def _is_never_negative(argument: str, text: str) -> bool:
    profile = decode(text)
    is_even = profile.family == "power" and profile.power % 2 == 0
    return argument == "shift" or (min(profile.weights) > 0 and (argument == "distance" or is_even))
