"""Double centring, as row and column offsets that backends subtract inside each tile.

A ``centred`` term is the product of two symmetric factors, each centred so that its rows sum to zero over
the term's pairs. The total is then stationary in the offsets, so its gradient may treat them as constants.
Only second derivatives have to follow them.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from torchkme._backends.profiles import ZERO
from torchkme._backends.terms import Factor, Pairs, Term, Terms


def offset_factor(offsets: Tensor) -> Factor:
    """The symmetric matrix ``-a_i - a_j``, for (n, 1) offsets a."""
    return Factor("dot", ZERO, offsets, offsets, x_offset=offsets, y_offset=offsets)


def centred(terms: Terms, offsets_of: Callable[[Terms], Tensor]) -> Terms:
    """Symmetric terms of tensors, each less the offsets that ``offsets_of`` finds for it.

    Tiles centre single factors only. A product of several gets a term of its own for the offsets, and the
    two cancel, so give it in float64.
    """
    result: Terms = ()
    for term in terms:
        offsets = offsets_of((Term(term.factors),))
        if len(term.factors) == 1:
            result += (Term((term.factors[0]._replace(x_offset=offsets, y_offset=offsets),), *term[1:]),)
        else:
            result += (term, Term((offset_factor(offsets),), *term[1:]))
    return result


def centring_offsets(row_sums: Tensor, pairs: Pairs) -> Tensor:
    """The (n, 1) offsets a for which ``F_ij - a_i - a_j`` has zero row sums; linear in the row sums of F."""
    n = row_sums.shape[-2]
    if pairs == "all":
        return (row_sums - row_sums.mean(-2, keepdim=True) / 2) / n
    return (row_sums - row_sums.sum(-2, keepdim=True) / (2 * (n - 1))) / (n - 2)


def with_offsets(
    terms: Sequence[Term], operands: Sequence[Tensor], row_sums: Callable[[Term], Tensor]
) -> tuple[Terms, list[Tensor], dict[Term, int]]:
    """Makes centring explicit. Also returns, for each centred factor as a term, the slot of its offsets."""
    extended, explicit = list(operands), []
    slots: dict[Term, int] = {}
    for term in terms:
        if term.centred:
            factors = []
            for factor in term.factors:
                alone = Term((factor,), pairs=term.pairs)
                if alone not in slots:
                    slots[alone] = len(extended)
                    extended.append(centring_offsets(row_sums(alone), term.pairs))
                factors.append(factor._replace(x_offset=slots[alone], y_offset=slots[alone]))
            term = term._replace(factors=tuple(factors), centred=False)
        explicit.append(term)
    return tuple(explicit), extended, slots
