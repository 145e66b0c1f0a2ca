"""An MMD-GAN with a gradient penalty (Binkowski et al., 2018), on a ring of eight Gaussians.

The critic maps points to the features that MMDLoss compares. It learns to raise the MMD while the slope of its witness
function is held near 1, which differentiates the lazy Gram matrices twice. The generator learns to lower the same MMD.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchkme as kme

BATCH, NOISE = 256, 4


def ring(count):
    angles = torch.randint(8, (count, 1)) * torch.pi / 4
    return 2 * torch.cat([angles.cos(), angles.sin()], 1) + 0.12 * torch.randn(count, 2)


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def gradient_penalty(critic, kernel, real, fake):
    between = real.lerp(fake, torch.rand(len(real), 1)).requires_grad_()
    at, real, fake = critic(between), critic(real), critic(fake)
    kernel = kernel.resolve(real, fake)
    witness = kernel(at, real).mean(1) - kernel(at, fake).mean(1)
    (slope,) = torch.autograd.grad(witness.sum(), between, create_graph=True)
    return (slope.norm(dim=1) - 1).relu().square().mean()


def descend(optimiser, objective):
    optimiser.zero_grad()
    objective.backward()
    optimiser.step()


def train(steps):
    generator, critic, loss = network(NOISE, 2), network(2, 8), kme.nn.MMDLoss()
    optimisers = [torch.optim.Adam(model.parameters(), 3e-3, betas=(0.5, 0.9)) for model in (critic, generator)]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps) for optimiser in optimisers]
    # Progress is measured with a kernel that does not learn, against held-out data.
    yardstick, probe, history = kme.nn.MMDLoss().fit(ring(4000)), torch.randn(2000, NOISE), {}
    for step in range(1, steps + 1):
        real, fake = ring(BATCH), generator(torch.randn(BATCH, NOISE))
        penalty = gradient_penalty(critic, loss.kernel, real, fake.detach())
        descend(optimisers[0], penalty - loss(critic(real), critic(fake.detach())))
        descend(optimisers[1], loss(critic(real), critic(fake)))
        for schedule in schedules:
            schedule.step()
        if step % max(1, steps // 50) == 0:
            with torch.no_grad():
                history[step] = yardstick(generator(probe)).item()
    return generator(probe).detach(), history, yardstick(ring(len(probe))).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few steps only")
    parser.add_argument("--output", default="mmd_gan.png", help="where to save the picture")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    generated, history, floor = train(20 if arguments.quick else 2000)
    print(f"Squared MMD to held-out data: {history[max(history)]:.4f}. Fresh real data scores {floor:.4f}.")

    figure, (points, curve) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    points.scatter(*ring(len(generated)).T, s=3, color="0.75", label="data")
    points.scatter(*generated.T, s=2, color="C0", label="generated")
    points.set(aspect="equal", title="Samples after training")
    points.legend(loc="center", markerscale=4)
    curve.semilogy(list(history), list(history.values()), label="generated")
    curve.axhline(floor, color="0.5", linestyle="--", label="fresh real data")
    curve.set(xlabel="step", ylabel="squared MMD, fixed kernel", title="Distance from held-out data")
    curve.legend()
    figure.savefig(arguments.output, dpi=100)


if __name__ == "__main__":
    main()
