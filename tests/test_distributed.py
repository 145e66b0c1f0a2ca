"""Global-batch losses on Gloo ranks, against the same loss in a single process."""

import copy
import multiprocessing
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torchkme as kme
from tests import losses
from torchkme import kernels
from torchkme._backends import get_backend
from torchkme._backends.terms import term_shape
from torchkme.gram import reducer_for

CPU = torch.device("cpu")
ROWS = {2: [50, 23], 3: [1, 0, 72]}


def _own(*tensors):
    return [tensor.split(ROWS[dist.get_world_size()])[dist.get_rank()] for tensor in tensors]


def _batch():
    torch.manual_seed(0)
    x = torch.randn(73, 3, dtype=torch.float64)
    return x, x.sin() + torch.randn_like(x)


def _check_gradients(model, twin):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


def _ddp_step_equals_a_single_process():
    x, y = _batch()
    own_x, own_y = _own(x, y)
    for name, (shared, _) in losses.table(CPU, distributed=True).items():
        twin = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()).double()
        model = DistributedDataParallel(copy.deepcopy(twin))
        value, expected = shared(model(own_x), model(own_y)), losses.table(CPU)[name][0](twin(x), twin(y))
        assert_close(value, expected, msg=lambda text, name=name: f"{name}: {text}")
        (3 * value).backward()
        (3 * expected).backward()
        _check_gradients(model, twin)


def _gradient_penalty_equals_a_single_process():
    def penalised(loss, layer, x, y, ranks):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(loss(layer(x), y) / ranks, x, create_graph=True)
        (ranks * slope.square().sum()).backward()

    x, y = _batch()
    for name in ("mmd", "unbiased_hsic", "dhsic"):
        twin = torch.nn.Linear(3, 3, bias=False).double()
        model = DistributedDataParallel(copy.deepcopy(twin))
        penalised(losses.table(CPU, distributed=True)[name][0], model, *_own(x, y), dist.get_world_size())
        penalised(losses.table(CPU)[name][0], twin, x, y, 1)
        _check_gradients(model, twin)


def _kernels_stay_the_same_on_all_ranks_without_ddp():
    x, y = _batch()
    for make in (kme.nn.MMDLoss, kme.nn.HSICLoss):
        inner = kernels.Gaussian("running_median", learnable=True)
        twin = make(kernels.Deep(torch.nn.Linear(3, 2, bias=False), inner)).double()
        loss = copy.deepcopy(twin)
        loss.distributed = True
        loss(*_own(x, y)).backward()
        twin(x, y).backward()
        _check_gradients(loss, twin)
        assert_close(loss.state_dict(), twin.state_dict())


def _a_loss_can_live_inside_ddp():
    (x, y), kernel = _batch(), kernels.Gaussian(learnable=True)
    twin = kme.nn.MMDLoss(kernel).fit(y, landmarks=10)
    loss = DistributedDataParallel(kme.nn.MMDLoss(copy.deepcopy(kernel), distributed=True).fit(y, landmarks=10))
    loss(*_own(x, y)).backward()
    twin(x, y).backward()
    _check_gradients(loss, twin)
    assert_close(loss(*_own(x)), twin(x))


def _other_inputs():
    x, y = _batch()
    labels, weights = y[:, 0] > 0, x[:, 0].exp()
    for sample in (x.bfloat16(), x.numpy()):
        own = _own(torch.as_tensor(sample), labels)
        expected = kme.hsic(sample, labels, None, kernels.Delta())
        assert_close(kme.hsic(*own, None, kernels.Delta(), distributed=True), expected)
    own_x, own_weights = _own(x, weights)
    value = kme.mmd2(own_x, y[:2], unbiased=True, x_weights=own_weights, distributed=True)
    assert_close(value, kme.mmd2(x, y[:2].repeat(dist.get_world_size(), 1), unbiased=True, x_weights=weights))
    x[0, 0] = torch.inf
    assert kme.mmd2(*_own(x, y), kernels.Gaussian(1.0), distributed=True).isnan()


def _normalised_reductions():
    def loss(x, y, reducer):
        K = kernels.Laplace(0.001).grams(x, y, reducer=reducer)[1].off_diagonal()
        return (K.log_sum(1)[:, None] / 100 + K.normalize(1) @ y + K.normalize("both") @ y).square().mean()

    x, y = _batch()
    twin, reducer = torch.nn.Linear(3, 3).double(), reducer_for(True, None)
    model = DistributedDataParallel(copy.deepcopy(twin))
    own_x, own_y = _own(x, y)
    value, expected = loss(*reducer.gather(x=model(own_x), y=own_y), reducer), loss(twin(x), y, None)
    assert_close(value, expected)
    value.backward()
    expected.backward()
    _check_gradients(model, twin)


def _layers_are_compared_on_the_global_batch():
    x, y = _batch()
    twin = torch.nn.Linear(3, 3, bias=False).double()
    model, (own_x, own_y) = DistributedDataParallel(copy.deepcopy(twin)), _own(x, y)
    value, expected = kme.cka_matrix([model(own_x), own_y], distributed=True), kme.cka_matrix([twin(x), y])
    assert_close(value, expected)
    value.sum().backward()
    expected.sum().backward()
    _check_gradients(model, twin)
    own, whole = kme.stream.StreamingCKA(), kme.stream.StreamingCKA()
    for rank in range(1, dist.get_world_size()):  # the first has seen nothing
        for stream in (own, whole) if rank == dist.get_rank() else (whole,):
            stream.update([x[rank::3], y[rank::3]])
    assert_close(own.across_ranks().compute(), whole.compute())


def _each_rank_reduces_its_share():
    engine, pairs = get_backend("auto", CPU), []
    form = engine.form

    def counting(plan, operands, *args):
        for term in plan.terms:
            n, m = term_shape(term, operands)
            pairs.append(n * m / (2 if term.is_symmetric() else 1))
        return form(plan, operands, *args)

    engine.form = counting
    kme.mmd2(*_own(*_batch()), distributed=True)
    del engine.form
    assert sum(pairs) == pytest.approx(2 * 73**2 / dist.get_world_size(), rel=0.05)


def _bad_shapes_raise_on_every_rank():
    rank = dist.get_rank()
    with pytest.raises(ValueError, match="same columns"):
        kme.mmd2(torch.ones(4, 1 + rank), torch.ones(4, 1 + rank), distributed=True)
    with pytest.raises(ValueError, match="paired with"):
        kme.hsic(torch.ones(4 + (rank == 0)), torch.ones(4 + (rank == 1)), distributed=True)


def _subgroup():
    (x, y), rank, group = _batch(), dist.get_rank(), dist.new_group([0, 1])
    loss = kme.nn.MMDLoss(distributed=True)
    if rank < 2:
        assert_close(loss(x[rank::2], y[rank::2], group), kme.nn.MMDLoss()(x, y))
    else:
        with pytest.raises(ValueError, match="not a member"):
            loss(x, y, group)


def _compiled():
    (x, y), loss = _batch(), kme.nn.HSICLoss(distributed=True)
    own_x, own_y = _own(x.requires_grad_(), y)
    value = torch.compile(loss, backend="aot_eager")(own_x, own_y)
    assert_close(value, kme.hsic(x, y))
    expected = _own(*torch.autograd.grad(kme.hsic(x, y), x))[0] * dist.get_world_size()
    assert_close(torch.autograd.grad(value, own_x)[0], expected)
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(loss)(own_x, own_y)


def _no_collective_unless_asked():
    if dist.get_rank() == 0:  # a collective would wait for the other ranks until the timeout
        x, y = _batch()
        for ours, twin in losses.table(CPU).values():
            assert_close(ours(x, y), twin(x, y))
    dist.barrier()


def _run_rank(rank, size, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), size, rank)
    _ddp_step_equals_a_single_process()
    _gradient_penalty_equals_a_single_process()
    _kernels_stay_the_same_on_all_ranks_without_ddp()
    _a_loss_can_live_inside_ddp()
    _other_inputs()
    _normalised_reductions()
    _layers_are_compared_on_the_global_batch()
    _each_rank_reduces_its_share()
    _bad_shapes_raise_on_every_rank()
    _subgroup() if size == 3 else _compiled()
    _no_collective_unless_asked()
    dist.destroy_process_group()


@pytest.mark.parametrize("size", ROWS)
def test_ranks_agree_with_a_single_process(size, tmp_path):
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torchkme"])  # importing outweighs the checks
    ranks = torch.multiprocessing.start_processes(
        _run_rank, (size, tmp_path / "store"), size, False, False, "forkserver"
    )
    while not ranks.join():  # raises what a rank raised
        pass
    assert [process.exitcode for process in ranks.processes] == [0] * size


@pytest.mark.parametrize("name", losses.NAMES)
def test_needs_a_process_group(name):
    with pytest.raises(RuntimeError, match="init_process_group"):
        losses.table(CPU, distributed=True)[name][0](*_batch())


def test_a_group_is_not_ignored():
    with pytest.raises(ValueError, match="distributed=True"):
        kme.nn.MMDLoss()(*_batch(), group=object())
