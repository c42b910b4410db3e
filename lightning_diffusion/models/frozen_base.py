"""The frozen network under a set of adapters, and the ways to make it take less GPU memory."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import nn

from lightning_diffusion.errors import UserError, require_extra
from lightning_diffusion.models.adapters.lora import refuse_zero_rows, start_magnitudes
from lightning_diffusion.models.lazy_weights import LazyWeights
from lightning_diffusion.models.packed_linear import PackedLinear
from lightning_diffusion.models.packing import Quantization
from lightning_diffusion.runtime.progress import progress_bar
from lightning_diffusion.runtime.swapping import Swapper

_postponed = ContextVar("postponed", default=False)


@contextmanager
def postponing_bases() -> Iterator[None]:
    """Makes modules built in the block put off loading their frozen base, so that the text encoder can run first."""
    token = _postponed.set(True)
    try:
        yield
    finally:
        _postponed.reset(token)


def bases_are_postponed() -> bool:
    return _postponed.get()


def refuse_without_adapter(adapter: str, quantize: Quantization, swap_blocks: int) -> None:
    """Refuses quantisation and block swapping when there is no adapter, since they need a frozen base."""
    for key, value, off in (("quantize", quantize, "none"), ("swap_blocks", swap_blocks, 0)):
        if adapter == "none" and value != off:
            raise UserError(f"model.{key}={value} is for a frozen base. Add model.adapter=lora.")


@dataclass
class FrozenBase:
    """A frozen network that can quantise the linear layers of `blocks`, and keep `swap_blocks` of them on the CPU."""

    network: nn.Module
    blocks: Sequence[nn.Module]
    quantize: Quantization = "none"
    swap_blocks: int = 0
    lazy: LazyWeights | None = None  # if the network's weights are still to be read
    unquantized: Collection[nn.Module] = ()  # layers of the blocks that keep their weights as they are
    is_loaded: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.blocks = [block for block in self.blocks if _frozen_layers(block)]
        if self.swap_blocks > len(self.blocks):
            raise UserError(f"model.swap_blocks={self.swap_blocks} is more than the model's {len(self.blocks)} blocks.")

    def require_libraries(self) -> None:
        """Refuses a quantisation whose library is missing. Loading would find out only after the data is encoded."""
        if self.quantize != "none":
            require_extra("model.quantize", "quantize", "torchao")

    def load_unless_postponed(self) -> Self:
        if not bases_are_postponed():
            self.load()
        return self

    @property
    def is_packed(self) -> bool:
        return self.quantize != "none" or self.swap_blocks > 0

    @property
    def swapped(self) -> list[nn.Module]:
        """The blocks kept on the CPU. They are evenly spaced, so that those between give each copy time to arrive."""
        count = self.swap_blocks
        return [self.blocks[(place + 1) * len(self.blocks) // count - 1] for place in range(count)]

    @property
    def host_bytes(self) -> int:
        return sum(part.host_bytes for part in self.network.children() if isinstance(part, Swapper))

    @torch.inference_mode(False)
    @torch.no_grad()
    def load(self) -> None:
        """Reads, quantises and offloads the weights block by block, so RAM never holds much more than the result."""
        if self.is_loaded:
            return
        swapped, stored, places = self.swapped, [], []
        with progress_bar("Loading the base", len(self.blocks)) as bar:
            for block in self.blocks:
                if self.lazy:
                    self.lazy.fill(block.parameters(), copy=self.is_packed)
                layers = self._pack(block, block in swapped)
                start_magnitudes(block)
                if block in swapped:
                    stored.append(torch.cat([layer.packed for layer in layers]))
                    places.append(layers)
                    for layer in layers:
                        del layer.packed
                bar.update()
        if self.lazy:
            self.lazy.fill(copy=True)
            start_magnitudes(self.network)
        refuse_zero_rows(self.network)
        if stored:
            self.network.add_module("swapper", swapper := Swapper(stored))
            for index, layers in enumerate(places):
                ends = accumulate((layer.packing.size for layer in layers), initial=0)
                for layer, (start, stop) in zip(layers, pairwise(ends), strict=True):
                    layer.fetch = partial(swapper.fetch, index, start, stop)
        self.is_loaded, self.lazy = True, None

    def _pack(self, block: nn.Module, is_swapped: bool) -> list[PackedLinear]:
        packed = []
        for layer in _frozen_layers(block):
            kind = "none" if layer in self.unquantized else self.quantize
            if kind != "none" or is_swapped:
                packed.append(PackedLinear.convert(layer, kind))
        return packed

    def use_int8_products(self, used: bool) -> None:
        """Decides for a loaded int8 base what each layer would otherwise ask of its device."""
        for layer in self.network.modules():
            if isinstance(layer, PackedLinear):
                layer.int8_products = used

    def load_whole(self) -> None:
        """Loads the base neither quantised nor swapped, as merging an adapter needs it."""
        if self.is_loaded and self.is_packed:
            raise UserError('Merging needs the whole base. Load the model with quantize="none" and swap_blocks=0.')
        self.quantize, self.swap_blocks = "none", 0
        self.load()


def _frozen_layers(block: nn.Module) -> list[nn.Linear]:
    return [layer for layer in block.modules() if type(layer) is nn.Linear and not layer.weight.requires_grad]
