from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from lightning_diffusion.runtime import sharding
from tests.forks import forked
from tests.running import finish


def wholes():
    torch.manual_seed(0)
    tensors = {str(shape): torch.randn(shape) for shape in [(1,), (2, 5), (7, 3, 2), (6,), (40, 4), (4, 1)]}
    return {**tensors, "half": torch.randn(5, 2).bfloat16(), "replicated": torch.randn(3)}


def save_shards(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=3)
    mesh, sharding._BUCKET_VALUES = init_device_mesh("cpu", (3,), mesh_dim_names=("shard",)), 50
    shards = {
        name: distribute_tensor(whole, mesh, [Replicate() if name == "replicated" else Shard(0)], src_data_rank=None)
        for name, whole in wholes().items()
    }
    torch.save(sharding.for_saving({**shards, "step": 3}), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_uneven_and_empty_shards_come_back_whole_over_several_buckets(tmp_path):
    with ExitStack() as stack:
        for child in [stack.enter_context(forked(save_shards, rank, tmp_path)) for rank in range(3)]:
            finish(child)
    torch.testing.assert_close(torch.load(tmp_path / "0.pt"), {**wholes(), "step": 3}, rtol=0, atol=0)
