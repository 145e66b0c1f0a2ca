"""Selection as motion of an embedding: the replicator flow, the Price equation, and the natural gradient.

A population is an embedding whose weights are not negative; they are scaled to mass 1. A fitness, rate, trait or
objective is a function of the (n, d) atoms, or its values on them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, check_finite, to_widest, working_dtype
from torchkme.embedding._embedding import Embedding, check_embedding
from torchkme.embedding._fitness import Step, deviations, probabilities, selection_step, tilted
from torchkme.embedding.values import Observable, as_tensor_like, scalars_at, values_at, weighted_sum

_ATOMS_AT_ONCE = 2**15  # whose float64 copies stay in cache
_Change = TypeVar("_Change", Tensor, Embedding)


@dataclass(frozen=True)
class Price(Generic[_Change]):
    """The change over one generation, split by its cause.

    Attributes:
        selection: ``Cov(fitness, trait) / mean fitness``: the fitter parents have more offspring.
        transmission: ``E[fitness * (offspring - trait)] / mean fitness``: offspring differ from their parents.
    """

    selection: _Change
    transmission: _Change

    @property
    def total(self) -> _Change:
        return self.selection + self.transmission


class SelectionKL(NamedTuple):
    """The Kullback-Leibler divergences of one step of selection, in nats.

    Attributes:
        forward: ``KL(after | before)``, the information that the step gains.
        reverse: ``KL(before | after)``, which is infinite if an atom dies out.
    """

    forward: Tensor
    reverse: Tensor


def replicator_flow(population: Embedding, growth_rate: Observable, time: ArrayLike | float) -> Embedding:
    """The exact solution of ``dp/dt = p (rate - mean rate)`` for fixed rates of either sign.

    A vector of times gives a batch.

    Returns:
        The population at that time, with the same atoms.

    Raises:
        ValueError: If a weight is negative, all weights are 0, or the values are not one for each atom.

    Example:
        >>> replicator_flow(Embedding(None, [0.0, 1.0]), lambda x: x, time=1.0).weights
        tensor([0.2689, 0.7311])
    """
    before = probabilities(check_embedding(population, "population").weights)
    rates = scalars_at(population.atoms, growth_rate, "growth_rate")
    after = tilted(before, as_tensor_like(time, before)[..., None] * rates, "time * growth_rate").after()
    return _reweighted(population, after)


def replicator_velocity(population: Embedding, growth_rate: Observable) -> Embedding:
    """``d mu / dt`` under that flow: the covariance operator applied to the rate. Its mass is 0.

    Returns:
        A signed embedding on the same atoms.

    Raises:
        ValueError: If a weight is negative, all weights are 0, or the values are not one for each atom.
    """
    before = probabilities(check_embedding(population, "population").weights)
    rates = scalars_at(population.atoms, growth_rate, "growth_rate")
    return _reweighted(population, deviations(before, rates.to(working_dtype(before, rates))))


def price(
    population: Embedding,
    fitness: Observable | None = None,
    trait: Observable | None = None,
    offspring: Observable | None = None,
    *,
    log_fitness: Observable | None = None,
) -> Price[Tensor]:
    """The Price equation: the change in a trait's mean over one generation.

    Args:
        population: The parents.
        fitness: As in :meth:`Embedding.select`, like ``log_fitness``.
        trait: Of any shape per atom; by default the atom itself.
        offspring: The mean trait of each parent's offspring; by default the parent's.

    Returns:
        A :class:`Price` of tensors, each with the shape of one atom's trait.

    Raises:
        ValueError: If a weight or a fitness is negative or not finite, or no atom survives.

    Example:
        >>> price(Embedding(None, [0.0, 1.0]), fitness=[1.0, 3.0]).total
        tensor([0.2500])
    """
    step = selection_step(check_embedding(population, "population").atoms, population.weights, fitness, log_fitness)
    parents = values_at(population.atoms, trait, "trait")
    dtype = working_dtype(population.weights, parents)
    selection = _sum_of_change(step, parents).to(dtype)
    if offspring is None:
        return Price(selection, torch.zeros_like(selection))
    children = values_at(population.atoms, offspring, "offspring")
    if children.numel() != parents.numel():
        raise ValueError(f"offspring must have the trait's shape {tuple(parents.shape)}, got {tuple(children.shape)}.")
    gaps = to_widest(children.reshape(parents.shape)) - to_widest(parents)
    return Price(selection, weighted_sum(step.after(), gaps).to(dtype))


def price_operator(
    population: Embedding,
    fitness: Observable | None = None,
    offspring: Observable | None = None,
    *,
    log_fitness: Observable | None = None,
) -> Price[Embedding]:
    """The Price equation for all traits at once: the change of the embedding itself.

    A part's inner product with an RKHS function is that part of :func:`price` for the function as a trait.
    ``offspring`` gives each parent's offspring as a point; by default it is the parent.

    Returns:
        A :class:`Price` of embeddings.

    Raises:
        ValueError: If a weight or a fitness is negative or not finite, or no atom survives.
    """
    step = selection_step(check_embedding(population, "population").atoms, population.weights, fitness, log_fitness)
    selected = _reweighted(population, step.after())
    children = selected if offspring is None else selected.pushforward(offspring)
    return Price(_reweighted(population, step.change()), children - selected)


def selection_kl(
    population: Embedding, fitness: Observable | None = None, *, log_fitness: Observable | None = None
) -> SelectionKL:
    """How far :meth:`Embedding.select` moves the population, both ways. It takes that method's arguments.

    Returns:
        A :class:`SelectionKL`.

    Raises:
        ValueError: If a weight or a fitness is negative or not finite, or no atom survives.
    """
    weights = to_widest(check_embedding(population, "population").weights)  # as each sum cancels to first order
    step = selection_step(population.atoms, weights, fitness, log_fitness)
    log_ratio, dies_out = step.log_ratio(), weights.new_zeros((), dtype=torch.bool)
    if log_ratio.min() == -torch.inf:
        extinct = log_ratio == -torch.inf
        log_ratio, dies_out = log_ratio.masked_fill(extinct, 0), (extinct & (step.before > 0)).any(-1)
    forward, reverse = [(own[..., None, :] @ log_ratio[..., None])[..., 0, 0] for own in (step.after(), step.before)]
    reverse = reverse.neg().masked_fill(dies_out, torch.inf)
    return SelectionKL(*[value.clamp_min(0).to(population.weights.dtype) for value in (forward, reverse)])


def natural_gradient(population: Embedding, objective: Observable, statistics: Observable | None = None) -> Tensor:
    """``Cov(T, T)^-1 Cov(T, objective)``: the natural gradient of the mean objective in an exponential family.

    A step of size ``rate`` is ``population.select(log_fitness=lambda x: rate * statistics(x) @ gradient)``.

    Args:
        population: The current member of the family.
        objective: One number per atom.
        statistics: The family's (n, s) sufficient statistics T; by default the atoms. They may be redundant.

    Returns:
        An (s,) tensor, with the batch axes of the weights before it.

    Raises:
        ValueError: If a weight is negative, all weights are 0, or the values are not one for each atom.

    Example:
        >>> natural_gradient(Embedding(None, [0.0, 1.0, 3.0]), lambda x: 2 * x + 5)
        tensor([2.])
    """
    before = probabilities(to_widest(check_embedding(population, "population").weights))
    values = scalars_at(population.atoms, objective, "objective")
    columns = values_at(population.atoms, statistics, "statistics").reshape(len(values), -1)
    heaviest = before.argmax(-1)
    origin = torch.cat([to_widest(columns[heaviest]), to_widest(values[heaviest, None])], -1)[..., None]

    def tables() -> Iterator[tuple[Tensor, Tensor]]:
        """A row for each statistic and for the objective. About the heaviest atom, a constant row is exactly 0."""
        for p, left, last in zip(
            *[part.split(_ATOMS_AT_ONCE, -1) for part in (before, columns.T, values)], strict=True
        ):
            yield p[..., None, :], torch.cat([to_widest(left), to_widest(last[None])]) - origin

    mean = sum(table @ p.mT for p, table in tables())
    centred = ((p, table - mean) for p, table in tables())
    moments = torch.stack([(table[..., :-1, :] * p) @ table.mT for p, table in centred]).sum(0)
    if not moments.isfinite().all():
        check_finite(objective=values, statistics=columns)
    variances = moments.detach().diagonal(0, -2, -1)
    units = variances.masked_fill(variances == 0, 1).rsqrt()[..., None]  # so that redundancy is judged without units
    inverse = torch.linalg.pinv(
        units * moments[..., :-1] * units.mT, rtol=1e3 * torch.finfo(moments.dtype).eps, hermitian=True
    )
    gradient: Tensor = (units * (inverse @ (units * moments[..., -1:])))[..., 0]
    return gradient.to(working_dtype(population.weights, columns))


def _sum_of_change(step: Step, values: Tensor) -> Tensor:
    """A change has mass 0, so it may be summed about any constant. About one of the values, an offset is harmless."""
    change, values = step.change(), values.to(torch.promote_types(working_dtype(step.before), values.dtype))
    origin = values[step.before.reshape(-1, len(values))[0].argmax()].detach()
    parts = zip(change.split(_ATOMS_AT_ONCE, -1), values.split(_ATOMS_AT_ONCE), strict=True)
    return torch.stack([weighted_sum(own, part - origin) for own, part in parts]).sum(0)


def _reweighted(population: Embedding, weights: Tensor) -> Embedding:
    return population.with_weights(weights.to(population.weights.dtype))
