"""Three things to do with a distribution once it is a vector: subtract another, compress it, and select on it."""

import argparse

import matplotlib.pyplot as plt
import torch

import torchkme as kme
from torchkme.kernels import Gaussian

KERNEL = Gaussian(0.5)


def ring(count):
    angles = 2 * torch.pi * torch.rand(count)
    return 1.5 * torch.stack([angles.cos(), angles.sin()], 1) + 0.2 * torch.randn(count, 2)


def draw_witness(axes, mu):
    """The Gaussian has the ring's mean and covariance, so only a nonlinear function can tell them apart."""
    gaussian = kme.GaussianEmbedding(KERNEL, mu.expect(), covariance=mu.atoms.T.cov())
    ticks = torch.linspace(-3, 3, 80)
    values = mu.witness(gaussian)(torch.cartesian_prod(ticks, ticks)).reshape(80, 80).T
    limit = values.abs().max()
    axes.contourf(ticks, ticks, values, levels=torch.linspace(-limit, limit, 16), cmap="RdBu_r")
    axes.set_title(f"Witness of ring (red) against Gaussian (blue)\nMMD {(mu - gaussian).norm():.2f}")


def draw_herd(axes, mu, count=40):
    herd = mu.herd(count)
    chance = torch.stack([(kme.Embedding(KERNEL, rows) - mu).norm() for rows in mu.atoms.split(count)[:10]]).mean()
    axes.scatter(*mu.atoms.T, s=2, color="0.8", linewidths=0)
    axes.scatter(*herd.atoms.T, s=18, color="C3")
    axes.set_title(f"A herd of {count} points: MMD {herd.mmd:.3f}\n{count} random points: {chance:.3f}")


def draw_selection(axes, mu):
    def rate(points):
        return points.sum(1)

    means = kme.replicator_flow(mu, rate, torch.linspace(0, 2, 9)).expect()
    final = kme.replicator_flow(mu, rate, 2.0)
    gained = kme.selection_kl(mu, log_fitness=2 * rate(mu.atoms)).forward
    axes.scatter(*mu.atoms.T, s=2, color="0.8", linewidths=0)
    axes.scatter(*final.herd(40).atoms.T, s=18, color="C2", label="herd at the end")
    axes.plot(*means.T, ".-", color="black", label="path of the mean")
    axes.legend(loc="lower left", frameon=False)
    axes.set_title(f"Replicator flow with growth rate x + y\n{gained:.2f} nats gained")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smaller sample")
    parser.add_argument("--output", default="distributions_as_vectors.png", help="where to save the picture")
    options = parser.parse_args()

    torch.manual_seed(0)
    mu = kme.Embedding(KERNEL, ring(500 if options.quick else 5000))
    figure, panels = plt.subplots(1, 3, figsize=(12, 4.4), layout="constrained")
    for axes, draw in zip(panels, (draw_witness, draw_herd, draw_selection), strict=True):
        draw(axes, mu)
        axes.set(xlim=(-3, 3), ylim=(-3, 3), aspect="equal")
    figure.savefig(options.output, dpi=80)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
