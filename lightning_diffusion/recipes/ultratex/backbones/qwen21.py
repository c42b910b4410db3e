"""The Qwen-Image 2.1 backbone. We run its layers ourselves, as diffusers derives positions from whole grids."""

import math
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_diffusion.models.families.qwen_image import QwenImage21
from lightning_diffusion.recipes.ultratex.attention import AttentionPattern, PrefixCache
from lightning_diffusion.recipes.ultratex.backbones.base import Backbone, Conditions, grid_ids, places_of
from lightning_diffusion.recipes.ultratex.backbones.block import PiecewiseBlock, Places, by_token, heads_of, turned
from lightning_diffusion.recipes.ultratex.canvas import Tokens

_TARGETS = {
    **{name: [name] for name in ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "img_mlp.out")},
    "img_mlp.gate_up": ["img_mlp.gate_layer", "img_mlp.proj"],
}


class Qwen21Block(PiecewiseBlock):
    """A Qwen-Image 2.1 block, modulated by a scale and a gate for attention and again for the feed-forward layer."""

    img_norm1: Any
    img_norm2: Any
    attn: Any
    img_mlp: Any

    def before(self, x: Tensor, modulation: Tensor, places: Places, is_text: bool) -> tuple[Tensor, ...]:
        attn, width = self.attn, self.attn.inner_dim // self.attn.heads
        x = self.img_norm1(x) * by_token(1 + modulation.chunk(4, 1)[0], places)
        query, key = turned(attn.to_q(x), attn.norm_q, width, places), turned(attn.to_k(x), attn.norm_k, width, places)
        return query, key, heads_of(attn.to_v(x), width)

    def after(self, x: Tensor, modulation: Tensor, places: Places, is_text: bool, *attended: Tensor) -> Tensor:
        _, first_gate, scale, second_gate = modulation.chunk(4, 1)
        x = x + by_token(first_gate.tanh(), places) * self.attn.to_out[0](attended[0])
        return x + by_token(second_gate.tanh(), places) * self.img_mlp(self.img_norm2(x) * by_token(1 + scale, places))


class Qwen21Backbone(Backbone):
    family = QwenImage21
    background = "white"
    attentions = ("block_causal", "full")
    lora_targets: ClassVar = {"transformer_blocks": ("transformer_blocks", _TARGETS)}
    block_classes: ClassVar = {"transformer_blocks": Qwen21Block}

    def forward(self, target: Tokens, time: Tensor, given: Conditions, cache: PrefixCache | None = None) -> Tensor:
        network, count = self.transformer, len(target.cells)
        ids = position_ids(target, given)
        if cache and cache.layers:
            x, ids = network.img_in(target.values[None]), ids[-count:]
        else:
            images = torch.cat([given.normals.values, given.reference.values, target.values])
            x = torch.cat([network.txt_in(given.text[None]), network.img_in(images[None])], 1)
        lengths = (len(given.text), len(given.normals.cells), len(given.reference.cells))
        prefix = tuple(accumulate(lengths)) if self.attention == "block_causal" else ()

        # The second row, for timestep 0, modulates everything but the target.
        embedded = network.time_text_embed(torch.cat([time, torch.zeros_like(time)]), x)
        modulation = network.modulation(embedded)
        places = places_of(*self._rotation(ids), range(len(ids) - count, len(ids)))
        if cache and not cache.layers:
            cache.on_host = len(ids) > self.long_tokens
        for layer, block in enumerate(network.transformer_blocks):
            x = self.through(block, x, modulation, places, AttentionPattern(self.keep_ratio, prefix, cache, layer))
        return network.proj_out(network.norm_out(x[:, -count:], embedded[:1]))[0]

    def _rotation(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        from diffusers.models.embeddings import get_1d_rotary_pos_embed

        rope = self.transformer.pos_embed
        axes = [
            get_1d_rotary_pos_embed(width, ids[:, axis], rope.theta, use_real=True)
            for axis, width in enumerate(rope.axes_dim)
        ]
        return torch.cat([cos for cos, _ in axes], 1), torch.cat([sin for _, sin in axes], 1)


def position_ids(target: Tokens, given: Conditions) -> Tensor:
    """Returns the position ids of the text, normals, reference and target. Images are centred on row and column 0."""
    g, length = given.grid, len(given.text)
    ids = [torch.arange(length, device=target.cells.device).float()[:, None].expand(-1, 3)]
    for image, rows, columns, frame in (
        (given.normals, 2 * g, 3 * g, length),
        (given.reference, g, g, length + 3 * g),
        (target, 2 * g, 3 * g, length + 4 * g),
    ):
        placed = grid_ids(image.cells, columns, frame)
        placed[:, 1] -= rows / 2
        placed[:, 2] -= math.ceil(columns / 2) - (columns % 2 - g % 2) / 2
        ids.append(placed)
    return torch.cat(ids)
