"""How a run is spread over devices."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from datetime import timedelta
from typing import Any, cast

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.optim import Optimizer

from lightning_diffusion.checkpoint.sharded import Unread, placed_like, read_whole
from lightning_diffusion.config.schema import FSDPSettings, StrategyName
from lightning_diffusion.distributed.placement import Placement
from lightning_diffusion.errors import UserError
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.sharding import for_saving
from lightning_diffusion.training.lightning_internals import note_device
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.weights import stored_state

MEETING_TIMEOUT = timedelta(minutes=30)  # for all ranks to start


def cluster_environment(placement: Placement) -> ClusterEnvironment:
    if placement.launcher == "torchrun":
        return TorchElasticEnvironment()
    if placement.launcher == "local":
        return LightningEnvironment()
    os.environ["SLURM_NTASKS_PER_NODE"] = str(placement.devices)  # Lightning insists; plain --ntasks leaves it unset.
    return SLURMEnvironment(auto_requeue=False)  # Its own requeueing saves mid-step and restarts in another folder.


def build_strategy(name: StrategyName, sharding: FSDPSettings, placement: Placement, device: str) -> Strategy | str:
    lacks_nccl = device == "cuda" and not torch.distributed.is_nccl_available()  # as on Windows
    if name == "fsdp":
        if lacks_nccl:
            raise UserError("FSDP on GPUs needs NCCL, which torch lacks on Windows. Use trainer.strategy=ddp, or WSL.")
        return FSDP(sharding, "cpu:gloo,cuda:nccl" if sharding.cpu_offload and device == "cuda" else None)
    if name == "auto" and placement.world_size == 1:
        return "auto"
    # Buffers are constants here. Newer versions of torch have renamed the argument that says so.
    renamed = "forward_sync_buffers" in inspect.signature(nn.parallel.DistributedDataParallel).parameters
    constant: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    backend = "gloo" if lacks_nccl else None
    return DDPStrategy(process_group_backend=backend, gradient_as_bucket_view=True, timeout=MEETING_TIMEOUT, **constant)


class FSDP(DDPStrategy):
    """FSDP2, with checkpoints that are the same as a single process's.

    The module is built and restored on the CPU, and each block is sharded as it moves to the device. From Lightning's
    DDP strategy this takes only the process group: its sharded strategies refuse CPUs or gather frozen weights.
    """

    strategy_name = "fsdp2"

    def __init__(self, sharding: FSDPSettings, backend: str | None) -> None:
        super().__init__(process_group_backend=backend, timeout=MEETING_TIMEOUT)
        self.sharding = sharding

    @property
    def module(self) -> DiffusionModule:
        return cast(DiffusionModule, self.lightning_module)

    def model_to_device(self) -> None:
        module, device = self.module, self.root_device
        copies = self.num_nodes if self.sharding.hybrid else 1
        shape = {"replicate": copies, "shard": self.world_size // copies} if copies > 1 else {"shard": self.world_size}
        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, tuple(shape.values()), mesh_dim_names=tuple(shape)),
            # Left gathered after a pass without gradients, a root would ignore later changes to its shards.
            "reshard_after_forward": True,
            "offload_policy": CPUOffloadPolicy(device.type == "cuda") if self.sharding.cpu_offload else OffloadPolicy(),
        }
        for group in options["mesh"].get_all_groups():
            ranks.wait_without_limit(group)
        if self.precision_plugin.precision in ("bf16-mixed", "bf16-true"):
            # Inputs are left alone, since bf16 would round noise levels and positions.
            options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        networks = [child for child in module.children() if next(child.parameters(), None) is not None]
        for part in dict.fromkeys([*module.blocks(), *networks]):
            plain = type(part)
            sharded = type(fully_shard(part, **options))
            # FSDP gives the part a subclass, and transformers looks up what a model can output by its class's name.
            sharded.__name__, sharded.__qualname__, sharded.__module__ = (
                plain.__name__,
                plain.__qualname__,
                plain.__module__,
            )
        for buffer in module.buffers():
            buffer.data = buffer.data.to(device)
        note_device(module, device)

    def configure_ddp(self) -> None:
        """Does nothing: `model_to_device` has sharded the module in place, so it needs no DDP wrapper."""

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        yield  # Reducing after every micro-batch is what keeps accumulated gradients sharded.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return for_saving(stored_state(self.module))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        saved = optimizer.state_dict()
        entries = saved["state"].items()
        whole = for_saving({(index, name): value for index, entry in entries for name, value in entry.items()})
        state = {index: {name: whole[index, name] for name in entry} for index, entry in entries}
        return {**saved, "state": state}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            values = {(index, name): value for index, entry in saved["state"].items() for name, value in entry.items()}
            moments = {
                key: parameters[key[0]] for key, value in values.items() if _is_moment(value, parameters[key[0]])
            }
            # A copy of the rest, or the checkpoint's file would stay mapped.
            rest = deepcopy(read_whole({key: value for key, value in values.items() if key not in moments}))
            values = {**rest, **placed_like(values, moments)}
            state = {index: {name: values[index, name] for name in entry} for index, entry in saved["state"].items()}
            groups = deepcopy(read_whole(saved["param_groups"]))
            optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})

    def teardown(self) -> None:
        # Not Lightning's, which would move the shards to the CPU behind FSDP's back.
        cast(ClusterEnvironment, self.cluster_environment).teardown()


def _is_moment(value: Any, parameter: nn.Parameter) -> bool:
    return isinstance(value, Tensor | Unread) and len(value.shape) > 0 and value.shape == parameter.shape
