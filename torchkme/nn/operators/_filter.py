"""The kernel Bayes filter: the Bayes rule on each observation, then the sum rule through the dynamics."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from torchkme._columns import columns_of, named
from torchkme._inputs import ArrayLike, as_comparable, as_paired, check_finite, check_fits, working_dtype
from torchkme.embedding import Embedding
from torchkme.features import Regression, as_query, cross_gram
from torchkme.kernels import Kernel
from torchkme.nn._fitted import State
from torchkme.nn.operators._bayes import (
    BayesLayer,
    as_prior,
    check_evidence,
    importances,
    projected,
    single_weights,
    stacked,
)
from torchkme.nn.operators._koopman_pairs import Trajectories, as_trajectories
from torchkme.solvers import Solver


class _State(State):
    kernel_state: Annotated[Kernel, "states"]
    kernel_observation: Annotated[Kernel, "observations"]
    previous: Annotated[Tensor, "n p"]
    states: Annotated[Tensor, "n p"]
    observations: Annotated[Tensor, "n d"]
    ridge: Annotated[Tensor, ""]
    prior_ridge: Annotated[Tensor, ""]


class KernelBayesFilter(BayesLayer[_State]):
    """Tracks a hidden state, with the dynamics and the sensor both learnt from a run in which the state was known.

    Args:
        kernel_state: By default as in :class:`KernelBayesRule`, and so are the other arguments.
        kernel_observation: The kernel on the observations.
        ridge: Of the regression on the observations; by default ``5 / n``.
        prior_ridge: Of the prediction and of its density ratio; by default ``0.5 / n``.
        solver: An exact solver from :mod:`torchkme.solvers`.

    Shape:
        states is (n, p) and observations (n, d), or each is a list of such runs. observed is (t, d). The result is
        a batch of t embeddings on the training states.

    Example:
        >>> tracker = KernelBayesFilter().fit(states, observations)
        >>> estimates = tracker(observed).expect()
    """

    state_type = _State
    _fewest_rows_to_factor = 0  # every step solves again

    def __init__(
        self,
        kernel_state: Kernel | None = None,
        kernel_observation: Kernel | None = None,
        *,
        ridge: Tensor | float | None = None,
        prior_ridge: Tensor | float | None = None,
        solver: Solver | None = None,
    ) -> None:
        super().__init__(ridge, prior_ridge, solver)
        self._set_kernel("kernel_state", kernel_state)
        self._set_kernel("kernel_observation", kernel_observation)

    def fit(self, states: Trajectories, observations: Trajectories) -> "KernelBayesFilter":
        """Stores the runs, detached. No transition spans two runs, and each run's first observation is unused."""
        return self._fit(states, observations)

    def forward(
        self,
        observed: ArrayLike,
        prior: ArrayLike | Embedding | None = None,
        context: Sequence[Trajectories] | None = None,
    ) -> Embedding:
        """The distribution of the state at each step, given the observations up to it.

        Args:
            observed: One row for each step. A row of NaN is a missing observation, so trailing ones forecast.
            prior: A sample or an embedding of the state at the first step; by default the training states.
            context: ``(states, observations)``, to use in place of a fit.
        """
        state = self._state(context)
        observed, missing = _with_gaps(state, observed)
        n, dtype = len(state.states), working_dtype(state.states, observed)
        check_fits("The weights", (len(observed), n), dtype, "Filter in pieces, and join them with predict().")
        likelihoods = cross_gram(state.kernel_observation, observed, state.observations, "observed").to_dense()
        ratios = self._regressions(state, "prior", state.kernel_state, state.states, state.prior_ridge).unweighted
        updates = self._regressions(state, "update", state.kernel_observation, state.observations, state.ridge)
        prior = as_prior(state.states if prior is None else prior, state.kernel_state)
        atoms, belief, rows = prior.atoms, single_weights(prior), []
        for step, likelihood in enumerate(likelihoods):
            name = f"The prediction for row {step} of observed" if step else "prior"
            if step:
                atoms, belief = state.states, projected(self._dynamics(state), state.states, belief, name).to(dtype)
            if not missing[step]:
                importance = importances(projected(ratios, atoms, belief, name)).to(dtype)
                belief = updates.weighted(importance).weights(likelihood[:, None], likelihood.new_ones(1))[:, 0]
                check_evidence(belief.sum()[None], "observed", step)
            elif atoms is not state.states:
                belief = projected(ratios, atoms, belief, name)
            belief = (belief / belief.sum()).to(dtype)
            rows.append(belief)
        return Embedding(state.kernel_state, state.states, stacked(rows, state.states))

    def predict(self, belief: ArrayLike | Embedding, context: Sequence[Trajectories] | None = None) -> Embedding:
        """The state one step after ``belief``. As the next call's ``prior``, it continues a run."""
        state = self._state(context)
        belief = as_prior(belief, state.kernel_state, "belief")
        weights = projected(self._dynamics(state), belief.atoms, single_weights(belief, "belief"), "belief")
        weights = (weights / weights.sum()).to(working_dtype(state.states, belief.weights))
        return Embedding(state.kernel_state, state.states, weights)

    def _parse(self, *data: Any) -> dict[str, Tensor]:
        if len(data) != 2:
            raise ValueError(f"context must be the pair (states, observations), got {len(data)} item(s).")
        states, observations = as_trajectories(data[0], "states"), as_trajectories(data[1], "observations")
        if len(states) != len(observations):
            raise ValueError(
                f"states and observations must hold as many runs, got {len(states)} and {len(observations)}."
            )
        runs = [as_paired(*run, ("states", "observations"), 2) for run in zip(states, observations, strict=True)]
        for run in runs[1:]:
            as_comparable(run[0], runs[0][0], ("states", "its first run"))
            as_comparable(run[1], runs[0][1], ("observations", "its first run"))
        return {
            "states": named(torch.cat([run[1:] for run, _ in runs]), columns_of(states[0])),
            "observations": named(torch.cat([run[1:] for _, run in runs]), columns_of(observations[0])),
            "previous": torch.cat([run[:-1] for run, _ in runs]),
        }

    def _solve(self, states: Tensor, observations: Tensor, previous: Tensor) -> _State:
        settings = self._resolved_settings(len(states), kernel_state=states, kernel_observation=observations)
        return _State(previous=previous, states=states, observations=observations, **settings)

    def _dynamics(self, state: _State) -> Regression:
        return self._regressions(state, "dynamics", state.kernel_state, state.previous, state.prior_ridge).unweighted


def _with_gaps(state: _State, observed: ArrayLike) -> tuple[Tensor, list[bool]]:
    """The observations with a stand-in for each row of NaN, and which rows those are."""
    observed = as_query(state.kernel_observation, observed, state.observations, "observed")
    if not observed.is_floating_point():
        return observed, [False] * len(observed)
    stand_in = state.observations[:1].to(observed.dtype)
    gaps = observed.isnan()
    missing = gaps.all(1)
    if (partial := gaps.any(1) & ~missing).any():
        raise ValueError(
            f"Row {int(partial.nonzero()[0])} of observed is partly NaN. Impute it, or make it all NaN to skip it."
        )
    observed = torch.where(missing[:, None], stand_in.detach(), observed)
    check_finite(observed=observed)
    return observed, missing.tolist()
