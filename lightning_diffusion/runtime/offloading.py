"""Keeping activations and weights in the host's memory until they are needed."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

# torch rounds pinned memory up to a power of two, and reuses it only for requests of the same size.
_PIECE_BYTES = 2**28
_WORKING_BYTES = 3 * 2**29  # a text encoder's activations, and CUDA's workspaces


class Parked:
    """A tensor offloaded to host memory. The copies are queued on the GPU's stream, so the host never waits."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.device, self.queued = tensor.shape, tensor.device, tensor.is_cuda
        pieces = tensor.detach().reshape(-1).split(_PIECE_BYTES // tensor.itemsize)
        self.pieces = [piece.to("cpu", non_blocking=self.queued) for piece in pieces]

    def fetch(self) -> Tensor:
        return torch.cat([piece.to(self.device, non_blocking=self.queued) for piece in self.pieces]).view(self.shape)


def fetched(kept: Tensor | Parked) -> Tensor:
    return kept.fetch() if isinstance(kept, Parked) else kept


def parking(shape: torch.Size) -> AbstractContextManager[Any]:
    """Returns a context in which tensors of this shape that autograd saves for backward are offloaded to the host."""

    def keep(tensor: Tensor) -> Tensor | Parked:
        return Parked(tensor) if tensor.shape == shape and tensor.is_contiguous() else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(keep, fetched)


def place_or_stream(network: nn.Module, device: torch.device) -> nn.Module:
    """Moves a briefly used network to `device`. If the GPU lacks room, each layer is copied there as it runs."""
    from accelerate import cpu_offload

    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]  # The desktop and other programs take some too.
        if sum(weight.nbytes for weight in network.parameters()) + _WORKING_BYTES > free:
            return cpu_offload(network, device)
    return network.to(device)
