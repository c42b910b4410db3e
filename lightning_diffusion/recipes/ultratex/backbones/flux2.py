"""FLUX.2 Klein, through its stock forward."""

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
    linear_mu,
    rotated,
    text_limit,
)
from lightning_diffusion.recipes.ultratex.canvas import Tokens

_DOUBLE = {
    "img_attn.qkv": [f"attn.to_{letter}" for letter in "qkv"],
    "txt_attn.qkv": [f"attn.add_{letter}_proj" for letter in "qkv"],
    "img_attn.proj": ["attn.to_out.0"],
    "txt_attn.proj": ["attn.to_add_out"],
}
_SINGLE = {"linear1": ["attn.to_qkv_mlp_proj"], "linear2": ["attn.to_out"]}


class Flux2(Backbone):
    transformer_class = "Flux2Transformer2DModel"
    published = "black-forest-labs/FLUX.2-klein-base-9B"
    lora_targets: ClassVar = {
        "transformer_blocks": ("double_blocks", _DOUBLE),
        "single_transformer_blocks": ("single_blocks", _SINGLE),
    }

    def forward(self, target: Tokens, time: Tensor, given: Conditions, cache: PrefixCache | None = None) -> Tensor:
        images, ids = images_after_text(target, given, frame_step=10)
        places = torch.arange(len(given.text), device=ids.device).float()
        return self.transformer(
            images.float(),  # The stock forward rounds the time to this tensor's type.
            given.text[None],
            time,
            img_ids=functional.pad(ids, (0, 1)),
            txt_ids=functional.pad(places[:, None], (3, 0)),
            joint_attention_kwargs={"attention_mask": Attention(self.keep_ratio)},
        ).sample[0, : len(target.cells)]

    def processor(self, block: nn.Module) -> Callable[..., Any]:
        return _attend_double if block in self.transformer.transformer_blocks else _attend_single

    @property
    def text_width(self) -> int:
        return self.transformer.config.joint_attention_dim

    @staticmethod
    def mu(grid: int) -> float:
        return linear_mu(grid**2, 1.15, 4096)

    @classmethod
    def published_sampling_mu(cls, grid: int) -> float:
        return linear_mu(6 * (2 * grid) ** 2 // 256, 1.15, 4096)

    @staticmethod
    def text_encoder(load: Callable[..., Any]) -> Callable[[str], Tensor]:
        from diffusers import Flux2KleinPipeline
        from transformers import AutoTokenizer, Qwen3ForCausalLM

        tokenizer, network = load(AutoTokenizer, "tokenizer"), load(Qwen3ForCausalLM, "text_encoder")
        pipeline, limit = Flux2KleinPipeline(None, None, network, tokenizer, None), text_limit(tokenizer)
        return lambda prompt: pipeline.encode_prompt(prompt, network.device, max_sequence_length=limit)[0][0]


def _attend_double(attn: Any, image: Tensor, text: Tensor, attention: Attention, rotation: Rotation) -> Any:
    def joined(of_text: Any, of_image: Any, text_norm: Any = None, image_norm: Any = None) -> Tensor:
        width = attn.head_dim
        return torch.cat([heads_of(of_text(text), text_norm, width), heads_of(of_image(image), image_norm, width)], 1)

    query = rotated(joined(attn.add_q_proj, attn.to_q, attn.norm_added_q, attn.norm_q), rotation)
    key = rotated(joined(attn.add_k_proj, attn.to_k, attn.norm_added_k, attn.norm_k), rotation)
    output, length = attention(query, key, joined(attn.add_v_proj, attn.to_v)), text.shape[1]
    return attn.to_out[0](output[:, length:]), attn.to_add_out(output[:, :length])


def _attend_single(attn: Any, x: Tensor, attention: Attention, rotation: Rotation) -> Tensor:
    query, key, value, hidden = attn.to_qkv_mlp_proj(x).tensor_split([attn.inner_dim * n for n in (1, 2, 3)], -1)
    query = rotated(heads_of(query, attn.norm_q, attn.head_dim), rotation)
    key = rotated(heads_of(key, attn.norm_k, attn.head_dim), rotation)
    output = attention(query, key, heads_of(value, None, attn.head_dim))
    return attn.to_out(torch.cat([output, attn.mlp_act_fn(hidden)], -1))
