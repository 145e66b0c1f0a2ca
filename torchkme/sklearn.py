"""Estimators for scikit-learn's pipelines and searches. They need the extra: ``pip install ".[sklearn]"``."""

import copy
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from torchkme import nn
from torchkme.kernels import Kernel
from torchkme.solvers import Nystrom, Solver

__all__ = ["GaussianProcessRegressor", "KernelClassifier", "KernelRegressor"]

_FLOATS = [np.float64, np.float32]


class _Estimator(BaseEstimator):
    layer_: Any

    def _settings(self) -> dict[str, Any]:
        """Copies, as a fit must leave its parameters as they were."""
        return copy.deepcopy(self.get_params(deep=False))

    def _fit(self, layer: Any, X: np.ndarray, y: np.ndarray, sample_weight: Any) -> Any:
        if sample_weight is not None:
            weights = np.full(len(X), sample_weight) if np.isscalar(sample_weight) else sample_weight
            sample_weight = torch.tensor(check_array(weights, ensure_2d=False, input_name="sample_weight"))
        self.layer_ = layer.fit(X, y, sample_weight)
        return self

    def _fit_numbers(self, layer: Any, X: Any, y: Any, sample_weight: Any) -> Any:
        X, y = validate_data(self, X, y, dtype=_FLOATS, multi_output=True, y_numeric=True)
        return self._fit(layer, X, check_array(y, ensure_2d=False, dtype=_FLOATS, input_name="y"), sample_weight)

    def _call(self, X: Any) -> Any:
        check_is_fitted(self)
        return self.layer_(validate_data(self, X, dtype=_FLOATS, reset=False))


class KernelRegressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """Kernel ridge regression that tunes itself on raw columns. For the arguments, see :class:`.nn.KernelRidge`.

    Attributes:
        layer_: The fitted layer.

    Example:
        >>> x = torch.randn(200, 2).numpy()
        >>> KernelRegressor().fit(x, x[:, 0] ** 2).predict(x).shape
        (200,)
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        ridge: float | str = "auto",
        center: bool = True,
        solver: Solver | Nystrom | None = None,
    ) -> None:
        self.kernel, self.ridge, self.center, self.solver = kernel, ridge, center, solver

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "KernelRegressor":
        """Returns the estimator. A sample of weight 2 counts as that sample given twice."""
        return self._fit_numbers(nn.KernelRidge(**self._settings()), X, y, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """(n_samples,), or (n_samples, n_targets)."""
        return _array(self._call(X))


class GaussianProcessRegressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """A process that learns its settings on raw columns. For the arguments, see :class:`.nn.GaussianProcess`.

    As in scikit-learn, a learnt noise is part of the predicted deviation, like a ``WhiteKernel``, and a given one is
    not, like ``alpha``.

    Attributes:
        layer_: The fitted layer.

    Example:
        >>> x = torch.randn(200, 2).numpy()
        >>> mean, deviation = GaussianProcessRegressor().fit(x, x[:, 0] ** 2).predict(x, return_std=True)
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        noise: float | None = None,
        center: bool = True,
        solver: Solver | None = None,
    ) -> None:
        self.kernel, self.noise, self.center, self.solver = kernel, noise, center, solver

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "GaussianProcessRegressor":
        """Returns the estimator. A sample of weight 2 counts as that sample given twice."""
        return self._fit_numbers(nn.GaussianProcess(**self._settings()), X, y, sample_weight)

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The means, alone or with their deviations or their covariance. Several targets are along the last axis.

        Raises:
            ValueError: If both are asked for.
        """
        if return_std and return_cov:
            raise ValueError("predict takes return_std or return_cov, not both.")
        values = self._call(X)
        mean = values.mean
        if not (return_std or return_cov):
            return _array(mean)
        spread, axes = (values.covariance, 2) if return_cov else (values.variance, 1)
        spread = spread[..., None] if spread.ndim < axes + mean.ndim - 1 else spread
        spread = spread.expand(*spread.shape[:axes], *mean.shape[1:]).clone()
        (spread.diagonal().movedim(-1, 0) if return_cov else spread).add_(self._learnt_noise())
        return _array(mean), _array(spread if return_cov else spread.sqrt())

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Joint draws from the distribution that :meth:`predict` describes, along the last axis."""
        generator = torch.Generator().manual_seed(int(check_random_state(random_state).randint(2**31 - 1)))
        draws = self._call(X).sample(n_samples, generator)
        draws += torch.randn(draws.shape, generator=generator) * self._learnt_noise().sqrt()
        return _array(draws.movedim(0, -1))

    def _learnt_noise(self) -> Tensor:
        noise: Tensor = self.layer_.fitted.noise * (self.layer_.noise is None)
        return noise


class KernelClassifier(ClassifierMixin, _Estimator):
    """Kernel logistic regression that tunes itself on raw columns. For the arguments, see :class:`.nn.KernelMachine`.

    Attributes:
        classes_: The labels, in the order of the probabilities.
        layer_: The fitted layer.

    Example:
        >>> x = torch.randn(200, 2).numpy()
        >>> KernelClassifier().fit(x, ["in" if a * b > 0 else "out" for a, b in x]).predict_proba(x).shape
        (200, 2)
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        ridge: float | str = "auto",
        center: bool = True,
        solver: Solver | None = None,
    ) -> None:
        self.kernel, self.ridge, self.center, self.solver = kernel, ridge, center, solver

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "KernelClassifier":
        """Returns the estimator. A sample of weight 2 counts as that sample given twice.

        Raises:
            ValueError: If y has only one class.
        """
        X, y = validate_data(self, X, y, dtype=_FLOATS)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y needs at least 2 classes, got one class: {classes[0]}.")
        self._fit(nn.KernelMachine("logistic", **self._settings()), X, labels, sample_weight)
        self.classes_ = classes
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits: (n_samples,) for the second of two classes, or else (n_samples, n_classes)."""
        logits = self._logits(X)
        return _array(logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n_samples, n_classes)."""
        return _array(self._logits(X).softmax(1))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each sample."""
        likeliest = _array(self._logits(X).argmax(1))
        return self.classes_[likeliest]

    def _logits(self, X: Any) -> Tensor:
        """For every class, although the layer knows none whose samples all had weight 0."""
        known, classes = self._call(X), self.layer_.fitted.classes
        if classes is None:
            known, classes = torch.stack([torch.zeros_like(known), known], 1), torch.arange(2)
        logits: Tensor = known.new_full((len(known), len(self.classes_)), -torch.inf).index_copy_(1, classes, known)
        return logits


def _array(values: Tensor) -> np.ndarray:
    return values.detach().numpy()
