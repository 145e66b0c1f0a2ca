"""Lazy Gram matrices, and the differentiable reductions under them."""

from torchkme._backends.profiles import IDENTITY, Profile
from torchkme._backends.terms import Factor, Pairs, Term, Terms
from torchkme.gram._algebra import averaged, multiplied, restricted, scaled, weighted, widened
from torchkme.gram._centring import centred, centring_offsets, offset_factor
from torchkme.gram._first_order import value_and_gradients, with_shortcut, with_tensor_shortcut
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
    "centred",
    "centring_offsets",
    "dense",
    "form",
    "median_distance",
    "multiplied",
    "offset_factor",
    "product",
    "restricted",
    "scaled",
    "spread_rows",
    "value_and_gradients",
    "weighted",
    "widened",
    "with_shortcut",
    "with_tensor_shortcut",
]
