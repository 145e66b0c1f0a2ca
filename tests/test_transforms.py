"""Every loss and LazyGram product under each of torch's transforms, against its naive twin under the same one."""

import copy
import sys

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchkme as kme
from benchmarks.runner import peak_and_time
from tests import losses, oracle
from torchkme import kernels
from torchkme._backends import get_backend
from torchkme._backends.terms import encode, to_slots

CPU = torch.device("cpu")
MATERN = kernels.Matern(1.5, 2.5)
PRODUCTS = {
    "product": (
        lambda x, y: (MATERN(x, y + 1) @ y).sin().sum(),
        lambda x, y: (oracle.matern(x, y + 1, 1.5, 2.5) @ y.double()).sin().sum(),
    ),
    "symmetric_product": (
        lambda x, y: (kernels.Gaussian(1.5)(x) @ y).sin().sum(),
        lambda x, y: (losses.gram(x) @ y.double()).sin().sum(),
    ),
}
NAMES = [*losses.NAMES, *PRODUCTS]


def pair(name, device=CPU, dtype=torch.float64):
    return {**losses.table(device, dtype), **PRODUCTS}[name]


def samples(*shape, device=CPU, dtype=torch.float64):
    x = torch.randn(*shape, 3, dtype=dtype, device=device)
    return x.requires_grad_(), (0.5 * x.detach() + torch.randn_like(x)).requires_grad_()


def with_gradients(loss, x, y):
    value = loss(x, y)
    return value, *torch.autograd.grad(3 * value, (x, y))


def assert_near(actual, expected, tolerance=1e-9):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("name", NAMES)
def test_value_and_gradients(name, device):
    ours, twin = pair(name, device, torch.float32)
    x, y = samples(70, device=device, dtype=torch.float32)
    assert ours(x, y).dtype == torch.float32
    assert_near(with_gradients(ours, x, y), with_gradients(twin, x, y), 1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_gradgradcheck(name):
    assert torch.autograd.gradgradcheck(pair(name)[0], samples(5), fast_mode=True, check_fwd_over_rev=True)


def _penalty(loss, x, y):
    (slope,) = torch.autograd.grad(loss(x, y), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), (x, y))


def _dual(loss, x, y):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(loss(forward_ad.make_dual(x.detach(), y.detach()), y.detach())).tangent]


TRANSFORMS = {
    "gradient_penalty": _penalty,
    "grad": lambda loss, x, y: func.grad(loss, (0, 1))(x, y),
    "jvp": lambda loss, x, y: func.jvp(loss, (x, y), (y.cos(), x.sin())),
    "dual_numbers": _dual,
    "hessian": lambda loss, x, y: [func.hessian(loss)(x, y)],
    "jacfwd_twice": lambda loss, x, y: [func.jacfwd(func.jacfwd(loss, 1), 1)(x, y)],
    "vmap": lambda loss, x, y: with_gradients(
        lambda a, b: func.vmap(loss, (0, None))(torch.stack([a, a.sin()]), b).prod(), x, y
    ),
    "vmap_of_grad": lambda loss, x, y: [func.vmap(func.grad(loss))(torch.stack([x, y]), torch.stack([y, x.sin()]))],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", NAMES)
def test_transform(name, transform):
    (ours, twin), (x, y) = pair(name), samples(6)
    assert_near(TRANSFORMS[transform](ours, x, y), TRANSFORMS[transform](twin, x, y))


def test_vmap_is_one_launch(monkeypatch):
    loss, engine, calls = pair("mmd")[0], get_backend("auto", CPU), []
    form = engine.form
    monkeypatch.setattr(engine, "form", lambda *args: calls.append(args) or form(*args))
    x, y = samples(256, 8)
    func.vmap(loss)(x, y).sum().backward()
    assert len(calls) == 1
    assert x.grad.any()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("name", NAMES)
def test_second_derivatives_take_linear_memory(name):
    ours, _ = pair(name, CPU, torch.float32)
    _penalty(ours, *samples(9, dtype=torch.float32))  # loads what is loaded once
    peak, _ = peak_and_time(lambda: _penalty(ours, *samples(2500, dtype=torch.float32)), CPU)
    assert peak < 12e6  # one Gram matrix would take 25 MB


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_activation_checkpointing(name, reentrant):
    (ours, _), (x, y) = pair(name), samples(9)
    value = checkpoint(ours, x, y, use_reentrant=reentrant)
    (3 * value).backward()
    assert_near((value, x.grad, y.grad), with_gradients(ours, x, y))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", NAMES)
def test_without_gradients(name, mode):
    (ours, twin), (x, y) = pair(name), samples(9)
    with mode():
        value = ours(x.clone(), y.clone())
        mapped = func.vmap(ours)(x[None].clone(), y[None].clone())[0]
    assert not value.requires_grad
    assert_near([value, mapped], [twin(x, y)] * 2)


@pytest.mark.parametrize("name", NAMES)
def test_autocast_changes_nothing(name, device):
    (ours, _), (x, y) = pair(name, device, torch.float32), samples(20, device=device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        mixed = with_gradients(ours, x, y)
    assert mixed[0].dtype == torch.float32
    assert_near(mixed, with_gradients(ours, x, y), 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_grad_scaler_skips_overflow_and_then_steps(name, device):
    (ours, twin), (x, y) = pair(name, device, torch.float32), samples(20, device=device, dtype=torch.float32)
    layer = torch.nn.Linear(3, 3, bias=False).to(device)
    plain, optimiser = copy.deepcopy(layer), torch.optim.SGD(layer.parameters(), 1.0)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**60, backoff_factor=2.0**-52)
    for overflows in (True, False):
        optimiser.zero_grad()
        with torch.autocast(device.type, torch.float16):
            value = ours(layer(x), y)
        scaler.scale(value).backward()
        scaler.step(optimiser)
        scaler.update()
        assert torch.equal(layer.weight, plain.weight) == overflows
    assert_near([layer.weight.grad], torch.autograd.grad(twin(plain(x), y), plain.weight), 2e-2)


@pytest.mark.parametrize("name", NAMES)
def test_compiles_whole_for_any_batch_size(name):
    ours, _ = pair(name)
    compiled = torch.compile(lambda x, y: ours(x, y), fullgraph=True, dynamic=True, backend="aot_eager")
    for n, stance in [(9, "default"), (70, "fail_on_recompile")]:
        x, y = samples(n)
        with torch.compiler.set_stance(stance):
            assert_near(with_gradients(compiled, x, y), with_gradients(ours, x, y))


def test_inductor_compiles_a_mixed_precision_step(device):
    layer = torch.nn.Linear(3, 3).to(device)
    table = losses.table(device, torch.float32)

    def step(x, y):
        return table["median_mmd"][0](layer(x), y) + table["hsic"][0](layer(x), y)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for n in (9, 70):
        x, y = samples(n, device=device, dtype=torch.float32)
        with torch.autocast(device.type, torch.bfloat16):
            assert_near(with_gradients(compiled, x, y), with_gradients(step, x, y), 2e-2)


def test_kernels_can_be_made_inside_a_compiled_function():
    def loss(x, y, bandwidth, alpha):
        kernel = kernels.Gaussian(bandwidth, scales=(0.5, 2.0)) + kernels.RationalQuadratic(2.0, alpha)
        return kme.mmd2(x, y, kernel + 0.5 * kernels.Polynomial(2, alpha) + kernels.Matern())

    compiled, (x, y) = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager"), samples(9)
    for settings in [(1.5, 0.7), (0.4, 3.0)]:
        assert_close(compiled(x, y, *settings), loss(x, y, *settings))


def test_a_bandwidth_for_each_feature_compiles_with_dynamic_shapes():
    kernel, (x, y) = kernels.Gaussian([1.0, 2.0, 3.0]), samples(9)
    prior = kme.nn.GaussianPriorLoss(kernel)

    def loss(x, y):
        return kme.mmd2(x, y, kernel) + prior(x)

    assert_close(torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")(x, y), loss(x, y))


def test_a_compiled_log_density_has_its_score_in_inference_mode():
    (ours, twin), (x, y) = pair("ksd"), samples(9)
    with torch.inference_mode():
        value = torch.compile(lambda x, y: ours(x, y), fullgraph=True, backend="aot_eager")(x.clone(), y.clone())
    assert_close(value, twin(x, y))


def test_compiled_func_grad():
    (ours, twin), (x, y) = pair("hsic"), samples(9)
    compiled = torch.compile(func.grad(lambda x, y: ours(x, y)), fullgraph=True, backend="aot_eager")
    assert_close(compiled(x.detach(), y.detach()), func.grad(twin)(x, y))


@pytest.mark.parametrize("operator", ["product", "form", "dense", "median_pair"])
def test_opcheck(operator):
    x, y = samples(6)
    terms, operands = to_slots(MATERN(x, y).average().terms)
    arguments = {
        "product": (encode(terms), "auto", y.detach().sin().requires_grad_(), operands),
        "form": (encode(terms), "auto", [0, 1], False, operands),
        "dense": (encode(terms), "auto", operands),
        "median_pair": ("auto", False, x.detach(), x[:, 0] > -1),
    }[operator]
    results = torch.library.opcheck(getattr(torch.ops.torchkme, operator).default, arguments)
    assert set(results.values()) == {"SUCCESS"}
