"""Lazy Gram matrices, their algebra, and the differentiable reductions under them."""

from torchkme._backends.profiles import IDENTITY, INDICATOR, Profile, decode
from torchkme._backends.terms import Factor, Term, Terms
from torchkme.gram._algebra import multiplied, scaled
from torchkme.gram._alignment import InnerProducts, centred_products
from torchkme.gram._centring import centring_offsets
from torchkme.gram._fourier import fourier_sums
from torchkme.gram._lazy import LazyGram, for_differences
from torchkme.gram._median import median_distance, projections, spread_rows, subsample_ranks, subsample_size
from torchkme.gram._normalized import NormalizedGram
from torchkme.gram._ranks import Group, reducer_for
from torchkme.gram._reductions import LOCAL, Reducer
from torchkme.gram._total import Total
from torchkme.gram.recording import fused

__all__ = [
    "IDENTITY",
    "INDICATOR",
    "LOCAL",
    "Factor",
    "Group",
    "InnerProducts",
    "LazyGram",
    "NormalizedGram",
    "Profile",
    "Reducer",
    "Term",
    "Terms",
    "Total",
    "centred_products",
    "centring_offsets",
    "decode",
    "for_differences",
    "fourier_sums",
    "fused",
    "median_distance",
    "multiplied",
    "projections",
    "reducer_for",
    "scaled",
    "spread_rows",
    "subsample_ranks",
    "subsample_size",
]
