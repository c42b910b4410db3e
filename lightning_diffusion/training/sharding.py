"""Working with tensors that may be sharded. For an ordinary tensor, each function does the obvious thing."""

from collections.abc import Iterable
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    # `to_local` goes through autograd, which costs too much for every tensor of every step.
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def shard_like(whole: Tensor, parameter: Tensor) -> Tensor:
    """`whole`, which every rank has, divided as `parameter` is."""
    if not isinstance(parameter, DTensor):
        return whole.to(parameter.device)
    sharded = distribute_tensor(whole.detach(), parameter.device_mesh, parameter.placements, src_data_rank=None)
    return sharded.to(parameter.device, copy=True)  # A copy, so that the whole can be freed.


def for_saving(tensor: Tensor) -> Tensor:
    """The whole tensor on rank 0's CPU. Every rank must call this; the others get a placeholder."""
    if not isinstance(tensor, DTensor):
        return tensor
    whole = cast(DTensor, tensor.detach().to(tensor.device_mesh.device_type)).full_tensor()
    return whole.to("cpu", copy=True) if dist.get_rank() == 0 else torch.empty(0)


def total_norm(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """The L2 norm of all values, on `device` and the same on every rank."""
    tensors = list(tensors)
    parts = [local(tensor).float() for tensor in tensors]
    norm = nn.utils.get_total_norm([part for part in parts if part.numel()]).to(device)
    if tensors and isinstance(first := tensors[0], DTensor):
        squared = norm.square()
        dist.all_reduce(squared, group=first.device_mesh.get_group("shard"))
        return squared.sqrt()
    return norm


def local_bytes(tensors: Iterable[Tensor]) -> int:
    """The memory that this rank holds for the tensors, padding included."""
    storages = (local(tensor).untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
