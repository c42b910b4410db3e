"""Setting up the device, the precision and the ranks from `trainer.*`, for the verbs that do not train."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import Precision

from lightning_diffusion.config.verbs import InferenceSettings
from lightning_diffusion.distributed.placement import Placement
from lightning_diffusion.models.frozen import frozen_in_bf16
from lightning_diffusion.runtime.hardware import allow_tf32, device_type, share_cores
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.precision import precision_plugin, resolve_precision, round_matrices
from lightning_diffusion.training.stored_models import check_pretrained_parts
from lightning_diffusion.training.strategies import cluster_environment


@dataclass(frozen=True)
class InferenceDevice:
    device: torch.device
    precision: Precision

    def place(self, module: DiffusionModule) -> DiffusionModule:
        check_pretrained_parts(module)
        if module.frozen_base:
            module.frozen_base.require_libraries()
            module.frozen_base.load()
        self.precision.convert_module(module)
        if self.device.type == "cuda" and module.always_autocast and self.precision.precision.endswith("-mixed"):
            round_matrices(module, torch.get_autocast_dtype("cuda"))
        return module.to(self.device)


@contextmanager
def inference(settings: InferenceSettings) -> Iterator[InferenceDevice]:
    """Runs the block without gradients, in the configured precision, in step with the other ranks."""
    placement = Placement.of(dict(settings))
    kind = device_type(settings.accelerator, placement)
    precision = precision_plugin(resolve_precision(settings.precision, kind), kind)
    allow_tf32(precision.precision != "32-true")
    share_cores(placement)

    cluster, device = cluster_environment(placement), torch.device(kind)
    local_rank = cluster.local_rank() if placement.devices > 1 else 0
    if kind == "cuda":
        device = torch.device(kind, placement.gpus[local_rank] if placement.gpus else local_rank)
        torch.cuda.set_device(device)
    if placement.world_size > 1:
        # Ranks exchange only finished results, which are on the host.
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
        rank = cluster.node_rank() * placement.devices + local_rank
        dist.init_process_group("gloo", rank=rank, world_size=placement.world_size)
    with torch.no_grad(), precision.forward_context(), frozen_in_bf16(precision.precision.startswith("bf16")):
        yield InferenceDevice(device, precision)
    if placement.world_size > 1:
        dist.barrier()
        dist.destroy_process_group()
