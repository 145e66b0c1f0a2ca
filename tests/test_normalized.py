"""Logarithms of sums and normalised matrices, against float64 softmaxes of the kernels' logarithms."""

import math

import pytest
import torch
from torch.testing import assert_close

import torchkme as kme
from tests import oracle
from tests.cases import assert_gradient, leaves
from torchkme.kernels import Delta, Energy, Formula, Gaussian, Laplace, Linear, Matern, Polynomial, RationalQuadratic


def _gaussian(x, y, s):
    return -oracle.squared_distances(x, y, s) / 2


def _laplace(x, y, s):
    return -oracle.distances(x, y, s)


def _matern(x, y, s):
    u = math.sqrt(5) * oracle.distances(x, y, s)
    return (1 + u + u**2 / 3).log() - u


def _steep(x, y, s):
    return -60 * (oracle.squared_distances(x, y, s) / 120).log1p()


def _mixture(twin):
    return lambda x, y, s: torch.stack([twin(x, y, s * scale) for scale in (0.9, 1, 0.5)]).logsumexp(0) - math.log(3)


# name: (bandwidth -> kernel, (x, y, bandwidth) -> its logarithm, a bandwidth at which a distance of 3 underflows)
KERNELS = {
    "gaussian": (Gaussian, _gaussian, 0.18),
    "laplace": (Laplace, _laplace, 0.025),
    "matern": (lambda s: Matern(s, 2.5), _matern, 0.05),
    "steep": (lambda s: RationalQuadratic(s, 60, scales=(0.9, 1, 0.5)), _mixture(_steep), 0.1),
    "gaussian_scales": (lambda s: Gaussian(s, scales=(0.9, 1, 0.5)), _mixture(_gaussian), 0.18),
    "matern_scales": (lambda s: Matern(s, 2.5, scales=(0.9, 1, 0.5)), _mixture(_matern), 0.05),
    "sum": (
        lambda s: 1e-60 * Gaussian(20 * s) + 3 * Laplace(s),
        lambda x, y, s: torch.logaddexp(_gaussian(x, y, 20 * s) + math.log(1e-60), _laplace(x, y, s) + math.log(3)),
        0.02,
    ),
    "product": (
        lambda s: Gaussian(s) * Laplace(s / 4) * Polynomial(2, 0.01),
        lambda x, y, s: _gaussian(x, y, s) + _laplace(x, y, s / 4) + oracle.polynomial(x, y, 2, 0.01).log(),
        0.25,
    ),
}


def _apart(n, m, d, dtype=torch.float32):
    """Samples about 3 apart."""
    x, y = torch.randn(n, d) * 0.1 / math.sqrt(d), (torch.randn(m, d) * 0.1 + 3) / math.sqrt(d)
    return x.to(dtype), y.to(dtype)


def _assert_matches(actual, expected, inputs, twins, logits=None):
    """With `logits` of samples that lie apart, it allows for the terms of a gradient, which cancel along a row."""
    tolerance = 1e-10 if actual.dtype == torch.float64 else 1e-4
    assert actual.dtype == inputs[0].dtype
    assert (actual - expected).norm() <= tolerance * expected.norm()
    upstream = torch.randn_like(actual)
    ours = torch.autograd.grad(actual, inputs, upstream, materialize_grads=True)
    theirs = torch.autograd.grad(expected, twins, upstream.double(), materialize_grads=True, retain_graph=True)
    magnitudes = [torch.zeros(())] * len(twins)
    if logits is not None:
        (slopes,) = torch.autograd.grad(expected, logits, upstream.double(), retain_graph=True)
        magnitudes = torch.autograd.grad(logits, twins, slopes.abs(), materialize_grads=True, retain_graph=True)
    for gradient, reference, magnitude in zip(ours, theirs, magnitudes, strict=True):
        assert_gradient(gradient, reference, actual.dtype, magnitude.norm())


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("d", "dtype"), [(2, torch.float64), (20, torch.float32)])
def test_where_every_entry_underflows(backend, name, d, dtype):
    make, twin, bandwidth = KERNELS[name]
    inputs, twins = leaves(*_apart(50, 101, d, dtype), torch.randn(101, 3, dtype=dtype), torch.tensor(bandwidth))
    (x, y, v, s), logits = inputs, twin(twins[0], twins[1], twins[3])
    inputs[3] = s = s.detach().double().requires_grad_()
    assert logits.max() < -88
    assert_close(make(s)(x, y).log_sum(1).double(), logits.logsumexp(1), rtol=1e-6, atol=0)
    _assert_matches(make(s)(x, y).log_sum(0), logits.logsumexp(0), inputs, twins, logits)
    _assert_matches(make(s)(x, y).normalize(1) @ v, logits.softmax(1) @ twins[2], inputs, twins, logits)


@pytest.mark.parametrize("dim", [0, 1, "both"])
def test_a_normalised_matrix_is_a_lazy_matrix(backend, dim):
    x, y = _apart(60, 60, 3, torch.float64)
    inputs, twins = leaves(x, y + 6, torch.randn(60, dtype=torch.float64))
    (x, y, v), logits = inputs, _laplace(*twins[:2], 0.015)
    expected = logits.softmax(dim) if dim != "both" else ((logits.log_softmax(0) + logits.log_softmax(1)) / 2).exp()
    N, L = Laplace(0.015)(x, y).normalize(dim), Gaussian(9.0)(x, y)
    _assert_matches(N @ v, expected @ twins[2], inputs, twins, logits)
    _assert_matches(v @ N, twins[2] @ expected, inputs, twins, logits)
    _assert_matches(N.to_dense(), expected, inputs, twins, logits)
    assert_close(N.diagonal(), expected.diagonal(), rtol=1e-9, atol=1e-250)
    assert_close(N[3:9, 1:].sum(0), expected[3:9, 1:].sum(0))
    assert_close((L - L * N + 2 * N).to_dense(), L.to_dense() * (1 - expected) + 2 * expected)


def test_a_symmetric_matrix_without_its_diagonal(backend):
    inputs, twins = leaves(torch.randn(110, 16), torch.randn(110, 2))
    (x, v), logits = inputs, _laplace(twins[0], twins[0], 0.03) - torch.eye(110) * 1e9
    K = Laplace(0.03)(x).off_diagonal()
    both = ((logits.log_softmax(0) + logits.log_softmax(1)) / 2).exp()
    assert K.normalize("both").is_symmetric
    _assert_matches(K.log_sum(), logits.logsumexp((0, 1)), inputs, twins)
    _assert_matches(K.normalize("both") @ v, both @ twins[1], inputs, twins)
    _assert_matches(K.normalize("both").bilinear(v), (twins[1] * (both @ twins[1])).sum(), inputs, twins)


def test_rows_sum_to_one_in_float32(backend):
    sums = Laplace(0.013)(*_apart(50, 60, 2)).normalize(1).sum(1)
    assert_close(sums, torch.ones(50), rtol=0, atol=1e-6)


def test_rows_that_span_many_blocks(backend):
    x, y, v = torch.randn(5, 1), torch.linspace(9, 3, 1700)[:, None], torch.randn(1700, 2)
    for order in (torch.arange(1700), torch.arange(1700).flip(0)):
        logits, K = _gaussian(x, y[order], 0.3), Gaussian(0.3)(x, y[order])
        assert_close(K.log_sum(1, keepdim=True), logits.logsumexp(1, keepdim=True).float())
        assert_close(K.normalize(1) @ v, logits.softmax(1).float() @ v, rtol=0, atol=2e-5)


@pytest.mark.parametrize("d", [1, 30])
@pytest.mark.parametrize("distance", [1e3, 1e6])
def test_far_outliers(backend, d, distance):
    x, y = torch.randn(20, d), torch.randn(70, d)
    x[3] += distance
    inputs, twins = leaves(x, y, torch.randn(70))
    logits = _gaussian(*twins[:2], 1.0)
    tolerance = 1e-5 + 1e-15 * distance**2 * d
    assert_close(Gaussian(1.0)(*inputs[:2]).normalize(1) @ inputs[2], (logits.softmax(1) @ twins[2]).float())
    (ours,) = torch.autograd.grad(Gaussian(1.0)(*inputs[:2]).log_sum(1).sum(), inputs[0])
    (theirs,) = torch.autograd.grad(logits.logsumexp(1).sum(), twins[0])
    assert ((ours - theirs).norm(dim=1) <= tolerance * theirs.norm(dim=1)).all()


def test_distances_whose_squares_overflow(backend):
    K = Laplace(1.0, scales=(1, 0.5))(torch.tensor([0.0, 1e20]), torch.tensor([0.0, -1e20]))
    assert_close(K.log_sum(1), torch.tensor([0.0, -1e20]))


def test_weights_that_hide_the_nearest_points(backend):
    x, y = torch.tensor([0.0, 0.1]), torch.tensor([0.0, 12.0, 12.1, 16.0])
    inputs, twins = leaves(x[:, None], y[:, None], torch.tensor([0.0, 1e-25, 3e-25, 2.0]))
    logits = _gaussian(twins[0], twins[1], 1.0)
    expected = (logits.exp() * twins[2]).sum(1).log()
    actual = Gaussian(1.0)(*inputs[:2]).weighted(torch.ones(2), inputs[2]).log_sum(1)
    _assert_matches(actual, expected, inputs[:2], twins[:2])


def test_the_gradient_reaches_a_weight_of_zero(backend):
    inputs, twins = leaves(torch.randn(7, 2), torch.randn(9, 2), torch.rand(9) * (torch.arange(9) > 2))
    actual = Gaussian(1.0)(*inputs[:2]).weighted(torch.ones(7), inputs[2]).log_sum(1)
    _assert_matches(actual, (oracle.gaussian(*twins[:2]) @ twins[2]).log(), inputs, twins)


def test_log_weights(backend):
    inputs, twins = leaves(*_apart(9, 60, 2), 1000 + torch.randn(9), torch.randn(60) - 900)
    with torch.no_grad():
        inputs[3][5] = twins[3][5] = -torch.inf
    logits = _gaussian(*twins[:2], 0.2) + twins[2][:, None] + twins[3]
    _assert_matches(Gaussian(0.2)(*inputs[:2]).log_weighted(*inputs[2:]).log_sum(1), logits.logsumexp(1), inputs, twins)
    _assert_matches(Gaussian(0.2)(*inputs[:2]).log_weighted(*inputs[2:]).sum(1), logits.exp().sum(1), inputs, twins)


def test_labels_mask_however_far_the_points_are(backend):
    x, y = torch.tensor([0.0, 1.0, 2.0], requires_grad=True), torch.tensor([0.0, 100.0])
    K = Gaussian(1.0)(x, y) * Delta()(torch.tensor([1, 0, 2]), torch.tensor([0, 1]))
    assert_close(K.log_sum(1), torch.tensor([-5000, -0.5, -torch.inf]))
    assert_close(K.normalize(1) @ torch.tensor([3.0, 7.0]), torch.tensor([7.0, 3.0, 0.0]))
    assert_close(K.normalize(1).to_dense(), torch.tensor([[0.0, 1], [1, 0], [0, 0]]))
    assert_close(torch.autograd.grad(K.log_sum(1).sum(), x)[0], torch.tensor([100.0, -1, 0]))


def test_no_rows_and_no_columns(backend):
    x, none = torch.randn(3, 2), torch.randn(0, 2)
    assert Gaussian(1.0)(none, x).log_sum(1).shape == (0,)
    assert Gaussian(1.0)(x, none).log_sum(1).eq(-torch.inf).all()
    assert (Gaussian(1.0)(x, none).normalize(1) @ none).eq(0).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_bad_points_show(backend, bad):
    x, y = torch.randn(4, 2), torch.randn(5, 2)
    x[1, 0] = bad
    assert (Gaussian(1.0)(x, y).normalize(1) @ y[:, 0]).isnan().tolist() == [False, True, False, False]
    assert Gaussian(1.0)(x, y).log_sum(0).isnan().all()


def test_half_precision_and_autocast(backend):
    x, y = [part.bfloat16() for part in _apart(9, 11, 20)]
    with torch.autocast(x.device.type):
        assert_close(Laplace(0.02)(x, y).log_sum(1), _laplace(x, y, 0.02).logsumexp(1).float())


def _all_three(x, y, v, s):
    K = (s * Laplace(s / 20) * Gaussian(s) + Matern(s / 20))(x, y)
    return K.log_sum(1) + K.normalize(1) @ v + K.normalize("both") @ v


def _all_three_dense(x, y, v, s):
    u = math.sqrt(3) * oracle.distances(x, y, s / 20)
    logits = torch.logaddexp(s.log() + _laplace(x, y, s / 20) + _gaussian(x, y, s), u.log1p() - u)
    return logits.logsumexp(1) + logits.softmax(1) @ v + (logits.softmax(0) * logits.softmax(1)).sqrt() @ v


def _arguments(dtype=torch.float64):
    return (*_apart(4, 5, 2, dtype), torch.randn(5, dtype=dtype), torch.tensor(0.5, dtype=dtype))


@pytest.mark.parametrize("name", ["torch", "auto"])
@pytest.mark.parametrize("modes", ["rrr", "ff", "fr", "rf"])
def test_higher_derivatives(name, modes):
    arguments = _arguments()

    def derivative(function):
        def along(t):
            return function(*[part + (t[0] * part).sin() * t[1] for part in arguments]).square().sum()

        for mode in modes:
            along = (torch.func.jacrev if mode == "r" else torch.func.jacfwd)(along)
        return along(torch.tensor([0.7, 0.01], dtype=torch.float64))

    with kme.use_backend(name):
        assert_close(derivative(_all_three), derivative(_all_three_dense))


def test_second_derivatives_in_autograd():
    arguments = [part.requires_grad_() for part in _arguments()]
    assert torch.autograd.gradgradcheck(_all_three, arguments, fast_mode=True)


def test_forward_mode_keeps_float32():
    arguments = _arguments(torch.float32)
    _, tangent = torch.func.jvp(_all_three, arguments, arguments)
    wide = tuple([part.double() for part in arguments])
    assert_close(tangent, torch.func.jvp(_all_three_dense, wide, wide)[1].float(), rtol=1e-4, atol=1e-3)


def test_vmap(backend):
    x, y, v, s = _arguments()
    batch = torch.stack([x, x + 1, 2 * x])
    ours, theirs = [
        torch.vmap(torch.func.grad(lambda x, f=f: f(x, y, v, s).sum()))(batch) for f in (_all_three, _all_three_dense)
    ]
    assert_close(ours, theirs)


def test_compile():
    kernel = 0.5 * Laplace(0.02)

    def function(x, y, v):
        K = kernel(x, y).weighted(x[:, 0].exp(), v.exp())
        return K.log_sum(1) + K.normalize(1) @ v + K.normalize("both") @ v + K.normalize(0).sum(1)

    arguments = [part.requires_grad_() for part in _arguments(torch.float32)[:3]]
    ours, theirs = torch.compile(function, backend="aot_eager", fullgraph=True)(*arguments), function(*arguments)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours.sum(), arguments), torch.autograd.grad(theirs.sum(), arguments))


@pytest.mark.parametrize(
    "make",
    [
        Linear(),
        Polynomial(3),
        Energy(),
        Gaussian(1.0) + Linear(),
        Gaussian(1.0) * Linear(),
        lambda x: Gaussian(1.0)(x).centered(),
        lambda x: Gaussian(1.0)(x) - Laplace(1.0)(x),
        lambda x: -0.5 * Gaussian(1.0)(x),
        lambda x: Gaussian(1.0)(x).weighted(x[:, 0]),
        lambda x: Formula(lambda a, b: (a * b).sum(-1))(x),
    ],
)
def test_entries_must_be_positive(make):
    K = make(torch.randn(9, 2))
    for reduction in (K.log_sum, K.normalize):
        with pytest.raises(ValueError, match="need positive entries"):
            reduction(1)


def test_a_negative_weight_that_cannot_be_read_gives_nan():
    x, weights = torch.randn(3, 2), torch.tensor([[1.0, 2, 0], [1, 2, -1e-3]])
    result = torch.vmap(lambda w: Gaussian(1.0)(x).weighted(torch.ones(3), w).log_sum(1))(weights)
    assert result.isnan().tolist() == [[False] * 3, [True] * 3]


def test_bad_arguments():
    K = Gaussian(1.0)(torch.randn(4, 2))
    for call in (K.log_sum, K.normalize):
        with pytest.raises(ValueError, match="dim must be"):
            call(2)
    with pytest.raises(ValueError, match="takes real vectors"):
        K.normalize(1) @ torch.ones(5)
    with pytest.raises(ValueError, match="one number for each"):
        K.log_weighted(torch.ones(4, 2))
