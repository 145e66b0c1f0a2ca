"""Lazy Gram matrices, and the differentiable reductions under them."""

from torchkme._backends.profiles import IDENTITY, Profile, decode
from torchkme._backends.terms import Factor, Pairs, Term, Terms
from torchkme.gram._algebra import averaged, involved, multiplied, restricted, scaled, weighted, widened
from torchkme.gram._centred_blocks import centrable, centred_block
from torchkme.gram._centring import bare, centred, centring_offsets, offset_factor
from torchkme.gram._first_order import value_and_gradients, with_shortcut, with_tensor_shortcut
from torchkme.gram._fourier import fourier_sums
from torchkme.gram._lazy import LazyGram
from torchkme.gram._median import EXACT_ROWS, median_distance, spread_rows
from torchkme.gram._reductions import dense, form, product, rewritten_form, row_sums

__all__ = [
    "EXACT_ROWS",
    "IDENTITY",
    "Factor",
    "LazyGram",
    "Pairs",
    "Profile",
    "Term",
    "Terms",
    "averaged",
    "bare",
    "centrable",
    "centred",
    "centred_block",
    "centring_offsets",
    "decode",
    "dense",
    "form",
    "fourier_sums",
    "involved",
    "median_distance",
    "multiplied",
    "offset_factor",
    "product",
    "restricted",
    "rewritten_form",
    "row_sums",
    "scaled",
    "spread_rows",
    "value_and_gradients",
    "weighted",
    "widened",
    "with_shortcut",
    "with_tensor_shortcut",
]
