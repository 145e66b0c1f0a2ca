"""The C++ core refuses operands of the wrong shape, and memory stays bounded on wide points."""

import sys
import textwrap

import pytest
import torch

import torchkme as kme
from benchmarks.runner import peak_and_time
from tests.test_process import run_python
from torchkme._backends import get_backend
from torchkme.kernels import Gaussian, Linear

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")


@pytest.mark.parametrize("reduction", ["form", "product", "dense"])
def test_the_core_refuses_any_operand_that_is_cut_short(reduction, monkeypatch):
    backend, calls = get_backend("cpu", torch.device("cpu")), []
    call = backend._sweep
    monkeypatch.setattr(backend, "_sweep", lambda *arguments: calls.append(arguments) or call(*arguments))
    x, y = torch.randn(9, 4), torch.randn(7, 4)
    K = Gaussian(1.0)(x, y) * Linear()(x + 1, y + 1)
    {"form": K.sum, "product": lambda: K @ y, "dense": K.to_dense}[reduction]()
    *settings, operands = calls[-1]
    for slot, operand in enumerate(operands):
        damaged = [operands[:slot], [*operands[:slot], operand[None, None, None], *operands[slot + 1 :]]]
        if operand.ndim == 2 and len(operand) > 1:
            damaged.append([*operands[:slot], operand[:3], *operands[slot + 1 :]])
        for given in damaged:
            with pytest.raises(ValueError):
                call(*settings, given)


@on_linux
def test_the_core_frees_its_scratch():
    script = """
        import torch, torchkme
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
        torch.set_num_threads(16)
        x, y = torch.randn(400, 20_000, requires_grad=True), torch.randn(400, 20_000)
        before = resident()
        torch.autograd.grad(torchkme.mmd2(x, y, torchkme.kernels.Gaussian(200.0)), x)
        print(resident() - before)
    """
    assert int(run_python("-c", textwrap.dedent(script)).stdout) < 150e6


@on_linux
def test_a_stream_of_wide_points_is_bounded():
    x, stream = torch.randn(256, 100_000), kme.stream.StreamingMMD(Gaussian(400.0))
    peak, _ = peak_and_time(lambda: stream.update(x), x.device)
    assert peak < 600e6
