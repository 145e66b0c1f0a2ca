"""Lazy Gram matrices, and the differentiable reductions under them."""

from torchkme._backends.profiles import IDENTITY, Profile
from torchkme._backends.terms import Factor, Pairs, Term, Terms
from torchkme.gram._algebra import averaged, multiplied, restricted, scaled, weighted
from torchkme.gram._lazy import LazyGram
from torchkme.gram._median import median_distance, spread_rows
from torchkme.gram._reductions import dense, form, product

__all__ = [
    "IDENTITY",
    "Factor",
    "LazyGram",
    "Pairs",
    "Profile",
    "Term",
    "Terms",
    "averaged",
    "dense",
    "form",
    "median_distance",
    "multiplied",
    "product",
    "restricted",
    "scaled",
    "spread_rows",
    "weighted",
]
