"""The estimators for scikit-learn: its own checks, and agreement with its estimators."""

import numpy as np
import pytest
from sklearn import datasets, gaussian_process, model_selection
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchkme.kernels import Gaussian
from torchkme.sklearn import GaussianProcessRegressor, KernelClassifier, KernelRegressor


@parametrize_with_checks([KernelRegressor(), GaussianProcessRegressor(), KernelClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("shape", [(40,), (40, 2)])
def test_a_given_noise_is_scikit_learns_alpha(shape):
    random = np.random.default_rng(0)
    x, y, x_new = random.normal(size=(40, 2)), random.normal(size=shape), random.normal(size=(5, 2))
    theirs = gaussian_process.GaussianProcessRegressor(gaussian_process.kernels.RBF(0.8), alpha=0.1, optimizer=None)
    ours = GaussianProcessRegressor(Gaussian(0.8), noise=0.1, center=False).fit(x, y)
    for option in ("return_std", "return_cov"):
        for pair in zip(*[model.predict(x_new, **{option: True}) for model in (ours, theirs.fit(x, y))], strict=True):
            np.testing.assert_allclose(*pair, atol=1e-8, strict=True)
    assert ours.sample_y(x_new, 3).shape == theirs.sample_y(x_new, 3).shape


def test_a_learnt_noise_is_part_of_the_deviation():
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 1))
    model = GaussianProcessRegressor().fit(x, (x + random.normal(size=(200, 2)) * [0.5, 0.6]) * [1, 100])
    deviations = model.predict(x[:3], return_std=True)[1]
    np.testing.assert_allclose(deviations / [0.5, 60], 1, rtol=0.15)
    np.testing.assert_allclose(model.predict(x[:3], return_cov=True)[1].diagonal().T, deviations**2)
    np.testing.assert_allclose(model.sample_y(x[:3], 4000).std(-1), deviations, rtol=0.06)


def test_the_classifier_needs_no_scaling_on_a_real_table():
    x, y = datasets.load_wine(return_X_y=True)
    assert model_selection.cross_val_score(KernelClassifier(), x, np.array(list("abc"))[y], cv=2).mean() > 0.93
