"""The contract of saved state, for every module that has any: whole loads, refusals, casts and checkpoint tools."""

import copy
import io
from functools import cache

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import torchkme as kme
from tests.test_saved_state import MODULES, SAVED, any_points
from torchkme import features, nn, stream
from torchkme._state import Stateful
from torchkme.kernels import Deep, Formula, Gaussian, Laplace, Matern, Polynomial, RationalQuadratic, TensorProduct

# name: a fresh module like that of MODULES, but for its kernel
OTHER_KERNEL = {
    "kernel": lambda: 0.5 * Gaussian(learnable=True) * Polynomial(3) + Matern("median_per_feature"),
    "deep_kernel": lambda: Deep(torch.nn.Linear(2, 3), Gaussian([1.0, 2.0, 3.0], learnable=True)),
    "formula": lambda: Formula(
        lambda x, y, rate: (-rate * ((x - y) ** 2).sum(-1)).exp(), rate=torch.nn.Parameter(torch.ones(()))
    ),
    "running_median": lambda: nn.MMDLoss(Laplace("running_median")),
    "hsic_loss": lambda: nn.HSICLoss(Gaussian(1e5), Gaussian(2.0, learnable=True)),
    "dhsic_loss": lambda: nn.DHSICLoss(Matern(1e5, 2.5)),
    "ksd_loss": lambda: nn.KSDLoss(torch.neg, RationalQuadratic(0.7, alpha=2)),
    "prior_loss": lambda: nn.GaussianPriorLoss(Gaussian(1.5, learnable=True), slices=4),
    "fourier_features": lambda: features.RandomFourierFeatures(Laplace(1.0), 2, 16, seed=1),
    "nystrom_features": lambda: features.NystromFeatures(Laplace(), any_points()[:5]),
    "mmd_reference": lambda: nn.MMDLoss(Laplace()),
    "deep_reference": lambda: nn.MMDLoss(Deep(torch.nn.Linear(2, 3), Laplace()) + 0.1 * Gaussian()),
    "conditional_independence": lambda: nn.ConditionalIndependenceLoss(None, Laplace(), Laplace()),
    "ridge": lambda: nn.KernelRidge(Laplace()),
    "ridge_landmarks": lambda: nn.KernelRidge(Laplace(), ridge=1e-2, solver=kme.solvers.Nystrom(8)),
    "deep_ridge": lambda: nn.KernelRidge(Deep(torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU()))),
    "machine": lambda: nn.KernelMachine("huber", Laplace()),
    "gaussian_process": lambda: nn.GaussianProcess(Laplace(), noise=0.1),
    "learnt_process": lambda: nn.GaussianProcess(Laplace()),
    "classifier": lambda: nn.KernelMachine("logistic", Laplace()),
    "conditional_mean": lambda: nn.ConditionalMeanEmbedding(Laplace()),
    "bayes_rule": lambda: nn.KernelBayesRule(Laplace(), Laplace()),
    "bayes_filter": lambda: nn.KernelBayesFilter(Laplace(), Laplace()),
    "koopman": lambda: nn.Koopman(Laplace(), ridge=1e-2),
    "streaming_mmd": lambda: stream.StreamingMMD(Laplace(1.0), 32),
    "streaming_mmd_forgetting": lambda: stream.StreamingMMD(Laplace(1.0), landmarks=any_points()[:6], half_life=20),
    "streaming_hsic": lambda: stream.StreamingHSIC(Laplace(1.0), Laplace(1.0), 16),
    "streaming_cka": lambda: stream.StreamingCKA(Laplace(1.0)),
    "drift_detector": lambda: stream.DriftDetector(any_points(), Laplace(), window=4, mean_time=20),
}


@pytest.fixture(params=MODULES)
def name(request):
    return request.param


@cache
def _prepared(name, seed, other):
    torch.manual_seed(seed)
    (build, prepare, _), x = MODULES[name], any_points()
    if other and name in ("fourier_features", "nystrom_features", "drift_detector"):  # which prepare builds anew
        return OTHER_KERNEL[name]()
    return prepare(OTHER_KERNEL[name]() if other else build(), x, 0.8 * x + 0.5 * any_points())


def prepared(name, seed=1, other=False):
    return copy.deepcopy(_prepared(name, seed, other))


def output(name, module):
    queries = 0.5 * torch.randn(2, 6, 2, generator=torch.Generator().manual_seed(0))
    with kme.use_backend("torch" if name == "formula" else "auto"):
        return MODULES[name][2](copy.deepcopy(module), *queries).detach()  # a stream's output changes it


def snapshot(module):
    return {key: tensor.clone() for key, tensor in module.state_dict().items()}


def assert_refused(name, state, message="unchanged"):
    for receiver in (prepared(name, 2), MODULES[name][0]()):
        before = snapshot(receiver)
        with pytest.raises(RuntimeError, match=message):
            torch.nn.Sequential(receiver).load_state_dict({f"0.{key}": part for key, part in state.items()}, False)
        assert_close(receiver.state_dict(), before, rtol=0, atol=0, equal_nan=True)


def damaged(state):
    for key, tensor in state.items():
        yield {other: part for other, part in state.items() if other != key}
        for axis in range(tensor.ndim):
            yield state | {key: tensor.narrow(axis, 0, tensor.shape[axis] // 2)}
        yield state | {key: tensor[None]}


def test_the_table_has_every_public_module():
    covered = {type(part) for name in MODULES for part in prepared(name).modules()}
    public = [getattr(package, name) for package in (nn, features, stream) for name in package.__all__]
    modules = {kind for kind in public if isinstance(kind, type) and issubclass(kind, torch.nn.Module)}
    assert modules - covered == {nn.CKALoss}  # which differs from HSICLoss in its forward alone
    assert all(issubclass(kind, Stateful) for kind in modules)


def test_a_whole_state_loads_through_torch_and_safetensors(name):
    module, file = prepared(name), io.BytesIO()
    torch.save(module.state_dict(), file)
    states = (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        safetensors.torch.load(safetensors.torch.save(module.state_dict())),
    )
    for state, receiver in zip(states, (MODULES[name][0](), prepared(name, 2)), strict=True):
        receiver.load_state_dict(state)
        assert_close(output(name, receiver), output(name, module), rtol=0, atol=0, equal_nan=True)
    assert all(tensor.is_contiguous() for tensor in module.state_dict().values())


def test_a_damaged_state_is_refused_and_changes_nothing(name):
    for state in damaged(snapshot(prepared(name))):
        assert_refused(name, state)
    assert_refused(name, snapshot(prepared(name)) | {"surplus": torch.ones(1)})


@pytest.mark.parametrize("path", sorted(SAVED.glob("1/*.pt")), ids=lambda path: path.stem)
def test_a_damaged_state_of_format_1_is_refused_where_that_can_show(path):
    whole = torch.load(path, weights_only=True)["state_dict"]
    for state in damaged(whole):
        (key,) = [key for key in whole if state.get(key) is not whole[key]]
        # Format 1 lists no keys or shapes. So these could have been saved as they are: a kernel with no median yet,
        # a bandwidth for each feature, points of fewer columns, and a detector's shorter reference.
        if key not in state:
            is_plausible = not state or (path.stem == "kernel" and "bandwidth" in key)
        else:
            has_fewer_columns = state[key].ndim == whole[key].ndim == 2 and len(state[key]) == len(whole[key])
            is_plausible = key.endswith(("base_bandwidth", "log_stretch")) or has_fewer_columns or key == "reference"
        if not is_plausible:
            assert_refused(path.stem, state)


def test_the_state_of_another_kernel_is_refused(name):
    assert_refused(name, snapshot(prepared(name, other=True)), "unchanged.*was saved with")


def test_no_fitted_tensor_can_come_from_another_kernel(name):
    ours, theirs = snapshot(prepared(name)), snapshot(prepared(name, other=True))
    is_learnable = name in ("kernel", "deep_kernel", "formula", "running_median") or name.endswith("_loss")
    for key in ours.keys() & theirs.keys():
        is_fitted = not is_learnable and (name.startswith(("stream", "drift", "nystrom")) or "kernel." not in key[:7])
        if (key == "_manifest" or is_fitted) and not torch.equal(ours[key], theirs[key]):
            assert_refused(name, ours | {key: theirs[key]})


@pytest.mark.parametrize("cast", ["half", "bfloat16", "float"])
def test_a_narrow_cast_changes_nothing(name, cast):
    module = prepared(name)
    narrowed = getattr(torch.nn.Sequential(copy.deepcopy(module)), cast)()[0]
    if name == "deep_kernel":  # a network that still learns is cast as asked
        assert narrowed.encoder.weight.dtype == getattr(torch, cast)
        narrowed.encoder = module.encoder
    assert_close(output(name, narrowed), output(name, module), rtol=1e-6, atol=1e-7, equal_nan=True)
    widened = prepared(name).double()
    widened.load_state_dict(narrowed.state_dict())
    assert_close(output(name, widened.float()), output(name, module), rtol=1e-5, atol=1e-6, equal_nan=True)


def test_results_follow_a_cast_of_a_float64_fit():
    x = torch.randn(40, 2, dtype=torch.float64)
    for module in (nn.KernelRidge().fit(x, x[:, 0]), features.NystromFeatures(None, x[:5])):
        exact = module(x)
        assert torch.equal(module.float()(x), exact)
        assert_close(module(x.float()), exact.float())
        assert module.double()(x.float()).dtype == torch.float64


@pytest.mark.parametrize("assign", [False, True])
def test_a_module_built_on_the_meta_device_takes_a_state(name, assign):
    module, points = prepared(name), any_points()
    with pytest.MonkeyPatch.context() as patch, torch.device("meta"):
        patch.setattr("tests.test_saved_state.any_points", lambda: points)
        receiver = MODULES[name][0]()
    receiver = receiver if assign else receiver.to_empty(device="cpu")
    receiver.load_state_dict(snapshot(module), assign=assign)
    assert_close(output(name, receiver), output(name, module), equal_nan=True)


def test_settings_survive_the_meta_device():
    with torch.device("meta"):
        kernel = 0.5 * Gaussian(2.0, learnable=True)
    for part in kernel.to_empty(device="cpu").modules():
        part.reset_parameters()
    x = any_points()
    assert_close(kernel(x).sum(), (0.5 * Gaussian(2.0))(x).sum())


@pytest.mark.parametrize(
    ("saved", "receiver"),
    [
        (Gaussian(1.0, scales=(1, 2)), Gaussian(1.0)),
        (Matern(1.0, 1.5), Matern(1.0, 2.5)),
        (Gaussian(1.0) + Laplace(1.0), Gaussian(1.0) * Laplace(1.0)),
        (TensorProduct(None, None, 1), TensorProduct(None, None, 2)),
        (Gaussian("median_per_feature"), Gaussian()),
    ],
)
def test_kernels_that_differ_in_any_setting_do_not_mix(saved, receiver):
    with pytest.raises(RuntimeError, match="was saved with"):
        receiver.load_state_dict(saved.state_dict())


def test_a_shared_kernel_is_saved_unshared():
    kernel = Gaussian(1.0, learnable=True)
    model = torch.nn.Sequential(nn.HSICLoss(kernel, kernel), nn.MMDLoss(kernel))
    model.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert len(list(model.parameters())) == 1


def test_a_state_without_a_fit_is_whole_too_and_a_state_for_other_layers_is_no_damage():
    layer = prepared("ridge")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), layer)
    assert model.load_state_dict({"0.bias": torch.zeros(2)}, strict=False).missing_keys
    assert layer.fitted is not None
    layer.load_state_dict(nn.KernelRidge().state_dict())
    assert layer.fitted is None


def test_a_later_format_asks_for_an_upgrade():
    assert_refused("ridge", snapshot(prepared("ridge")) | {"_format": torch.tensor(3)}, "Upgrade torchkme")
