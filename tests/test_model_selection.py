"""The choice of bandwidths, ridge and noise, on data as it comes."""

import pytest
import torch
from torch.testing import assert_close

from tests import oracle
from torchkme.features.tuning import _evidence, _leave_one_out, choose, observations
from torchkme.kernels import Gaussian, Laplace, Linear
from torchkme.nn import ConditionalIndependenceLoss, ConditionalMeanEmbedding, KernelRidge

LAYERS = {
    "ridge": lambda x, y, x_new: KernelRidge().fit(x, y)(x_new),
    "conditional": lambda x, y, x_new: ConditionalMeanEmbedding().fit(x, y).expect(x_new)[:, 0],
}
each_layer = pytest.mark.parametrize("predict", LAYERS.values(), ids=LAYERS)


def curve(x):
    return (2 * x[:, 0]).sin()


def table(n, d=2, noise=0.3):
    x = torch.randn(n, d)
    return x, curve(x) + noise * torch.randn(n), torch.randn(300, d).clamp(-2, 2)


def error(values, truth):
    return (values - truth).square().mean().sqrt().item()


def series(n, d, correlation):
    rows = [torch.randn(d)]
    for kick in (1 - correlation**2) ** 0.5 * torch.randn(n - 1, d):
        rows.append(correlation * rows[-1] + kick)
    return torch.stack(rows)


@each_layer
def test_units_idle_columns_and_offsets_do_not_matter(predict, device):
    x, y, x_new = (part.to(device) for part in table(250, 5))
    units = torch.tensor([1e-3, 1, 1e4, 50, 1e6], device=device)
    plain, raw = predict(x, y, x_new), predict((x + 3) * units, 50 * y + 1000, (x_new + 3) * units)
    assert error(plain, curve(x_new)) < 0.1
    assert error((raw - 1000) / 50, plain) < 0.01


@each_layer
def test_repeated_rows_count_once(predict):
    x, y, x_new = table(100)
    order = torch.randperm(200)
    assert_close(predict(x.repeat(2, 1)[order], y.repeat(2)[order], x_new), predict(x, y, x_new), atol=0.01, rtol=0)


def test_the_grid_counts_repeated_rows_once():
    x, y, x_new = table(100)
    once, twice = (KernelRidge(Gaussian(1.0), ridge="loo").fit(x.repeat(k, 1), y.repeat(k))(x_new) for k in (1, 2))
    assert_close(twice, once, atol=1e-3, rtol=0)


def test_rows_that_tie_by_chance_all_count():
    x, chances = torch.randint(4, (4000,)), torch.tensor([0.3, 0.6, 0.4, 0.7])
    y = torch.rand(4000) < chances[x]
    assert_close(KernelRidge().fit(x, y)(torch.arange(4)), chances, atol=0.04, rtol=0)


def test_a_weight_is_a_count():
    (x, y, x_new), counts = table(60), torch.randint(4, (60,))
    x, y = x.double(), y.double()
    repeated = KernelRidge().fit(x.repeat_interleave(counts, 0), y.repeat_interleave(counts))
    assert_close(KernelRidge().fit(x, y, counts)(x_new), repeated(x_new))
    for bad in (-counts, 0 * counts, counts / 0, counts[1:]):
        with pytest.raises(ValueError, match="weights must"):
            KernelRidge().fit(x, y, bad)


@each_layer
def test_lasting_noise_is_not_taken_for_signal(predict):
    n = 450
    x, x_new = series(n, 3, 0.98), 0.7 * torch.randn(300, 3)
    y = x[:, 0] + 0.5 * series(n, 1, 0.95)[:, 0]
    order = torch.randperm(n)  # which hides that the rows are a series
    assert error(predict(x, y, x_new), x_new[:, 0]) < 0.75 * error(predict(x[order], y[order], x_new), x_new[:, 0])


def test_a_trend_in_time_is_told_from_lasting_noise_and_from_kinks():
    time = torch.linspace(0, 10, 600)
    fitted = KernelRidge().fit(time, time.sin() + 0.4 * series(600, 1, 0.8)[:, 0])(time)
    assert error(fitted, time.sin()) < 0.2  # following the noise gives 0.35
    for shape in ((time - 5).abs(), (time > 5).float(), (time**2 / 3).sin(), time + (12 * time).sin()):
        order = torch.randperm(600)
        in_order, shuffled = (KernelRidge().fit(time[rows], shape[rows])(time) for rows in (slice(None), order))
        assert error(in_order, shape) < 1.3 * error(shuffled, shape) + 1e-3


def test_many_like_columns_share_a_bandwidth():
    codes = torch.randn(500, 2)
    pixels = (codes @ torch.randn(2, 200) + torch.randn(500, 200)).relu() * torch.rand(200).pow(4)
    x, y = pixels[:300], curve(codes)[:300] + 0.1 * torch.randn(300)
    model, grid = KernelRidge().fit(x, y), KernelRidge(ridge="loo").fit(x, y)
    assert error(model(pixels[300:]), curve(codes)[300:]) < 1.05 * error(grid(pixels[300:]), curve(codes)[300:])
    assert len(model.fitted.kernel.bandwidth.flatten()) in (1, 200)


def test_a_stray_cell_and_a_constant_column_do_no_harm():
    x, y, x_new = table(200, 3, 0.1)
    x[0, 0], x[:, 2], x_new[:, 2] = 1e20, 7, 7
    assert error(KernelRidge().fit(x, y)(x_new), curve(x_new)) < 0.06


def test_numbers_are_kept_and_medians_are_tuned():
    x = torch.randn(300, 1)
    y, kernel = (8 * x).sin() + 0.1 * torch.randn(300, 1), Gaussian()
    for rule in ("auto", "loo"):
        assert KernelRidge(kernel, ridge=rule).fit(x, y).fitted.kernel.bandwidth < 0.4 * oracle.median(x)
        assert KernelRidge(Gaussian(1.0), ridge=rule).fit(x, y).fitted.kernel.bandwidth == 1
        mixed = KernelRidge(Gaussian() + Laplace(3.0), ridge=rule).fit(x, y).fitted.kernel
        assert mixed.left.bandwidth < oracle.median(x) and mixed.right.bandwidth == 3
    assert not kernel.is_resolved
    assert KernelRidge(kernel, ridge=1e-3).fit(x, y).fitted.kernel.bandwidth == pytest.approx(oracle.median(x))
    given = KernelRidge(ridge=1e-3).fit(x, y).fitted
    assert given.ridge == 1e-3 and given.kernel.bandwidth < 0.4 * oracle.median(x)


def test_the_search_reads_a_bounded_number_of_rows(monkeypatch):
    sizes, plain = [], _evidence.shifted_cholesky
    monkeypatch.setattr(
        _evidence, "shifted_cholesky", lambda dense, shift: sizes.append(len(dense)) or plain(dense, shift)
    )
    x, y, _ = table(200_000)
    assert choose(Gaussian(), x, y[:, None]).noises.item() == pytest.approx(0.09, rel=0.15)
    assert max(sizes) == 1500


def test_distinct_rows_are_found_exactly():
    x = torch.tensor([[1.0, 2.0], [2.0, 1.0], [1.0, 2.0], [0.0, 2.0], [-0.0, 2.0], [1.0, 2.0], [-1.0, -2.0]])
    found = observations(x, torch.tensor([1.0, 2.0, 1.0, 3.0, 3.0, 4.0, 5.0])[:, None])
    assert (found.rows.tolist(), found.sites.tolist()) == ([0, 1, 3, 5, 6], [0, 1, 2, 0, 3])
    assert (found.weights * found.copies).tolist() == pytest.approx([2, 1, 2, 1, 1])


@pytest.mark.parametrize("center", [True, False])
def test_the_evidence_has_the_dense_value_and_gradient(center):
    x, y = torch.randn(12, 2, dtype=torch.float64, requires_grad=True), torch.randn(12, 2, dtype=torch.float64)
    noise = torch.rand(12, dtype=torch.float64, requires_grad=True)
    gram = Gaussian(1.0)(x).to_dense()
    fits, volume = _evidence.fit_and_volume(gram, noise, y, center)
    whole = gram + noise.diag() + 1e7 * center  # an intercept is a constant with a flat prior
    expected = (y * torch.linalg.solve(whole, y)).sum(0), whole.logdet() - torch.tensor(1e7).double().log() * center
    assert_close((fits, volume), expected, atol=1e-5, rtol=0)
    ours, theirs = (
        torch.autograd.grad(fit[0] + 2 * fit[1] + 3 * logs, (x, noise), retain_graph=True)
        for fit, logs in ((fits, volume), expected)
    )
    assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(("kernel", "twin"), [(Laplace(1.0), oracle.laplace), (Linear(), oracle.linear)])
def test_leave_one_out_equals_refits(center, kernel, twin):
    x = torch.randn(25, 2, dtype=torch.float64)
    y, gram, shifts = torch.stack([curve(x) + 5, x[:, 1]], 1), twin(x, x), x.new_tensor([0.01, 1.0])

    def left_out(row, shift):
        kept = torch.arange(25) != row
        rest, cross = gram[kept][:, kept], gram[row, kept][None]
        H = torch.eye(24, dtype=torch.float64) - center / 24
        solved = torch.linalg.solve(H @ rest @ H + shift * torch.eye(24), H @ y[kept])
        return center * y[kept].mean(0) + ((cross - center * rest.mean(0)) @ H @ solved)[0]

    expected = [
        (torch.stack([left_out(row, shift) for row in range(25)]) - y).square().sum(1).mean() for shift in shifts
    ]
    assert_close(_leave_one_out.errors(kernel(x), y, shifts, center, 1e-12), torch.stack(expected))


@pytest.mark.parametrize("copies", [1, 2])
def test_the_independence_loss_learns_its_regression_on_raw_columns(copies):
    z = torch.randn(1000, 2) * torch.tensor([1e-3, 1e3])
    x, y = (2e3 * z[:, :1]).sin() + 0.3 * torch.randn(2, 1000, 1)
    seen = y[:300].repeat(copies, 1), z[:300].repeat(copies, 1)
    loss, grid = (ConditionalIndependenceLoss(ridge=rule).fit(*seen) for rule in ("auto", "loo"))
    independent = loss(x[300:], y[300:], z[300:])
    assert independent < loss((x + y)[300:], y[300:], z[300:])
    assert independent < 0.1 * grid(x[300:], y[300:], z[300:])  # whose one bandwidth cannot see the small column
