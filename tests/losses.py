"""Every loss as a function of two (n, 3) samples, beside a naive float64 twin."""

from functools import cache, partial

import torch

import torchkme as kme
from tests import oracle
from torchkme import kernels


def gram(x, bandwidth=1.5):
    return oracle.gaussian(x, x, bandwidth)


def ksd2(kernel, x, scores, unbiased=False):
    """The Stein operator on both arguments of a dense kernel, by automatic differentiation."""

    def k(a, b):
        return kernel(a[None], b[None])[0, 0]

    def stein(a, g, b, h):
        da, db = torch.func.grad(k, (0, 1))(a, b)
        return k(a, b) * (g @ h) + g @ db + h @ da + torch.func.jacrev(torch.func.grad(k), 1)(a, b).trace()

    x, scores, n = x.double(), scores.double(), len(x)
    matrix = torch.vmap(torch.vmap(stein, (None, None, 0, 0)), (0, 0, None, None))(x, scores, x, scores)
    return (matrix.sum() - matrix.diagonal().sum()) / (n * (n - 1)) if unbiased else matrix.mean()


def dhsic(grams):
    grams = torch.stack(grams)
    return grams.prod(0).mean() + grams.mean((1, 2)).prod() - 2 * grams.mean(2).prod(0).mean()


def weighted_hsic(K, L, weights):
    p = weights.double() / weights.sum()
    return p @ (K * L) @ p - 2 * p @ ((K @ p) * (L @ p)) + (p @ K @ p) * (p @ L @ p)


def mmd_power(kernel, x, y):
    n, H = len(x), kernel(x, x) + kernel(y, y) - kernel(x, y) - kernel(y, x)
    variance = 4 * H.sum(1).square().sum() / n**3 - 4 * H.sum() ** 2 / n**4
    return (H.sum() - H.diagonal().sum()) / (n * (n - 1)) / (variance + 1e-8).sqrt()


def circe(x, y, z, fit_y, fit_z, ridge, kernel, kernel_y):
    """With the exact conditional embedding, centred as in KernelRidge."""
    m, n, K = len(fit_z), len(x), kernel(fit_z, fit_z)
    identity = torch.eye(m, dtype=K.dtype, device=K.device)
    H = identity - 1 / m
    W = 1 / m + (kernel(z, fit_z) - K.mean(0)) @ H @ torch.linalg.inv(H @ K @ H + m * ridge * identity) @ H
    cross = kernel_y(y, fit_y) @ W.T
    pairs = kernel(x, x) * kernel(z, z) * (kernel_y(y, y) - cross - cross.T + W @ kernel_y(fit_y, fit_y) @ W.T)
    return (pairs.sum() - pairs.diagonal().sum()) / (n * (n - 1))


def grouped_mmd2(kernel, x, y, P, Q, unbiased=False):
    """One group at a time, from (n, C) and (m, C) memberships."""

    def mean(a, b, p, q, distinct):
        pairs = p.double()[:, None] * q * (1 - torch.eye(len(p), device=p.device) if distinct else 1)
        return (pairs * kernel(a, b)).sum() / (pairs.sum() + (pairs.sum() == 0))

    total = count = 0
    for p, q in zip(P.T, Q.T, strict=True):
        is_kept = ((p > 0).sum() > unbiased) & ((q > 0).sum() > unbiased)
        value = mean(x, x, p, p, unbiased) + mean(y, y, q, q, unbiased) - 2 * mean(x, y, p, q, False)
        total, count = total + value * is_kept, count + is_kept
    return total / count


def prior_mmd2(z, bandwidth, unbiased=False):
    (n, d), width, K = z.shape, bandwidth**2, gram(z, bandwidth)
    within = (K.sum() - n) / (n * (n - 1)) if unbiased else K.mean()
    between = (width / (width + 1)) ** (d / 2) * (z.double().square().sum(1) / (-2 * (width + 1))).exp().mean()
    return within - 2 * between + (width / (width + 2)) ** (d / 2)


def _labels(x):
    return (x[:, 0] > 0).long() + 2 * (x[:, 1] > 1)


def _one_hot(x):
    return _labels(x)[:, None] == torch.arange(4, device=x.device)


def _twin(x, y):
    return oracle.gaussian(x, y, 1.5)


def _log_density(x):
    return -x.cosh().log().sum(1)


@cache
def table(device, dtype=torch.float64, distributed=False):
    """name: (our loss, its twin). Modules are made ahead, as a training loop makes them."""
    k, linear, options = kernels.Gaussian(1.5).to(device), kernels.Linear(), {"distributed": distributed}
    fixed = torch.randn(20, 3, generator=torch.Generator().manual_seed(1)).to(device, dtype)
    mmd, default = kme.nn.MMDLoss(k, **options), kme.nn.MMDLoss(unbiased=True, **options)
    default_hsic = kme.nn.HSICLoss(**options)
    reference = kme.nn.MMDLoss(k, **options).fit(fixed)
    hsic, unbiased_hsic = kme.nn.HSICLoss(k, k, **options), kme.nn.HSICLoss(k, k, unbiased=True, **options)
    product_hsic, cka = kme.nn.HSICLoss(k * k, k, **options), kme.nn.CKALoss(k, k, **options)
    linear_cka, joint = kme.nn.CKALoss(linear, linear, **options), kme.nn.DHSICLoss(k, **options)
    stein = kme.nn.KSDLoss(kernel=k, log_density=_log_density, **options)
    conditional = kme.nn.ConditionalIndependenceLoss(k, linear, k, ridge=0.01, **options)
    conditional.fit(fixed[:, :1], fixed[:, 1:])
    deep = kme.nn.MMDLoss(kernels.Deep(torch.asinh, k) * k, **options).fit(fixed)
    unbiased_mmd = kme.nn.MMDLoss(k, unbiased=True, **options)
    prior = kme.nn.GaussianPriorLoss(kernels.Gaussian(1.5, scales=(1, 2)).to(device), **options)
    sliced, units = kme.nn.GaussianPriorLoss(slices=4, unbiased=True, **options), fixed[:4].double()
    return {
        "mmd": (mmd, lambda x, y: oracle.mmd2(_twin, x, y)),
        # Each sample moves with both arguments, so that neither anchors the median.
        "median_mmd": (lambda x, y: default(x + y, x - y), lambda x, y: _default_mmd2(x + y, x - y)),
        "median_hsic": (default_hsic, lambda x, y: oracle.hsic(gram(x, median(x)), gram(y, median(y)))),
        "reference_mmd": (lambda x, y: reference(x + y), lambda x, y: oracle.mmd2(_twin, x + y, fixed)),
        "deep_reference_mmd": (
            lambda x, y: deep(x + y),
            lambda x, y: oracle.mmd2(lambda a, b: _twin(a.asinh(), b.asinh()) * _twin(a, b), x + y, fixed),
        ),
        "labelled_mmd": (
            lambda x, y: mmd(x, y, x_groups=_labels(x), y_groups=_labels(y)),
            lambda x, y: grouped_mmd2(_twin, x, y, _one_hot(x), _one_hot(y)),
        ),
        "soft_mmd": (
            lambda x, y: unbiased_mmd(x, y, x_groups=y.sigmoid(), y_groups=x.exp()),
            lambda x, y: grouped_mmd2(_twin, x, y, y.sigmoid(), x.exp(), True),
        ),
        "prior": (lambda x, y: prior(x + y), lambda x, y: (prior_mmd2(x + y, 1.5) + prior_mmd2(x + y, 3.0)) / 2),
        "sliced_prior": (
            lambda x, y: sliced(x + y, directions=fixed[:4]),
            lambda x, y: sum(prior_mmd2((x + y).double() @ a[:, None] / a.norm(), 1.0, True) for a in units) / 4,
        ),
        "hsic": (hsic, lambda x, y: oracle.hsic(gram(x), gram(y))),
        "unbiased_hsic": (unbiased_hsic, lambda x, y: oracle.hsic(gram(x), gram(y), True)),
        "product_hsic": (product_hsic, lambda x, y: oracle.hsic(gram(x) ** 2, gram(y))),
        "weighted_hsic": (
            lambda x, y: hsic(x, y, weights=x[:, 0].exp()),
            lambda x, y: weighted_hsic(gram(x), gram(y), x[:, 0].exp()),
        ),
        "cka": (cka, lambda x, y: oracle.cka(gram(x), gram(y))),
        "linear_cka": (linear_cka, lambda x, y: oracle.cka(oracle.linear(x, x), oracle.linear(y, y))),
        "dhsic": (
            lambda x, y: joint([x, y[:, 0], y[:, 1:]]),
            lambda x, y: dhsic([gram(x), gram(y[:, :1]), gram(y[:, 1:])]),
        ),
        "ksd": (lambda x, y: stein(x + y), lambda x, y: ksd2(_twin, x + y, -(x + y).tanh())),
        "power": (lambda x, y: kme.mmd_power(x, y, k, **options), lambda x, y: mmd_power(_twin, x, y)),
        "conditional": (
            lambda x, y: conditional(x, y[:, :1], y[:, 1:]),
            lambda x, y: circe(x, y[:, :1], y[:, 1:], fixed[:, :1], fixed[:, 1:], 0.01, _twin, oracle.linear),
        ),
    }


def median(*samples):
    """With its gradient, and in a form that torch.func can map."""
    pooled = torch.cat(samples)
    rows, columns = torch.triu_indices(len(pooled), len(pooled), 1, device=pooled.device)
    squared = oracle.squared_distances(pooled, pooled)[rows, columns]
    return squared.sort().values[(len(squared) - 1) // 2].sqrt()


def _default_mmd2(x, y):
    scales, bandwidth = (1 / 8, 1 / 4, 1 / 2, 1), median(x, y)
    return sum(oracle.mmd2(partial(oracle.gaussian, bandwidth=bandwidth * s), x, y, True) for s in scales) / len(scales)


NAMES = list(table(torch.device("cpu")))
