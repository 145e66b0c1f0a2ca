"""Move a million particles onto a picture by descending the MMD. In two dimensions each step takes linear time.

The portrait of Grace Hopper ships with Matplotlib. It is a United States Navy photograph, in the public domain.
"""

import argparse
import time

import matplotlib.pyplot as plt
import torch
from matplotlib import cbook

import torchkme as kme

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="fewer particles and steps")
parser.add_argument("--output", default="particles.png", help="the picture to write")
options = parser.parse_args()
torch.manual_seed(0)

count, steps, octaves, stride = (20_000, 20, 5, 6) if options.quick else (1_000_000, 200, 8, 2)

# The target is one point for each pixel, weighted by its brightness.
photo = torch.tensor(plt.imread(cbook.get_sample_data("grace_hopper.jpg")))[:512:stride, ::stride].float().mean(2)
centres = (torch.arange(len(photo)) + 0.5) / len(photo)
pixels, brightness = torch.cartesian_prod(centres, centres), photo.flatten()

# Gaussians an octave apart add up to a logarithm, so particles feel the picture from afar and resolve it close by.
loss = kme.nn.MMDLoss(kme.kernels.Gaussian(0.5, scales=[0.5**octave for octave in range(octaves)]))
particles = (0.5 + 0.1 * torch.randn(count, 2)).requires_grad_()
optimiser = torch.optim.SGD([particles], lr=0.025 * octaves * count)

snapshots, start = {}, time.perf_counter()
for step in range(steps + 1):
    if step in (0, steps // 50 + 1, steps // 10, steps):
        snapshots[step] = torch.histogramdd(particles.detach(), bins=len(photo), range=[0, 1, 0, 1]).hist.numpy()
    optimiser.zero_grad()
    (value := loss(particles, pixels, y_weights=brightness)).backward()
    optimiser.step()
    particles.detach().clamp_(0, 1)
print(f"{steps} steps of {count:,} particles took {time.perf_counter() - start:.0f} s; the MMD^2 is {value:.1e}")

figure, axes = plt.subplots(1, len(snapshots), figsize=(12, 3.3), layout="constrained")
for ax, (step, density) in zip(axes, snapshots.items(), strict=True):
    ax.imshow(density, cmap="gray", vmin=0, vmax=count * photo.max() / photo.sum())
    ax.set(title=f"step {step}", xticks=[], yticks=[])
figure.savefig(options.output, dpi=100)
