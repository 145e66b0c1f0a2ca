"""Double centring, as row and column offsets that backends subtract inside each tile.

A ``centred`` term is the product of two symmetric factors, each centred so that its rows sum to zero over
the term's pairs. The total is then stationary in the offsets, so its gradient may treat them as constants.
Only second derivatives have to follow them. The centred terms of one form all have the same pairs.
"""

from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

from torchkme._backends.profiles import ZERO
from torchkme._backends.terms import Factor, Pairs, Plan, Term, Terms, encode, plan_of


def offset_factor(offsets: Tensor) -> Factor:
    """The symmetric matrix ``-a_i - a_j``, for (n, 1) offsets a."""
    return Factor("dot", ZERO, offsets, offsets, x_offset=offsets, y_offset=offsets)


def bare(matrices: Sequence[Terms], pairs: Pairs = "all") -> Terms:
    """All their terms without gains and coefficients: what offsets are found for."""
    return tuple([Term(term.factors, None, 1, pairs) for terms in matrices for term in terms])


def centred(matrices: Sequence[Terms], offsets: Tensor) -> list[Terms]:
    """Symmetric matrices of tensors, less the (terms, n, 1) offsets of their :func:`bare` terms.

    Tiles centre single factors only. A product of several gets a term of its own for the offsets, and the
    two cancel, so give it in float64.
    """
    remaining, results = list(offsets.unbind()), []
    for terms in matrices:
        result: Terms = ()
        for term in terms:
            own = remaining.pop(0)
            if len(term.factors) == 1:
                result += (Term((Factor(*term.factors[0][:-2], own, own),), *term[1:]),)
            else:
                result += (term, Term((offset_factor(own),), *term[1:]))
        results.append(result)
    return results


def centring_offsets(row_sums: Tensor, pairs: Pairs) -> Tensor:
    """The (n, 1) offsets a for which ``F_ij - a_i - a_j`` has zero row sums; linear in the row sums of F."""
    n = row_sums.shape[-2]
    if pairs == "all":
        return row_sums.sub(row_sums.sum(-2, keepdim=True), alpha=0.5 / n) / n
    return (row_sums - row_sums.sum(-2, keepdim=True) / (2 * (n - 1))) / (n - 2)


@lru_cache(maxsize=1024)
def with_offsets(plan: Plan, first_free: int) -> tuple[Plan, Plan]:
    """The plan with explicit offsets in the slots from ``first_free`` on, and the term that each of those centres."""
    slots: dict[Term, int] = {}
    explicit = []
    for term in plan.terms:
        if term.centred:
            factors = []
            for factor in term.factors:
                slot = slots.setdefault(Term((factor,), pairs=term.pairs), first_free + len(slots))
                factors.append(factor._replace(x_offset=slot, y_offset=slot))
            term = term._replace(factors=tuple(factors), centred=False)
        explicit.append(term)
    return plan_of(encode(explicit)), plan_of(encode(list(slots)))
