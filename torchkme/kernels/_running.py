"""The state of a ``"running_median"`` bandwidth."""

import torch
from torch import Tensor

from torchkme._autograd import carries_gradient, is_recomputing, is_transformed
from torchkme._inputs import on_device
from torchkme._state import Stateful

MOMENTUM = 0.1


class RunningMedian(Stateful):
    """A moving average of the medians of batches. It is 0 until training has seen one."""

    median: Tensor
    latest: Tensor

    def __init__(self) -> None:
        super().__init__()
        zero = torch.zeros(())
        zero = torch.zeros((), device="cpu") if zero.is_meta else zero  # so that the average starts unset
        self.register_buffer("median", zero)
        self.register_buffer("latest", zero.clone(), persistent=False)

    def current(self, batch_median: Tensor) -> Tensor:
        """The average, or the batch's own median while there is none."""
        median = on_device(self.median, batch_median.device).to(batch_median.dtype)
        return torch.where(median > 0, median, batch_median)

    def forward(self, batch_median: Tensor) -> Tensor:
        """In training, the average moves in proportion to the batch's median, as far as gradients can tell.

        Otherwise a loss would see a gain in rescaling its input that the average then takes back.
        """
        if not self.training:
            return self.current(batch_median)
        constant = batch_median.detach()
        if is_recomputing():
            self._check_is_latest(constant)
        else:
            self._follow(constant.device)
            moved = self.current(constant).lerp(constant, MOMENTUM)
            # A batch that overflowed is skipped by GradScaler, and must leave no trace here either.
            self.median.copy_(torch.where(moved.isfinite(), moved, on_device(self.median, moved.device)))
            self.latest.copy_(constant)
        average = self.current(constant)
        return average * (batch_median / constant) if carries_gradient(batch_median) else average

    def _follow(self, device: torch.device) -> None:
        """An average that stayed on the CPU would wait for the device at every step."""
        if self.median.is_cpu and device.type != "cpu" and not is_transformed():
            with torch.inference_mode(False):
                self.median = self.median.to(device, non_blocking=True)
                self.latest = self.latest.to(device, non_blocking=True)

    def _check_is_latest(self, batch_median: Tensor) -> None:
        if not self.latest.allclose(batch_median.to(self.latest), rtol=0, atol=0, equal_nan=True):
            raise RuntimeError(
                "A running median has moved since the call that this checkpoint repeats, so the gradient would be "
                "wrong. Call the loss outside the checkpoint, or give each call its own kernel."
            )
