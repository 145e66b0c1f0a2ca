"""Pictures of results. Each function draws on an ``Axes``, the current one by default, and returns it.

This module needs matplotlib, the ``plot`` extra, and is imported on first use.
"""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Circle
from torch import Tensor

from torchkme._inputs import ArrayLike, as_tensor
from torchkme.embedding import Embedding
from torchkme.gram import spread_rows
from torchkme.nn import Koopman
from torchkme.significance import PermutationResult
from torchkme.stream import DriftReport

_MOST_ATOMS_SHOWN = 300
_MARGIN = 0.15  # of the atoms' range, on each side


@torch.no_grad()
def witness(first: Embedding, second: Embedding, ax: Axes | None = None) -> Axes:
    """Where two distributions differ: positive (red) where ``first`` has more mass. For 1 or 2 dimensions."""
    function = first.witness(second)
    atoms = function.atoms.to(function.weights.dtype)
    if atoms.shape[1] > 2 or function.batch_shape:
        raise ValueError(
            f"witness draws single embeddings in 1 or 2 dimensions, got {function}. "
            "Index a batch, or project with pushforward(lambda atoms: atoms[:, :2])."
        )
    ax = ax or plt.gca()
    steps = torch.linspace(-_MARGIN, 1 + _MARGIN, 400 if atoms.shape[1] == 1 else 90, device=atoms.device)
    low, high = atoms.aminmax(dim=0)
    grid = low + steps[:, None] * (high - low).masked_fill(high == low, 1)
    if atoms.shape[1] == 1:
        ax.axhline(0, color="0.7", linewidth=0.8)
        ax.plot(_array(grid), _array(function(grid)), color="k")
        ax.set_ylabel("witness")
    else:
        values = _array(function(torch.cartesian_prod(*grid.T)).view(len(grid), -1).T)
        levels = np.linspace(-1, 1, 22) * (np.abs(values).max() or 1)
        filled = ax.contourf(*_array(grid.T), values, levels, cmap="RdBu_r")
        ax.figure.colorbar(filled, ax=ax, label="witness", format="%.2f")
    for name, embedding, colour in (("first", first, "C3"), ("second", second, "C0")):
        n = len(embedding.atoms)
        shown = _array(embedding.atoms[spread_rows(min(n, _MOST_ATOMS_SHOWN), n, atoms.device)])
        if atoms.shape[1] == 1:
            height = np.full(len(shown), 0.06 if name == "first" else 0.02)
            ax.plot(shown, height, "|", color=colour, alpha=0.5, label=name, transform=ax.get_xaxis_transform())
        else:
            ax.scatter(shown[:, 0], shown[:, 1], s=9, color=colour, edgecolors="white", linewidths=0.3, label=name)
    ax.legend()
    return ax


def null_distribution(result: PermutationResult, ax: Axes | None = None) -> Axes:
    """A test's null draws, and where its statistic falls among them."""
    ax = ax or plt.gca()
    ax.hist(_array(result.null), bins=30, color="0.6", label=result.method)
    ax.axvline(result.statistic, color="C3", label=f"observed, p = {result.pvalue:.3g}")
    ax.set(xlabel=result.name, ylabel="draws")
    ax.locator_params("x", nbins=5)
    ax.legend()
    return ax


def koopman_spectrum(spectrum: Koopman | ArrayLike, ax: Axes | None = None, *, count: int = 10) -> Axes:
    """Eigenvalues and the unit circle; slow modes lie near it. Takes them, or a fitted model's first ``count``."""
    eigenvalues = _array(spectrum.eigenvalues(count) if isinstance(spectrum, Koopman) else as_tensor(spectrum))
    ax = ax or plt.gca()
    ax.add_patch(Circle((0, 0), 1, fill=False, color="0.7", linewidth=0.8))
    ax.scatter(eigenvalues.real, eigenvalues.imag, zorder=2)
    ax.set(xlabel="real part", ylabel="imaginary part", aspect="equal")
    return ax


def drift_trace(reports: DriftReport | Sequence[DriftReport], ax: Axes | None = None) -> Axes:
    """A drift detector's statistic, threshold and alarms, from the reports of its updates."""
    reports = [reports] if isinstance(reports, DriftReport) else reports
    if not reports:
        raise ValueError("reports is empty. Pass what DriftDetector.update returned, or a list of those.")
    rows = np.concatenate([report.start + np.arange(len(report.statistics)) for report in reports])
    statistics = _array(torch.cat([report.statistics for report in reports]))
    alarmed = np.isin(rows, [row for report in reports for row in report.alarms])
    ax = ax or plt.gca()
    ax.plot(rows, statistics, linewidth=0.8)
    ax.axhline(reports[-1].threshold, color="k", linestyle="--", linewidth=0.8, label="threshold")
    ax.plot(rows[alarmed], statistics[alarmed], "v", color="C3", label="alarms")
    ax.set(xlabel="row", ylabel=f"{reports[-1].name} of the window")
    ax.legend(loc="upper left")
    return ax


def _array(values: Tensor) -> np.ndarray:
    return values.to(torch.promote_types(values.dtype, torch.float32)).numpy(force=True)
