"""Blocks of doubly centred Gram matrices, given the offsets of the whole."""

import torch
from torch import Tensor

from torchkme._backends.profiles import IDENTITY
from torchkme._backends.terms import Factor, Term
from torchkme.gram._lazy import LazyGram


def _lone_factor(gram: LazyGram) -> Factor | None:
    term, *others = gram.terms
    return None if others or len(term.factors) > 1 or term.gain is not None else term.factors[0]


def centrable(gram: LazyGram) -> LazyGram:
    """The matrix in a dtype that survives centring: as it is for one function of the distance, else float64."""
    factor = _lone_factor(gram)
    return gram if factor is not None and factor.argument == "distance" else gram.widened()


def centred_block(gram: LazyGram, row_offsets: Tensor, column_offsets: Tensor) -> LazyGram:
    """``K_ij - row_offsets_i - column_offsets_j`` for a :func:`centrable` K and offsets of shape (n, 1), (m, 1)."""
    rows = row_offsets.to(gram.dtype)
    columns = rows if column_offsets is row_offsets else column_offsets.to(gram.dtype)
    factor = _lone_factor(gram)
    if factor is not None:  # the tiles subtract them
        return LazyGram((Term((factor._replace(x_offset=rows, y_offset=columns),)),))
    left, right = torch.cat([rows, torch.ones_like(rows)], 1), torch.cat([torch.ones_like(columns), columns], 1)
    return LazyGram((*gram.terms, Term((Factor("dot", IDENTITY, left, right),), coefficient=-1)))
