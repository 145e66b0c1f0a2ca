"""Every entry point on every form of input, against its result on the clean array."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchkme as kme
from torchkme import features, nn, stream
from torchkme.kernels import Deep, Delta, Gaussian

RANDOM = np.random.default_rng(0)
# The columns are unlike, so a wrong order shows. All are exact in float32, and the last two are whole.
X, Y = [
    np.c_[RANDOM.normal(size=60).astype("f4") + shift, RANDOM.integers(9, size=60), RANDOM.integers(2, size=60)]
    for shift in (0, 1)
]
TARGET, UNIT = np.sin(X[:, 0]) + X[:, 2], Gaussian(2.0)


def frame(table):
    return pd.DataFrame(table, columns=list("abc"))


def record_field(table):
    records = np.zeros(len(table), [("flag", "u1"), ("points", "f8", 3)])
    records["points"] = table
    return records["points"]


FORMS = {
    "tensor": torch.tensor,
    "pandas": frame,
    "pandas with bools": lambda table: frame(table).astype({"b": int, "c": bool}),
    "pandas nullable": lambda table: frame(table).astype({"a": "Float64", "b": "Int64", "c": "boolean"}),
    "polars": lambda table: pl.DataFrame(table, schema=list("abc")).cast({"b": pl.Int8, "c": pl.Boolean}),
    "reordered": lambda table: frame(table)[list("abc" if table is X else "cab")],
    "unrelated names": lambda table: pd.DataFrame(table, columns=list("abc" if table is X else "fed")),
    "unmasked": lambda table: np.ma.masked_equal(table, -999),
    "big-endian": lambda table: table.astype(">f8"),
    "record field": record_field,
    "negative strides": lambda table: table[::-1].copy()[::-1],
    "objects": lambda table: table.astype(object),
}


def outcome(result):
    return torch.tensor([result.statistic, result.pvalue])


def streamed(estimator, *updates):
    for samples in updates:
        estimator.update(*samples)
    return estimator.compute().value


def streamed_cka(xs, ys):
    estimator = stream.StreamingCKA()
    estimator.update(xs, ys)
    return estimator.compute()


# Each takes two tables from one space.
CALLS = {
    "mmd2": kme.mmd2,
    "mmd": kme.mmd,
    "mmd_matrix": lambda x, y: kme.mmd_matrix([x, y]),
    "mmd_power": kme.mmd_power,
    "mmd2_bounds": lambda x, y: torch.as_tensor(kme.mmd2_bounds(x, y, UNIT).upper),
    "spectral_mmd2": lambda x, y: kme.spectral_mmd2(kme.Embedding(UNIT, x), kme.Embedding(UNIT, y), 16, 0),
    "kernel_pca": lambda x, y: kme.kernel_pca(None, x, 2).transform(y).abs(),
    "hsic": kme.hsic,
    "cka": kme.cka,
    "cka_matrix": lambda x, y: kme.cka_matrix([x, y], [y]),
    "log_sum": lambda x, y: UNIT(x, y).log_sum(1),
    "normalize": lambda x, y: UNIT(x, y).log_weighted(right=TARGET).normalize(1) @ TARGET,
    "dhsic": lambda x, y: kme.dhsic([x, y, x]),
    "ksd2": lambda x, y: kme.ksd2(x, torch.neg),
    "kernel": lambda x, y: UNIT(x, y).sum(1),
    "resolved kernel": lambda x, y: Gaussian("median_per_feature").resolve(x)(y).sum(1),
    "embedding": lambda x, y: kme.Embedding(UNIT, x)(y),
    "witness": lambda x, y: (kme.Embedding(UNIT, x) - kme.Embedding(UNIT, y))(y),
    "MMDLoss": lambda x, y: nn.MMDLoss()(x, y),
    "MMDLoss fitted": lambda x, y: nn.MMDLoss().fit(x)(y),
    "mmd2 in groups": lambda x, y: kme.mmd2(x, y, x_groups=X[:, 1], y_groups=Y[:, 1]),
    "GaussianPriorLoss": lambda x, y: nn.GaussianPriorLoss()(y),
    "GaussianPriorLoss sliced": lambda x, y: nn.GaussianPriorLoss(slices=len(Y))(x, directions=y),
    "HSICLoss": lambda x, y: nn.HSICLoss()(x, y),
    "CKALoss": lambda x, y: nn.CKALoss()(x, y),
    "KSDLoss": lambda x, y: nn.KSDLoss(torch.neg)(y),
    "ConditionalIndependenceLoss": lambda x, y: nn.ConditionalIndependenceLoss().fit(x, x)(TARGET, y, y),
    "KernelRidge": lambda x, y: nn.KernelRidge().fit(x, TARGET)(y),
    "context": lambda x, y: nn.KernelRidge(ridge=0.1)(y, context=(x, TARGET)),
    "KernelMachine": lambda x, y: nn.KernelMachine("huber").fit(x, TARGET)(y),
    "GaussianProcess": lambda x, y: nn.GaussianProcess(noise=0.1).fit(x, TARGET)(y).mean,
    "ConditionalMeanEmbedding": lambda x, y: nn.ConditionalMeanEmbedding().fit(x, TARGET)(y).expect(),
    "learnt process": lambda x, y: nn.GaussianProcess().fit(x, TARGET)(y).variance,
    "likelihood": lambda x, y: nn.GaussianProcess(noise=0.1).log_marginal_likelihood((x, TARGET)),
    "quantile": lambda x, y: nn.ConditionalMeanEmbedding(UNIT, ridge=0.1).fit(x, TARGET).quantile(y, 0.9),
    "KernelBayesRule": lambda x, y: nn.KernelBayesRule().fit(x, x)(y, prior=y).expect(),
    "KernelBayesRule.sample": lambda x, y: (
        nn.KernelBayesRule(UNIT, UNIT, ridge=0.1).fit(x, x).sample(y, 3, generator=0)
    ),
    "KernelBayesFilter": lambda x, y: nn.KernelBayesFilter().fit(x, x)(y).expect(),
    "Koopman": lambda x, y: nn.Koopman(ridge=1e-2).fit(x)(y),
    "Koopman.score": lambda x, y: nn.Koopman().fit(x).score(y, count=2),
    "NystromFeatures": lambda x, y: features.NystromFeatures(None, x)(y).square().sum(1),
    "StreamingMMD": lambda x, y: streamed(stream.StreamingMMD(UNIT, 32), (x, y)),
    "StreamingCKA": lambda x, y: streamed_cka([x], [y]),
    "StreamingHSIC": lambda x, y: streamed(stream.StreamingHSIC(UNIT, UNIT, 16), (x, x), (y, y)),
    "DriftDetector": lambda x, y: stream.DriftDetector(x, window=4, mean_time=20).update(y).statistics[3:],
    "two_sample_test": lambda x, y: outcome(kme.two_sample_test(x, y, None, 19, 0)),
    "sketched two_sample_test": lambda x, y: outcome(kme.two_sample_test(x, y, None, 19, 0, features=16)),
    "independence_test": lambda x, y: outcome(kme.independence_test(x, y, UNIT, UNIT, 19, 0)),
    "conditional test": lambda x, y: outcome(
        kme.conditional_independence_test(x, y, TARGET, permutations=19, generator=0)
    ),
    "goodness_of_fit_test": lambda x, y: outcome(kme.goodness_of_fit_test(x, torch.neg, None, 19, 0)),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_form_gives_the_clean_result(call):
    expected = CALLS[call](X, Y)
    for name, form in FORMS.items():
        actual = CALLS[call](form(X), form(Y))
        assert_close(actual, expected, rtol=1e-6, atol=1e-8, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("call", CALLS)
def test_what_cannot_be_read_names_the_cause(call):
    with pytest.raises((TypeError, ValueError), match="'town'"):
        CALLS[call](*[frame(table).assign(town="Leeds") for table in (X, Y)])
    for sparse in (scipy.sparse.csr_array, lambda table: torch.tensor(table).to_sparse()):
        with pytest.raises(TypeError, match=r"[Ss]parse"):
            CALLS[call](sparse(X), sparse(Y))


def test_partly_shared_names_are_refused():
    with pytest.raises(ValueError, match=r"lacks \['c'\] and adds \['d'\]"):
        kme.mmd2(frame(X), frame(Y).rename(columns={"c": "d"}))


@pytest.mark.parametrize("call", [kme.ksd2, kme.goodness_of_fit_test])
def test_a_score_needs_the_columns_in_the_kernels_order(call):
    with pytest.raises(ValueError, match="in that order"):
        call(frame(X)[list("cab")], torch.neg, Gaussian("median_per_feature").resolve(frame(X)))


@pytest.mark.parametrize("call", [kme.ksd2, lambda x, score: outcome(kme.goodness_of_fit_test(x, score, generator=0))])
def test_a_frame_of_scores_is_matched_by_name(call):
    assert_close(call(frame(X), frame(-X)[list("cab")]), call(X, -X))


def test_names_are_saved_with_a_fit():
    layer = nn.KernelRidge()
    layer.load_state_dict(nn.KernelRidge().fit(frame(X), TARGET).state_dict())
    assert torch.equal(layer(frame(Y)[list("bca")]), layer(Y))


@pytest.mark.parametrize(
    "holed",
    [np.ma.masked_equal([1.0, -999, 2], -999), pd.Series([1, None, 2], dtype="Int64"), pl.Series([1.0, None, 2])],
)
def test_a_hidden_cell_is_a_missing_value(holed):
    assert kme.mmd2(holed, [1.0, 2.0]).isnan()
    with pytest.raises(ValueError, match="x holds 1 NaN"):
        kme.two_sample_test(holed, [1.0, 2.0])


CODES = X[:, 2].astype(int)
LABEL_CALLS = {
    "hsic": lambda labels, k: kme.hsic(Y + X, labels, None, k),
    "mmd2": lambda labels, k: kme.mmd2(labels[:20], labels[20:], k),
    "HSICLoss": lambda labels, k: nn.HSICLoss(kernel_y=k)(X, labels),
    "KernelRidge": lambda labels, k: nn.KernelRidge(k).fit(labels, TARGET)(labels),
    "CIRCE": lambda labels, k: nn.ConditionalIndependenceLoss(None, k, k).fit(labels, labels[::-1])(X, labels, labels),
    "two_sample_test": lambda labels, k: outcome(kme.two_sample_test(labels[:20], labels[20:], k, 19, 0)),
    "independence_test": lambda labels, k: outcome(kme.independence_test(X, labels, None, k, 19, 0)),
    "conditional test": lambda labels, k: outcome(
        kme.conditional_independence_test(X, labels, labels[::-1], None, k, k, 19, 0)
    ),
    "DriftDetector": lambda labels, k: (
        stream.DriftDetector(labels, k, window=4, mean_time=20).update(labels).statistics[3:]
    ),
}


@pytest.mark.parametrize("call", LABEL_CALLS)
@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Categorical, pl.Series])
def test_text_is_compared_by_delta(call, form):
    labels = form([("control", "treated")[code] for code in CODES])
    assert_close(LABEL_CALLS[call](labels, None), LABEL_CALLS[call](CODES, Delta()), rtol=1e-4, atol=1e-6)


def test_text_is_not_a_number():
    with pytest.raises(ValueError, match="Delta"):
        kme.hsic(X, ["a", "b"] * 30, None, UNIT)


@pytest.mark.parametrize(
    "form",
    [
        lambda seconds: [1.8e9 + second for second in seconds],
        lambda seconds: np.datetime64("2027-01-02", "ns") + np.array(seconds, "m8[s]"),
        lambda seconds: pd.Series(pd.to_datetime([1.8e9 + second for second in seconds], unit="s", utc=True)),
    ],
)
def test_times_keep_their_differences(form):
    assert kme.mmd2(form([0, 1]), form([30, 31])).item() == pytest.approx(
        kme.mmd2([0.0, 1], [30.0, 31]).item(), rel=1e-5
    )
    assert kme.mmd2(form([0, 1]), form([30, 31])).item() == pytest.approx(0.828, abs=1e-3)


def test_large_integers_keep_their_differences():
    assert Gaussian(1.0)([0, 2**40, 2**40 + 1]).to_dense()[1, 2].item() == pytest.approx(0.6065, abs=1e-4)


@pytest.mark.parametrize("call", ["StreamingMMD", "DriftDetector"])
def test_streams_read_loaders(call):
    x, y = [DataLoader(TensorDataset(torch.tensor(table)), 7) for table in (X, Y)]
    assert_close(CALLS[call](X if call == "DriftDetector" else x, y), CALLS[call](X, Y))


def test_paired_streams_read_one_loader():
    pairs = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 7)
    assert_close(*[streamed(stream.StreamingHSIC(UNIT, UNIT, 16), update) for update in ([pairs], (X, Y))])


@pytest.mark.parametrize("call", ["embedding", "KernelRidge", "KernelMachine", "GaussianProcess", "NystromFeatures"])
def test_no_queries_give_no_results(call):
    assert len(CALLS[call](X, Y[:0])) == 0


def test_a_whole_number_is_a_seed():
    by_seed, by_generator = [kme.two_sample_test(X, Y, generator=g) for g in (3, torch.Generator().manual_seed(3))]
    assert torch.equal(by_seed.null, by_generator.null)


def test_results_outlive_the_callers_buffers():
    x, y, queries = torch.tensor(X), torch.tensor(TARGET), torch.tensor(Y)
    layer = nn.ConditionalMeanEmbedding(ridge=0.1)
    expected, result = layer(queries, context=(x, y)).expect(), layer(queries, context=(x, y))
    for buffer in (x, y, queries):
        buffer.zero_()
    assert_close(result.expect(), expected)


def test_a_network_that_cannot_be_frozen_is_refused():
    network = torch.nn.Linear(3, 2).double()
    with pytest.raises(ValueError, match="cannot be frozen"):
        nn.KernelRidge(Deep(lambda points: network(points))).fit(X, TARGET)


def test_an_infinite_value_gives_a_conditional_loss_of_nan():
    loss, y = nn.ConditionalIndependenceLoss().fit(TARGET, X), TARGET.copy()
    y[3] = np.inf
    assert loss(Y, y, X).isnan()


@pytest.mark.parametrize(
    "call",
    [
        lambda: features.RandomFourierFeatures(UNIT, 10**6, 10**6),
        lambda: features.RandomFourierFeatures(UNIT, 1, 10**5)(torch.zeros(10**6, 1)),
        lambda: kme.mmd_matrix([torch.zeros(1, 1)] * 10**5),
    ],
)
def test_oversize_calls_are_refused(call):
    with pytest.raises(ValueError, match="GiB"):
        call()
