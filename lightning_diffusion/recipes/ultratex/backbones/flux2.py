"""The FLUX.2 Klein backbone, which keeps the text and the images in one sequence throughout."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.models.families.flux2 import Flux2Klein
from lightning_diffusion.recipes.ultratex.attention import AttentionPattern, PrefixCache
from lightning_diffusion.recipes.ultratex.backbones.base import (
    Backbone,
    Conditions,
    images_after_text,
    places_of,
)
from lightning_diffusion.recipes.ultratex.backbones.block import PiecewiseBlock, Places, heads_of, turned
from lightning_diffusion.recipes.ultratex.canvas import Tokens

_DOUBLE = {
    "img_attn.qkv": [f"attn.to_{letter}" for letter in "qkv"],
    "txt_attn.qkv": [f"attn.add_{letter}_proj" for letter in "qkv"],
    "img_attn.proj": ["attn.to_out.0"],
    "txt_attn.proj": ["attn.to_add_out"],
}
_SINGLE = {"linear1": ["attn.to_qkv_mlp_proj"], "linear2": ["attn.to_out"]}


class DoubleBlock(PiecewiseBlock):
    """A double-stream block, in which the text has layers of its own and takes the modulation's second row."""

    norm1: Any
    norm2: Any
    attn: Any
    ff: Any
    ff_context: Any

    def before(self, x: Tensor, modulation: Tensor, places: Places, is_text: bool) -> tuple[Tensor, ...]:
        attn, (shift, scale, *_) = self.attn, modulation[int(is_text)].chunk(6)
        x = (1 + scale) * self.norm1(x) + shift  # These normalisations have no weights, so the streams can share them.
        if is_text:
            return _heads(attn.add_q_proj(x), attn.add_k_proj(x), attn.add_v_proj(x), attn, "norm_added_", places)
        return _heads(attn.to_q(x), attn.to_k(x), attn.to_v(x), attn, "norm_", places)

    def after(self, x: Tensor, modulation: Tensor, places: Places, is_text: bool, *attended: Tensor) -> Tensor:
        _, _, first_gate, shift, scale, second_gate = modulation[int(is_text)].chunk(6)
        project, feed_forward = (self.attn.to_add_out, self.ff_context) if is_text else (self.attn.to_out[0], self.ff)
        x = x + first_gate * project(attended[0])
        return x + second_gate * feed_forward(self.norm2(x) * (1 + scale) + shift)


class SingleBlock(PiecewiseBlock):
    norm: Any
    attn: Any

    def before(self, x: Tensor, modulation: Tensor, places: Places, is_text: bool) -> tuple[Tensor, ...]:
        attn, (shift, scale, _) = self.attn, modulation.chunk(3, 1)
        fused = attn.to_qkv_mlp_proj((1 + scale) * self.norm(x) + shift)
        query, key, value, hidden = fused.split([*[attn.inner_dim] * 3, fused.shape[2] - 3 * attn.inner_dim], 2)
        # The values are copied, since a view would keep all of `fused` in memory.
        return *_heads(query, key, value.contiguous(), attn, "norm_", places), attn.mlp_act_fn(hidden)

    def after(self, x: Tensor, modulation: Tensor, places: Places, is_text: bool, *attended: Tensor) -> Tensor:
        return x + modulation.chunk(3, 1)[2] * self.attn.to_out(torch.cat(attended, 2))


def _heads(query: Tensor, key: Tensor, value: Tensor, attn: Any, norms: str, places: Places) -> tuple[Tensor, ...]:
    width = attn.head_dim
    query = turned(query, getattr(attn, f"{norms}q"), width, places)
    return query, turned(key, getattr(attn, f"{norms}k"), width, places), heads_of(value, width)


class Flux2Backbone(Backbone):
    family = Flux2Klein
    lora_targets: ClassVar = {
        "transformer_blocks": ("double_blocks", _DOUBLE),
        "single_transformer_blocks": ("single_blocks", _SINGLE),
    }
    block_classes: ClassVar = {"transformer_blocks": DoubleBlock, "single_transformer_blocks": SingleBlock}

    def forward(self, target: Tokens, time: Tensor, given: Conditions, cache: PrefixCache | None = None) -> Tensor:
        network, start, attention = self.transformer, len(given.text), AttentionPattern(self.keep_ratio)
        images, ids = images_after_text(target, given, frame_step=10)
        x = torch.cat([network.context_embedder(given.text[None]), network.x_embedder(images.float())], 1)
        text_ids = functional.pad(torch.arange(start, device=ids.device).float()[:, None], (3, 0))
        cos, sin = network.pos_embed(torch.cat([text_ids, functional.pad(ids, (0, 1))]))
        places, embedded = places_of(cos, sin, range(len(cos))), network.time_guidance_embed(1000 * time.float(), None)
        double = [network.double_stream_modulation_img(embedded), network.double_stream_modulation_txt(embedded)]
        modulation = torch.cat(double)
        for block in network.transformer_blocks:
            x = self.through(block, x, modulation, places, attention, start)
        modulation = network.single_stream_modulation(embedded)
        for block in network.single_transformer_blocks:
            x = self.through(block, x, modulation, places, attention)
        return network.proj_out(network.norm_out(x[:, start : start + len(target.cells)], embedded))[0]

    @classmethod
    def published_sampling_mu(cls, grid: int) -> float:
        return cls.time_shift(6 * (2 * grid) ** 2 // 256)
