"""Estimators, as functions of samples."""

from torchkme.statistics._cka_matrix import alignments, cka_matrix, layer_products, named_layers
from torchkme.statistics._dhsic import dhsic
from torchkme.statistics._hsic import cka, hsic
from torchkme.statistics._ksd import PointFunction, ksd2, points_and_scores, score_of
from torchkme.statistics._mmd import mmd, mmd2
from torchkme.statistics._power import mmd_power

__all__ = [
    "PointFunction",
    "alignments",
    "cka",
    "cka_matrix",
    "dhsic",
    "hsic",
    "ksd2",
    "layer_products",
    "mmd",
    "mmd2",
    "mmd_power",
    "named_layers",
    "points_and_scores",
    "score_of",
]
