"""The slow mode of a particle in a double well, learnt from trajectories and checked against its generator."""

import argparse

import matplotlib.pyplot as plt
import torch

import torchkme as kme

TEMPERATURE, DT, SUBSTEPS, LAG = 0.4, 0.05, 10, 4


def potential(x):
    return (x**2 - 1) ** 2


def simulate(count, length):
    """Overdamped Langevin dynamics: ``count`` trajectories whose rows are DT apart."""
    x, rows, step = torch.randn(count).sign(), [], DT / SUBSTEPS
    for _ in range(length):
        for _ in range(SUBSTEPS):
            x = x - step * 4 * x * (x**2 - 1) + (2 * TEMPERATURE * step) ** 0.5 * torch.randn(count)
        rows.append(x)
    return list(torch.stack(rows, 1)[..., None])


def generator_modes(grid):
    """Timescales and eigenfunctions by finite differences, from the generator's symmetric form."""
    roots, hop = (-potential(grid.double()) / (2 * TEMPERATURE)).exp(), TEMPERATURE / (grid[1] - grid[0]) ** 2
    neighbours = torch.diag(torch.ones_like(roots[1:]), 1) + torch.diag(torch.ones_like(roots[1:]), -1)
    rates, vectors = torch.linalg.eigh(hop * (torch.diag(neighbours @ roots / roots) - neighbours))
    return 1 / rates, vectors * roots.norm() / roots[:, None]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="shorter trajectories")
    parser.add_argument("--output", default="slow_modes.png", help="where to save the picture")
    options = parser.parse_args()

    torch.manual_seed(0)
    trajectories = simulate(120, 100 if options.quick else 2000)
    model = kme.nn.Koopman(lag=LAG).fit(trajectories[:100])
    timescales, residuals = model.timescales(3, DT), model.residuals(3, trajectories[100:])
    grid = torch.linspace(-2, 2, 401)
    true_timescales, true_functions = generator_modes(grid)

    figure, (path, modes, spread) = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
    path.plot(DT * torch.arange(len(trajectories[0])), trajectories[0], linewidth=0.6)
    path.set(title="One of 100 trajectories", xlabel="time", ylabel="x")

    seen = grid.abs() < 1.5
    functions = model.eigenfunctions(3, grid[seen]).real
    for j in (1, 2):
        label = f"timescale {timescales[j]:.3g} (true {true_timescales[j]:.3g}), residual {residuals[j]:.2f}"
        truth = true_functions[seen, j].float()
        modes.plot(grid[seen], functions[:, j], linewidth=2.5, label=label)
        modes.plot(grid[seen], truth * (truth @ functions[:, j]).sign(), "k--", linewidth=1)
        print(f"Mode {j}: {label}")
    modes.legend(frameon=False, loc="upper center")
    modes.set(title="Eigenfunctions, learnt and true (dashed)", xlabel="x", ylim=(-2, 6))

    for steps in (2, 30, 300):
        later = model.propagate([-1.0], steps)
        smoothed = kme.Embedding(kme.kernels.Gaussian(0.3), later.atoms, later.weights)
        spread.plot(grid, smoothed(grid), label=f"time {steps * LAG * DT:g}")
    spread.legend(frameon=False)
    spread.set(title="Where a particle released at -1 will be", xlabel="x")
    figure.savefig(options.output, dpi=80)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
