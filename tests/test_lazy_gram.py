"""Each operation of a LazyGram against the same operation on its dense twin."""

import numpy as np
import pytest
import torch

from tests import oracle
from tests.cases import assert_same_gradients, leaves
from torchkme.kernels import Gaussian, Laplace, Linear, Polynomial, stein_gram

ROWS = torch.tensor([3, 0, 3, 5])
W = torch.arange(14, dtype=torch.float64).reshape(7, 2).cos()
P = torch.arange(1, 7, dtype=torch.float64) / 21


def centered(K, p=None):
    rows, columns = [torch.eye(n).double() - (1 / n if p is None else p) for n in K.shape]
    return rows @ K @ columns.T


# (on lazy K and L, on their dense twins if that reads differently)
OPERATIONS = {
    "vector": (lambda K, L: K @ W[:, 0], None),
    "from_the_left": (lambda K, L: W[:6].T @ K, None),
    "sum": (lambda K, L: K.sum(), None),
    "sums": (lambda K, L: torch.cat([K.sum(0), K.sum(1), K.sum(-1)]), None),
    "means": (lambda K, L: torch.cat([K.mean(0), K.mean(1), K.mean()[None]]), None),
    "transpose": (lambda K, L: K.T @ W[:6], None),
    "algebra": (lambda K, L: (K * L + 0.3 * K * -2.0) @ W, None),
    "difference": (lambda K, L: (K - L + -K * L) @ W, None),
    "trace": (lambda K, L: (K - L)[:, :6].trace(), None),
    "centered": (lambda K, L: (K.centered() + (K * L).centered()).to_dense(), lambda K, L: centered(K + K * L)),
    "centered_twice": (lambda K, L: L.triu().centered().centered() @ W, lambda K, L: centered(L.triu(1)) @ W),
    "centered_product": (
        lambda K, L: (K.centered() * L.centered()).mean(),
        lambda K, L: (centered(K) * centered(L)).mean(),
    ),
    "centered_product_under_other_weights": (
        lambda K, L: (K[:, :6].centered(P) * L[:, :6].centered(P)).mean(),
        lambda K, L: (centered(K[:, :6], P) * centered(L[:, :6], P)).mean(),
    ),
    "three_centered": (
        lambda K, L: (K.centered() * L.centered() * L.centered()).sum(),
        lambda K, L: (centered(K) * centered(L) ** 2).sum(),
    ),
    "totals": (
        lambda K, L: (K.total() - 2 * L[:3].average() + L[:, :6].average(P, P, distinct=True)).plus(P[0]).value(),
        lambda K, L: K.sum() - 2 * L[:3].mean() + P @ (L[:, :6] * (1 - torch.eye(6))) @ P / (1 - P @ P) + P[0],
    ),
    "diagonal": (lambda K, L: (K * L).diagonal(), None),
    "slices": (lambda K, L: K[1:4, 2:] @ W[2:], None),
    "indices": (lambda K, L: K[ROWS] @ W, None),
    "submatrix": (lambda K, L: K[ROWS, ROWS].to_dense(), lambda K, L: K[ROWS][:, ROWS]),
    "bilinear": (lambda K, L: K.bilinear(W[:6], W), lambda K, L: (W[:6].T @ K @ W).trace()),
    "masks": (
        lambda K, L: (K.triu() * L.off_diagonal() + K.triu() * L.T.triu().T).to_dense(),
        lambda K, L: (K * L).triu(1),
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name):
    lazy, dense = OPERATIONS[name]
    ours, theirs = leaves(torch.randn(6, 3).double(), torch.randn(7, 3).double(), 1 + torch.rand(3).double())
    actual = lazy((Gaussian(ours[2]) + 0.5 * Polynomial(2))(*ours[:2]), Laplace(2.0)(*ours[:2]))
    K = oracle.gaussian(*theirs) + 0.5 * oracle.polynomial(*theirs[:2], 2)
    expected = (dense or lazy)(K, oracle.laplace(*theirs[:2], 2.0))
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)
    assert_same_gradients(actual, expected, ours, theirs, torch.float64)


@pytest.mark.parametrize("kernel", [Gaussian(1.0), Linear(), Polynomial(1, 0.5, 2.0), Gaussian(1.0) * Linear()])
@pytest.mark.parametrize("symmetric", [False, True])
def test_centring_without_the_diagonal(kernel, symmetric):
    x, y = torch.randn(2, 7, 3, dtype=torch.float64)
    K = kernel(x, x if symmetric else y)
    result, off_diagonal = K.centered(distinct=True).to_dense(), 1 - torch.eye(7)
    assert torch.cat([result.sum(0), result.sum(1), result.diagonal()]).abs().max() < 1e-12
    # What was taken away is a row offset plus a column offset.
    basis = torch.stack([*[e[:, None] * off_diagonal for e in torch.eye(7)], *[e * off_diagonal for e in torch.eye(7)]])
    basis, removed = basis.flatten(1).T.double(), (K.to_dense() * off_diagonal - result).flatten()
    torch.testing.assert_close(basis @ (basis.pinverse() @ removed), removed)


def test_grams_share_one_median():
    x, y = torch.randn(9, 2), 3 * torch.randn(5, 2)
    for gram, pair in zip(Gaussian().grams(x, y), [(x, x), (x, y), (y, y)], strict=True):
        torch.testing.assert_close(gram.to_dense(), oracle.gaussian(*pair, oracle.median(x, y)).float())


def test_symmetry_survives_slicing_and_conversion():
    x = torch.randn(9, 2)
    K = Gaussian()(x)
    assert all(part.is_symmetric for part in (K, K.T, K[2:5, 2:5], K[ROWS, ROWS], K.widened(), K.detach(), K * K))
    assert not any(part.is_symmetric for part in (K[2:5], K.triu(), Gaussian(1.0)(x, x.clone())))


def test_numpy_and_integer_vectors():
    K = Gaussian(1.0)(torch.randn(5, 2))
    torch.testing.assert_close(K @ np.ones(5, dtype=int), K.sum(1))
    torch.testing.assert_close(np.ones(5, dtype=np.float32) @ K, K.sum(0))


def test_empty_slices_and_vectors(backend):
    K = Gaussian(1.0)(torch.randn(5, 2))
    assert (K[:0] @ torch.ones(5)).shape == (0,)
    assert (K @ torch.ones(5, 0)).shape == (5, 0)
    assert torch.equal(K[:, :0].sum(1), torch.zeros(5))


@pytest.mark.parametrize("columns", [slice(None), slice(2, 9)])
def test_the_diagonal_of_every_kind_of_factor(backend, columns):
    x, scores = torch.randn(2, 12, 3, dtype=torch.float64)
    x.requires_grad_()
    K = stein_gram(Gaussian([1.0, 2.0, 3.0]), x, scores)[:, columns]
    actual, expected = K.diagonal(), K.to_dense().diagonal()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*[torch.autograd.grad(part.sum(), x, retain_graph=True) for part in (actual, expected)])
