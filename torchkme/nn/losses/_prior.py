"""The MMD between a batch of codes and the standard normal distribution."""

from typing import Any

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_comparable, as_floating, check_count, to_widest, working_dtype
from torchkme._state import Stateful
from torchkme.gram import LOCAL, Group, LazyGram, Total, fused, reducer_for
from torchkme.kernels import Gaussian, normal_grams

_SCALES = (1 / 4, 1 / 2, 1.0, 2.0, 4.0)  # the wide ones reach codes that have strayed, and the narrow ones see detail


def _from_prior(Kzz: LazyGram, Kzp: LazyGram, Kpp: LazyGram, unbiased: bool) -> Total:
    return Kzz.average(distinct=unbiased) - 2 * Kzp.average() + Kpp.average()


_whole = fused(_from_prior)


class GaussianPriorLoss(Stateful):
    """The squared MMD between a sample and N(0, I), in closed form: the prior is not sampled.

    Args:
        kernel: A :class:`~torchkme.kernels.Gaussian`. Its ``"median"`` is the median distance under the prior, about
            ``sqrt(2 d)``, whatever the batch. The default is ``Gaussian(scales=(1 / 4, 1 / 2, 1, 2, 4))``,
            or with slices ``Gaussian(1.0)``.
        slices: Takes the mean over this many random unit directions of the squared MMD between the projected sample
            and N(0, 1), as SIGReg does. Each call draws new ones from torch's global generator, as dropout would. To
            choose them yourself, pass the call ``directions`` of shape (slices, d), which it scales to unit length.
        unbiased: Leaves out the pairs of a point with itself. The result can then be negative.
        distributed: The value of the global batch; see :func:`torchkme.mmd2`. All ranks use the first one's directions.

    Shape:
        z is (n, d) or (n,). The result is a scalar.

    Raises:
        ValueError: If the kernel is not a Gaussian, or its bandwidth is neither given nor ``"median"``.

    Example:
        >>> GaussianPriorLoss(Gaussian(1.0))(torch.zeros(1, 2))
        tensor(0.3333)
        >>> sliced = GaussianPriorLoss(slices=256)(torch.randn(128, 64))
    """

    def __init__(
        self,
        kernel: Gaussian | None = None,
        slices: int | None = None,
        *,
        unbiased: bool = False,
        distributed: bool = False,
    ) -> None:
        super().__init__()
        if kernel is None:
            kernel = Gaussian(scales=_SCALES) if slices is None else Gaussian(1.0)
        if not (isinstance(kernel, Gaussian) and (kernel.is_resolved or kernel.rule == "median")):
            raise ValueError(
                f'kernel must be a Gaussian whose bandwidth is given or "median", got {kernel!r}. For any other, '
                "compare with a sample of the prior: MMDLoss(kernel)(z, torch.randn_like(z))."
            )
        self.kernel, self.slices = kernel, None if slices is None else check_count(slices, "slices")
        self.unbiased, self.distributed = unbiased, distributed

    def forward(self, z: ArrayLike, group: Group = None, *, directions: ArrayLike | None = None) -> Tensor:
        reducer, kernel, unbiased = reducer_for(self.distributed, group), self.kernel, self.unbiased
        if self.distributed:
            (z,) = reducer.gather(z=z)
        z = kernel.ordered(z, "z", 2 if unbiased else 1)
        if self.slices is None:
            if directions is not None:
                raise ValueError("directions were given, but slices is None. Build the loss with slices=their number.")
            return _whole(*normal_grams(kernel, as_floating(z), reducer), unbiased, nonnegative=not unbiased)
        units = _unit_directions(directions, self.slices, z)
        if self.distributed:
            units = reducer.gather(directions=units)[0][: self.slices]
        z = as_floating(z)
        # Autocast leaves a product in float64 alone, in the backward pass too.
        projected = (units @ to_widest(z).T).to(working_dtype(z))
        Kzz, Kzp, Kpp = normal_grams(kernel, projected[..., None], LOCAL)
        return _from_prior(Kzz, Kzp, Kpp, unbiased).value(not unbiased).mean()

    def _settings(self) -> dict[str, Any]:
        return {"sliced": self.slices is not None}  # a bandwidth for scalars would not suit whole codes

    def extra_repr(self) -> str:
        return "" if self.slices is None else f"slices={self.slices}"


def _unit_directions(given: ArrayLike | None, count: int, z: Tensor) -> Tensor:
    if given is None:
        # In one dimension a draw of exactly 0 has no direction, and float32 gives one in some million draws.
        directions = torch.randn(count, z.shape[1], dtype=torch.float32, device=z.device)
        directions = directions + 1e-18 if z.shape[1] == 1 else directions
    else:
        directions = as_floating(as_comparable(z, given, ("z", "directions"))[1])
        if directions.shape[0] != count:
            raise ValueError(f"directions must have one row for each of {count} slices, got {tuple(directions.shape)}.")
    directions = to_widest(directions)
    unit: Tensor = directions / torch.linalg.vector_norm(directions, dim=1, keepdim=True)
    return unit
