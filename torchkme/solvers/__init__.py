"""Solvers of regularised kernel systems, as objects that carry their tolerances, and the methods inside them."""

from torchkme.solvers._automatic import DENSE_ROWS, Automatic, exact_solver
from torchkme.solvers._base import ConvergenceError, Report, Solver
from torchkme.solvers._cholesky import Cholesky, cholesky_solve, row_products, shifted_cholesky
from torchkme.solvers._conjugate_gradient import ConjugateGradient, iterate
from torchkme.solvers._determinant import log_determinant
from torchkme.solvers._eigenpairs import dense_eigenpairs, eigenpairs
from torchkme.solvers._inverse import Inverse
from torchkme.solvers._krylov import block_size, falling_eigh, krylov_eigenpairs, random_columns
from torchkme.solvers._landmarks import LandmarkBasis, needs_float64, principal_axes
from torchkme.solvers._newton import Loss, Newton, SoftmaxNewton
from torchkme.solvers._nystrom import NormalEquations, Nystrom, pays_to_iterate, solve_directly, solve_iteratively
from torchkme.solvers._pivoting import PivotedCholesky, pivoted_factor
from torchkme.solvers._preconditioner import low_rank_preconditioner
from torchkme.solvers._quadratic import QuadraticForms
from torchkme.solvers._ridge_system import RidgeSystem
from torchkme.solvers._woodbury import Woodbury

__all__ = [
    "DENSE_ROWS",
    "Automatic",
    "Cholesky",
    "ConjugateGradient",
    "ConvergenceError",
    "Inverse",
    "LandmarkBasis",
    "Loss",
    "Newton",
    "NormalEquations",
    "Nystrom",
    "PivotedCholesky",
    "QuadraticForms",
    "Report",
    "RidgeSystem",
    "SoftmaxNewton",
    "Solver",
    "Woodbury",
    "block_size",
    "cholesky_solve",
    "dense_eigenpairs",
    "eigenpairs",
    "exact_solver",
    "falling_eigh",
    "iterate",
    "krylov_eigenpairs",
    "log_determinant",
    "low_rank_preconditioner",
    "needs_float64",
    "pays_to_iterate",
    "pivoted_factor",
    "principal_axes",
    "random_columns",
    "row_products",
    "shifted_cholesky",
    "solve_directly",
    "solve_iteratively",
]
