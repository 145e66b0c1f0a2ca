"""Solvers of regularised kernel systems, as objects that carry their tolerances."""

from torchkme.solvers._automatic import Automatic
from torchkme.solvers._base import ConvergenceError, Report, Solver
from torchkme.solvers._cholesky import Cholesky
from torchkme.solvers._conjugate_gradient import ConjugateGradient
from torchkme.solvers._inverse import Inverse
from torchkme.solvers._nystrom import Nystrom

__all__ = ["Automatic", "Cholesky", "ConjugateGradient", "ConvergenceError", "Inverse", "Nystrom", "Report", "Solver"]
