"""Formulas with their twins in plain torch, which the suites of both backends share."""

import math

import torch

from tests.cases import assert_same_gradients, assert_value, leaves
from torchkme.kernels import Formula


def cityblock(x, y, s):
    return (-((x - y).abs() / s).sum(-1)).exp()


def lopsided(x, y, s):
    return (x - 2 * y + s).square().sum(-1).neg().exp()


def smooth_functions(x, y, s):
    t = (x * y).sum(-1) / 7
    bounded = torch.tanh(t * s) / 2
    waves = t.sin() + (x - y).cos().mean(-1) + t.atan() + bounded.asin() - 2 * bounded.acos() + torch.sinc(t)
    growth = (1 + t**2).log() + t.square().log1p() + (3 + t**2).rsqrt() + (2 + t**2).sqrt() + (2 + t**2) ** -0.3
    return waves + growth + t.sigmoid() + torch.nn.functional.softplus(t) + s**t + t**5 + 1 / (2 + t**2) ** 2


def piecewise_functions(x, y, s):
    gap = x - y
    extremes = gap.abs().amax(-1) + gap.amin(-1) + torch.minimum(x, s * y).sum(-1) + torch.maximum(x, y)[..., -1]
    cuts = gap.relu() + gap.clamp(-0.2, 0.3) + gap.sign() * s + torch.where(x > y, x, y * y) + (gap <= 0.1) * x
    return extremes + cuts.sum(-1) + gap.norm(dim=-1) + gap.norm(1, dim=-1)


def parts_and_matrices(x, y, s):
    joined = torch.cat([(x - y)[..., :2], (x * y)[..., 2:]], dim=-1)
    return (-((joined @ s) ** 2).sum(-1)).exp() + ((x @ s) * (y @ s)).sum(-1)


# name: (function, the shape of its parameter for points of width 3)
FORMULAS = {
    "cityblock": (cityblock, (3,)),
    "lopsided": (lopsided, ()),
    "smooth": (smooth_functions, ()),
    "piecewise": (piecewise_functions, ()),
    "matrices": (parts_and_matrices, (3, 2)),
}


def twin(function, x, y, **parameters):
    return function(x[:, None], y[None], **parameters)


def problem(name, dtype=torch.float32, n=37, m=29, device="cpu"):
    """A function, then x, y and s as leaves, then the same in float64."""
    function, shape = FORMULAS[name]
    x, y = torch.randn(n + m, 3, dtype=dtype, device=device).div(math.sqrt(3)).split([n, m])
    return function, *leaves(x, y, 0.6 + torch.rand(shape, dtype=dtype, device=device))


def check_formula(name, use, **settings):
    """`use(gram, x, y)` on a Formula and on its dense twin, with all gradients."""
    function, ours, theirs = problem(name, **settings)
    actual = use(Formula(function, s=ours[2]), *ours[:2])
    expected = use(lambda x, y: twin(function, x, y, s=theirs[2]), *theirs[:2])
    assert actual.dtype == ours[0].dtype
    assert_value(actual, expected, expected.abs().max())
    assert_same_gradients(actual, expected, ours, theirs, actual.dtype)
