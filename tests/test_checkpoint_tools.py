"""Torch's tools for checkpoints, sharding, averaging and tracing either work or name the remedy."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import torchkme as kme
from torchkme.kernels import Deep, Gaussian

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.ridge = torch.nn.Linear(2, 2), kme.nn.KernelRidge(Deep(torch.nn.Linear(2, 3)))
        self.loss, self.norm = kme.nn.MMDLoss(Gaussian(1.0, learnable=True)), torch.nn.BatchNorm1d(2)
        self.stream = kme.stream.StreamingMMD(Gaussian(1.0), 8)

    def fit(self, x):
        self.ridge.fit(x, x[:, 0].sin())
        self.stream.update(x, x + 1)
        return self

    def forward(self, x):
        features = self.norm(self.encoder(x))
        return self.loss(features, x) + self.ridge(features).mean()


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


def test_distributed_checkpoints_load_into_a_like_fit_and_are_refused_by_a_fresh_module(tmp_path):
    x = torch.randn(30, 2)
    saved = Model().fit(x)
    checkpoint.save(get_model_state_dict(saved), checkpoint_id=tmp_path / "state")

    def loaded(model):
        state = get_model_state_dict(model)
        checkpoint.load(state, checkpoint_id=tmp_path / "state")
        set_model_state_dict(model, state)
        return model

    assert_close(loaded(Model().fit(-x))(x), saved(x))
    with pytest.raises(RuntimeError, match="dcp_to_torch_save"):
        loaded(Model())
    dcp_to_torch_save(tmp_path / "state", tmp_path / "state.pt")
    fresh = Model()
    fresh.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert_close(fresh(x), saved(x))


@pytest.mark.parametrize(
    "shard",
    [
        lambda model: fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (1,))),
        lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    ],
)
def test_fsdp_trains_saves_and_loads(process_group, shard):
    x = torch.randn(30, 2)
    plain = Model().fit(x)
    sharded, other = shard(copy.deepcopy(plain)), shard(Model())
    for model in (plain, sharded):
        model(x).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close(sharded(x), plain(x))
    other.load_state_dict(sharded.state_dict())
    assert_close(other(x), plain(x))


def test_an_averaged_model_made_before_the_fit_names_the_remedy():
    x, model = torch.randn(30, 2), Model()
    averaged = AveragedModel(model)
    averaged.update_parameters(model)
    model.fit(x)(x)
    for call in (lambda: averaged.update_parameters(model), lambda: averaged(x)):
        with pytest.raises(RuntimeError, match="AveragedModel, needs load_state_dict"):
            call()
    averaged.module.load_state_dict(model.state_dict())
    averaged.update_parameters(model.fit(-x))
    assert_close(averaged(x), model(x))


def test_tracing_names_the_remedy_which_works():
    x = torch.randn(30, 2)
    ridge = kme.nn.KernelRidge().fit(x, x[:, 0].sin())
    with pytest.raises(RuntimeError, match=r"torch\.export"):
        torch.jit.trace(ridge, x)
    assert_close(torch.export.export(ridge, (x,)).module()(-x), ridge(-x))
