"""Krea 2. We run its layers ourselves, which lets the conditions have a time of their own."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_diffusion.recipes.ultratex.attention import Attention, PrefixCache
from lightning_diffusion.recipes.ultratex.backbones.base import (
    Backbone,
    Conditions,
    Rotation,
    heads_of,
    images_after_text,
    rotated,
    text_limit,
)
from lightning_diffusion.recipes.ultratex.canvas import Tokens

_TARGETS = {
    **{f"attn.w{letter}": [f"attn.to_{letter}"] for letter in "qkv"},
    "attn.wo": ["attn.to_out.0"],
    "attn.gate": ["attn.to_gate"],
    **{f"mlp.{name}": [f"ff.{name}"] for name in ("gate", "up", "down")},
}


class Krea2(Backbone):
    transformer_class = "Krea2Transformer2DModel"
    published = "krea/Krea-2-Raw"
    lora_targets: ClassVar = {"transformer_blocks": ("blocks", _TARGETS)}

    def forward(self, target: Tokens, time: Tensor, given: Conditions, cache: PrefixCache | None = None) -> Tensor:
        network, start = self.transformer, len(given.text)
        end = start + len(target.cells)
        images, ids = images_after_text(target, given, frame_step=1)
        text = network.text_fusion(given.text.unflatten(1, (network.config.num_text_layers, -1))[None])
        x = torch.cat([network.txt_in(text), network.img_in(images)], 1)
        rotation = network.rotary_emb(functional.pad(ids, (0, 0, start, 0)))

        embedded = network.time_embed(torch.cat([time, torch.zeros_like(time)]), x.dtype)
        modulation, at_zero = network.time_mod_proj(functional.gelu(embedded, approximate="tanh")).chunk(2)
        if self.ref_timestep_zero:
            modulation = torch.cat([modulation.expand(-1, end, -1), at_zero.expand(-1, x.shape[1] - end, -1)], 1)
        for block in network.transformer_blocks:
            x = block(x, modulation, rotation, Attention(self.keep_ratio))
        return network.final_layer(x[:, start:end], embedded[:1])[0]

    def processor(self, block: nn.Module) -> Callable[..., Any]:
        return _attend

    @property
    def text_width(self) -> int:
        return self.transformer.config.num_text_layers * self.transformer.config.text_hidden_dim

    @staticmethod
    def mu(grid: int) -> float:
        return 1.15

    @staticmethod
    def text_encoder(load: Callable[..., Any]) -> Callable[[str], Tensor]:
        from diffusers import Krea2Pipeline
        from transformers import AutoTokenizer, Qwen3VLModel

        tokenizer, network = load(AutoTokenizer, "tokenizer"), load(Qwen3VLModel, "text_encoder")
        pipeline = Krea2Pipeline(None, None, network, tokenizer, None)

        def encode(prompt: str) -> Tensor:
            layers, real = pipeline.encode_prompt(prompt, network.device, max_sequence_length=text_limit(tokenizer))
            return layers[real].flatten(1)

        return encode


def _attend(attn: Any, x: Tensor, attention: Attention, rotation: Rotation) -> Tensor:
    query = rotated(heads_of(attn.to_q(x), attn.norm_q, attn.head_dim), rotation)
    key = rotated(heads_of(attn.to_k(x), attn.norm_k, attn.head_dim), rotation)
    shared = (key, heads_of(attn.to_v(x), None, attn.head_dim))
    key, value = (part.repeat_interleave(attn.num_heads // attn.num_kv_heads, 2) for part in shared)
    return attn.to_out[0](attention(query, key, value) * attn.to_gate(x).sigmoid())
