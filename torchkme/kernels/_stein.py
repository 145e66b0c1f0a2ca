"""The Stein kernel of a radial kernel, under which a density has the embedding 0."""

from functools import lru_cache

from torch import Tensor

from torchkme._autograd import constant_when_compiled
from torchkme._inputs import working_dtype
from torchkme.gram import IDENTITY, LOCAL, Factor, LazyGram, Reducer, Term, Terms, decode
from torchkme.kernels._bandwidth import RadialKernel
from torchkme.kernels._base import Kernel, Multiple, Sum


def stein_gram(kernel: Kernel, x: Tensor, scores: Tensor, reducer: Reducer | None = None) -> LazyGram:
    """The Gram matrix of the Stein kernel on (n, d) points, given the density's scores there.

    The kernel must be a twice differentiable function of the distance, or a weighted sum of such.
    """
    if isinstance(kernel, Sum):
        return stein_gram(kernel.left, x, scores, reducer) + stein_gram(kernel.right, x, scores, reducer)
    if isinstance(kernel, Multiple):
        return stein_gram(kernel.kernel, x, scores, reducer).scaled(kernel.gain.reshape(()))
    if not isinstance(kernel, RadialKernel) or not _derivatives(kernel.profile):
        raise ValueError(
            "kernel must be a twice differentiable function of the distance, such as Gaussian, "
            f"InverseMultiquadric, Matern with nu of 1.5 or more, or a sum of those; got {kernel}."
        )
    return LazyGram(_radial_terms(kernel, x, scores), True, reducer or LOCAL)


def _radial_terms(kernel: RadialKernel, x: Tensor, scores: Tensor) -> Terms:
    """For ``k = f(r' M r)``, where r is ``x_i - x_j`` and g are the scores:

    ``f g_i.g_j - 2 f' ((g_i - g_j)' M r + tr M) - 4 f'' r' M^2 r``
    """
    (x,), metric, unit = kernel.in_units([x])
    given, partners = metric, scores
    if unit is not None:  # the derivatives are in the points as given
        given, partners = metric / unit.square(), scores / unit.to(working_dtype(scores))
    slope, curvature = _derivatives(kernel.profile)
    half_trace = given.sum() * -0.5 if given.ndim else given * (-0.5 * x.shape[1])
    offsets = half_trace.to(working_dtype(x, scores)).expand(x.shape[0], 1)
    parts = [
        (1, kernel.profile, Factor("dot", IDENTITY, scores, scores)),
        (-2, slope, Factor("cross", IDENTITY, x, x, metric, partners, partners, offsets, offsets)),
        (-4, curvature, Factor("distance", IDENTITY, x, x, metric * given)),
    ]
    return tuple([Term((Factor("distance", f, x, x, metric), weights), None, count) for count, f, weights in parts])


@constant_when_compiled
def _derivatives(profile: str) -> tuple[str, ...]:
    return _cached_derivatives(profile)  # Dynamo would look through a cache on this function itself


@lru_cache(maxsize=1024)
def _cached_derivatives(profile: str) -> tuple[str, ...]:
    """The first two derivatives of a profile, or nothing if its slope is infinite at 0."""
    f = decode(profile)
    is_smooth = f.family != "matern" or f.power > 1
    return (f.derivative().encode(), f.derivative().derivative().encode()) if is_smooth else ()
