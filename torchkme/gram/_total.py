"""Sums of lazy matrices that are not taken yet."""

from dataclasses import dataclass

from torch import Tensor

from torchkme._backends.profiles import IDENTITY, Profile
from torchkme._backends.terms import Factor, Term, Terms
from torchkme.gram._algebra import repeated
from torchkme.gram._reductions import LOCAL, Reducer

_ONE_AT_ZERO = Profile("exp").encode()


@dataclass(frozen=True, eq=False, repr=False)
class Total:
    """A number that :meth:`LazyGram.average` or :meth:`LazyGram.total` stands for.

    Totals of matrices of any shapes add, subtract, and take whole multiples. :meth:`value` then takes the whole
    expression in one call of the engine, which lets it cancel in float64.
    """

    terms: Terms
    reducer: Reducer
    stationary: tuple[Tensor, ...] = ()

    def value(self, nonnegative: bool = False) -> Tensor:
        """With ``nonnegative``, a value that only rounding can have made negative is raised to 0."""
        return self.reducer.form(self.terms, nonnegative, self.stationary)

    def plus(self, scalar: Tensor) -> "Total":
        one = self.terms[0].factors[0].x.new_ones(1, 1)
        # Linear terms are summed apart from the others, and may be huge, so what cancels them must be linear too.
        is_linear = any(term.is_linear() for term in self.terms)
        factor = Factor("dot", IDENTITY, one, one) if is_linear else Factor("distance", _ONE_AT_ZERO, one, one)
        return Total((*self.terms, Term((factor,), scalar)), self.reducer)

    def __add__(self, other: "Total") -> "Total":
        return Total(self.terms + other.terms, other.reducer if self.reducer is LOCAL else self.reducer)

    def __sub__(self, other: "Total") -> "Total":
        return self + -1 * other

    def __rmul__(self, count: int) -> "Total":
        if not isinstance(count, int):
            raise TypeError(f"A Total takes whole multiples, got {count!r}. Scale its matrix, or its value().")
        return Total(repeated(self.terms, count), self.reducer, self.stationary)
