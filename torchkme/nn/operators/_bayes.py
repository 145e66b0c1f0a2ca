"""The kernel Bayes rule, in the importance-weighted form of Xu, Chen, Doucet and Gretton (2022).

The prior's embedding m gives its density ratio to the training parameters, ``r = n (K + n prior_ridge I)^-1 m``.
With r clipped at 0 and scaled to mean 1, the posterior's weights are ``(L + n ridge / r)^-1 l_y``, scaled to sum to 1.
Where the layer chose its settings, r and the weights are then given the moments that the regressions blurred.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Annotated, Any

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, Randomness, as_sample, check_finite, check_fits, working_dtype
from torchkme.embedding import Embedding
from torchkme.embedding.values import Observable, scalars_at, values_at, weighted_sum
from torchkme.features import as_query, cross_gram
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import solvable
from torchkme.nn.operators._conditional import Conditional
from torchkme.nn.operators._updating import (
    BayesLayer,
    UpdateState,
    as_prior,
    check_evidence,
    half_median,
    importances,
    prior_importances,
    single_weights,
    stacked,
)
from torchkme.solvers import Solver

_CHUNK_ENTRIES = 2**21


class _RuleState(UpdateState):
    kernel_theta: Annotated[Kernel, "theta"]
    theta: Annotated[Tensor, "n p"]


class _Posteriors(Embedding):
    """A batch whose means are known, and whose weights are found when read, a few rows at a time."""

    def __init__(
        self, kernel: Kernel, atoms: Tensor, means: Tensor, solve: Callable[[Tensor], Tensor], rows: Tensor
    ) -> None:
        self.kernel, self.atoms = kernel, atoms
        self._means, self._solve, self._rows, self._differentiable = means, solve, rows, torch.is_grad_enabled()

    @cached_property
    def weights(self) -> Tensor:
        check_fits("The weights", (len(self), len(self.atoms)), self._means.dtype, "Use expect(), or fewer queries.")
        with torch.set_grad_enabled(self._differentiable):  # not the mode of whoever happens to read them first
            return torch.cat([self._solve(rows) for rows in self._chunks()])

    @property
    def batch_shape(self) -> torch.Size:
        return self._rows.shape

    def __getitem__(self, index: Any) -> Embedding:
        if "weights" in vars(self):
            return super().__getitem__(index)
        rows = self._rows[index]
        part = _Posteriors(self.kernel, self.atoms, self._means, self._solve, rows.reshape(-1))
        return part if rows.ndim else part.with_weights(part.weights[0])

    def __iter__(self) -> Any:
        return iter(self.with_weights(self.weights))  # one solve for all

    def expect(self, g: Observable | None = None) -> Tensor:
        if g is None:
            return self._means[self._rows]
        if "weights" in vars(self) or len(self._chunks()) == 1:
            return super().expect(g)
        values = values_at(self.atoms, g, "g")
        return torch.cat([weighted_sum(self._solve(rows), values) for rows in self._chunks()])

    def _chunks(self) -> tuple[Tensor, ...]:
        return self._rows.split(max(_CHUNK_ENTRIES // self.atoms.numel(), 1))


class KernelBayesRule(BayesLayer[_RuleState]):
    """Posteriors without a likelihood, from simulated pairs of parameter and observation.

    Unless ``kernel_observation`` and ``ridge`` are both given, the weights are corrected for the kernels' blur, so a
    posterior can be far narrower than the bandwidths. An observation or a prior that lies outside the training data
    raises ``ValueError``.

    Args:
        kernel_theta: By default a Gaussian at half the median distance, with each column in units of its own median.
        kernel_observation: By default a Gaussian with a bandwidth for each column, chosen to predict the parameters.
        ridge: Of the regression on the observations. None chooses it, along with any bandwidth that is a median.
        prior_ridge: Of the prior's density ratio; by default ``0.5 / n``.
        solver: An exact solver from :mod:`torchkme.solvers`.

    Shape:
        theta is (n, p), observations (n, d) and observed (q, d). The result is a batch of q embeddings on theta.

    Example:
        >>> theta = 2 * torch.randn(500, 1)
        >>> rule = KernelBayesRule().fit(theta, theta + torch.randn(500, 1))
        >>> rule([[1.0]], prior=1 + 0.5 * torch.randn(500, 1)).expect().shape
        torch.Size([1, 1])
    """

    state_type = _RuleState
    data_names = ("theta", "observations")

    def __init__(
        self,
        kernel_theta: Kernel | None = None,
        kernel_observation: Kernel | None = None,
        *,
        ridge: Tensor | float | None = None,
        prior_ridge: Tensor | float | None = None,
        solver: Solver | None = None,
    ) -> None:
        super().__init__(ridge, prior_ridge, solver)
        self.kernel_theta = solvable(kernel_theta, "kernel_theta")
        self.kernel_observation = solvable(kernel_observation, "kernel_observation")

    def fit(self, theta: ArrayLike, observations: ArrayLike) -> "KernelBayesRule":
        """Chooses the settings and stores the pairs, detached. To train through the rule, use ``context=``."""
        return self._fit(theta, observations, stored=True)

    def forward(
        self,
        observed: ArrayLike,
        prior: ArrayLike | Embedding | None = None,
        context: Sequence[ArrayLike] | None = None,
        *,
        ratio: Observable | None = None,
    ) -> Embedding:
        """One posterior for each row of ``observed``.

        Args:
            observed: Separate observations. For several of one parameter, see :meth:`sequential`.
            prior: A sample or an embedding; a batch holds one for each row. By default it is the distribution that
                the training parameters were drawn from.
            context: ``(theta, observations)``, to use in place of a fit.
            ratio: In place of ``prior``, its exact density over that of the training parameters, up to a factor: a
                function of theta, or its values.
        """
        state = self._state(context)
        observed = _observed(state, observed)
        if ratio is not None:
            if prior is not None:
                raise ValueError("Give either prior or ratio, not both.")
            return self._posterior(state, observed, _exact_importances(state.theta, ratio))
        if prior is None:
            return self._posterior(state, observed, None)
        prior = as_prior(prior, state.kernel_theta, state.theta)
        if prior.batch_shape.numel() == 1:
            return self._posterior(state, observed, self._importances(state, prior.atoms, prior.weights.reshape(-1)))
        if len(prior) != len(observed):
            raise ValueError(f"A batch of priors needs one row of observed each, got {len(prior)} and {len(observed)}.")
        rows = [
            self._posterior(state, observed[row, None], self._importances(state, prior.atoms, weights), row).weights
            for row, weights in enumerate(prior.weights)
        ]
        return Embedding(state.kernel_theta, state.theta, torch.cat(rows))

    def sample(
        self,
        observed: ArrayLike,
        count: int,
        prior: ArrayLike | Embedding | None = None,
        context: Sequence[ArrayLike] | None = None,
        *,
        ratio: Observable | None = None,
        generator: Randomness = None,
    ) -> Tensor:
        """``count`` random draws from each posterior, (q, count, p); see :meth:`torchkme.Embedding.sample`."""
        return self.forward(observed, prior, context, ratio=ratio).sample(count, generator)

    def sequential(
        self,
        observed: ArrayLike,
        prior: ArrayLike | Embedding | None = None,
        context: Sequence[ArrayLike] | None = None,
    ) -> Embedding:
        """The posterior after each of several independent observations of one parameter; the last has seen all.

        Each step adds its error, and rests on fewer simulations, so keep chains to some tens of observations.
        """
        state = self._state(context)
        importance = None
        rows: list[Tensor] = []
        if prior is not None:
            prior = as_prior(prior, state.kernel_theta, state.theta)
            importance = self._importances(state, prior.atoms, single_weights(prior))
        for row, observation in enumerate(_observed(state, observed)):
            if rows:
                importance = self._importances(state, state.theta, rows[-1])
            rows.append(self._posterior(state, observation[None], importance, row).weights[0])
        return Embedding(state.kernel_theta, state.theta, stacked(rows, state.theta))

    def _solve(self, theta: Tensor, observations: Tensor, stored: bool = False) -> _RuleState:
        kernel = half_median(self.kernel_theta, theta)
        settings = self._settings_for(theta, kernel, as_sample(observations, "observations"), stored)
        return _RuleState(kernel_theta=kernel, theta=theta, **settings)

    def _importances(self, state: _RuleState, atoms: Tensor, weights: Tensor) -> Tensor:
        regression = self._regressions(state, "prior", state.kernel_theta, state.theta, state.prior_ridge).unweighted
        importance = prior_importances(regression, atoms, weights, "prior", state.standardised(state.theta))
        return importance.to(working_dtype(state.theta, weights))

    def _posterior(self, state: _RuleState, observed: Tensor, importance: Tensor | None, row: int = 0) -> Embedding:
        regressions = self._regressions(state, "update", state.kernel_observation, state.observations, state.ridge)
        regression = regressions.unweighted if importance is None else regressions.weighted(importance)
        if (standard := state.standardised(state.theta)) is None:
            evidence = Conditional(state.kernel_theta, state.theta, regression, observed).mass
            check_evidence(evidence, "observed", row)
            return Conditional(state.kernel_theta, state.theta, regression, observed, evidence)

        fit = regressions.fit(regression, importance, standard.points)
        observed, dtype = observed.clone(), working_dtype(state.theta, state.observations, observed)
        gram = cross_gram(state.kernel_observation, observed, state.observations, "observed").widened()
        means, evidence = fit.at(gram)
        check_evidence(evidence, "observed", row)

        def solve(rows: Tensor) -> Tensor:
            return fit.weights(gram[rows].T.to_dense()).to(dtype)

        means, rows = (standard.origin + standard.unit * means).to(dtype), torch.arange(len(means), device=means.device)
        return _Posteriors(state.kernel_theta, state.theta, means, solve, rows)


def _observed(state: _RuleState, observed: ArrayLike) -> Tensor:
    observed = as_query(state.kernel_observation, observed, state.observations, "observed")
    check_finite(observed=observed)
    return observed


def _exact_importances(theta: Tensor, ratio: Observable) -> Tensor:
    values = scalars_at(theta, ratio, "ratio")
    check_finite(ratio=values)
    if values.min() < 0 or not values.max() > 0:
        raise ValueError(
            f"ratio must be positive somewhere on the training parameters and negative nowhere, got values from "
            f"{values.min():.3g} to {values.max():.3g}. Fit on data that covers the prior."
        )
    return importances(values / values.max()).to(working_dtype(theta))
