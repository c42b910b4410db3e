"""The Krea 2 backbone. We run its layers ourselves, so that the conditions can have a timestep of their own."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.models.families.krea2 import TURBO_SHIFT, Krea2
from lightning_diffusion.recipes.ultratex.attention import AttentionPattern, PrefixCache
from lightning_diffusion.recipes.ultratex.backbones.base import (
    Backbone,
    Conditions,
    images_after_text,
    places_of,
)
from lightning_diffusion.recipes.ultratex.backbones.block import PiecewiseBlock, Places, by_token, heads_of, turned
from lightning_diffusion.recipes.ultratex.canvas import Tokens

_TARGETS = {
    **{f"attn.w{letter}": [f"attn.to_{letter}"] for letter in "qkv"},
    "attn.wo": ["attn.to_out.0"],
    "attn.gate": ["attn.to_gate"],
    **{f"mlp.{name}": [f"ff.{name}"] for name in ("gate", "up", "down")},
}


class Krea2Block(PiecewiseBlock):
    scale_shift_table: Tensor
    norm1: Any
    norm2: Any
    attn: Any
    ff: Any

    def _modulation(self, modulation: Tensor, places: Places, half: int) -> list[Tensor]:
        """Returns the scale, shift and gate of attention (`half` 0) or of the feed-forward layer (`half` 1)."""
        rows = (modulation.unflatten(1, (6, -1)) + self.scale_shift_table).unbind(1)
        return [by_token(row, places) for row in rows[3 * half : 3 * half + 3]]

    def before(self, x: Tensor, modulation: Tensor, places: Places, is_text: bool) -> tuple[Tensor, ...]:
        attn, (scale, shift, _) = self.attn, self._modulation(modulation, places, 0)
        x, width = (1 + scale) * self.norm1(x) + shift, attn.head_dim
        query = turned(attn.to_q(x), attn.norm_q, width, places)
        shared = turned(attn.to_k(x), attn.norm_k, width, places), heads_of(attn.to_v(x), width)
        key, value = (part.repeat_interleave(attn.num_heads // attn.num_kv_heads, 2) for part in shared)
        return query, key, value, attn.to_gate(x).sigmoid()

    def after(self, x: Tensor, modulation: Tensor, places: Places, is_text: bool, *attended: Tensor) -> Tensor:
        x = x + self._modulation(modulation, places, 0)[2] * self.attn.to_out[0](attended[0] * attended[1])
        scale, shift, gate = self._modulation(modulation, places, 1)
        return x + gate * self.ff((1 + scale) * self.norm2(x) + shift)


class Krea2Backbone(Backbone):
    family = Krea2
    lora_targets: ClassVar = {"transformer_blocks": ("blocks", _TARGETS)}
    block_classes: ClassVar = {"transformer_blocks": Krea2Block}

    @classmethod
    def time_shift(cls, tokens: int) -> float:
        return TURBO_SHIFT

    def forward(self, target: Tokens, time: Tensor, given: Conditions, cache: PrefixCache | None = None) -> Tensor:
        network, start = self.transformer, len(given.text)
        end = start + len(target.cells)
        images, ids = images_after_text(target, given, frame_step=1)
        text = network.text_fusion(given.text.unflatten(1, (network.config.num_text_layers, -1))[None])
        x = torch.cat([network.txt_in(text), network.img_in(images)], 1)
        cos, sin = network.rotary_emb(functional.pad(ids, (0, 0, start, 0)))
        places = places_of(cos, sin, range(end))

        embedded = network.time_embed(torch.cat([time, torch.zeros_like(time)]), x.dtype)
        modulation = network.time_mod_proj(functional.gelu(embedded, approximate="tanh"))[
            : 1 + self.ref_timestep_zero, 0
        ]
        for block in network.transformer_blocks:
            x = self.through(block, x, modulation, places, AttentionPattern(self.keep_ratio))
        return network.final_layer(x[:, start:end], embedded[:1])[0]
