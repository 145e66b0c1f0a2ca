"""Weights that are zero, negative or all zero, at every entry point that takes them."""

import pytest
import torch
from torch.testing import assert_close

import torchkme as kme
from torchkme.kernels import Deep, Gaussian, Linear

REFERENCE = kme.nn.MMDLoss().fit(torch.linspace(18, 22, 100).view(50, 2), landmarks=10)

# name: a function of paired samples and one weight per row
WEIGHTED = {
    "mmd2": lambda x, y, w: kme.mmd2(x, y, x_weights=w, y_weights=w),
    "unbiased mmd2": lambda x, y, w: kme.mmd2(x, y, unbiased=True, x_weights=w, y_weights=w),
    "MMDLoss": lambda x, y, w: kme.nn.MMDLoss()(x, y, x_weights=w, y_weights=w),
    "reference": lambda x, y, w: REFERENCE(x, x_weights=w),
    "composite": lambda x, y, w: kme.mmd2(x, y, Deep(torch.sin) + 2 * Gaussian(), x_weights=w, y_weights=w),
    "hsic": lambda x, y, w: kme.hsic(x, y, weights=w),
    "linear hsic": lambda x, y, w: kme.hsic(x, y, Linear(), Linear(), weights=w),
    "covariance": lambda x, y, w: kme.Covariance(x, y, weights=w).squared_hs_norm(),
    "second moment": lambda x, y, w: kme.SecondMoment(x, y, weights=w).squared_hs_norm(),
}
EMBEDDED = {
    "joint": lambda x, y, w: kme.joint(x, y, weights=w).squared_norm(),
    "mercer": lambda x, y, w: kme.mercer(None, x, 2, w).eigenvalues.sum(),
}


def samples():
    x = torch.randn(10, 2) + 20
    return x.requires_grad_(), (x.detach() + torch.randn(10, 2)).requires_grad_(), torch.rand(10) + 0.1


@pytest.mark.parametrize("name", WEIGHTED | EMBEDDED)
def test_padding_changes_nothing(name):
    (x, y, weights), loss = samples(), (WEIGHTED | EMBEDDED)[name]
    padded = [torch.cat([part.new_zeros(30, *part.shape[1:]), part]) for part in (x, y, weights)]
    values = loss(*padded), loss(x, y, weights)
    assert_close(*values)
    assert_close(*[torch.autograd.grad(value, x) for value in values], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("bad", [-0.01, torch.nan, torch.inf])
@pytest.mark.parametrize("name", WEIGHTED)
def test_a_bad_weight_gives_nan(name, bad):
    x, y, weights = samples()
    weights[3] = bad
    assert WEIGHTED[name](x, y, weights).isnan()
    assert WEIGHTED[name](x, y, -weights.abs()).isnan()
    assert WEIGHTED[name](x, y, torch.zeros(10)).isnan()


@pytest.mark.parametrize("name", ["mmd2", "unbiased mmd2", "MMDLoss", "reference", "hsic", "linear hsic"])
def test_an_empty_problem_spares_the_others(name):
    (x, y, weights), loss = samples(), WEIGHTED[name]
    too_few = torch.eye(10)[0] * (name == "unbiased mmd2")
    values = torch.vmap(loss, (None, None, 0))(x, y, torch.stack([weights, too_few]))
    assert values[1].isnan()
    assert_close(torch.autograd.grad(values.nansum(), x), torch.autograd.grad(loss(x, y, weights), x))


def test_a_reference_takes_weights_for_x_only():
    x, _, _ = samples()
    counts = torch.randint(1, 4, (10,))
    assert_close(REFERENCE(x, x_weights=counts), REFERENCE(x.repeat_interleave(counts, 0)))
    with pytest.raises(ValueError, match="y_weights"):
        REFERENCE(x, y_weights=counts)
