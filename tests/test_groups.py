"""The MMD within groups, against a loop over them."""

import pandas as pd
import pytest
import torch
from torch.nn.functional import one_hot
from torch.testing import assert_close

import torchkme as kme
from tests import losses, oracle
from torchkme import kernels
from torchkme.statistics import _groups

UNIT = kernels.Gaussian(1.0)


@pytest.fixture(params=["columns", "labels", "batches"])
def route(request, monkeypatch):
    """Each of the ways in which labels are taken, at sizes that would all go the first way."""
    if request.param == "labels":
        monkeypatch.setattr(_groups, "_FEW_GROUPS", 0)
    if request.param == "batches":
        monkeypatch.setattr(_groups, "_MANY_ROWS", 0)


def ragged(dtype=torch.float64):
    """Group 0 is in x alone, group 5 in y alone, group 4 in neither, and group 3 has a single row in x."""
    a, b = [torch.arange(6).repeat_interleave(torch.tensor(n)) for n in ([4, 50, 7, 1, 0, 0], [0, 9, 3, 5, 0, 6])]
    a, b = a[torch.randperm(len(a))], b[torch.randperm(len(b))]
    x, y = [torch.randn(len(labels), 3, dtype=dtype).requires_grad_() for labels in (a, b)]
    return x, y, a, b


def assert_same_gradients(value, expected, inputs, **tolerances):
    assert_close(value, expected.to(value.dtype), **tolerances)
    assert_close(*[torch.autograd.grad(3 * result, inputs) for result in (value, expected)], **tolerances)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize(
    ("kernel", "twin"),
    [
        (UNIT, oracle.gaussian),
        (kernels.Energy(), oracle.energy),
        (0.5 * UNIT + kernels.Linear(), lambda x, y: 0.5 * oracle.gaussian(x, y) + oracle.linear(x, y)),
    ],
)
def test_labels(kernel, twin, unbiased, weighted, route):
    x, y, a, b = ragged()
    weights = (torch.rand(len(x), dtype=x.dtype) * (torch.arange(len(x)) % 5 > 0)) if weighted else None
    value = kme.mmd2(x, y, kernel, unbiased=unbiased, x_weights=weights, x_groups=7 * a - 9, y_groups=7 * b - 9)
    P = one_hot(a, 6) * (weights[:, None] if weighted else 1)
    assert_same_gradients(value, losses.grouped_mmd2(twin, x, y, P, one_hot(b, 6), unbiased), (x, y))


@pytest.mark.parametrize("unbiased", [False, True])
def test_labels_beside_memberships(unbiased, backend):
    x, y, a, _ = ragged(torch.float32)
    logits, ignored = torch.randn(len(y), 6).requires_grad_(), torch.arange(len(x)) < 5
    loss, labels = kme.nn.MMDLoss(UNIT, unbiased=unbiased), a.masked_fill(ignored, -100)
    for value in (
        loss(x, y, x_groups=labels, y_groups=logits.softmax(1)),
        loss(y, x, x_groups=logits.softmax(1), y_groups=labels),
    ):
        P = one_hot(a, 6) * ~ignored[:, None]
        expected = losses.grouped_mmd2(oracle.gaussian, x, y, P, logits.softmax(1), unbiased)
        assert_same_gradients(value, expected, (x, y, logits), rtol=1e-4, atol=1e-6)


def test_labels_on_each_backend(route, backend):
    x, y, a, b = ragged(torch.float32)
    expected = losses.grouped_mmd2(oracle.gaussian, x, y, one_hot(a, 6), one_hot(b, 6))
    assert_same_gradients(kme.mmd2(x, y, UNIT, x_groups=a, y_groups=b), expected, (x, y), rtol=1e-4, atol=1e-6)


def test_labels_in_any_form(route):
    x, y, a, b = ragged()
    expected = kme.mmd2(x, y, x_groups=a, y_groups=b)
    forms = [
        lambda labels: [f"class {label}" for label in labels.tolist()],
        lambda labels: pd.Series(labels.numpy()).astype("category"),
        lambda labels: pd.DataFrame({"class": labels.numpy()}),
        lambda labels: labels.half() / 2,
        lambda labels: labels.to(torch.uint8),
        lambda labels: labels + 2**60,
        lambda labels: one_hot(labels, 6).bool(),
        lambda labels: pd.DataFrame(one_hot(labels, 6).numpy()).iloc[:, :: 1 if labels is a else -1],
    ]
    for form in forms:
        assert_close(kme.mmd2(x, y, x_groups=form(a), y_groups=form(b)), expected)
    two = kme.mmd2(x, y, x_groups=a > 1, y_groups=b > 1)
    assert_close(two, kme.mmd2(x, y, x_groups=(a > 1).long(), y_groups=one_hot((b > 1).long())))


@pytest.mark.parametrize("unbiased", [False, True])
def test_one_group_is_the_plain_mmd_and_none_in_common_is_zero(unbiased, route):
    x, y, a, b = ragged()
    loss = kme.nn.MMDLoss(unbiased=unbiased)
    assert_same_gradients(loss(x, y, x_groups=0 * a, y_groups=0 * b), loss(x, y), (x, y))
    assert_same_gradients(loss(x, y, x_groups=a, y_groups=b + 9), 0 * loss(x, y), (x, y), rtol=0, atol=0)


def test_a_label_in_no_group_is_left_out_of_the_median():
    x, y, a, b = ragged()
    padded, labels = torch.cat([x, x.new_full((100, 3), 20.0)]), torch.cat([a, torch.full((100,), -100)])
    expected = kme.mmd2(x, y, x_groups=a, y_groups=one_hot(b))
    assert_close(kme.mmd2(padded, y, x_groups=labels, y_groups=one_hot(b)), expected)
    assert_close(kme.mmd2(y, padded, x_groups=one_hot(b), y_groups=labels), expected)


def test_padding_is_left_out_of_the_median():
    x, y, a, b = ragged()
    padded, is_real = torch.cat([x, torch.full((90, 3), 50.0)]), torch.arange(len(x) + 90) < len(x)
    labels, expected = torch.cat([a, a.new_ones(90)]), kme.mmd2(x, y, x_groups=a, y_groups=b)
    assert_close(kme.mmd2(padded, y, x_weights=is_real, x_groups=labels, y_groups=b), expected)
    assert_close(kme.mmd2(padded, y, x_groups=one_hot(labels, 6) * is_real[:, None], y_groups=b), expected)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("confidence", [10, 30, 100, 1000])
def test_a_confident_classifier_gives_finite_gradients(confidence, unbiased):
    x, y, a, b = ragged(torch.float32)
    logits = (confidence * (one_hot(b, 6) + 0.1 * torch.randn(len(b), 6))).requires_grad_()
    value = kme.mmd2(x, y, UNIT, unbiased=unbiased, x_groups=a, y_groups=logits.softmax(1))
    assert value.abs() < 2
    assert all(gradient.norm() < 10 for gradient in torch.autograd.grad(value, (x, y, logits)))


@pytest.mark.parametrize("unbiased", [False, True])
def test_a_linear_kernel_keeps_its_digits_far_from_the_origin(unbiased, route):
    x, y, a, b = ragged(torch.float32)
    x, y = x + 1e4, y + 1e4
    expected = losses.grouped_mmd2(oracle.linear, x - 1e4, y - 1e4, one_hot(a, 6), one_hot(b, 6), unbiased)
    assert_close(kme.mmd2(x, y, kernels.Linear(), unbiased=unbiased, x_groups=a, y_groups=b), expected.float())


def test_float64_labels_do_not_widen_the_loss(route):
    x, y, a, b = ragged(torch.float32)
    expected = kme.mmd2(x, y, x_groups=a, y_groups=b)
    assert_close(kme.mmd2(x, y, x_groups=a.double().numpy(), y_groups=b.double().numpy()), expected)
    assert_close(kme.mmd2(x, y, x_groups=a.double(), y_groups=one_hot(b)), expected)


def test_bad_cells_give_nan(route):
    x, y, a, b = ragged()
    for bad in (-1, torch.nan, torch.inf):
        assert kme.mmd2(x, y, x_groups=a, y_groups=one_hot(b, 6).float().index_fill(0, b[:1], bad)).isnan()
    assert kme.mmd2(x, y, x_groups=a.float().index_fill(0, a[:1], torch.nan), y_groups=b).isnan()
    assert kme.mmd2(x, y.masked_fill(b[:, None] == 5, torch.inf), UNIT, x_groups=a, y_groups=b).isnan()


def test_no_value_is_read_on_the_host():
    x, y, a, b = ragged()
    for groups in (b, one_hot(b, 6)):
        mapped = torch.vmap(lambda a, b: kme.mmd2(x, y, unbiased=True, x_groups=a, y_groups=b))
        values = mapped(torch.stack([a, a + 9]), torch.stack([groups, groups]))
        assert_close(values[0], kme.mmd2(x, y, unbiased=True, x_groups=a, y_groups=b))
        assert values[1] == 0


def test_many_rows_visit_few_pairs_across_groups(monkeypatch):
    engine, pairs = kme._backends.get_backend("auto", torch.device("cpu")), []
    form = engine.form

    def counting(plan, operands, *rest):
        n, m = plan.matrix_shape(operands)
        pairs.append(plan.batch_shape(operands).numel() * n * m)
        return form(plan, operands, *rest)

    monkeypatch.setattr(engine, "form", counting)
    sizes = torch.tensor([600, *range(1, 60)])
    labels = torch.arange(60).repeat_interleave(sizes)
    kme.mmd2(*torch.randn(2, len(labels), 2), UNIT, x_groups=labels, y_groups=labels)
    assert sizes.square().sum() <= sum(pairs) < 1.5 * sizes.square().sum()


def test_errors_name_the_argument():
    x, y, a, b = ragged()
    for groups, message in [
        ({"x_groups": a}, "y_groups is None"),
        ({"x_groups": b, "y_groups": b}, "x_groups must hold"),
        ({"x_groups": one_hot(a, 6), "y_groups": one_hot(b, 7)}, "same number of columns"),
        ({"x_groups": ["cat"] * len(a), "y_groups": b}, "x_groups holds text"),
        ({"x_groups": ["cat"] * len(a), "y_groups": one_hot(b, 6)}, "x_groups holds text"),
    ]:
        with pytest.raises(ValueError, match=message):
            kme.mmd2(x, y, **groups)
    with pytest.raises(ValueError, match="without y"):
        kme.nn.MMDLoss().fit(y)(x, x_groups=a)


def test_a_column_of_whole_floats_is_ambiguous():
    x, labels = torch.randn(9, 2), torch.arange(9.0)[:, None] % 3
    with pytest.raises(ValueError, match=r"x_groups is one column.*shape \(n,\)"):
        kme.mmd2(x, x + 1, x_groups=labels, y_groups=labels)
