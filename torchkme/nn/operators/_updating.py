"""What the kernel Bayes rule and the filter share: their settings, and the steps of an update."""

from typing import Annotated, Any, TypeVar

import torch
from torch import Tensor

from torchkme._columns import columns_of, named
from torchkme._inputs import ArrayLike, as_points, as_sample, beside, check_finite, to_widest, working_dtype
from torchkme._text import is_text
from torchkme.embedding import Embedding
from torchkme.features import (
    LowRankRegression,
    MomentFit,
    Moments,
    Regression,
    Standardised,
    cross_gram,
    thin_factor,
    with_moments,
)
from torchkme.features.tuning import choose, is_default
from torchkme.kernels import Gaussian, Kernel
from torchkme.kernels.arguments import resolved
from torchkme.nn._fitted import FittedModule, State, as_scalar, check_ridge
from torchkme.nn.operators._regression import ExactRegression
from torchkme.solvers import Automatic, Solver, exact_solver

_PRIOR_SHIFT = 0.5  # n times the default ridge of a density ratio
_LEAST_COVERAGE = 0.25  # the share of a prior's mass that the training data must account for
_WHOLE_COVERAGE = 0.95  # with less, the prior's moments are not those of its part within the data
_LEAST_EVIDENCE = 0.01  # the sum of a posterior's weights before scaling. It is near 1 inside the data


class UpdateState(State):
    kernel_observation: Annotated[Kernel, "observations"]
    observations: Annotated[Tensor, "n d"]
    ridge: Annotated[Tensor, ""]
    prior_ridge: Annotated[Tensor, ""]
    matches_moments: Annotated[Tensor | None, ""]  # present if it does

    def standardised(self, atoms: Tensor) -> Standardised | None:
        """The parameters or states, if their distributions are given their moments."""
        return None if self.matches_moments is None else self.cached("standardised", lambda: Standardised(atoms))


_State = TypeVar("_State", bound=UpdateState)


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

    def fit(self, regression: Regression, importance: Tensor | None, points: Tensor) -> MomentFit:
        """Of standardised points, by the regression with these importances."""
        return MomentFit(regression, self.shift, importance, points)


class BayesLayer(FittedModule[_State]):
    """The settings of a Bayesian update."""

    takes_text_values = has_lazy_results = True
    kernel_observation: Kernel
    _fewest_rows_to_factor = 1024  # below this, a few dense solves cost less than a low-rank factor

    def __init__(self, ridge: Tensor | float | None, prior_ridge: Tensor | float | None, solver: Solver | None) -> None:
        super().__init__()
        self.ridge = None if ridge is None else check_ridge(ridge)
        self.prior_ridge = None if prior_ridge is None else check_ridge(prior_ridge, "prior_ridge")
        self.solver = exact_solver(solver)

    def _settings_for(self, atoms: Tensor, kernel: Kernel, observations: Tensor, stored: bool) -> dict[str, Any]:
        """The parts of an :class:`UpdateState`, for atoms under their resolved kernel.

        With a given ridge, only a ``stored`` fit searches for a kernel: a step of training must stay cheap.
        """
        own: Kernel = self.kernel_observation
        ridge = None if self.ridge is None else as_scalar(self.ridge)
        searches = ridge is None or bool(stored and is_default(own) and ridge > 0)
        if searches:
            held = None if ridge is None else float(ridge)
            # What an observation leaves open lasts from row to row in a run, or on a sorted grid. It is no noise that
            # neighbours could explain away, as each update sees one observation, so the search must not see the order.
            rows = torch.randperm(len(atoms), generator=torch.Generator().manual_seed(0), device="cpu")
            shuffled = [named(sample[rows], columns_of(sample)) for sample in (observations, atoms)]
            choice = choose(own, *shuffled, center=False, kernel_y=kernel, ridge=held)
            own, ridge = choice.kernel, as_scalar(choice.ridge) if ridge is None else ridge
        return {
            "kernel_observation": own if searches else half_median(own, observations),
            "observations": observations,
            "ridge": ridge,
            "prior_ridge": as_scalar(_PRIOR_SHIFT / len(atoms) if self.prior_ridge is None else self.prior_ridge),
            "matches_moments": torch.tensor(True) if searches and not is_text(atoms) else None,
        }

    def _regressions(self, state: _State, name: str, kernel: Kernel, sample: Tensor, ridge: Tensor) -> Regressions:
        stored = state is self.fitted and len(sample) >= self._fewest_rows_to_factor
        return state.cached(name, lambda: Regressions(kernel, sample, len(sample) * ridge, self.solver, stored))


def half_median(kernel: Kernel, sample: Tensor) -> Kernel:
    """The resolved kernel. A default is at half the median distance, with each column in units of its own median."""
    if not is_default(kernel) or is_text(sample):
        return resolved(kernel, sample)
    result, (points,) = Gaussian("median_per_feature"), as_points([sample])
    units = result.median([points])
    result.columns = columns_of(sample)
    result.base_bandwidth = units * Gaussian().median([points / units]) / 2
    return result


def as_prior(prior: ArrayLike | Embedding, kernel: Kernel, atoms: Tensor, name: str = "prior") -> Embedding:
    """For a layer with this kernel on these training atoms."""
    if isinstance(prior, Embedding):
        prior = prior.ordered_as(kernel, name)
    else:
        prior = Embedding(kernel, beside(as_sample(prior, name), atoms, (name, "the training data")))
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


def prior_importances(
    regression: Regression, atoms: Tensor, weights: Tensor, name: str, standard: Standardised | None
) -> Tensor:
    """A prior's density ratio. The regression blurs a narrow one, which its moments undo if ``standard`` is given."""
    if standard is None:
        return importances(projected(regression, atoms, weights, name))
    ratio = projected(regression, atoms, weights.clamp_min(0), name)  # negative weights only serve the moments
    if ratio.sum() >= _WHOLE_COVERAGE:
        moments = Moments.of(weights[None], standard(atoms))
        ratio = with_moments(to_widest(ratio).clamp_min(0)[None], standard.points, moments)[0]
    return importances(ratio)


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


def stacked(rows: list[Tensor], atoms: Tensor) -> Tensor:
    """The weights of each step, of which there may be none."""
    return torch.stack(rows) if rows else atoms.new_empty((0, len(atoms)), dtype=working_dtype(atoms))


def single_weights(belief: Embedding, name: str = "prior") -> Tensor:
    if belief.batch_shape.numel() != 1:
        raise ValueError(f"{name} must be one distribution here, got a batch of {len(belief)}. Use {name}[-1].")
    return belief.weights.reshape(-1)
