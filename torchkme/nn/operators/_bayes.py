"""The kernel Bayes rule, in the importance-weighted form of Xu, Chen, Doucet and Gretton (2022).

The prior's embedding m gives its density ratio to the training parameters, ``r = n (K + n prior_ridge I)^-1 m``.
With r clipped at 0 and scaled to mean 1, the posterior's weights are ``(L + n ridge / r)^-1 l_y``, scaled to sum to 1.
"""

from collections.abc import Sequence
from typing import Annotated, TypeVar

import torch
from torch import Tensor

from torchkme._columns import columns_of
from torchkme._inputs import ArrayLike, as_points, as_sample, check_finite, working_dtype
from torchkme._text import is_text
from torchkme.embedding import Embedding
from torchkme.embedding._values import Observable, scalars_at
from torchkme.features import LowRankRegression, Regression, as_query, cross_gram, thin_factor
from torchkme.kernels import Gaussian, Kernel
from torchkme.kernels._arguments import default_kernel, resolved, solvable
from torchkme.nn._fitted import FittedModule, State, as_scalar, check_ridge
from torchkme.nn.operators._conditional import Conditional
from torchkme.nn.operators._regression import ExactRegression
from torchkme.solvers import Automatic, Solver, exact_solver

_State = TypeVar("_State", bound=State)

_SHIFT, _PRIOR_SHIFT = 5.0, 0.5  # n times the default ridges
_LEAST_COVERAGE = 0.25  # the share of a prior's mass that the training data must account for
_LEAST_EVIDENCE = 0.01  # the sum of a posterior's weights before scaling. It is near 1 inside the data


class Regressions:
    """Regressions on one sample without an intercept, for any importances of mean 1.

    A thin factor carries no gradient, so it serves ``stored`` data only, and only under the automatic solver.
    """

    def __init__(self, kernel: Kernel, x: Tensor, shift: Tensor, solver: Solver, stored: bool) -> None:
        self.kernel, self.x, self.shift, self.solver = kernel, x, shift, solver
        may_factor = stored and isinstance(solver, Automatic) and shift > 0
        self.factor = thin_factor(kernel(x), float(shift), solver) if may_factor else None
        self.unweighted = self.weighted(None)

    def weighted(self, importance: Tensor | None) -> Regression:
        if self.factor is None:
            return ExactRegression(self.kernel, self.x, self.shift, False, self.solver, importance)
        return LowRankRegression(self.kernel, self.x, float(self.shift), self.factor, importance)


class BayesLayer(FittedModule[_State]):
    """The settings of a Bayesian update."""

    takes_text_values = has_lazy_results = True
    _fewest_rows_to_factor = 1024  # below this, a few dense solves cost less than a low-rank factor

    def __init__(self, ridge: Tensor | float | None, prior_ridge: Tensor | float | None, solver: Solver | None) -> None:
        super().__init__()
        self.ridge = None if ridge is None else check_ridge(ridge)
        self.prior_ridge = None if prior_ridge is None else check_ridge(prior_ridge, "prior_ridge")
        self.solver = exact_solver(solver)
        self._defaults: list[Kernel] = []  # not their names, as a user may assign another kernel

    def _set_kernel(self, name: str, kernel: Kernel | None) -> None:
        if kernel is None:
            kernel = default_kernel("median_per_feature")
            self._defaults.append(kernel)
        self.add_module(name, solvable(kernel, name))

    def _resolved_settings(self, rows: int, **samples: Tensor) -> dict[str, Tensor | Kernel]:
        """The ridges, and each named kernel resolved on its sample."""
        settings: dict[str, Tensor | Kernel] = {
            "ridge": as_scalar(_SHIFT / rows if self.ridge is None else self.ridge),
            "prior_ridge": as_scalar(_PRIOR_SHIFT / rows if self.prior_ridge is None else self.prior_ridge),
        }
        for name, sample in samples.items():
            kernel = getattr(self, name)
            settings[name] = (
                _half_median(sample) if kernel in self._defaults and not is_text(sample) else resolved(kernel, sample)
            )
        return settings

    def _regressions(self, state: _State, name: str, kernel: Kernel, sample: Tensor, ridge: Tensor) -> Regressions:
        stored = state is self.fitted and len(sample) >= self._fewest_rows_to_factor
        return state.cached(name, lambda: Regressions(kernel, sample, len(sample) * ridge, self.solver, stored))


def _half_median(sample: Tensor) -> Kernel:
    """A Gaussian at half the median distance, measured with each column in units of its own median."""
    kernel, (points,) = Gaussian("median_per_feature"), as_points([sample])
    units = kernel.median([points])
    kernel.columns = columns_of(sample)
    kernel.base_bandwidth = units * Gaussian().median([points / units]) / 2
    return kernel


def as_prior(prior: ArrayLike | Embedding, kernel: Kernel, name: str = "prior") -> Embedding:
    prior = (
        prior.ordered_as(kernel, name) if isinstance(prior, Embedding) else Embedding(kernel, as_sample(prior, name))
    )
    check_finite(**{name: prior.atoms, f"{name}.weights": prior.weights})
    if not (mass := prior.weights.sum(-1).min()) > 0:
        raise ValueError(f"{name} must be a distribution, but its weights sum to {mass:.3g}.")
    return prior


def projected(regression: Regression, atoms: Tensor, weights: Tensor, name: str) -> Tensor:
    """The distribution with these atoms and (m,) weights, as (n,) weights on the regression's points."""
    values = cross_gram(regression.kernel, atoms, regression.points, name).T @ weights[:, None]
    total = weights.sum()
    result = regression.weights(values, total[None])[:, 0] / total
    if not result.sum() >= _LEAST_COVERAGE:
        raise ValueError(
            f"{name} lies outside the training data, which accounts for only {result.sum():.0%} of its mass. "
            "Fit on data that covers it, or widen the kernel."
        )
    return result


def importances(ratio: Tensor) -> Tensor:
    clipped = ratio.clamp_min(0)
    return clipped / clipped.mean()


def check_evidence(evidence: Tensor, name: str, first_row: int = 0) -> Tensor:
    """The (q,) sums of posterior weights, once none is near 0."""
    weak = ~(evidence >= _LEAST_EVIDENCE)
    if weak.any():
        row = int(weak.nonzero()[0])
        raise ValueError(
            f"Row {first_row + row} of {name} lies outside the training observations that the prior allows: its "
            f"weights sum to {evidence[row]:.2g}. Fit on more data near it, or widen the prior or kernel_observation."
        )
    return evidence


class _RuleState(State):
    kernel_theta: Annotated[Kernel, "theta"]
    kernel_observation: Annotated[Kernel, "observations"]
    theta: Annotated[Tensor, "n p"]
    observations: Annotated[Tensor, "n d"]
    ridge: Annotated[Tensor, ""]
    prior_ridge: Annotated[Tensor, ""]


class KernelBayesRule(BayesLayer[_RuleState]):
    """Posteriors without a likelihood, from simulated pairs of parameter and observation.

    An observation or a prior that lies outside the training data raises ``ValueError``.

    Args:
        kernel_theta: By default a Gaussian at half the median distance, with each column in units of its own median.
        kernel_observation: The same, on the observations.
        ridge: Of the regression on the observations; by default ``5 / n``.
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
        self._set_kernel("kernel_theta", kernel_theta)
        self._set_kernel("kernel_observation", kernel_observation)

    def fit(self, theta: ArrayLike, observations: ArrayLike) -> "KernelBayesRule":
        """Stores the simulated pairs, detached. To train through the rule, use ``context=``."""
        return self._fit(theta, observations)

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
        prior = as_prior(prior, state.kernel_theta)
        if prior.batch_shape.numel() == 1:
            return self._posterior(state, observed, self._importances(state, prior.atoms, prior.weights.reshape(-1)))
        if len(prior) != len(observed):
            raise ValueError(f"A batch of priors needs one row of observed each, got {len(prior)} and {len(observed)}.")
        rows = [
            self._posterior(state, observed[row, None], self._importances(state, prior.atoms, weights), row).weights
            for row, weights in enumerate(prior.weights)
        ]
        return Embedding(state.kernel_theta, state.theta, torch.cat(rows))

    def sequential(
        self,
        observed: ArrayLike,
        prior: ArrayLike | Embedding | None = None,
        context: Sequence[ArrayLike] | None = None,
    ) -> Embedding:
        """The posterior after each of several independent observations of one parameter; the last has seen all.

        A posterior cannot get narrower than the kernel resolves, so keep chains to a handful of observations.
        """
        state = self._state(context)
        importance = None
        rows: list[Tensor] = []
        if prior is not None:
            prior = as_prior(prior, state.kernel_theta)
            importance = self._importances(state, prior.atoms, single_weights(prior))
        for row, observation in enumerate(_observed(state, observed)):
            if rows:
                importance = self._importances(state, state.theta, rows[-1])
            rows.append(self._posterior(state, observation[None], importance, row).weights[0])
        return Embedding(state.kernel_theta, state.theta, stacked(rows, state.theta))

    def _solve(self, theta: Tensor, observations: Tensor) -> _RuleState:
        observations = as_sample(observations, "observations")
        settings = self._resolved_settings(len(theta), kernel_theta=theta, kernel_observation=observations)
        return _RuleState(theta=theta, observations=observations, **settings)

    def _importances(self, state: _RuleState, atoms: Tensor, weights: Tensor) -> Tensor:
        regression = self._regressions(state, "prior", state.kernel_theta, state.theta, state.prior_ridge).unweighted
        return importances(projected(regression, atoms, weights, "prior")).to(working_dtype(state.theta, weights))

    def _posterior(self, state: _RuleState, observed: Tensor, importance: Tensor | None, row: int = 0) -> Embedding:
        regressions = self._regressions(state, "update", state.kernel_observation, state.observations, state.ridge)
        regression = regressions.unweighted if importance is None else regressions.weighted(importance)
        evidence = check_evidence(
            Conditional(state.kernel_theta, state.theta, regression, observed).mass, "observed", row
        )
        return Conditional(state.kernel_theta, state.theta, regression, observed, evidence)


def stacked(rows: list[Tensor], atoms: Tensor) -> Tensor:
    """The weights of each step, of which there may be none."""
    return torch.stack(rows) if rows else atoms.new_empty((0, len(atoms)), dtype=working_dtype(atoms))


def single_weights(belief: Embedding, name: str = "prior") -> Tensor:
    if belief.batch_shape.numel() != 1:
        raise ValueError(f"{name} must be one distribution here, got a batch of {len(belief)}. Use {name}[-1].")
    return belief.weights.reshape(-1)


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
