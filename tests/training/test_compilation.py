import pytest
import torch

from lightning_diffusion import UserError
from lightning_diffusion.training.acceleration import compile_blocks, compiler_fault
from tests.forks import in_a_fork
from tests.running import assert_same_run, refusal, train


def fault_with(compiler):
    from torch._inductor import config

    config.cpp.cxx, config.force_disable_caches = (compiler,), True
    return compiler_fault(torch.device("cpu"))


def test_a_missing_compiler_is_named():
    assert "compiler" in in_a_fork(fault_with, "no-such-program")


@pytest.mark.slow
def test_a_working_compiler_has_no_fault():
    assert compiler_fault(torch.device("cpu")) is None


def test_auto_leaves_a_cpu_eager(tmp_path):
    assert_same_run(train(tmp_path / "auto", "compile=auto"), train(tmp_path / "eager"))


def test_cuda_graphs_are_refused_where_they_cannot_work(tmp_path):
    assert "needs a GPU" in refusal(train, tmp_path, "compile=reduce-overhead")
    with pytest.raises(UserError, match="one shape"):
        compile_blocks([torch.nn.Identity()], "reduce-overhead", fixed_shapes=False)
