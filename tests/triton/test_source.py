"""The generated source, as someone who debugs it meets it."""

import runpy

import torch

from tests.triton.test_regimes import check_sum
from torchkme._backends import triton as backend
from torchkme._backends.triton import launch
from torchkme._backends.triton.code import Code


def test_a_dump_is_a_module_that_states_its_formula(configure, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHKME_DUMP_KERNELS", str(tmp_path / "kernels"))
    backend._schedule.cache_clear()
    launch._kernels.cache_clear()
    check_sum(torch.randn(5, 2), torch.randn(7, 2))
    (file,) = (tmp_path / "kernels").iterdir()
    kernel = runpy.run_path(file)["exact_exp_distance_to_gaps_total"]
    assert {"x_ptr", "y_ptr", "metric_ptr", "gaps_out", "total_out"} <= set(kernel.arg_names)
    assert "q = metric * |x_i - y_j|^2" in kernel.fn.__doc__
    assert "total_out += sum_ij f(q)" in kernel.fn.__doc__


def test_a_name_is_used_again_only_where_nothing_reads_its_old_value():
    taken = set()
    before, loop = Code(taken), Code(taken)
    with loop.block("for left in first"):
        assert [loop.let("gap", "a - b"), loop.let("gap", "a - c"), loop.let("z", "a - b")] == ["gap", "gap_2", "gap"]
    assert before.let("gap", "a - d") == "gap_3"  # written above the loop, which would overwrite `gap`
    with loop.block("for left in second"):
        assert loop.let("gap", "a - e") == "gap"
