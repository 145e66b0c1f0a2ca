"""Checks on the stand-in device. They need a process of their own, which test_devices.py starts."""

import gc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchkme as kme
from tests import losses, standin, test_forms
from tests.standin import CPU, DEVICE
from tests.test_forms import CALLS, X, Y
from torchkme.kernels import Gaussian, Laplace


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def on_device(table):
    return torch.as_tensor(table).to(DEVICE)


# These make an embedding of each table alone, and one that is made of an array lies on the CPU.
EMBEDS_EACH = {"witness", "spectral_mmd2"}


@pytest.mark.parametrize("name", CALLS)
def test_every_call_follows_its_data(name):
    """The second table stays an array, as do the targets and labels of the calls."""
    call = CALLS[name]
    expected, actual = call(X, Y), call(on_device(X), on_device(Y) if name in EMBEDS_EACH else Y)
    if expected.shape == (2,) and "test" in name:  # a statistic and a p-value; devices draw other permutations
        assert actual[0].isfinite() and 0 < actual[1] <= 1
        return
    if actual.is_cpu and not name.endswith("bounds"):  # which are numbers; other calls may read y alone
        actual = call(on_device(X), on_device(Y))
        assert actual.device == DEVICE
    assert_close(actual.cpu(), expected, rtol=1e-5, atol=1e-6)


POINTS, VALUES = [[0.0, 1], [1, 1], [3, 0]], [1.0, 2, 4]
WITH_LISTS = {
    "first sample": lambda x: kme.mmd2(POINTS, x),
    "frame in another order": lambda x: (
        Gaussian().resolve(test_forms.frame(X)[["a", "b"]])(x, test_forms.frame(Y.astype("f4"))[["b", "a"]]).sum()
    ),
    "weights": lambda x: kme.mmd2(x, x + 1, x_weights=VALUES, y_weights=np.array([1, 0, 2])),
    "labels": lambda x: kme.hsic(x, ["a", "b", "a"]),
    "variables": lambda x: kme.dhsic([VALUES, x, POINTS]),
    "scores": lambda x: kme.ksd2(x, [[0, -1], [-1, -1], [-3, 0]]),
    "products": lambda x: Gaussian()(x) @ VALUES + VALUES @ Gaussian()(x),
    "normalised products": lambda x: Gaussian()(x).normalize(1) @ VALUES + VALUES @ Gaussian()(x).normalize(0),
    "bilinear": lambda x: Gaussian()(x).weighted(VALUES).bilinear(VALUES),
    "solve": lambda x: Gaussian()(x).solve(VALUES, 0.1),
    "embedding": lambda x: kme.Embedding(None, x, np.array(VALUES, "f4"))(POINTS),
    "atoms": lambda x: kme.Embedding(None, POINTS, x[:, 0] + 1)(x),
    "expectation": lambda x: kme.Embedding(None, x).expect(np.array(VALUES, "f4")),
    "row weights": lambda x: kme.nn.KernelRidge(ridge=0.1).fit(x, VALUES, weights=VALUES)(POINTS),
    "features": lambda x: kme.features.RandomFourierFeatures(Gaussian(1.0), 2, 8, 0).to(x.device)(POINTS),
}


@pytest.mark.parametrize("name", WITH_LISTS)
def test_lists_go_to_the_data(name):
    x = torch.tensor(POINTS).square()
    actual = WITH_LISTS[name](x.to(DEVICE))
    assert actual.device == DEVICE
    assert_close(actual.cpu(), WITH_LISTS[name](x))


def test_tensors_and_fits_stay_where_they_are():
    x = torch.tensor(POINTS)
    calls = [
        lambda: kme.mmd2(x, x.to(DEVICE)),
        lambda: kme.hsic(x.to(DEVICE), x),
        lambda: kme.two_sample_test(x, x.to(DEVICE), features=8),
        lambda: Gaussian()(x.to(DEVICE)) @ x,
        lambda: kme.Embedding(None, POINTS)(x.to(DEVICE)),
        lambda: kme.nn.Koopman(Gaussian(), ridge=0.1).fit(POINTS)(x.to(DEVICE)),
        lambda: kme.nn.MMDLoss().fit(POINTS)(x.to(DEVICE)),
        lambda: kme.nn.KernelRidge(ridge=0.1).fit(POINTS, VALUES)(x.to(DEVICE)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="Move one"):
            call()


def waits_in(call):
    """The last line of the package in each wait. The tiles' search for close pairs is left out, as Triton has none."""
    standin.waits.clear()
    call()
    ours = [[frame for frame in stack if "torchkme" in Path(frame.filename).parts[-3:-1]] for stack in standin.waits]
    last = [f"{frames[-1].filename}: {frames[-1].line}" if frames else "autograd" for frames in ours]
    return [place for place in last if "tiled_arguments.py" not in place]


def samples(n=12, d=3):
    return [torch.randn(n, d).to(DEVICE).requires_grad_() for _ in "xy"]


def test_the_device_counts_waits():
    x, _ = samples()
    calls = [x.sum().item, x.cpu, x.nonzero, lambda: x[x > 0], lambda: x[[0, 1]], lambda: x.new_tensor([1.0])]
    assert all(waits_in(call) for call in calls)
    assert not waits_in(lambda: (x * torch.tensor(2.0)).sum().backward())
    with pytest.raises(RuntimeError, match="both"):
        x @ torch.ones(3)


@pytest.mark.parametrize("name", losses.NAMES)
def test_a_step_never_waits(name):
    (loss, _), (x, y) = losses.table(DEVICE, torch.float32)[name], samples()
    assert not waits_in(lambda: loss(x, y).backward())
    twin, _ = losses.table(CPU, torch.float32)[name]
    assert_close(loss(x, y).cpu(), twin(x.cpu(), y.cpu()), rtol=1e-4, atol=1e-6)


LEFT_ON_THE_CPU = {
    "fixed": lambda: 0.5 * Gaussian(2.0),
    "per feature": lambda: Gaussian([1.0, 2, 3]),
    "median per feature": lambda: Gaussian("median_per_feature"),
    "running": lambda: Gaussian("running_median"),
    "learnable": lambda: Laplace(learnable=True),
    "learnable per feature": lambda: Gaussian([1.0, 2, 3], learnable=True),
}


@pytest.mark.parametrize("name", LEFT_ON_THE_CPU)
def test_a_kernel_left_on_the_cpu_waits_only_for_its_own_gradient(name):
    kernel, twin = LEFT_ON_THE_CPU[name](), LEFT_ON_THE_CPU[name]()
    for _ in range(2):
        (x, y), values = samples(), []
        assert not waits_in(lambda: values.append(kme.mmd2(x, y, kernel)))  # noqa: B023
        assert len(waits_in(values[0].backward)) == len(list(kernel.parameters()))
        assert_close(values[0].cpu(), kme.mmd2(x.cpu(), y.cpu(), twin))


def test_a_step_leaves_nothing_on_the_device():
    """A CUDA graph reuses the memory of its tensors, so one that a cache kept would be overwritten."""

    def alive():
        gc.collect()
        return sum(type(value) is torch.Tensor and value.device == DEVICE for value in gc.get_objects())

    before = alive()
    for loss in (kme.mmd2, kme.hsic, kme.nn.MMDLoss()):
        loss(*samples(400)).backward()  # enough rows for the median to take a subsample
    assert alive() == before
