"""Block swapping: frozen blocks stay in host memory, and are copied into two buffers on the GPU as they are needed.

Their weights never change, so nothing is copied back. While one block runs, the next is copied on a separate stream.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# torch rounds pinned memory up to a power of two. With pieces of this size, only a block's last piece wastes any.
_PIECE_BYTES = 2**26


class Swapper(nn.Module):
    """A store of blocks that may be fetched in any order. It prefetches in the order that it saw last time."""

    slots: Tensor

    def __init__(self, blocks: Sequence[Tensor]) -> None:
        """Stores the blocks, each of which is a flat tensor of bytes."""
        super().__init__()
        self.stored = [list(block.split(_PIECE_BYTES)) for block in blocks]
        self.host_bytes = sum(map(len, blocks))
        self.register_buffer("slots", blocks[0].new_empty(2, max(map(len, blocks))), persistent=False)
        self._device: torch.device | None = None
        self._stream: Any = None
        self._held: list[int | None] = [None, None]
        self._latest: tuple[int | None, int | None] = (None, None)  # the previous and the current block
        self._following: dict[tuple[int | None, int | None], int] = {}

    def fetch(self, block: int, start: int, stop: int) -> Tensor:
        """Returns bytes `start:stop` of a block, on the device. They are valid until another block is fetched."""
        if self._device != self.slots.device:
            self._set_up_device()
        if block != self._latest[1]:
            self._switch_to(block)
        return self.slots[self._held.index(block), start:stop]

    def _set_up_device(self) -> None:
        self._device, self._stream = self.slots.device, None
        self._held, self._latest = [None, None], (None, None)
        if self.slots.is_cuda:
            self._stream = torch.cuda.Stream(self._device)
            for pieces in self.stored:
                pieces[:] = [piece if piece.is_meta else piece.pin_memory() for piece in pieces]

    def _switch_to(self, block: int) -> None:
        before = self._latest[1]
        self._following[self._latest], self._latest = block, (before, block)
        self._send(block, keeping=before)
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        if (expected := self._following.get(self._latest)) is not None:
            self._send(expected, keeping=block)

    def _send(self, block: int, keeping: int | None) -> None:
        if block in self._held:
            return
        slot = int(self._held[0] == keeping)
        self._held[slot] = block
        if not self._stream:
            self._copy(block, slot)
            return
        # The slot is free once the work that is queued so far has finished.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            self._copy(block, slot)

    def _copy(self, block: int, slot: int) -> None:
        for place, piece in zip(self.slots[slot].split(_PIECE_BYTES), self.stored[block], strict=False):
            place[: len(piece)].copy_(piece, non_blocking=True)
