import os
import sys
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch

import torchkme as kme
from torchkme import _backends

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
if DEVICE == CPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported

BACKENDS = ["torch"]
if find_spec("torchkme._backends._simd"):
    from torchkme._backends import cpu

    OLDER_INSTRUCTION_SETS = cpu.INSTRUCTION_SETS[: cpu.INSTRUCTION_SETS.index(cpu.load(CPU).instruction_set)]
    BACKENDS += ["cpu", "cpu-routes", *[f"cpu-{name}" for name in OLDER_INSTRUCTION_SETS]]
if find_spec("triton"):
    BACKENDS += ["triton"]


def pytest_configure(config):
    # The interpreter computes in NumPy, also on the lanes that a mask discards.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_compiled_code():
    """Tests compile the same functions, and together would reach Dynamo's limit on recompiling one."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture
def device():
    """CUDA where there is one. `make gpu-check` runs every test that asks for this."""
    return DEVICE


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def routes(monkeypatch):
    """Makes the CPU's sweep seem so slow that any route is taken. Collects the names of those that ran."""
    from torchkme._backends.routes import costs, reductions

    taken, choose = [], reductions.cheapest_routes

    def recorded(*arguments):
        chosen = choose(*arguments)
        taken.extend([type(route).__name__ for route in chosen] if chosen else ["sweep"])
        return chosen

    monkeypatch.setattr(costs, "FEWEST_PAIRS", 1)
    monkeypatch.setattr(costs, "sweep", lambda *_: 1e8)
    monkeypatch.setattr(reductions, "cheapest_routes", recorded)
    return taken


def use_instruction_set(name, request, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: name)
    _backends.get_backend.cache_clear()
    request.addfinalizer(_backends.get_backend.cache_clear)


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs the test on each backend and instruction set. Except for `cpu`, new tensors are on CUDA if there is one."""
    name, _, variant = request.param.partition("-")
    if variant:
        request.getfixturevalue("routes") if variant == "routes" else use_instruction_set(variant, request, monkeypatch)
    if name == "triton":
        from tests.triton import setups

        setups.use(monkeypatch, DEVICE, setups.for_small_problems(DEVICE))
    with kme.use_backend(name), nullcontext() if name == "cpu" or DEVICE == CPU else DEVICE:
        yield name
