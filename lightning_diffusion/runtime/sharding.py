"""Working with tensors that may be sharded by FSDP. Ordinary tensors are accepted too."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.weak import WeakIdKeyDictionary

K = TypeVar("K")

_BUCKET_VALUES = 2**24

_keeping_shards = ContextVar("keeping_shards", default=False)
_copies = WeakIdKeyDictionary()


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of the tensor, detached and sharing its memory."""
    # `to_local` goes through autograd, which costs too much for every tensor of every step.
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def shard_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Returns `tensor`, of which every rank has a full copy, sharded and placed like `parameter`."""
    if not isinstance(parameter, DTensor):
        return tensor.to(parameter.device)
    sharded = distribute_tensor(tensor.detach(), parameter.device_mesh, parameter.placements, src_data_rank=None)
    return sharded.to(parameter.device, copy=True)  # A copy, so that the full tensor can be freed.


def whole(parts: Tensor, like: Tensor) -> Tensor:
    """All-gathers a stack of this rank's shards into a stack of full tensors. Each tensor is sharded as `like` is."""
    if not isinstance(like, DTensor):
        return parts
    group = like.device_mesh.get_group("shard")
    mine = parts.new_zeros(len(parts), _rows_each(like), *like.shape[1:], device=like.device_mesh.device_type)
    mine[:, : parts.shape[1]] = parts
    shares = mine.new_empty(group.size(), *mine.shape)
    dist.all_gather(list(shares), mine, group=group)
    return shares.transpose(0, 1).flatten(1, 2)[:, : len(like)]


def own_rows(stack: Tensor, like: Tensor) -> Tensor:
    """Returns this rank's shards of a stack of full tensors, which reverses `whole`."""
    if not isinstance(like, DTensor):
        return stack
    start = like.device_mesh.get_local_rank("shard") * _rows_each(like)
    return stack[:, start : start + _rows_each(like)]


def _rows_each(tensor: DTensor) -> int:
    """Returns the rows per shard. FSDP gives the ranks equal chunks, and the last ranks whatever is left."""
    return -(-len(tensor) // tensor.device_mesh.get_group("shard").size())


def for_saving(values: Mapping[K, Any]) -> dict[K, Any]:
    """Returns `values` with sharded tensors gathered on rank 0's CPU.

    Every rank must call this. The other ranks get placeholders.
    """
    saved, by_rows = dict(values), {}
    for key, value in values.items():
        if isinstance(value, DTensor) and value.placements[-1].is_shard(0):
            by_rows.update({} if _keeping_shards.get() else {key: value})
        elif isinstance(value, DTensor):  # An optimizer's statistic over rows, for instance.
            saved[key] = value.detach().to(value.device_mesh.device_type).full_tensor().cpu()  # type: ignore[attr-defined]
    for bucket in _buckets(by_rows):
        copies = _gathered(list(bucket.values()))
        saved.update(zip(bucket, copies, strict=True))
        for copy in copies:
            _copies[copy] = True
    return saved


@contextmanager
def gathered_in_place(module: nn.Module, parameters: Mapping[str, Tensor]) -> Iterator[None]:
    """Gives `module` whole copies of those of these parameters that are sharded, on rank 0 and within the block.

    Every rank must call this.
    """
    sharded = {name: parameter for name, parameter in parameters.items() if isinstance(parameter, DTensor)}

    def put(tensors: Mapping[str, Any]) -> None:
        for name, tensor in tensors.items():
            owner, _, leaf = name.rpartition(".")
            module.get_submodule(owner)._parameters[leaf] = tensor

    put(for_saving(sharded))
    try:
        yield
    finally:
        put(sharded)


@contextmanager
def keeping_shards(keep: bool) -> Iterator[None]:
    """Makes `for_saving` leave weights sharded within the block, if `keep` is true."""
    token = _keeping_shards.set(keep)
    try:
        yield
    finally:
        _keeping_shards.reset(token)


def is_gathered(tensor: Tensor) -> bool:
    """Returns whether the tensor is a copy that `for_saving` made, which training will not change."""
    return tensor in _copies


def _buckets(tensors: Mapping[K, DTensor]) -> Iterator[dict[K, DTensor]]:
    """Yields the tensors in groups of one dtype, to be gathered together.

    A collective costs about a millisecond however small it is, and a checkpoint has thousands of tensors.
    """
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
        bucket: dict[K, DTensor] = {}
        size = 0
        for key, tensor in tensors.items():
            if tensor.dtype == dtype:
                if bucket and size + tensor.numel() > _BUCKET_VALUES:
                    yield bucket
                    bucket, size = {}, 0
                bucket[key], size = tensor, size + tensor.numel()
        yield bucket


def _gathered(tensors: Sequence[DTensor]) -> list[Tensor]:
    mesh = tensors[0].device_mesh
    group = mesh.get_group("shard")
    sizes = [_rows_each(tensor) * tensor.shape[1:].numel() for tensor in tensors]
    mine = torch.zeros(sum(sizes), dtype=tensors[0].dtype, device=mesh.device_type)
    for place, tensor in zip(mine.split(sizes), tensors, strict=True):
        place[: local(tensor).numel()] = local(tensor).flatten()
    shares = mine.new_empty(group.size(), len(mine))
    dist.all_gather(list(shares), mine, group=group)
    if dist.get_rank():
        return [torch.empty(0) for _ in tensors]
    parts = zip(shares.cpu().split(sizes, 1), tensors, strict=True)
    return [part.flatten()[: tensor.numel()].view(tensor.shape).clone() for part, tensor in parts]


def total_norm(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Returns the L2 norm over all the tensors and all their shards, on `device` and the same on every rank."""
    tensors = list(tensors)
    parts = [local(tensor).float() for tensor in tensors]
    norm = nn.utils.get_total_norm([part for part in parts if part.numel()]).to(device)
    if tensors and isinstance(first := tensors[0], DTensor):
        squared = norm.square()
        dist.all_reduce(squared, group=first.device_mesh.get_group("shard"))
        return squared.sqrt()
    return norm


def local_bytes(tensors: Iterable[Tensor]) -> int:
    """Returns the bytes that this rank holds for the tensors, padding included."""
    storages = (local(tensor).untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
