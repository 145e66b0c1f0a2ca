"""The MMD as a loss, between two batches or between a batch and a fixed reference."""

from torch import Tensor

from torchkme._distributed import Group, reducer_for
from torchkme._inputs import ArrayLike, as_comparable, as_sample, check_count, check_finite, working_dtype
from torchkme.embedding import Embedding
from torchkme.gram import IDENTITY, Factor, Term, averaged, weighted
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import frozen, kernel_or_default, resolved
from torchkme.nn._fitted import FittedModule, State
from torchkme.statistics import mmd2

# As a share of k(x, x). Without it, close landmarks get huge weights of opposite signs, which float32 cannot sum.
_SHIFT = 1e-6


class Reference(State):
    """The embedding ``mean_j weights[j] k(atoms[j], .)`` of a fixed sample. Absent weights are all 1."""

    kernel: Kernel
    atoms: Tensor
    weights: Tensor | None
    biased_term: Tensor  # what the reference alone adds to each estimator
    unbiased_term: Tensor
    error: Tensor


class MMDLoss(FittedModule[Reference]):
    """The squared MMD between two samples, or after :meth:`fit` between one sample and a fixed reference.

    For the arguments, see :func:`torchkme.mmd2`.

    Attributes:
        fitted: After a fit, the reference's ``kernel``, its ``atoms``, and the ``error`` of compressing it: the MMD
            between the landmarks and the whole reference. The root of a biased loss is off by at most that.

    Shape:
        x is (n, d) and y is (m, d). The result is a scalar.

    Example:
        >>> loss = MMDLoss()
        >>> between_batches = loss(torch.randn(64, 2), torch.randn(80, 2))
        >>> from_reference = loss.fit(torch.randn(5000, 2), landmarks=100)(torch.randn(64, 2))
    """

    state_type = Reference

    def __init__(self, kernel: Kernel | None = None, *, unbiased: bool = False, distributed: bool = False) -> None:
        super().__init__()
        self.kernel = kernel_or_default(kernel, own=True)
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
            self.fitted = frozen(_summarise(self.kernel, as_sample(reference, "reference", 2), landmarks))
        return self

    def forward(self, x: ArrayLike, y: ArrayLike | None = None, group: Group = None) -> Tensor:
        if y is not None:
            return mmd2(x, y, self.kernel, unbiased=self.unbiased, distributed=self.distributed, group=group)
        reference, reducer = self.fitted, reducer_for(self.distributed, group)
        if reference is None:
            raise ValueError("y is None, but this MMDLoss has no reference. Pass y, or call fit(reference) first.")
        x = as_sample(reducer.gather(x=x)[0], "x", 2 if self.unbiased else 1)
        x, atoms = as_comparable(x, reference.atoms, ("x", "the reference"))
        kernel, weights = reference.kernel, reference.weights
        block, one = kernel.blocks(x, atoms), x.new_ones((1, 1), dtype=working_dtype(x))
        between = averaged(block(0, 1), -2)
        if weights is not None:
            between = weighted(between, one.expand(x.shape[0], 1), weights)
        own = Term(
            (Factor("dot", IDENTITY, one, one),), reference.unbiased_term if self.unbiased else reference.biased_term
        )
        terms = (*averaged(block(0, 0), 1, self.unbiased), *between, own)
        return reducer.form(terms, nonnegative=not self.unbiased and kernel.is_conditionally_positive)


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
