"""Model selection: the bandwidths, the ridge and the noise that suit a table. Every layer chooses here."""

from torchkme.features.tuning._bandwidths import is_default, spreads
from torchkme.features.tuning._choice import Choice, choose
from torchkme.features.tuning._held_out_time import choose_on_held_out_time
from torchkme.features.tuning._leave_one_out import best_residuals, choose_on_grid, target_features
from torchkme.features.tuning._losses import choose_for_loss
from torchkme.features.tuning._observations import Observations, label_numbers, observations
from torchkme.features.tuning._vamp import vamp2

__all__ = [
    "Choice",
    "Observations",
    "best_residuals",
    "choose",
    "choose_for_loss",
    "choose_on_grid",
    "choose_on_held_out_time",
    "is_default",
    "label_numbers",
    "observations",
    "spreads",
    "target_features",
    "vamp2",
]
