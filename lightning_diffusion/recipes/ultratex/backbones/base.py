"""The interface that UltraTex needs from a pretrained transformer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lightning_diffusion.models.families.flow_transformer import FlowTransformer
from lightning_diffusion.recipes.ultratex.attention import AttentionPattern, PrefixCache
from lightning_diffusion.recipes.ultratex.backbones.block import PiecewiseBlock, Places
from lightning_diffusion.recipes.ultratex.canvas import Tokens
from lightning_diffusion.runtime.offloading import parking

# Maps upstream's name for each adapted module of a block to the diffusers modules that it is fused from.
Targets = Mapping[str, Sequence[str]]


class Conditions(NamedTuple):
    text: Tensor  # (tokens, width)
    normals: Tokens
    reference: Tokens
    grid: int  # tokens along a view's side


class Backbone(nn.Module, ABC):
    """A diffusers transformer that takes any subset of an example's tokens, one example at a time.

    An example of more than `long_tokens` tokens runs in chunks, and its blocks' inputs are offloaded to host memory
    until the backward pass.
    """

    family: ClassVar[type[FlowTransformer]]
    background: ClassVar[str] = "black"
    # The first is the default.
    attentions: ClassVar[tuple[str, ...]] = ("full",)
    # Maps diffusers' name for a list of blocks to upstream's name for it, and its LoRA targets.
    lora_targets: ClassVar[Mapping[str, tuple[str, Targets]]]
    # Maps the same names to the class that replaces diffusers' blocks.
    block_classes: ClassVar[Mapping[str, type[PiecewiseBlock]]]

    def __init__(
        self, transformer: Any, attention: str, keep_ratio: float, ref_timestep_zero: bool, long_tokens: int
    ) -> None:
        super().__init__()
        self.transformer: Any = transformer
        self.attention, self.keep_ratio, self.ref_timestep_zero = attention, keep_ratio, ref_timestep_zero
        self.long_tokens = long_tokens
        for name, kind in self.block_classes.items():
            setattr(transformer, name, nn.ModuleList(map(kind, getattr(transformer, name))))

    @abstractmethod
    def forward(self, target: Tokens, time: Tensor, given: Conditions, cache: PrefixCache | None = None) -> Tensor:
        """Predicts the velocity of each target token. `time` has shape (1,)."""

    def through(
        self,
        block: PiecewiseBlock,
        x: Tensor,
        modulation: Tensor,
        places: Places,
        attention: AttentionPattern,
        text: int = 0,
    ) -> Tensor:
        long = x.shape[1] > self.long_tokens
        with parking(x.shape) if long else nullcontext():
            return block(x, modulation, places, attention, long, text)

    @classmethod
    def time_shift(cls, tokens: int) -> float:
        """Returns the timestep shift μ for a view of this many tokens."""
        return cls.family.training_shift(tokens)

    @classmethod
    def published_sampling_mu(cls, grid: int) -> float:
        return cls.time_shift(grid**2)

    def blocks(self) -> dict[str, Any]:
        """Returns the transformer blocks by name, in the order that they run."""
        lists = ((name, getattr(self.transformer, name)) for name in self.lora_targets)
        return {f"{name}.{index}": block for name, blocks in lists for index, block in enumerate(blocks)}

    def adapted_modules(self, block_indices: Sequence[int] | None = None) -> dict[str, list[str]]:
        """Maps upstream's full name of each LoRA target to the diffusers modules that it is fused from."""
        names, modules = list(self.blocks()), {}
        for block in names if block_indices is None else [names[index] for index in block_indices]:
            kind, _, index = block.rpartition(".")
            original, targets = self.lora_targets[kind]
            for fused, parts in targets.items():
                modules[f"{original}.{index}.{fused}"] = [f"{block}.{part}" for part in parts]
        return modules


def grid_ids(cells: Tensor, columns: int, frame: float) -> Tensor:
    """Returns each cell's position id (frame, row, column), in float32 since bf16 cannot count past 256."""
    return torch.stack([torch.full_like(cells, frame), cells // columns, cells % columns], 1).float()


def images_after_text(target: Tokens, given: Conditions, frame_step: int) -> tuple[Tensor, Tensor]:
    """Returns the concatenated tokens, and position ids, of the target, the normals and the reference image."""
    images = ((target, 3 * given.grid), (given.normals, 3 * given.grid), (given.reference, given.grid))
    ids = [grid_ids(image.cells, columns, place * frame_step) for place, (image, columns) in enumerate(images)]
    return torch.cat([image.values for image, _ in images])[None], torch.cat(ids)


def places_of(cos: Tensor, sin: Tensor, timed: range) -> Places:
    index = torch.arange(len(cos), device=cos.device)
    return Places(cos, sin, (index >= timed.start) & (index < timed.stop))
