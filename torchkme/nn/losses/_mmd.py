"""The MMD as a loss, between two batches or between a batch and a fixed reference."""

from collections.abc import Iterator
from numbers import Number
from typing import Annotated

from torch import Tensor

from torchkme._columns import columns_of
from torchkme._inputs import ArrayLike, as_comparable, as_weights, check_count, check_finite, to_widest
from torchkme._progress import Advance, part_of, progress_bar
from torchkme.embedding import Embedding
from torchkme.features import compressed_from, compressed_on
from torchkme.gram import Group, LazyGram, Reducer, Total, fused, reducer_for
from torchkme.kernels import Kernel, encoded_in_batches, has_encoder, without_encoders
from torchkme.kernels.arguments import default_kernel, frozen, kernel_or_default, resolved
from torchkme.nn._fitted import FittedModule, State
from torchkme.statistics import mmd2

_SCALES = (1 / 8, 1 / 4, 1 / 2, 1.0)  # chosen by benchmarks/studies/ladders.py


@fused
def _from_reference(
    Kxx: LazyGram, Kxy: LazyGram, own: Tensor, p: Tensor | None, weights: Tensor | None, unbiased: bool
) -> Total:
    q = None if weights is None else weights / weights.shape[0]
    return (Kxx.average(p, p, distinct=unbiased) - 2 * Kxy.average(p, q)).plus(own)


class Reference(State):
    """The embedding ``mean_j weights[j] k(atoms[j], .)`` of a fixed sample. Absent weights are all 1.

    With an ``example``, one row as it was given, the atoms have been through the kernel's encoders.
    """

    kernel: Annotated[Kernel, "atoms"]
    atoms: Annotated[Tensor, "m d"]
    weights: Annotated[Tensor | None, "m 1"]
    example: Annotated[Tensor | None, "1 columns"]
    biased_term: Annotated[Tensor, ""]  # what the reference alone adds to each estimator
    unbiased_term: Annotated[Tensor, ""]
    error: Annotated[Tensor, ""]

    def forward(self, x: ArrayLike, x_weights: ArrayLike | None, unbiased: bool, reducer: Reducer) -> Tensor:
        kernel, names = self.kernel, ("x", "the reference")
        x, nonnegative = kernel.ordered(x, "x", 2 if unbiased else 1), kernel.is_conditionally_positive and not unbiased
        if self.example is not None:
            kernel, x = without_encoders(kernel, as_comparable(x, self.example, names)[0])
        x, atoms = as_comparable(x, self.atoms, names)
        given = None if x_weights is None else as_weights(x_weights, x, "x_weights", 2 if unbiased else 1)
        Kxx, Kxy, _ = kernel.grams(x, atoms, None, reducer)
        own = self.unbiased_term if unbiased else self.biased_term
        p, weights, dtype = given and given.probabilities, self.weights, Kxx.dtype
        if weights is not None and Kxx.has_linear_part:  # which magnifies the weights' rounding by a squared offset
            Kxx, Kxy, weights = Kxx.widened(), Kxy.widened(), to_widest(weights)
        value = _from_reference(Kxx, Kxy, own, p, weights, unbiased, nonnegative=nonnegative)
        value = value if value.dtype is dtype else value.to(dtype)
        return value if given is None else given.or_nan(value)

    def kernels(self) -> Iterator[tuple[Kernel, Tensor]]:
        yield self.kernel, self.atoms if self.example is None else self.example.expand(2, -1)  # a network may need two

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
            between the landmarks and the whole reference. The root of a biased loss is off by at most that. The
            atoms of a ``Deep`` kernel are its encoder's features.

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

    def fit(
        self, reference: ArrayLike, landmarks: int | ArrayLike | None = None, *, progress: bool | None = None
    ) -> "MMDLoss":
        """Stores a reference for calls without y, and computes its own term once.

        The reference keeps a frozen copy of the kernel, with a median fixed on it, so gradients then reach x only. A
        ``Deep`` kernel encodes the reference here, up to 256 rows at a time in ``eval()`` mode, and a call encodes x
        alone. With ``distributed=True``, fit every rank on the same whole reference.

        Args:
            reference: A sample of shape (m, d), with at least 2 rows.
            landmarks: Compresses the reference to weighted points, on whose number a step's cost then depends
                instead of on m. Give the most points to choose, or the points themselves, in the form of the
                reference's rows. Needs a positive definite kernel.
            progress: Whether to show a progress bar. By default one appears on a terminal after a few seconds.

        Returns:
            This module.

        Raises:
            ValueError: If a value is not finite, or the landmarks do not suit the reference or the kernel. An earlier
                fit then stays in place.
        """
        if landmarks is not None and not self.kernel.is_positive_definite:
            raise ValueError(f"landmarks need a positive definite kernel such as Gaussian(), got {self.kernel}.")
        with self._fitting(), progress_bar("Reference", progress) as bar:
            sample = self.kernel.ordered(reference, "reference", 2)
            check_finite(reference=sample)
            self._store(_summarise(self.kernel, sample, _as_landmarks(landmarks, sample), bar.update))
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


def _as_landmarks(landmarks: int | ArrayLike | None, sample: Tensor) -> int | Tensor | None:
    """A count, the points, or None to keep every row."""
    if landmarks is None:
        return None
    if isinstance(landmarks, Number | str) or getattr(landmarks, "ndim", None) == 0:
        count = check_count(landmarks.item() if hasattr(landmarks, "item") else landmarks, "landmarks")  # type: ignore[arg-type]
        return count if count < len(sample) else None
    points = as_comparable(sample, landmarks, ("reference", "landmarks"))[1]  # type: ignore[arg-type]
    check_finite(landmarks=points)
    return points.to(sample.dtype) if sample.is_floating_point() else points  # float64 centres would slow each step


def _summarise(kernel: Kernel, sample: Tensor, landmarks: int | Tensor | None, advance: Advance) -> Reference:
    m, example, stages = len(sample), None, 1 + has_encoder(kernel) + isinstance(landmarks, int)
    advance = part_of(advance, 1 / stages)
    if has_encoder(kernel):
        kernel, example = frozen(kernel), sample[:1]
        kernel.columns = columns_of(sample) or kernel.columns
        plain, sample = encoded_in_batches(kernel, sample, "reference", advance)
        if isinstance(landmarks, Tensor):
            landmarks = encoded_in_batches(kernel, landmarks, "landmarks", part_of(advance, 0))[1]
    else:
        plain = kernel = frozen(resolved(kernel, sample))
    gram = plain(sample).widened()  # the error is a small difference of two such sums
    distinct = gram.off_diagonal().sum()
    biased, unbiased = (distinct + gram.diagonal().sum()) / m**2, distinct / (m * (m - 1))
    advance(1)
    if landmarks is None:
        atoms, weights, norm, inner = sample, None, biased, biased
    elif isinstance(landmarks, int):
        herded = sample[Embedding(plain, sample).herd(landmarks).indices.unique()]
        atoms, weights, norm, inner = compressed_from(plain, sample, herded, biased, advance)
    else:
        atoms, weights, norm, inner = compressed_on(plain, sample, landmarks)
    return Reference(
        kernel=kernel,
        atoms=atoms,
        weights=None if weights is None else weights[:, None],
        example=example,
        biased_term=norm,
        unbiased_term=norm + (unbiased - biased),
        error=(norm - 2 * inner + biased).clamp_min(0).sqrt(),
    )
