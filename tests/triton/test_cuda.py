"""What only a GPU can show."""

import math

import pytest
import torch

import torchkme as kme
from tests.cases import assert_gradient, assert_value
from torchkme.kernels import Gaussian, Laplace

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# By differences in registers and in blocks, and on tensor cores with resident and with streamed points.
SIZES = [(3000, 3), (256, 128), (3000, 64), (2000, 300)]


def step(loss, x, y, *kernels):
    value = loss(x, y, *kernels)
    return value.detach(), torch.autograd.grad(value, x)[0]


def samples(n, d, device):
    x = torch.randn(n, d, device=device)
    return x.requires_grad_(), x.detach().square() + torch.randn_like(x)


def assert_same_step(actual, expected):
    assert_value(actual[0], expected[0], 4.0)
    assert_gradient(actual[1], expected[1], torch.float32)


@pytest.mark.parametrize("loss", [kme.mmd2, kme.hsic])
@pytest.mark.parametrize(("n", "d"), SIZES)
def test_large_problems_match_the_tiled_backend(device, loss, n, d):
    x, y = samples(n, d, device)
    with kme.use_backend("triton"):
        actual = step(loss, x, y)
    with kme.use_backend("torch"):
        assert_same_step(actual, step(loss, x.double(), y.double()))


@pytest.mark.parametrize("loss", [kme.mmd2, kme.hsic])
@pytest.mark.parametrize(("n", "d"), SIZES)
def test_a_graph_captures_a_step_with_its_median(device, loss, n, d):
    x, y = samples(n, d, device)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(loss, x, y)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(loss, x, y)
    x.detach().mul_(3)
    graph.replay()
    assert_same_step(captured, step(loss, x, y))


@pytest.mark.parametrize(("n", "d"), SIZES)
def test_no_host_sync(device, n, d, request):
    x, y = samples(n, d, device)
    calls = [(kme.mmd2, x, y), (kme.mmd2, x, y, Gaussian(2.0)), (kme.hsic, x, y)]
    for call in calls:
        step(*call)
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    results = [step(*call) for call in calls]
    torch.cuda.set_sync_debug_mode("default")
    assert all(gradient.isfinite().all() for _, gradient in results)


@pytest.mark.parametrize(("n", "d"), SIZES)
def test_a_side_stream(device, n, d):
    x, y = samples(n, d, device)
    expected, late, stream = step(kme.mmd2, x, y), torch.zeros_like(y), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read zeros
        actual = step(kme.mmd2, x, late.copy_(y))
    stream.synchronize()
    assert_same_step(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("n", "d"), SIZES)
def test_a_gpu_that_is_not_the_current_one(device, n, d):
    x, y = samples(n, d, device)
    actual = step(kme.mmd2, x.to("cuda:1"), y.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    assert_same_step([result.to(device) for result in actual], step(kme.mmd2, x, y))


@pytest.mark.parametrize(("n", "d"), SIZES)
def test_the_same_bits_on_request(device, deterministic, n, d):
    x, y = samples(n, d, device)
    y[::7] = x.detach()[::7]  # gives the repair some tiles
    first, *others = [step(kme.mmd2, x, y, Laplace(d**0.5)) for _ in range(5)]
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_more_than_two_to_the_31_pairs(device):
    x = (torch.arange(10**6, device=device) % 2).float()
    assert Gaussian(1.0)(x).mean().item() == pytest.approx((1 + math.exp(-0.5)) / 2, rel=1e-6)


@pytest.mark.parametrize(("d", "queries"), [(4, 2), (64, 2), (64, 32)])
def test_more_than_two_to_the_31_elements(device, d, queries):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    many = torch.zeros(2**31 // d + 1000, d, dtype=torch.float16, device=device)
    many[-5:] = 2.0  # only these rows, past the 32-bit limit, are near the queries
    few = torch.full((queries, d), 2.0, dtype=torch.float16, device=device)
    few[:, 0] = 2.25
    kernel, near = Gaussian(0.25), math.exp(-0.5)
    assert kernel(few, many).sum().item() == pytest.approx(5 * queries * near, rel=1e-5)
    sums = kernel(many, few).sum(1)
    assert sums[-5:].tolist() == pytest.approx([queries * near] * 5, rel=1e-5)
    assert sums[:-5].max() < 1e-20
