"""A recorded formula against the same formula run as written, on dense float64 matrices."""

import pytest
import torch
from torch.testing import assert_close

import torchkme as kme
from tests import cases
from torchkme._backends import get_backend
from torchkme.gram import fused
from torchkme.kernels import Gaussian, Linear


def centered(K):
    return K - K.mean(0) - K.mean(1, keepdim=True) + K.mean()


def rows(K):
    return K.mean(1, keepdim=True)


# (a formula in matrices K and L and a column v, its dense twin if that reads differently)
FORMULAS = {
    "ratio": (lambda K, L, v: (1 - K.mean()) / (2 + (K * L).sum()) + 3 / L.mean(), None),
    "row_sums": (lambda K, L, v: (rows(K) * rows(K - L.T) ** 2 / (rows(L * L) + v * v)).sum(), None),
    "product": (lambda K, L, v: ((K @ (L @ v)) ** 2).mean() * (v.sum() - K.trace()), None),
    "multiples": (lambda K, L, v: (0.3 * K + L * K.mean()).mean() ** 2, None),
    "unused": (lambda K, L, v: K.mean() ** 2, None),
    "moving_offsets": (lambda K, L, v: (K.centered() * L).mean(), lambda K, L, v: (centered(K) * L).mean()),
    "stationary_offsets": (
        lambda K, L, v: (K.centered() * L.centered()).mean() * (K.centered() @ v * v).sum(),
        lambda K, L, v: (centered(K) * centered(L)).mean() * (centered(K) @ v * v).sum(),
    ),
    "weighted": (lambda K, L, v: K.bilinear(rows(L), v) ** 2, lambda K, L, v: (rows(L).T @ K @ v).sum() ** 2),
}


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("kernel", ["gaussian", "linear", "sum", "product"])
@pytest.mark.parametrize("name", FORMULAS)
def test_recorded_formulas(name, kernel, symmetric, device):
    (formula, twin), (make, dense) = FORMULAS[name], cases.KERNELS[kernel]
    x, y, v = [torch.randn(11, d, dtype=torch.float64, device=device) for d in (3, 3, 1)]
    ours, theirs = cases.leaves(x, y, v, torch.tensor(1.3, dtype=torch.float64, device=device))
    other = 0 if symmetric else 1
    actual = fused(formula)(make(ours[3])(ours[0], ours[other]), Gaussian(2.0)(ours[1]), ours[2])
    K, L = dense(theirs[0], theirs[other], theirs[3]), cases.oracle.gaussian(theirs[1], theirs[1], 2.0)
    expected = (twin or formula)(K, L, theirs[2])
    assert_close(actual, expected)
    assert_close(*[torch.autograd.grad(*pair, materialize_grads=True) for pair in ((actual, ours), (expected, theirs))])


@pytest.mark.parametrize("loss", [kme.mmd2, kme.hsic, kme.cka, kme.mmd_power, lambda x, y, k: kme.dhsic([x, y, y], k)])
def test_a_loss_is_one_node(loss):
    x, y = torch.randn(9, 2, requires_grad=True), torch.randn(9, 2)
    value = loss(x, y, Gaussian(1.0))
    (leaf,) = [node for node, _ in value.grad_fn.next_functions if node is not None]
    assert leaf.variable is x


def test_a_formula_is_recorded_once_for_all_sizes():
    runs = []
    statistic = fused(lambda K: runs.append(None) or K.mean() * K.shape[0])
    for n in (5, 9):
        x = torch.randn(n, 2)
        assert_close(statistic(Linear()(x)), (x @ x.T).mean() * n)
    assert len(runs) == 1


def test_hsic_as_users_write_it_takes_no_sweep_for_the_offsets(monkeypatch):
    x, y = torch.randn(9, 2, requires_grad=True), torch.randn(9, 2)
    value = (Gaussian(1.0)(x).centered() * Gaussian(1.0)(y).centered()).mean()
    expected = torch.autograd.grad(kme.hsic(x, y, Gaussian(1.0), Gaussian(1.0)), x)
    monkeypatch.setattr(get_backend("auto", x.device), "form", None)
    assert_close(torch.autograd.grad(value, x), expected)
