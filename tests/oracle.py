"""Naive float64 kernels and estimators. They share no code with the package."""

import math

import torch


def squared_distances(x, y, bandwidth=1.0):
    return ((x.double()[:, None] - y.double()[None]) / bandwidth).square().sum(-1)


def distances(x, y, bandwidth=1.0):
    """Coincident points get gradient 0."""
    squared = squared_distances(x, y, bandwidth)
    return torch.where(squared == 0, 0, torch.where(squared == 0, 1, squared).sqrt())


def gaussian(x, y, bandwidth=1.0):
    return (-squared_distances(x, y, bandwidth) / 2).exp()


def matern(x, y, bandwidth=1.0, nu=1.5):
    u = math.sqrt(2 * nu) * distances(x, y, bandwidth)
    return {0.5: 1, 1.5: 1 + u, 2.5: 1 + u + u**2 / 3}[nu] * (-u).exp()


def laplace(x, y, bandwidth=1.0):
    return (-distances(x, y, bandwidth)).exp()


def rational_quadratic(x, y, bandwidth=1.0, alpha=1.0):
    return (1 + squared_distances(x, y, bandwidth) / (2 * alpha)) ** -alpha


def inverse_multiquadric(x, y, bandwidth=1.0):
    return (1 + squared_distances(x, y, bandwidth)).rsqrt()


def energy(x, y):
    return -distances(x, y)


def polynomial(x, y, degree=3, scale=1.0, offset=1.0):
    return (scale * x.double() @ y.double().T + offset) ** degree


def linear(x, y):
    return x.double() @ y.double().T


def delta(x, y):
    return (x[:, None] == y[None]).all(-1).double()


def median(*samples):
    pairs = torch.pdist(torch.cat(samples).double())
    return pairs[pairs > 0].median().item()


def _mean(gram, distinct):
    n = len(gram)
    return (gram.sum() - gram.trace()) / (n * (n - 1)) if distinct else gram.mean()


def mmd2(kernel, x, y, unbiased=False):
    return _mean(kernel(x, x), unbiased) + _mean(kernel(y, y), unbiased) - 2 * kernel(x, y).mean()


def hsic(K, L, unbiased=False):
    n = len(K)
    if not unbiased:
        H = torch.eye(n, dtype=K.dtype, device=K.device) - 1 / n
        return ((H @ K @ H) * L).sum() / n**2
    K, L = K - K.diag().diag(), L - L.diag().diag()
    total = (K * L).sum() + K.sum() * L.sum() / ((n - 1) * (n - 2)) - 2 * K.sum(0) @ L.sum(0) / (n - 2)
    return total / (n * (n - 3))


def cka(K, L, unbiased=False):
    return hsic(K, L, unbiased) / (hsic(K, K, unbiased) * hsic(L, L, unbiased)).sqrt()
