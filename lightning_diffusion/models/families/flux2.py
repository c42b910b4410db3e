"""FLUX.2 Klein."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_diffusion.models.families.flow_transformer import FlowTransformer, linear_shift, text_limit


class Flux2Klein(FlowTransformer):
    key = "flux2"
    transformer_class = "Flux2Transformer2DModel"
    published = "black-forest-labs/FLUX.2-klein-base-9B"

    def prompt_encoder(self, device: torch.device) -> Callable[[str], Tensor]:
        from diffusers import Flux2KleinPipeline
        from transformers import AutoTokenizer, Qwen3ForCausalLM

        tokenizer, network = (
            self._part(AutoTokenizer, "tokenizer", device),
            self._part(Qwen3ForCausalLM, "text_encoder", device),
        )
        pipeline, limit = Flux2KleinPipeline(None, None, network, tokenizer, None), text_limit(tokenizer)
        return lambda prompt: pipeline.encode_prompt(prompt, network.device, max_sequence_length=limit)[0][0]

    @staticmethod
    def text_width(config: Any) -> int:
        return config.joint_attention_dim

    @staticmethod
    def time_shift(tokens: int) -> float:
        return linear_shift(tokens, 1.15, 4096)
