"""The MMD as a loss, between two batches or between a batch and a fixed reference."""

from typing import Annotated

from torch import Tensor

from torchkme._inputs import ArrayLike, as_comparable, as_sample, as_weights, check_count, check_finite, working_dtype
from torchkme.embedding import Embedding
from torchkme.gram import Group, LazyGram, Reducer, Total, fused, reducer_for
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import default_kernel, kernel_or_default, resolved
from torchkme.nn._fitted import FittedModule, State
from torchkme.statistics import mmd2

_SCALES = (1 / 8, 1 / 4, 1 / 2, 1.0)  # chosen by benchmarks/studies/ladders.py
# As a share of k(x, x). Without it, close landmarks get huge weights of opposite signs, which float32 cannot sum.
_SHIFT = 1e-6


@fused
def _from_reference(
    Kxx: LazyGram, Kxy: LazyGram, own: Tensor, p: Tensor | None, weights: Tensor | None, unbiased: bool
) -> Total:
    q = None if weights is None else weights / weights.shape[0]
    return (Kxx.average(p, p, distinct=unbiased) - 2 * Kxy.average(p, q)).plus(own)


class Reference(State):
    """The embedding ``mean_j weights[j] k(atoms[j], .)`` of a fixed sample. Absent weights are all 1."""

    kernel: Annotated[Kernel, "atoms"]
    atoms: Annotated[Tensor, "m d"]
    weights: Annotated[Tensor | None, "m 1"]
    biased_term: Annotated[Tensor, ""]  # what the reference alone adds to each estimator
    unbiased_term: Annotated[Tensor, ""]
    error: Annotated[Tensor, ""]

    def forward(self, x: ArrayLike, x_weights: ArrayLike | None, unbiased: bool, reducer: Reducer) -> Tensor:
        x, atoms = as_comparable(self.kernel.ordered(x, "x", 1 + unbiased), self.atoms, ("x", "the reference"))
        given = None if x_weights is None else as_weights(x_weights, x, "x_weights", 1 + unbiased)
        Kxx, Kxy, _ = self.kernel.grams(x, atoms, None, reducer)
        own = self.unbiased_term if unbiased else self.biased_term
        p, nonnegative = given and given.probabilities, self.kernel.is_conditionally_positive and not unbiased
        value = _from_reference(Kxx, Kxy, own, p, self.weights, unbiased, nonnegative=nonnegative)
        return value if given is None else given.or_nan(value)

    def _check(self) -> None:
        super()._check()
        if self.weights is None and self.error != 0:  # format 1 does not list its keys
            raise ValueError("Missing key(s) fitted.weights.")


class MMDLoss(FittedModule[Reference]):
    """The squared MMD between two samples, or after :meth:`fit` between one sample and a fixed reference.

    Args:
        kernel: By default ``Gaussian(scales=(1 / 8, 1 / 4, 1 / 2, 1))``: the mean of Gaussians at those multiples of
            the median distance. The median alone matches the broad shape of the data and misses its detail.
        unbiased: As for :func:`torchkme.mmd2`, like ``distributed`` and the weights and groups of a call.

    Attributes:
        fitted: After a fit, the reference's ``kernel``, its ``atoms``, and the ``error`` of compressing it: the MMD
            between the landmarks and the whole reference. The root of a biased loss is off by at most that.

    Shape:
        x is (n, d), y is (m, d), x_weights is (n,) and y_weights is (m,). x_groups is (n,) or (n, C), and y_groups
        is (m,) or (m, C). The result is a scalar.

    Example:
        >>> loss = MMDLoss()
        >>> between_batches = loss(torch.randn(64, 2), torch.randn(80, 2))
        >>> from_reference = loss.fit(torch.randn(5000, 2), landmarks=100)(torch.randn(64, 2))
    """

    state_type = Reference

    def __init__(self, kernel: Kernel | None = None, *, unbiased: bool = False, distributed: bool = False) -> None:
        super().__init__()
        self.kernel = default_kernel(scales=_SCALES) if kernel is None else kernel_or_default(kernel)
        self.unbiased, self.distributed = unbiased, distributed

    def fit(self, reference: ArrayLike, landmarks: int | None = None) -> "MMDLoss":
        """Stores a reference for calls without y, and computes its own term once.

        The reference keeps a frozen copy of the kernel, with a median fixed on it, so gradients then reach x only.
        With ``distributed=True``, fit every rank on the same whole reference.

        Args:
            reference: A sample of shape (m, d), with at least 2 rows.
            landmarks: Compresses the reference to at most this many weighted rows, on which a step's cost then
                depends instead of on m. Needs a positive definite kernel.
        """
        if landmarks is not None and not self.kernel.is_positive_definite:
            raise ValueError(f"landmarks need a positive definite kernel such as Gaussian(), got {self.kernel}.")
        with self._fitting():
            self._store(_summarise(self.kernel, as_sample(reference, "reference", 2), landmarks))
        return self

    def forward(
        self,
        x: ArrayLike,
        y: ArrayLike | None = None,
        group: Group = None,
        *,
        x_weights: ArrayLike | None = None,
        y_weights: ArrayLike | None = None,
        x_groups: ArrayLike | None = None,
        y_groups: ArrayLike | None = None,
    ) -> Tensor:
        if y is not None:
            return mmd2(
                x,
                y,
                self.kernel,
                unbiased=self.unbiased,
                x_weights=x_weights,
                y_weights=y_weights,
                x_groups=x_groups,
                y_groups=y_groups,
                distributed=self.distributed,
                group=group,
            )
        if self.fitted is None:
            raise ValueError("y is None, but this MMDLoss has no reference. Pass y, or call fit(reference) first.")
        if y_weights is not None:
            raise ValueError("y_weights were given without y. A fitted reference has its own weights.")
        if x_groups is not None or y_groups is not None:
            raise ValueError("Groups were given without y. A fitted reference has none: pass it as y, with y_groups.")
        reducer = reducer_for(self.distributed, group)
        x, x_weights = reducer.gather(x=x, x_weights=x_weights)
        value: Tensor = self._state()(x, x_weights, self.unbiased, reducer)
        return value


def _summarise(kernel: Kernel, sample: Tensor, landmarks: int | None) -> Reference:
    check_finite(reference=sample)
    kernel, m = resolved(kernel, sample), len(sample)
    gram = kernel(sample).widened()  # the error is a small difference of two such sums
    distinct = gram.off_diagonal().sum()
    biased, unbiased = (distinct + gram.diagonal().sum()) / m**2, distinct / (m * (m - 1))
    if landmarks is None or check_count(landmarks, "landmarks") >= m:
        atoms, weights, norm, inner = sample, None, biased, biased
    else:
        atoms, weights, norm, inner = _compress(kernel, sample, landmarks)
    return Reference(
        kernel=kernel,
        atoms=atoms,
        weights=weights,
        biased_term=norm,
        unbiased_term=norm + (unbiased - biased),
        error=(norm - 2 * inner + biased).clamp_min(0).sqrt(),
    )


def _compress(kernel: Kernel, sample: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Herded landmarks, their best weights, and their embedding's inner products with itself and the sample's."""
    atoms = sample[Embedding(kernel, sample).herd(count).indices.unique()]
    gram, values = kernel(atoms).widened(), kernel(atoms, sample).widened().mean(1)
    shift = _SHIFT * (gram.diagonal().mean().item() or 1.0)
    stored = (len(atoms) * gram.solve(values, shift=shift)).to(working_dtype(sample))
    weights = stored.to(values.dtype) / len(atoms)
    return atoms, stored[:, None], gram.bilinear(weights), weights @ values
