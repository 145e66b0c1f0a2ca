"""CKA of all pairs of layers, at once and over batches, against the naive HSIC of each pair."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchkme as kme
from tests import oracle
from tests.cases import KERNELS, assert_same_gradients, leaves
from torchkme.gram import _alignment
from torchkme.kernels import Delta, Gaussian, Laplace, Linear
from torchkme.stream import StreamingCKA


@pytest.fixture(params=["one tile", "many tiles"])
def tiling(request, monkeypatch):
    if request.param == "many tiles":
        monkeypatch.setattr(_alignment, "_STACKED_ENTRIES", 0)
        monkeypatch.setattr(_alignment, "_SHORTEST_EDGE", 11)


def _layers(n, widths, dtype=torch.float32):
    source = torch.randn(n, 3, dtype=dtype)
    return [((source @ torch.randn(3, d, dtype=dtype)).tanh() + torch.randn(n, d)) / d**0.5 for d in widths]


def _hsics(twin, xs, ys, unbiased):
    return torch.stack([torch.stack([oracle.hsic(twin(x, x), twin(y, y), unbiased) for y in ys]) for x in xs])


def _naive(twin, batches, unbiased=True):
    between, left, right = [
        sum(_hsics(twin, batch[i], batch[j], unbiased) for batch in batches) for i, j in ((0, 1), (0, 0), (1, 1))
    ]
    return between / (left.diagonal()[:, None] * right.diagonal()).sqrt()


@pytest.mark.parametrize("name", ["gaussian", "linear", "energy", "sum", "product"])
@pytest.mark.parametrize(("unbiased", "dtype"), [(True, torch.float32), (False, torch.float64)])
def test_values_and_gradients(tiling, name, unbiased, dtype):
    make, twin = KERNELS[name]
    inputs, twins = leaves(*_layers(25, [1, 70, 5], dtype))
    tolerance = 1e-6 if dtype == torch.float32 else 1e-10
    for split in (None, 1):
        actual = kme.cka_matrix(inputs[:split], split and inputs[split:], make(1.0), unbiased=unbiased)
        expected = _naive(lambda x, y: twin(x, y, 1.0), [(twins[:split], twins[split:])], unbiased)
        assert_close(actual, expected.to(dtype), rtol=0, atol=tolerance)
        assert_same_gradients(actual, expected, inputs, twins, dtype)


def test_each_backend(backend):
    inputs, twins = leaves(*_layers(60, [2, 70]))
    for kernel, twin in ((Linear(), oracle.linear), (Laplace(1.0), oracle.laplace)):
        actual, expected = kme.cka_matrix(inputs, None, kernel), _naive(twin, [(twins, twins)])
        assert_close(actual, expected.float())
        assert_same_gradients(actual, expected, inputs, twins, torch.float32)


@pytest.mark.parametrize("unbiased", [False, True])
def test_linear_layers_with_many_rows(unbiased):
    inputs, twins = leaves(*_layers(200, [3, 9, 4]))
    for split in (None, 2):
        actual = kme.cka_matrix(inputs[:split], split and inputs[split:], Linear(), unbiased=unbiased)
        expected = _naive(oracle.linear, [(twins[:split], twins[split:])], unbiased)
        assert_close(actual, expected.float())
        assert_same_gradients(actual, expected, inputs, twins, torch.float32)


def test_the_default_is_unbiased_cka_with_each_layers_median(tiling):
    x, y = [layer.requires_grad_() for layer in _layers(30, [4, 20], torch.float64)]
    actual, expected = kme.cka_matrix([x], [100 * y])[0, 0], kme.cka(x, y, unbiased=True)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, [x, y]), torch.autograd.grad(expected, [x, y]))


def test_wide_noise_is_unrelated_only_without_the_bias():
    x, y = torch.randn(2, 64, 2048)
    assert kme.cka_matrix([x], [y], Linear()).abs() < 0.1 < 0.9 < kme.cka_matrix([x], [y], Linear(), unbiased=False)


@pytest.mark.parametrize("widths", [[40, 50], [2, 3]])
@pytest.mark.parametrize(("scale", "offset"), [(1e-20, 0), (1e20, 0), (1, 1e4)])
def test_linear_cka_ignores_scale_and_offset(tiling, widths, scale, offset):
    layers = [layer * scale + offset for layer in _layers(20, widths)]
    expected = _naive(oracle.linear, [[[(x.double() - offset) / scale for x in layers]] * 2])
    assert_close(kme.cka_matrix(layers, None, 0.5 * Linear()), expected.float())
    stream = StreamingCKA(Linear())
    stream.update(layers)
    assert_close(stream.compute(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kernel", [None, Linear(), KERNELS["polynomial"][0](1.0)])
@pytest.mark.parametrize("width", [2, 40])
def test_constant_and_bad_layers_leave_the_others_alone(tiling, kernel, width):
    x, bad = _layers(20, [width, width])
    constant, bad[3, 0] = torch.full((20, width), 0.7, requires_grad=True), torch.inf
    result = kme.cka_matrix([x.requires_grad_(), constant], None, kernel)
    assert_close(result, torch.tensor([[1.0, 0], [0, 0]]))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(result.sum(), [x, constant]))
    assert kme.cka_matrix([x, bad], None, kernel).isnan().tolist() == [[False, True], [True, True]]


@pytest.mark.parametrize("row", [1, 15])
def test_a_row_of_zeros_does_not_hide_an_offset(row):
    x = torch.randn(256, 300) + 1e4
    x[row] = 0
    y = (x - 1e4).relu()
    hsics = _hsics(oracle.linear, *[[x.double() - 1e4, y.double()]] * 2, True)
    expected = hsics[0, 1] / (hsics[0, 0] * hsics[1, 1]).sqrt()
    assert_close(kme.cka_matrix([x], [y], Linear())[0, 0].double(), expected, rtol=1e-4, atol=0)


def test_one_running_median_cannot_serve_all_layers():
    x, kernel = torch.randn(30, 3), Gaussian("running_median")
    with pytest.raises(ValueError, match="kernel must not be a running median"):
        kme.cka_matrix([x, 100 * x], kernel=kernel + Linear())
    assert kernel.bandwidth == "running_median"
    assert_close(kme.cka_matrix([x, 100 * x], kernel=kernel.eval()), torch.ones(2, 2))


def test_labels_and_half_precision():
    x, labels = _layers(30, [20])[0].bfloat16(), ["a", "b", "c"] * 10
    with torch.autocast("cpu"):
        actual = kme.cka_matrix([x], [labels])
    assert_close(actual[0, 0], kme.cka(x.float(), labels, None, Delta(), unbiased=True))


def _pair_of_functions():
    kernel, others = Gaussian(1.0), _layers(14, [2, 3], torch.float64)

    def ours(x):
        return kme.cka_matrix([x, others[0]], [others[1], x.sin()], kernel).square().sum()

    def theirs(x):
        return _naive(oracle.gaussian, [([x, others[0]], [others[1], x.sin()])]).square().sum()

    return ours, theirs, torch.randn(14, 2, dtype=torch.float64)


def _penalty(function, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(function(x), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


def _dual(function, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(function(torch.autograd.forward_ad.make_dual(x, x.cos()))).tangent


def _compiled(function, x):
    x = x.clone().requires_grad_()
    is_ours = function.__name__ == "ours"
    return torch.autograd.grad(
        (torch.compile(function, backend="aot_eager", fullgraph=True) if is_ours else function)(x), x
    )


TRANSFORMS = {
    "vmap of grad": lambda f, x: torch.vmap(torch.func.grad(f))(torch.stack([x, 2 * x])),
    "hessian": lambda f, x: torch.func.hessian(lambda t: f(x * t))(x[0]),
    "penalty": _penalty,
    "dual": _dual,
    "compile": _compiled,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(tiling, transform):
    ours, theirs, x = _pair_of_functions()
    assert_close(TRANSFORMS[transform](ours, x), TRANSFORMS[transform](theirs, x))


def test_many_tiles_keep_no_gram_matrix(monkeypatch):
    monkeypatch.setattr(_alignment, "_STACKED_ENTRIES", 0)
    layers, sizes = [layer.requires_grad_() for layer in _layers(128, [2, 3])], []

    def note(tensor):
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        kme.cka_matrix(layers, None, Gaussian(1.0))
    assert 0 < max(sizes) < 64 * 64


@pytest.mark.parametrize(
    ("xs", "message"),
    [
        (torch.ones(5, 2), "must be a list"),
        ([], "empty"),
        ([torch.ones(5, 2), torch.ones(6, 2)], r"xs\[0\] and xs\[1\] must have the same number of rows"),
        ([torch.ones(5, 2, 2)], r"xs\[0\].flatten"),
        ([torch.ones(3, 2)], "at least 4 row"),
    ],
)
def test_bad_arguments(xs, message):
    for call in (kme.cka_matrix, StreamingCKA().update):
        with pytest.raises(ValueError, match=message):
            call(xs)


def _streamed(batches, kernel):
    stream = StreamingCKA(kernel)
    for batch in batches:
        stream.update(*batch)
    return stream


def test_a_stream_sums_unbiased_hsics_and_merges():
    layers = [layer.requires_grad_() for layer in _layers(60, [3, 30, 4])]
    batches = [(parts[:2], parts[2:]) for parts in zip(*[x.split([25, 0, 5, 30]) for x in layers], strict=True)]
    expected = _naive(oracle.linear, batches[:1] + batches[2:]).detach()
    assert_close(_streamed(batches, Linear()).compute(), expected, rtol=0, atol=1e-6)
    first, second = _streamed(batches[:1], Linear()), _streamed(batches[1:], Linear())
    merged = StreamingCKA(Linear()).merge(first).merge(StreamingCKA(Linear())).merge(second)
    assert_close(merged.compute(), expected, rtol=0, atol=1e-6)
    assert not merged.compute().requires_grad


def test_a_stream_refuses_what_does_not_fit_and_keeps_its_state():
    layers = _layers(20, [3, 4])
    stream = _streamed([(layers,)], Gaussian(1.0))
    before = copy.deepcopy(stream).compute()
    for message, call in [
        ("NaN or infinite", lambda: stream.update([layers[0], layers[1] / 0])),
        ("1 and 1 layers, but earlier batches had 2 and 2", lambda: stream.update(layers[:1])),
        ("with the kernel", lambda: stream.merge(_streamed([(layers,)], Gaussian(2.0)))),
        ("with the kernel", lambda: stream.merge(_streamed([(layers,)], Laplace(1.0)))),
        ("earlier batches had", lambda: stream.merge(_streamed([(layers[:1],)], Gaussian(1.0)))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert torch.equal(stream.compute(), before)
    stream.reset()
    with pytest.raises(ValueError, match="Call update first"):
        stream.compute()


def test_a_stream_reads_a_loader_whole_or_not_at_all():
    layers = _layers(42, (2, 5))
    by_hand, stream = StreamingCKA(), StreamingCKA()
    for batch in zip(*[layer[:40].split(10) for layer in layers], strict=True):
        by_hand.update(batch)
    stream.update(DataLoader(TensorDataset(*layers), 10, drop_last=True))
    with pytest.raises(ValueError, match="drop_last"):
        stream.update(DataLoader(TensorDataset(*layers), 20))
    assert torch.equal(stream.compute(), by_hand.compute())
