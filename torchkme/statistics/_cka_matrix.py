"""Centred kernel alignment of all pairs of many variables, such as the layers of two networks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_all_paired, as_sample, working_dtype
from torchkme.gram import Group, InnerProducts, centred_products, reducer_for
from torchkme.kernels import Kernel, RadialKernel
from torchkme.kernels.arguments import kernel_or_default


def cka_matrix(
    xs: Sequence[ArrayLike],
    ys: Sequence[ArrayLike] | None = None,
    kernel: Kernel | None = None,
    *,
    unbiased: bool = True,
    distributed: bool = False,
    group: Group = None,
) -> Tensor:
    """:func:`cka` of each of xs with each of ys. Each Gram matrix is computed once, tile by tile, in linear memory.

    Args:
        xs: A list of a samples, each of shape (n, d_k) or (n,), whose rows belong to the same n examples.
        ys: A list of b more such samples. By default xs again.
        kernel: The kernel of every sample. By default a Gaussian with each sample's own median bandwidth. Most
            comparisons of networks use ``Linear()``.
        unbiased: Uses the U-statistic, which needs 4 rows. The biased value of wide layers is near 1 even if they are
            unrelated.
        distributed: The value of the global batch. Every rank gathers it and computes the whole matrix.
        group: The process group for that.

    Returns:
        The (a, b) alignments. Those of a constant sample are 0, and those of one that is not finite are NaN.

    Raises:
        ValueError: If xs or ys is not a list of samples with the same rows, or the kernel is a running median in
            ``train()`` mode.

    Example:
        >>> x = torch.randn(100, 8)
        >>> cka_matrix([x, x.relu(), x.sin()], [2 * x], Linear()).shape
        torch.Size([3, 1])
    """
    reducer, layers, kernel = reducer_for(distributed, group), named_layers(xs, ys), kernel_or_default(kernel)
    if not kernel.is_resolved and any(map(_keeps_an_average, kernel.modules())):
        raise ValueError(
            f"kernel must not be a running median, which would average the scales of all the layers; got {kernel}. "
            'With "median", each layer has its own.'
        )
    samples = as_all_paired(reducer.gather(**layers), list(layers))
    products, _ = layer_products(samples, None if ys is None else len(xs), kernel, unbiased)
    return alignments(products).to(working_dtype(*samples))


def _keeps_an_average(part: torch.nn.Module) -> bool:
    return isinstance(part, RadialKernel) and part.running is not None and part.training and not part.is_resolved


def named_layers(xs: Sequence[ArrayLike], ys: Sequence[ArrayLike] | None) -> dict[str, ArrayLike]:
    """The samples of both lists, under the names that errors give them."""
    lists = {"xs": xs} if ys is None else {"xs": xs, "ys": ys}
    for name, layers in lists.items():
        if not isinstance(layers, (list, tuple)) or not layers:
            got = "an empty one" if isinstance(layers, (list, tuple)) else f"a {type(layers).__name__}"
            raise ValueError(
                f"{name} must be a list of samples, one for each layer, got {got}. Pass [x] for a single sample, "
                "and list(layers.values()) for a dict."
            )
    return {f"{name}[{index}]": layer for name, layers in lists.items() for index, layer in enumerate(layers)}


def layer_products(
    samples: Sequence[Tensor], split: int | None, kernel: Kernel, unbiased: bool
) -> tuple[InnerProducts, list[Tensor | float]]:
    """The inner products of the centred matrices before and after the split, each over its unit; and those units."""
    as_sample(samples[0], "xs[0]", 4 if unbiased else 1)
    scaled = [kernel.gram(sample).in_own_units() for sample in samples]
    grams = [gram for gram, _ in scaled]
    return centred_products(grams[:split], None if split is None else grams[split:], unbiased), [u for _, u in scaled]


def alignments(products: InnerProducts) -> Tensor:
    """The cosines of the matrices, or 0 where one of them is 0."""
    left, right = [square.masked_fill(square <= 0, torch.inf).rsqrt() for square in (products.left, products.right)]
    return products.between * left[:, None] * right
