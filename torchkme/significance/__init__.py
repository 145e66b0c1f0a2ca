"""Answers with their uncertainty: hypothesis tests, and guaranteed bounds."""

from torchkme.significance._bounds import Bounds, mmd2_bounds
from torchkme.significance._independence import independence_test
from torchkme.significance._result import PermutationResult
from torchkme.significance._two_sample import two_sample_test

__all__ = ["Bounds", "PermutationResult", "independence_test", "mmd2_bounds", "two_sample_test"]
