import copy
import math
import pickle

import numpy as np
import pytest
import torch

import torchkme as kme
from tests import oracle
from tests.test_features import reloaded
from torchkme.features import NystromFeatures, RandomFourierFeatures
from torchkme.kernels import Delta, Energy, Gaussian, Laplace, Matern
from torchkme.stream import StreamingHSIC, StreamingMMD

KERNEL = 2 * Matern(1.5) + Gaussian(1.0)
STREAMS = {
    "mmd": lambda **options: StreamingMMD(KERNEL, **{"features": 64} | options),
    "hsic": lambda **options: StreamingHSIC(KERNEL, Gaussian(1.0), **{"features": 64} | options),
}
each_stream = pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)


def samples(n=300, dtype=torch.float32):
    x = torch.randn(n, 2, dtype=dtype)
    return x, x.square() + torch.randn(n, 2, dtype=dtype)


def fed(stream, x, y, sizes=None):
    for xs, ys in zip(x.split(sizes or len(x)), y.split(sizes or len(y)), strict=True):
        stream.update(xs, ys)
    return stream


def assert_same(actual, expected, rtol=1e-5):
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0, check_device=False)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("landmarks", [False, True])
def test_mmd_is_exact_for_its_features(unbiased, landmarks, backend):
    x, y = samples(dtype=torch.float64)
    features = NystromFeatures(KERNEL, x[:20]) if landmarks else RandomFourierFeatures(KERNEL, 2, 64, seed=3)
    stream = fed(StreamingMMD(KERNEL, 64, 3, landmarks=x[:20] if landmarks else None), x, y[:100])
    value, stderr = stream.compute(unbiased=unbiased)
    assert_same(value, oracle.mmd2(oracle.linear, features(x), features(y[:100]), unbiased), 1e-6)
    assert stderr.isnan() == landmarks


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("bandwidth", [1.0, 10.0])
def test_hsic_is_exact_for_its_features_even_when_tiny(unbiased, bandwidth):
    x, y, kernel = torch.randn(1000, 2), torch.randn(1000, 1), Gaussian(bandwidth)
    a, b = RandomFourierFeatures(kernel, 2, 64, 0)(x.double()), RandomFourierFeatures(kernel, 1, 64, 1)(y.double())
    value, _ = fed(StreamingHSIC(kernel, kernel, 64), x, y).compute(unbiased=unbiased)
    assert_same(value, oracle.hsic(a @ a.T, b @ b.T, unbiased), 1e-3)


@pytest.mark.parametrize("unbiased", [False, True])
def test_landmarks_make_labels_exact(unbiased):
    x = torch.randn(200, 1)
    labels = (x > 0).long() + torch.randint(2, (200, 1)) + 2**60
    stream = StreamingHSIC(Gaussian(1.0), Delta(), landmarks_x=x, landmarks_y=labels.unique())
    expected = oracle.hsic(oracle.gaussian(x, x), oracle.delta(labels, labels), unbiased)
    assert_same(fed(stream, x, labels, 70).compute(unbiased=unbiased).value, expected)


@pytest.mark.parametrize("name", STREAMS)
def test_standard_error_is_the_spread_around_the_exact_value(name):
    x, y = samples(200)
    K, L = 2 * oracle.matern(x, x, 1.5) + oracle.gaussian(x, x), oracle.gaussian(y, y)
    twin = oracle.mmd2(lambda a, b: 2 * oracle.matern(a, b, 1.5) + oracle.gaussian(a, b), x, y)
    runs = torch.tensor([fed(STREAMS[name](features=256, seed=seed), x, y).compute() for seed in range(150)])
    errors = runs[:, 0] - (twin if name == "mmd" else oracle.hsic(K, L))
    assert errors.mean().abs() < 3 * errors.std() / 150**0.5
    assert 0.8 < runs[:, 1].square().mean().sqrt() / errors.std() < 1.25


@each_stream
@pytest.mark.parametrize("half_life", [None, 50])
def test_chunking_does_not_matter(make, half_life, device):
    x, y = samples()
    whole = fed(make(half_life=half_life), x, y)
    parts = fed(make(half_life=half_life), x.to(device).requires_grad_(), y.to(device), [0, 1, 1, 0, 201, 97])
    assert_same(parts.compute(), whole.compute())
    assert not parts.compute().value.requires_grad and parts.compute().value.device.type == device.type


@each_stream
def test_long_host_chunks_are_cut_up(make, device, monkeypatch):
    x, y = samples()
    expected = fed(make(), x, y).compute()
    for name in ("_CPU_CHUNK_ELEMENTS", "_DEVICE_CHUNK_ELEMENTS"):
        monkeypatch.setattr(kme._out_of_core.rows, name, 64)
    assert_same(fed(make().to(device), x, y).compute(), expected)


@pytest.mark.parametrize("unbiased", [False, True])
def test_forgetting_weights_each_row_by_its_age(unbiased):
    x, y = samples(dtype=torch.float64)
    weights = 0.5 ** (torch.arange(299, -1, -1, dtype=torch.float64) / 40)
    a, b = [RandomFourierFeatures(KERNEL, 2, 64)(sample) for sample in (x, y)]
    expected = kme.mmd2(a, b, kme.kernels.Linear(), unbiased=unbiased, x_weights=weights, y_weights=weights)
    assert_same(fed(STREAMS["mmd"](half_life=40), x, y, 77).compute(unbiased=unbiased).value, expected)
    b = RandomFourierFeatures(Gaussian(1.0), 2, 64, seed=1)(y)
    covariance = torch.cat([a, b], 1).T.cov(correction=0, aweights=weights)[:64, 64:]
    assert_same(fed(STREAMS["hsic"](half_life=40), x, y, 77).compute().value, covariance.square().sum())


@each_stream
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + 2**20,
        lambda x: x.long() + 2**30,
        lambda x: x.half(),
        lambda x: x.to(torch.int8),
        lambda x: x.T.contiguous().T,
        lambda x: x.numpy()[::-1],
        lambda x: x.tolist(),
    ],
)
def test_any_form_of_input(make, change):
    x, y = [sample.mul(2).round() for sample in samples()]
    stream = make()
    with torch.autocast("cpu", torch.bfloat16):
        stream.update(change(x), change(y))
    assert_same(stream.compute(), fed(make(), x, y).compute())


@each_stream
def test_merge_equals_one_stream(make):
    x, y = samples()
    merged = make().merge(fed(make(), x[:100], y[:100])).merge(make()).merge(fed(make(), x[100:], y[100:]))
    assert_same(merged.compute(), fed(make(), x, y).compute())


@each_stream
@pytest.mark.parametrize("options", [{"seed": 1}, {"features": 32}, {"half_life": 9}, {}])
def test_merging_different_sketches_changes_nothing(make, options):
    x, y = samples()
    stream, columns = fed(make(), x, y), 2 if options else 1
    before = stream.compute()
    with pytest.raises(ValueError, match="other"):
        stream.merge(fed(make(**options), x[:, :columns], y[:, :columns]))
    assert stream.compute() == before


@pytest.mark.parametrize("kernel", [Laplace(1.0), Gaussian(1.1)])
def test_empty_streams_with_different_kernels_do_not_merge(kernel):
    with pytest.raises(ValueError, match="different features"):
        StreamingMMD(Gaussian(1.0)).merge(StreamingMMD(kernel))


@each_stream
def test_state_survives_saving_and_casts(make):
    x, y = samples()
    stream = fed(make(half_life=500), x[:100], y[:100])
    copies = [
        reloaded(stream, make(seed=5)),
        copy.deepcopy(stream).half().double(),
        pickle.loads(pickle.dumps(stream)),
    ]
    expected = fed(stream, x[100:], y[100:]).compute()
    assert all(fed(other, x[100:], y[100:]).compute() == expected for other in copies)
    assert all(tensor.is_meta for tensor in stream.to("meta").state_dict().values())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(
    "make", [*STREAMS.values(), lambda: StreamingMMD(KERNEL, landmarks=torch.eye(2))], ids=[*STREAMS, "landmarks"]
)
def test_bad_cells_raise_and_keep_the_state(make, bad, backend):
    x, y = samples()
    stream = fed(make(), x, y)
    before = stream.compute().value
    y[7, 1] = bad
    with pytest.raises(ValueError, match="y holds 1 NaN"):
        stream.update(x, y)
    assert stream.compute().value == before


def test_a_failed_first_update_leaves_the_dimension_open():
    stream = StreamingMMD(Gaussian(1.0))
    with pytest.raises(ValueError, match="NaN"):
        stream.update([math.nan])
    stream.update(torch.ones(3, 2), torch.ones(2, 2))
    assert stream.compute().value < 1e-20


def test_reset_forgets_one_side_or_all():
    x, y = samples()
    stream = fed(STREAMS["mmd"](), x, -y)
    stream.reset("y")
    stream.update(y=y)
    assert stream.compute() == fed(STREAMS["mmd"](), x, y).compute()
    for emptied in (stream, fed(STREAMS["hsic"](), x, y)):
        emptied.reset()
        with pytest.raises(ValueError, match="Call update"):
            emptied.compute()


def test_training_the_kernel_does_not_move_the_features():
    kernel, (x, y) = Gaussian(1.0, learnable=True), samples()
    stream = StreamingMMD(kernel, 64)
    kernel.log_stretch.data += 1
    assert fed(stream, x, y).compute() == fed(StreamingMMD(Gaussian(1.0), 64), x, y).compute()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: StreamingMMD(Gaussian()), "resolve"),
        (lambda: StreamingHSIC(KERNEL, Gaussian(), landmarks_y=[0.0, 1.0]), "kernel_y.resolve"),
        (lambda: StreamingMMD(Energy()), "radial"),
        (lambda: StreamingMMD(KERNEL, half_life=0), "half_life"),
        (lambda: StreamingMMD(KERNEL).reset("z"), "side"),
        (lambda: StreamingMMD(KERNEL).update(np.ones((8, 3, 4))), r"\(8, 3, 4\)"),
        (lambda: StreamingMMD(KERNEL).update(torch.ones(8, 1), torch.ones(8, 3)), r"y must have 1 column.*got 3"),
        (lambda: fed(StreamingMMD(KERNEL), *samples()).update(y=[1.0]), "y must have 2 column"),
        (lambda: StreamingHSIC(KERNEL, KERNEL).update([1.0], [1.0, 2.0]), "rows"),
        (lambda: fed(StreamingMMD(KERNEL), *samples(1)).compute(unbiased=True), "at least 2"),
        (lambda: fed(STREAMS["hsic"](half_life=9), *samples()).compute(unbiased=True), "half_life"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_streams_on_one_landmark_do_not_merge_across_kernels():
    first, second = [StreamingMMD(Matern(1.0, nu), landmarks=[0.0]) for nu in (0.5, 2.5)]
    with pytest.raises(ValueError, match="different features"):
        first.merge(second)
