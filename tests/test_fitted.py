"""What every operator layer promises: saved state, moves, failed fits, usual input and gradients."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from torchkme import Embedding, nn
from torchkme.kernels import Deep, Energy, Gaussian
from torchkme.solvers import Nystrom

# Each takes a kernel, and a ridge where the default is not wanted.
LAYERS = {
    "ridge": nn.KernelRidge,
    "landmarks": lambda kernel, **ridge: nn.KernelRidge(kernel, solver=Nystrom(5), **ridge),
    "conditional": lambda kernel, **ridge: nn.ConditionalMeanEmbedding(kernel, kernel, **ridge),
    "conditional landmarks": lambda kernel, **ridge: nn.ConditionalMeanEmbedding(
        kernel, kernel, solver=Nystrom(5), **ridge
    ),
    "machine": lambda kernel, **ridge: nn.KernelMachine(lambda f, y: (f - y).cosh().log(), kernel, **ridge),
    "process": lambda kernel, ridge=0.1: nn.GaussianProcess(kernel, noise=ridge),
    "learnt process": lambda kernel, ridge=None: nn.GaussianProcess(kernel, noise=ridge),
    "rule": lambda kernel, **ridge: nn.KernelBayesRule(kernel, kernel, **ridge),
    "filter": lambda kernel, **ridge: nn.KernelBayesFilter(kernel, kernel, **ridge),
}


@pytest.fixture(params=LAYERS)
def make(request):
    return LAYERS[request.param]


def data(n=40, dtype=torch.float32, device="cpu"):
    x = torch.randn(n, dtype=dtype, device=device)
    return x, x + 0.3 * torch.randn_like(x), torch.tensor([-0.5, 0.0, 0.5], dtype=dtype, device=device)


def answer(layer, x_new, **context):
    if isinstance(layer, nn.KernelBayesRule):
        context["prior"] = x_new
    result = layer(x_new, **context)
    if isinstance(result, Embedding):
        return torch.cat([result.expect(), result(x_new)], 1)
    return torch.stack([result.mean, result.variance]) if isinstance(result, nn.ProcessValues) else result


@pytest.mark.parametrize("kernel", [lambda: None, lambda: Gaussian(learnable=True)], ids=["default", "learnable"])
def test_saved_state(make, kernel, device):
    x, y, x_new = data(device=device)
    layer = make(kernel()).to(device).fit(x, y)
    expected, file = answer(layer, x_new), io.BytesIO()
    torch.save(torch.nn.Sequential(layer).state_dict(), file)
    copies = [make(kernel()).to(device), make(kernel()).to(device).fit(x[:20], -y[:20])]
    for other in copies:
        saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
        torch.nn.Sequential(other).load_state_dict(saved)
    copies.append(copy.deepcopy(layer))
    if not isinstance(layer, nn.KernelMachine):  # whose loss here is a lambda
        copies.append(pickle.loads(pickle.dumps(layer)))
    for other in copies:
        assert_close(answer(other, x_new), expected)
    assert_close(answer(layer.double(), x_new), expected.double(), atol=1e-3, rtol=0)
    assert {value.dtype for value in layer.fitted.buffers()} <= {torch.float64, torch.bool}
    assert_close(answer(layer.to("cpu", torch.float32), x_new.cpu()), expected.cpu(), atol=1e-3, rtol=0)
    assert all(value.is_meta for value in layer.to("meta").state_dict().values())


def test_an_incomplete_state_is_refused():
    state = nn.KernelRidge(ridge=0.1).fit(*data()[:2]).state_dict()
    del state["fitted.points"]
    with pytest.raises(RuntimeError, match=r"Missing key.*fitted\.points"):
        nn.KernelRidge().load_state_dict(state)


def test_a_fit_is_detached_from_its_data_and_kernel(make):
    (x, y, x_new), kernel = data(), Gaussian(1.0, learnable=True)
    layer = make(kernel).fit(x.requires_grad_(), y)
    expected = answer(layer, x_new)
    assert not expected.requires_grad and layer.training
    with torch.no_grad():
        for tensor in (x, y, kernel.log_stretch):
            tensor += 1
    assert_close(answer(copy.deepcopy(layer), x_new), expected)


def test_a_context_gives_the_fit_and_stores_nothing(make):
    x, y, x_new = data()
    layer = make(Gaussian())
    result = answer(layer, x_new, context=(x, y))
    with pytest.raises(RuntimeError, match="Call fit first"):
        layer(x_new)
    assert_close(result, answer(layer.fit(x, y), x_new), atol=5e-4, rtol=0)


def test_a_failed_fit_keeps_the_earlier_state(make):
    x, y, x_new = data()
    layer = make(None).fit(x, y)
    expected = answer(layer, x_new)
    for bad, message in [((x, y / 0), "NaN or infinite"), ((x, y[1:]), "same number of rows"), ((x[:0], y[:0]), "row")]:
        with pytest.raises(ValueError, match=message):
            layer.fit(*bad)
    with pytest.raises(ValueError, match="same number of columns"):
        layer(torch.zeros(3, 2))
    assert_close(answer(layer, x_new), expected)


def test_bad_settings(make):
    for ridge in (-1.0, math.nan, "best", torch.ones(2)):
        with pytest.raises(ValueError, match=r"(ridge|noise) must be"):
            make(None, ridge=ridge)
    with pytest.raises(ValueError, match="positive definite"):
        make(Energy())


def test_usual_forms_of_input(make):
    x, y, x_new = (part.mul(4).round() for part in data())
    expected = answer(make(None).fit(x, y), x_new)
    for convert in (torch.Tensor.long, torch.Tensor.half, torch.Tensor.numpy, torch.Tensor.tolist):
        assert_close(answer(make(None).fit(convert(x), convert(y)), convert(x_new)), expected, atol=2e-3, rtol=1e-3)
    with torch.autocast("cpu"):
        assert_close(answer(make(None).fit(x, y), x_new), expected)


def test_inference_mode_leaves_a_layer_trainable(make):
    x, y, x_new = data()
    with torch.inference_mode():
        layer = make(None)
        answer(layer, x_new + 0, context=(x + 0, y + 0))
        expected = answer(layer.fit(x + 0, y + 0), x_new)
    result = answer(layer, x_new.requires_grad_())
    assert_close(result, expected)
    assert torch.autograd.grad(result.sum(), x_new)[0].any()


def test_gradients_reach_the_queries_of_a_fit(make):
    x, y, x_new = data(dtype=torch.float64)
    layer = make(Gaussian(1.0), ridge=0.01).fit(x, y)
    assert gradcheck(lambda x_new: answer(layer, x_new), x_new.requires_grad_(), fast_mode=True)


def test_gradients_reach_everything_through_a_context(make):
    def through(x, y, x_new, bandwidth, ridge):
        return answer(make(Gaussian(bandwidth), ridge=ridge), x_new, context=(x, y))

    inputs = [*data(9, torch.float64), *torch.tensor([0.7, 0.05], dtype=torch.float64)]
    inputs = [value.clone().requires_grad_() for value in inputs]
    assert gradcheck(through, inputs, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(through, inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["conditional landmarks", "process"])
def test_a_first_look_without_gradients_loses_none(name):
    def gradient(look):
        result = LAYERS[name](Gaussian(1.0), ridge=0.01)(x_new, context=(x, y))
        read = (lambda: result.variance) if name == "process" else result.expect
        with torch.set_grad_enabled(not look):
            read()
        return torch.autograd.grad(read().sum(), x)

    x, y, x_new = data()
    x.requires_grad_()
    assert_close(gradient(look=True), gradient(look=False))


def test_a_network_in_a_kernel_is_fitted_and_queried_in_evaluation_mode():
    (x, y, x_new), network = data(), torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.5))
    layer = nn.KernelRidge(Deep(network, Gaussian(1.0)), ridge=1e-3).fit(x, y).train()
    assert network.training
    assert_close(layer(x_new), layer.eval()(x_new, context=(x, y)))


def test_an_encoder_and_the_settings_train_end_to_end():
    x = torch.randn(200, 6)
    y, encoder = (2 * x[:, 0]).sin(), torch.nn.Linear(6, 2)
    layer = nn.KernelRidge(Gaussian(learnable=True), ridge=torch.nn.Parameter(torch.tensor(0.1)))
    torch.nn.utils.parametrize.register_parametrization(layer, "ridge", torch.nn.Softplus())
    optimiser, losses = torch.optim.Adam([*encoder.parameters(), *layer.parameters()], 0.1), []
    for _ in range(60):
        loss = (layer(encoder(x[100:]), context=(encoder(x[:100]), y[:100])) - y[100:]).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.2 * losses[0]
    assert all(parameter.grad != 0 for parameter in layer.parameters())


def test_tasks_batch_under_vmap():
    layer, tasks = nn.KernelRidge(ridge=0.01), [data() for _ in range(3)]

    def loss(x, y, x_new):
        return layer(x_new, context=(x, y)).square().sum()

    batched = torch.vmap(torch.func.grad(loss))(*map(torch.stack, zip(*tasks, strict=True)))
    assert_close(batched, torch.stack([torch.func.grad(loss)(*task) for task in tasks]))


def test_layers_compile():
    x, y, x_new = data()
    layer = nn.KernelRidge(Gaussian(1.0), ridge=0.01).fit(x, y)
    assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(x_new), layer(x_new))
    assert_close(torch.compile(layer, backend="aot_eager")(x_new, context=(x, y)), layer(x_new))
