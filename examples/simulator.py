"""How was the ball thrown? A posterior from simulations alone, checked against the exact one.

A ball leaves at an unknown angle and speed, and we see roughly how far it flew and how fast it landed. A flat throw
and a steep one go equally far, so the posterior has two modes. A prior that favours steep throws then picks one,
without any new simulation.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import torchkme as kme

LOW, HIGH = torch.tensor([5.0, 8.0]), torch.tensor([85.0, 16.0])  # degrees, metres per second
NOISE = torch.tensor([1.0, 0.6])
OBSERVED = torch.tensor([[11.0, 12.0]])
STEEP_MEAN, STEEP_SPREAD = torch.tensor([60.0, 12.0]), torch.tensor([10.0, 1.3])


def flight(theta: Tensor) -> Tensor:
    """The range and the landing speed, without noise."""
    angle, speed = theta[:, 0].deg2rad(), theta[:, 1]
    return torch.stack([speed**2 * (2 * angle).sin() / 9.81, speed], 1)


def exact_posterior(grid: Tensor, steep: bool) -> Tensor:
    """This toy has a likelihood, which only the check uses."""
    surprise = ((flight(grid) - OBSERVED) / NOISE).square().sum(1)
    if steep:
        surprise += ((grid - STEEP_MEAN) / STEEP_SPREAD).square().sum(1)
    return (-surprise / 2).softmax(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use fewer simulations")
    parser.add_argument("--output", default="simulator.png", help="where to save the picture")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    n = 1000 if arguments.quick else 10_000
    theta = LOW + (HIGH - LOW) * torch.rand(n, 2)
    rule = kme.nn.KernelBayesRule().fit(theta, flight(theta) + NOISE * torch.randn(n, 2))
    priors = {"The simulations' prior": None, "A prior for steep throws": STEEP_MEAN + STEEP_SPREAD * torch.randn(n, 2)}

    angles, speeds = torch.linspace(LOW[0], HIGH[0], 200), torch.linspace(LOW[1], HIGH[1], 200)
    grid = torch.cartesian_prod(angles, speeds)
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
    for panel, (title, prior) in zip(panels, priors.items(), strict=True):
        posterior, exact = rule(OBSERVED, prior)[0], exact_posterior(grid, steep=prior is not None)
        for name, (angle, speed), steep in [
            ("kernel Bayes", posterior.expect(), posterior.expect(lambda theta: theta[:, 0] > 45)),
            ("exact", exact @ grid, exact[grid[:, 0] > 45].sum()),
        ]:
            print(f"{title}, {name}: mean angle {angle:.1f}, mean speed {speed:.2f}, P(angle > 45) {steep:.2f}")
        panel.contourf(angles, speeds, exact.reshape(200, 200).T / exact.max(), [0.02, 0.1, 0.3, 0.6, 1], cmap="Blues")
        panel.scatter(*posterior.sample(200).T, s=6, color="darkorange")
        panel.set(title=title, xlabel="angle (degrees)")
    panels[0].set_ylabel("speed (m/s)")
    figure.suptitle("The exact posterior (blue), and draws from the kernel Bayes rule (orange)")
    figure.savefig(arguments.output, dpi=100)
    plt.close(figure)


if __name__ == "__main__":
    main()
