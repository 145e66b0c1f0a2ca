from dataclasses import replace
from importlib.util import find_spec

import pytest

import torchkme as kme

collect_ignore_glob = [] if find_spec("triton") else ["*.py"]


@pytest.fixture
def configure(device, monkeypatch):
    """Runs the test on `triton` with the real launch table. Call it to change fields of the hardware."""
    from tests.triton import setups
    from torchkme._backends.triton import shapes

    native = setups.backend_on(device).hardware

    def change(capability=None, **fields):
        hardware = native if capability is None else shapes.hardware(capability, 1)
        setups.use(monkeypatch, device, replace(hardware, **{"least_tensor_work": 0, "programs": 1, **fields}))

    change()
    with kme.use_backend("triton"), device:
        yield change


@pytest.fixture
def launches(monkeypatch):
    """The kind, the number of programs and the arguments of each sweep that is launched."""
    from torchkme._backends.triton import schedule

    seen, run = [], schedule.Launch.through_jit

    def record(launch, arguments):
        run(launch, arguments)
        launch.compiled, names = None, launch.kernel.arg_names
        if "splits" in names:
            kind = "tensor" if "packed_x" in names else "repair" if "lists" in names else "exact"
            named = dict(zip(names, arguments, strict=True))
            seen.append(
                (kind, launch.programs, named | ({"lists": named["lists"].clone()} if "lists" in names else {}))
            )

    monkeypatch.setattr(schedule.Launch, "through_jit", record)
    return seen
