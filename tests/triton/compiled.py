"""Checks on compiled kernels. They need a process without the interpreter, which test_compilation.py starts."""

from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch
import triton

import torchkme as kme
from benchmarks.offline import kernels_of
from torchkme._backends import get_backend, widening
from torchkme._backends.terms import encode, plan_of, to_slots
from torchkme._backends.triton import schedule, shapes
from torchkme.gram._median import _pair
from torchkme.kernels import Gaussian, Laplace, Matern, Polynomial, RationalQuadratic

# sm_80 has more, but shares its table with sm_86, sm_89 and sm_120.
SHARED_KB = {75: 64, 80: 99, 89: 99, 90: 227, 100: 227, 120: 99}
UNIT = Gaussian(1.0)


def points(d, n=200, dtype=torch.float32):
    return torch.ones(n, d, dtype=dtype)


def gradient(d, kernel=UNIT, dtype=torch.float32, n=200):
    return lambda: kernel(points(d, n, dtype).requires_grad_()).sum()


def hsic(d, e):
    def call():
        x, y = points(d).requires_grad_(), points(e)
        return kme.hsic(x, y, UNIT, UNIT, unbiased=True)

    return call


def gradient_without_memory(n, d, bandwidth=1.0, m=1000):
    """On the meta device any size is free, and reading a value, as a host sync would, raises."""
    unaligned = torch.empty(n + n % 2, d, device="meta")[n % 2 :]
    terms, operands = to_slots(Gaussian(bandwidth)(unaligned, torch.empty(m, d, device="meta")).terms)
    get_backend("triton", unaligned.device).form(plan_of(encode(terms)), operands, [0], torch.float32)


def softmax(d, kernel=UNIT):
    """With the sweep of its backward pass."""

    def call():
        x = points(d).requires_grad_()
        with patch.object(widening, "_is_large", lambda shifts, infinity: False):  # as on a GPU
            (kernel(x, points(d)).normalize(1) @ points(d)).sum().backward()

    return call


def fourier(d):
    return lambda: get_backend("triton", torch.device("cpu")).fourier_sums(points(d), points(d)[0], points(d, 512))


# name: (call, whether it takes tensor cores)
REGIMES = {
    "narrow 4": (gradient(3), False),
    "narrow 12": (gradient(8, Laplace(1.0)), False),
    "narrow": (gradient(8, Laplace(1.0), torch.float64), False),
    "block": (gradient(128, dtype=torch.bfloat16, n=31), False),
    "resident 32": (gradient(16, dtype=torch.float16), True),
    "resident 64": (gradient(64), True),
    "resident 128": (gradient(128), True),
    "resident 256": (hsic(128, 128), True),
    "streamed": (gradient(768), True),
    "double": (gradient(64, dtype=torch.float64), True),
}
OTHERS = {
    "matern": (gradient(32, Matern(1.0, 2.5, learnable=True)), True),
    "per feature": (gradient(2, RationalQuadratic([1.0, 2.0], 0.3, learnable=True)), False),
    "two factors": (hsic(16, 16), True),
    "polynomial": (gradient(64, Polynomial(3)), True),
    "many columns": (lambda: UNIT(points(3)).triu() @ points(999), True),
    "dense": (lambda: UNIT(points(20), points(20)).to_dense(), True),
    "narrow softmax": (softmax(3, Laplace(1.0, scales=(1, 2))), False),
    "wide softmax": (softmax(64), True),
    "narrow fourier": (fourier(3), False),
    "wide fourier": (fourier(64), True),
}
# Each compilation takes seconds, so the cards that have one table divide its regimes among them.
BY_CAPABILITY = {
    75: ["narrow 4", "block"],
    80: ["narrow", "resident 32", "streamed", "double"],
    89: ["narrow 12", "resident 64"],
    90: [*REGIMES, *OTHERS],
    100: ["resident 64", "streamed", "double"],
    120: ["resident 64"],
}
CASES = [(name, capability) for capability, names in BY_CAPABILITY.items() for name in names]


def test_the_cases_cover_the_launch_table():
    assert REGIMES.keys() == shapes.hardware((9, 0), 1).table.keys()
    assert {name for name, capability in CASES if capability < 90} == shapes.hardware((8, 0), 1).table.keys()


@pytest.mark.parametrize(("name", "capability"), CASES)
def test_kernels_fit_the_hardware(name, capability, request):
    if triton.__version__.startswith("3.6.") and capability == 90 and name in ("resident 256", "matern"):
        request.applymarker(pytest.mark.xfail(reason="Triton 3.6 spills 1 and 3 loads in these loops"))
    call, on_tensor_cores = (REGIMES | OTHERS)[name]
    kernels = kernels_of(call, capability)
    table = shapes.hardware(divmod(capability, 10), 1).table
    assert name not in table or table[name] in [kernel.shape for kernel in kernels]
    assert on_tensor_cores == any(kernel.role == "tensor" for kernel in kernels)
    assert all(kernel.shared_bytes <= SHARED_KB[capability] * 1024 for kernel in kernels)
    for kernel in [kernel for kernel in kernels if kernel.role != "packing"]:
        hot = sum(map(kernel.opcodes, kernel.hot_loops), Counter())
        assert not hot["STL"] + hot["LDL"], f"the {kernel.role} loop spills"
        if kernel.role == "tensor" and name != "double":
            assert hot["HGMMA"] if capability == 90 else hot["HMMA"] + hot["UTCHMMA"]
        elif kernel.role == "tensor" and capability <= 90:  # on later cards, it depends on Triton's version
            assert hot["DMMA"]


def test_an_older_triton_is_kept_from_blackwells_tensor_memory(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.7.1")
    (kernel,) = [kernel for kernel in kernels_of(gradient(64), 100) if kernel.role == "tensor"]
    assert "mma.sync" in kernel.compiled.asm["ptx"]
    assert "tcgen05" not in kernel.compiled.asm["ptx"]


@pytest.mark.parametrize("d", [3, 64])
def test_new_sizes_bandwidths_and_alignments_compile_nothing(d):
    def calls(*settings):
        for n, bandwidth in settings:
            gradient_without_memory(n, d, bandwidth)

    first = kernels_of(partial(calls, (1000, 1.0)), 90)
    later = kernels_of(partial(calls, (129, 0.1), (4096, 7.0), (2**31 + 1, 1.0)), 90)
    assert first
    assert {kernel.compiled.hash for kernel in later} == {kernel.compiled.hash for kernel in first}


def test_row_sums_of_a_new_size_compile_nothing():
    def hashes(n):
        return {
            kernel.compiled.hash for kernel in kernels_of(lambda: kme.hsic(points(3, n), points(3, n), UNIT, UNIT), 90)
        }

    assert hashes(200) == hashes(201)


def test_grids_stay_within_their_limit(monkeypatch):
    programs = []
    monkeypatch.setattr(schedule.Launch, "through_jit", lambda launch, arguments: programs.append(launch.programs))
    kernels_of(lambda: [gradient_without_memory(10**8, d) for d in (3, 64, 768)], 90)
    assert 65535 < max(programs) < 2**31


@pytest.mark.parametrize("n", [256, 10**6])
def test_the_median_needs_no_host_sync(n):
    points, present = torch.empty(n, 64, device="meta"), torch.empty(n, dtype=torch.bool, device="meta")
    assert kernels_of(lambda: _pair("triton", False, points, present), 90, least_tensor_work=2**28)
