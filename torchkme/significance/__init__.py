"""Answers with their uncertainty: hypothesis tests, and guaranteed bounds."""

from torchkme.significance._bounds import Bounds, mmd2_bounds
from torchkme.significance._candidates import Candidates, Ladder, ladder_for, warn_if_blind
from torchkme.significance._conditional import conditional_independence_test
from torchkme.significance._goodness_of_fit import goodness_of_fit_test
from torchkme.significance._independence import independence_test
from torchkme.significance._result import PermutationResult, bandwidth_of
from torchkme.significance._serial import check_block, dependence_of
from torchkme.significance._two_sample import two_sample_test

__all__ = [
    "Bounds",
    "Candidates",
    "Ladder",
    "PermutationResult",
    "bandwidth_of",
    "check_block",
    "conditional_independence_test",
    "dependence_of",
    "goodness_of_fit_test",
    "independence_test",
    "ladder_for",
    "mmd2_bounds",
    "two_sample_test",
    "warn_if_blind",
]
