"""The Koopman operator of a dynamical system, and its Perron-Frobenius adjoint."""

from typing import Annotated, Any, Literal, TypeAlias

import torch
from torch import Tensor

from torchkme._inputs import (
    ArrayLike,
    as_sample,
    beside,
    check_count,
    check_finite,
    check_positive,
    check_rank,
    working_dtype,
)
from torchkme.embedding import Embedding
from torchkme.embedding.values import Observable, values_at
from torchkme.features import FiniteEstimate, GramEstimate, Transitions, as_query, cross_gram, finite_estimate
from torchkme.features.tuning import choose_on_held_out_time, is_default, vamp2
from torchkme.gram import spread_rows
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import resolved, solvable
from torchkme.nn._fitted import FittedModule, State, as_scalar, check_ridge
from torchkme.nn.operators._koopman_pairs import Trajectories, as_pairs
from torchkme.solvers import DENSE_ROWS, Cholesky, Nystrom, Solver, exact_solver

TransferEstimate: TypeAlias = FiniteEstimate | GramEstimate

_MOST_CENTRES = 1024  # beyond so many, a dense eigenproblem is slower than Gram products
_FACTOR_ENTRIES = 2**27
_RESIDUAL_LANDMARKS, _RESIDUAL_RIDGE = 100, 1e-4
_CONSTANT_ROWS = 1024  # on which the constant mode is recognised


class _State(State):
    kernel: Annotated[Kernel, "states"]
    states: Annotated[Tensor, "n d"]
    is_start: Annotated[Tensor, "n"]
    lag: Annotated[Tensor, ""]
    ridge: Annotated[Tensor, ""]
    rank: Annotated[Tensor | None, ""]
    landmarks: Annotated[Tensor | None, "m d"]
    residual_ridge: Annotated[Tensor | None, ""]  # where the kernel or the ridge was chosen

    @property
    def pairs(self) -> Transitions:
        return Transitions(self.states, self.is_start, int(self.lag))


class Koopman(FittedModule[_State]):
    """The linear operator that takes an observable g to its forecast, ``E[g(X[t + lag]) | X[t] = x]``.

    Its eigenfunctions with eigenvalues near 1 are the system's slow modes. It factorises at the first query.

    Args:
        kernel: A positive definite kernel. By default a Gaussian whose bandwidths, one for each column, are chosen.
        ridge: A number, or a scalar tensor or parameter; systems read ``K + n ridge I``. ``"auto"`` chooses it on
            held-out stretches of time, along with any bandwidth that is a median.
        rank: Gives the reduced-rank estimate. Take two more than the modes that you want.
        lag: The number of rows from a state to its successor.
        solver: ``Nystrom(landmarks)`` approximates, in time linear in n. With any other the estimate is exact. By
            default it is exact if both kernel and ridge are given, and else on at most 512 chosen landmarks.
        progress: Shows progress bars; by default after a few seconds.

    Attributes:
        fitted: After a fit, its ``kernel``, ``ridge`` and ``landmarks``.

    Shape:
        A trajectory is (time, d), or (time,) for scalars. Spectra are complex, by falling modulus.
        ``context`` is a trajectory, a list of them, or a tuple ``(x, y)`` of explicit pairs.

    Example:
        >>> x = torch.randn(5000)
        >>> Koopman().fit(x, 0.8 * x + 0.6 * torch.randn(5000)).eigenvalues(2).abs().round(decimals=1)
        tensor([1.0000, 0.8000])
    """

    state_type = _State

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        ridge: Tensor | float | Literal["auto"] = "auto",
        rank: int | None = None,
        lag: int = 1,
        solver: Solver | Nystrom | None = None,
        progress: bool | None = None,
    ) -> None:
        super().__init__()
        self.kernel, self.progress = solvable(kernel), progress
        self.ridge = ridge if isinstance(ridge, str) and ridge == "auto" else check_ridge(ridge)
        self.rank, self.lag = None if rank is None else check_count(rank, "rank"), check_count(lag, "lag")
        self.solver = solver if isinstance(solver, Nystrom | None) else exact_solver(solver)

    def fit(self, trajectory: Trajectories, successors: ArrayLike | None = None) -> "Koopman":
        """Stores one trajectory, a list of them, or states and their ``successors``. No pair spans two trajectories."""
        return self._fit(trajectory, successors, stored=True)

    def forward(self, x_new: ArrayLike, steps: int = 1, g: Observable | None = None, context: Any = None) -> Tensor:
        """The forecast of ``g``, by default of the state, ``steps`` lags after each of q states: (q, ...)."""
        state, estimate = self._estimate(context)
        x_new, values = as_sample(x_new, "x_new", 0), values_at(state.pairs.y, g, "g")
        columns = _real_columns(values).to(working_dtype(state.states, values.real))
        # A constant is its own forecast, but a bounded kernel only approximates one, so the mean goes around the fit.
        level = columns.mean(0) if state.kernel.is_bounded else 0
        coefficients = estimate.pull_back(columns - level, check_count(steps, "steps"))
        forecast = cross_gram(state.kernel, x_new, estimate.centres, "x_new") @ coefficients + level
        forecast = forecast.to(working_dtype(x_new, columns))
        return (_complex_columns(forecast) if values.is_complex() else forecast).reshape(len(x_new), *values.shape[1:])

    def evolve(self, g: Observable | None = None, steps: int = 1, context: Any = None) -> Embedding:
        """The operator applied ``steps`` times to a real ``g``: an RKHS function, or a batch if g has columns.

        Away from the data it falls to 0, where a forecast falls back to the mean of g.
        """
        state, estimate = self._estimate(context)
        values = values_at(state.pairs.y, g, "g")
        if values.is_complex():
            raise ValueError(f"g must be real here, got {values.dtype}. Evolve its real and imaginary parts.")
        coefficients = estimate.pull_back(_real_columns(values), check_count(steps, "steps"))
        return Embedding(state.kernel, estimate.centres, coefficients.T if values.ndim > 1 else coefficients[:, 0])

    def propagate(self, distribution: Embedding | ArrayLike, steps: int = 1, context: Any = None) -> Embedding:
        """The adjoint: where a sample, or an embedding's atoms and weights, will be ``steps`` lags later.

        The result has signed weights on the training successors, and the fitted kernel.
        """
        state, estimate = self._estimate(context)
        if not isinstance(distribution, Embedding):
            sample = beside(as_sample(distribution, "distribution"), state.states, ("distribution", "the fit"))
            distribution = Embedding(state.kernel, sample)
        distribution = distribution.ordered_as(state.kernel, "distribution")
        gram = cross_gram(state.kernel, distribution.atoms, estimate.centres, "distribution").widened()
        values = gram.T @ torch.atleast_2d(distribution.weights).T
        weights = estimate.push_forward(values, check_count(steps, "steps")).T.reshape(*distribution.batch_shape, -1)
        return Embedding(state.kernel, state.pairs.y, weights.to(working_dtype(distribution.weights, state.states)))

    def eigenvalues(self, count: int, context: Any = None) -> Tensor:
        """The ``count`` largest in modulus. With ``context`` they are differentiable, to train an encoder on."""
        state, estimate = self._estimate(context, spectral=True)
        return _eigenpairs(state, estimate, count)[0].to(working_dtype(state.states).to_complex(), copy=True)

    def timescales(self, count: int, dt: float = 1.0, context: Any = None) -> Tensor:
        """The time in which each mode decays by the factor e, where rows are ``dt`` apart.

        It is inf for the constant mode, and for any other that does not decay.
        """
        state, estimate = self._estimate(context, spectral=True)
        values, coefficients = _eigenpairs(state, estimate, count)
        rates = -values.abs().log() / (int(state.lag) * check_positive(dt, "dt"))
        lasting = (rates <= 0) | _is_constant(state, estimate, coefficients)
        return (
            rates.masked_fill(lasting, 1).reciprocal().masked_fill(lasting, torch.inf).to(working_dtype(state.states))
        )

    def eigenfunctions(self, count: int, x_new: ArrayLike) -> Tensor:
        """Their (q, count) values. On the training states each has mean square 1, and its largest value is positive."""
        x_new = as_sample(x_new, "x_new", 0)
        return self._modes(count, x_new, "x_new").to(working_dtype(x_new, self._state().states).to_complex())

    def residuals(
        self, count: int, trajectory: Trajectories, successors: ArrayLike | None = None, *, deterministic: bool = False
    ) -> Tensor:
        """For each mode f, the relative size of ``E[f(y) | x] - eigenvalue f(x)`` on held-out data.

        Above about 0.15, suspect a spurious mode. The expectation is a ridge regression, which removes the noise
        of the dynamics; for a ``deterministic`` system, ``f(y)`` itself gives a sharper test.
        """
        state, estimate = self._estimate(None)
        pairs, modes = self._held_out(count, trajectory, successors)
        errors = modes.y - _eigenpairs(state, estimate, count)[0] * modes.x
        if not deterministic:
            errors = _smoothed(state, pairs, errors)
        sizes = [torch.linalg.vector_norm(part, dim=0) for part in (errors, modes.x)]
        return (sizes[0] / sizes[1]).masked_fill(sizes[1] == 0, torch.inf).to(working_dtype(state.states))

    def score(self, trajectory: Trajectories, successors: ArrayLike | None = None, *, count: int = 4) -> Tensor:
        """The VAMP-2 score of the leading ``count`` modes on held-out data. Higher is better.

        It is the sum of the squared canonical correlations between the modes now and one lag later. True modes score
        the sum of their squared eigenvalues, including 1 for the constant. Compare models at the same lag and count.
        """
        count = min(check_count(count, "count"), int(self._state().is_start.sum()))
        modes = self._held_out(count, trajectory, successors)[1]
        return vamp2(modes.x, modes.y).to(working_dtype(self._state().states))

    def extra_repr(self) -> str:
        ridge = self.ridge.item() if isinstance(self.ridge, Tensor) else self.ridge
        return f"ridge={ridge!r}, rank={self.rank}, lag={self.lag}, solver={self.solver}"

    def _parse(self, *data: Any) -> dict[str, Tensor]:
        trajectory, successors = data[0], (*data, None)[1]
        if len(data) > 2 or (successors is not None and self.lag != 1):
            raise ValueError(
                f"Explicit pairs are two samples, x and y, and need lag=1; got {len(data)} and lag={self.lag}. "
                "Give several trajectories as a list."
            )
        pairs = as_pairs(trajectory, successors, self.lag)
        return {"trajectory": pairs.states, "is_start": pairs.is_start}

    def _solve(self, trajectory: Tensor, is_start: Tensor, stored: bool = False) -> _State:
        kernel, ridge = self.kernel, None if isinstance(self.ridge, str) else as_scalar(self.ridge)
        landmarks = self.solver.landmarks_for(trajectory) if isinstance(self.solver, Nystrom) else None
        residual_ridge = None
        if ridge is None or (stored and is_default(kernel)):  # a step of training with a given ridge must stay cheap
            pairs, held = Transitions(trajectory, is_start, self.lag), None if ridge is None else float(ridge.detach())
            centres = trajectory if isinstance(self.solver, Solver) else landmarks
            kernel, chosen, centres = choose_on_held_out_time(kernel, pairs, held, self.rank, centres, self.progress)
            ridge = as_scalar(chosen) if ridge is None else ridge
            landmarks = centres if self.solver is None else landmarks
            residual_ridge = as_scalar(min(chosen, _RESIDUAL_RIDGE))  # a wide kernel sees its modes at a small ridge
        return _State(
            kernel=resolved(kernel, trajectory),
            states=trajectory,
            is_start=is_start,
            lag=torch.tensor(self.lag),
            ridge=ridge,
            rank=None if self.rank is None else torch.tensor(self.rank),
            landmarks=landmarks,
            residual_ridge=residual_ridge,
        )

    def _estimate(self, context: Any, spectral: bool = False) -> tuple[_State, TransferEstimate]:
        state = self._state(context if isinstance(context, tuple | None) else (context,))
        solver = None if isinstance(self.solver, Nystrom) else self.solver
        if context is None:
            return state, state.cached("estimate", lambda: _stored_estimate(state, solver, self.progress))
        if not spectral and state.rank is None and state.landmarks is None:
            return state, GramEstimate(
                state.kernel, state.pairs, state.ridge, solver, wide=False, progress=self.progress
            )
        estimate = _finite_estimate(state, DENSE_ROWS**2 // len(state.states), self.progress)
        if estimate is None:
            raise ValueError(
                f"A differentiable spectrum of {len(state.states)} states is too large under {state.kernel}. "
                f"Use solver=Nystrom(landmarks), or a context of at most {DENSE_ROWS} states."
            )
        return state, estimate

    def _held_out(
        self, count: int, trajectory: Trajectories, successors: ArrayLike | None
    ) -> tuple[Transitions, Transitions]:
        """The transitions of the states, and of the modes' values."""
        state = self._state()
        pairs = as_pairs(trajectory, successors, int(state.lag))
        states = as_query(state.kernel, pairs.states, state.states, "trajectory")
        pairs = pairs._replace(states=states, is_start=pairs.is_start.to(states.device))
        check_finite(trajectory=pairs.states)
        return pairs, pairs._replace(states=self._modes(count, pairs.states, "trajectory"))

    def _modes(self, count: int, points: Tensor, name: str) -> Tensor:
        state, estimate = self._estimate(None)

        def at(points: Tensor, coefficients: Tensor) -> Tensor:
            return _complex_columns(
                cross_gram(state.kernel, points, estimate.centres, name) @ _real_columns(coefficients)
            )

        def normalised() -> Tensor:
            coefficients = _eigenpairs(state, estimate, count)[1]
            values = at(state.pairs.x, coefficients)
            scales = values.gather(0, values.abs().argmax(0, keepdim=True)).sgn() * values.abs().square().mean(0).sqrt()
            return coefficients / scales.masked_fill(scales == 0, 1)

        return at(points, state.cached(f"modes {count}", normalised))


def _finite_estimate(state: _State, most: int, progress: bool | None) -> FiniteEstimate | None:
    """On the landmarks, or exactly on at most ``most`` of the states."""
    rank, centres = (
        None if state.rank is None else int(state.rank),
        most if state.landmarks is None else state.landmarks,
    )
    return finite_estimate(state.kernel, state.pairs, state.ridge, rank, centres, progress)


def _stored_estimate(state: _State, solver: Solver | None, progress: bool | None) -> TransferEstimate:
    if finite := _finite_estimate(state, min(_MOST_CENTRES, _FACTOR_ENTRIES // len(state.states)), progress):
        return finite
    if solver is None and state.is_start.sum() <= DENSE_ROWS:  # many solves repay a factorisation
        solver = Cholesky()
    estimate = GramEstimate(state.kernel, state.pairs, state.ridge, solver, wide=True, progress=progress)
    return estimate if state.rank is None else estimate.reduced(int(state.rank))


@torch.no_grad()
def _is_constant(state: _State, estimate: TransferEstimate, coefficients: Tensor) -> Tensor:
    """Marks the mode that stands for the constant, if there is one. The ridge pulls its eigenvalue below 1."""
    n = len(state.states)
    points = state.states[spread_rows(min(n, _CONSTANT_ROWS), n, state.states.device)]
    values = _complex_columns(state.kernel(points, estimate.centres) @ _real_columns(coefficients))
    shares = (values.mean(0).abs().square() / values.abs().square().mean(0)).nan_to_num(0)
    # A linear kernel has no constant among its functions, although an offset coordinate may come close to one.
    return (shares == shares.max()) & (shares > (0.5 if state.kernel.is_bounded else 1 - 1e-4))


def _eigenpairs(state: _State, estimate: TransferEstimate, count: int) -> tuple[Tensor, Tensor]:
    count = check_rank(count, "count", int(state.is_start.sum()))
    return state.cached(f"eigenpairs {count}", lambda: estimate.eigenpairs(count))


def _smoothed(state: _State, pairs: Transitions, values: Tensor) -> Tensor:
    """The ridge fit on x of complex values, one row for each pair."""
    x, ridge = pairs.x, as_scalar(_RESIDUAL_RIDGE) if state.residual_ridge is None else state.residual_ridge
    landmarks = x[spread_rows(min(_RESIDUAL_LANDMARKS, len(x)), len(x), x.device)]
    estimate = finite_estimate(state.kernel, pairs, ridge, None, landmarks)
    assert estimate is not None  # landmarks span themselves
    return _complex_columns(estimate.gram @ estimate.pull_back(_real_columns(values), 1))


def _real_columns(values: Tensor) -> Tensor:
    real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return real.reshape(len(values), -1)


def _complex_columns(columns: Tensor) -> Tensor:
    return torch.complex(columns[:, 0::2], columns[:, 1::2])
