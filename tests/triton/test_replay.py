"""A second call of the same shapes skips Triton's JIT, and passes bare addresses."""

import ctypes

import pytest
import torch
import triton

import torchkme as kme
from tests import oracle
from tests.cases import assert_same_gradients, assert_value, leaves
from torchkme._backends.triton.schedule import Buffer, Launch
from torchkme.kernels import Gaussian


def at_address(address, buffer):
    size = torch.Size(buffer.shape).numel() * buffer.dtype.itemsize
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=buffer.dtype)


@pytest.fixture
def compilations(monkeypatch):
    """The launches that went through the JIT. The interpreter compiles nothing, so it gets a stand-in."""
    seen, through_jit = [], Launch.through_jit

    def record(launch, arguments):
        def replay(*values, stream):
            pairs = zip(values, launch.arguments, strict=True)
            tensors = [at_address(value, kind) if isinstance(kind, Buffer) else value for value, kind in pairs]
            launch.kernel[(launch.programs,)](*tensors)

        through_jit(launch, arguments)
        seen.append(launch)
        if triton.knobs.runtime.interpret:
            launch.compiled = replay

    monkeypatch.setattr(Launch, "through_jit", record)
    return seen


@pytest.mark.parametrize("d", [3, 16, 144])
def test_new_data_at_any_alignment(configure, compilations, d):
    kernel, counts = Gaussian(d**0.5), []
    for shift in (0, 1, 3):
        x, y = (1 + shift) * torch.randn(2, 48, d)
        y = torch.cat([y.new_zeros(shift), y.flatten()])[shift:].view_as(y)
        (ours,), (theirs,) = leaves(x)
        actual = kme.hsic(ours, y, kernel, kernel)
        expected = oracle.hsic(oracle.gaussian(theirs, theirs, d**0.5), oracle.gaussian(y, y, d**0.5))
        assert_value(actual, expected, 0.01)
        assert_same_gradients(actual, expected, [ours], [theirs], torch.float32)
        counts.append(len(compilations))
    assert 0 < counts[0] == counts[-1]
