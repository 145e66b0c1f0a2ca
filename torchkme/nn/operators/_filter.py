"""The kernel Bayes filter: the Bayes rule on each observation, then the sum rule through the dynamics."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from torchkme._columns import columns_of, named
from torchkme._inputs import ArrayLike, as_comparable, as_paired, check_finite, check_fits, to_widest, working_dtype
from torchkme.embedding import Embedding
from torchkme.features import as_query, cross_gram, with_moments
from torchkme.features.tuning import choose, is_default
from torchkme.kernels import Kernel, RadialKernel
from torchkme.kernels.arguments import solvable
from torchkme.nn._fitted import as_scalar
from torchkme.nn.operators._koopman_pairs import Trajectories, as_trajectories
from torchkme.nn.operators._updating import (
    BayesLayer,
    UpdateState,
    as_prior,
    check_evidence,
    half_median,
    prior_importances,
    projected,
    single_weights,
    stacked,
)
from torchkme.solvers import Solver

_WIDEST = 2.0  # the most that a bandwidth of the state may be, in half medians


class _State(UpdateState):
    kernel_state: Annotated[Kernel, "states"]
    previous: Annotated[Tensor, "n p"]
    states: Annotated[Tensor, "n p"]
    dynamics_ridge: Annotated[Tensor | None, ""]  # where it was chosen, and is not prior_ridge


class KernelBayesFilter(BayesLayer[_State]):
    """Tracks a hidden state, with the dynamics and the sensor both learnt from a run in which the state was known.

    Args:
        kernel_state: By default a Gaussian with a bandwidth for each column, chosen to predict the next state.
        kernel_observation: As in :class:`KernelBayesRule`.
        ridge: Likewise. Given both of these, nothing is chosen, and the default ``kernel_state`` is that rule's.
        prior_ridge: Of the prediction and of its density ratio. By default the first is chosen, and the second is
            ``0.5 / n``.
        solver: An exact solver from :mod:`torchkme.solvers`.

    Shape:
        states is (n, p) and observations (n, d), or each is a list of such runs. observed is (t, d). The result is
        a batch of t embeddings on the training states.

    Example:
        >>> states = torch.randn(300, 1).cumsum(0).sin()
        >>> tracker = KernelBayesFilter().fit(states, states + 0.3 * torch.randn(300, 1))
        >>> tracker([0.1, 0.4, torch.nan]).expect().shape
        torch.Size([3, 1])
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
        self.kernel_state = solvable(kernel_state, "kernel_state")
        self.kernel_observation = solvable(kernel_observation, "kernel_observation")

    def fit(self, states: Trajectories, observations: Trajectories) -> "KernelBayesFilter":
        """Chooses the settings and stores the runs, detached.

        No transition spans two runs, and each run's first observation is unused.
        """
        return self._fit(states, observations, stored=True)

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
        gram = cross_gram(state.kernel_observation, observed, state.observations, "observed")
        standard = state.standardised(state.states)
        likelihoods = (gram if standard is None else gram.widened()).to_dense()
        ratios = self._regressions(state, "prior", state.kernel_state, state.states, state.prior_ridge).unweighted
        updates = self._regressions(state, "update", state.kernel_observation, state.observations, state.ridge)
        prior = as_prior(state.states if prior is None else prior, state.kernel_state, state.states)
        atoms, belief, rows = prior.atoms, single_weights(prior), []
        for step, likelihood in enumerate(likelihoods):
            name = f"The prediction for row {step} of observed" if step else "prior"
            if step:
                atoms, belief = state.states, self._predicted(state, state.states, belief, name).to(dtype)
            if not missing[step]:
                importance = prior_importances(ratios, atoms, belief, name, standard).to(dtype)
                regression = updates.weighted(importance)
                if standard is None:
                    belief = regression.weights(likelihood[:, None], likelihood.new_ones(1))[:, 0]
                    check_evidence(belief.sum()[None], "observed", step)
                else:
                    fit = updates.fit(regression, importance, standard.points)
                    check_evidence(fit.at(likelihood[None])[1], "observed", step)
                    belief = fit.weights(likelihood[:, None])[0]
            elif atoms is not state.states:
                belief = projected(ratios, atoms, belief, name)
            belief = (belief / belief.sum()).to(dtype)
            rows.append(belief)
        return Embedding(state.kernel_state, state.states, stacked(rows, state.states))

    def predict(self, belief: ArrayLike | Embedding, context: Sequence[Trajectories] | None = None) -> Embedding:
        """The state one step after ``belief``. As the next call's ``prior``, it continues a run."""
        state = self._state(context)
        belief = as_prior(belief, state.kernel_state, state.states, "belief")
        weights = self._predicted(state, belief.atoms, single_weights(belief, "belief"), "belief")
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

    def _solve(self, states: Tensor, observations: Tensor, previous: Tensor, stored: bool = False) -> _State:
        kernel, dynamics_ridge = half_median(self.kernel_state, states), None
        settings = self._settings_for(states, kernel, observations, stored)
        if settings["matches_moments"] is not None and (self.prior_ridge is None or is_default(self.kernel_state)):
            held = None if self.prior_ridge is None else float(settings["prior_ridge"].detach())
            previous = named(previous, columns_of(states))
            choice = choose(self.kernel_state, previous, states, center=False, kernel_y=kernel, ridge=held)
            if is_default(self.kernel_state):
                assert isinstance(choice.kernel, RadialKernel) and isinstance(kernel, RadialKernel)
                # A column that the next state does not depend on must still carry the prediction into the update.
                choice.kernel.base_bandwidth = torch.minimum(choice.kernel.bandwidth, _WIDEST * kernel.bandwidth)
            kernel, dynamics_ridge = choice.kernel, as_scalar(choice.ridge) if held is None else None
        return _State(kernel_state=kernel, previous=previous, states=states, dynamics_ridge=dynamics_ridge, **settings)

    def _predicted(self, state: _State, atoms: Tensor, belief: Tensor, name: str) -> Tensor:
        """The weights on the training states, one step after these."""
        ridge = state.prior_ridge if state.dynamics_ridge is None else state.dynamics_ridge
        dynamics = self._regressions(state, "dynamics", state.kernel_state, state.previous, ridge)
        if (standard := state.standardised(state.states)) is None:
            return projected(dynamics.unweighted, atoms, belief, name)
        fit = state.cached("next state", lambda: dynamics.fit(dynamics.unweighted, None, standard.points))

        def next_means() -> Tensor:
            return fit.at(cross_gram(state.kernel_state, atoms, state.previous, name).widened())[0]

        means = state.cached("next means", next_means) if atoms is state.states else next_means()
        near = projected(dynamics.unweighted, atoms, to_widest(belief).clamp_min(0), name).clamp_min(0)
        return with_moments(near[None], standard.points, fit.propagated(belief, means, near))[0]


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
