"""Krea 2."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_diffusion.models.families.flow_transformer import FlowTransformer, text_limit


class Krea2(FlowTransformer):
    key = "krea2"
    transformer_class = "Krea2Transformer2DModel"
    published = "krea/Krea-2-Raw"

    def prompt_encoder(self, device: torch.device) -> Callable[[str], Tensor]:
        from diffusers import Krea2Pipeline
        from transformers import AutoTokenizer, Qwen3VLModel

        tokenizer, network = (
            self._part(AutoTokenizer, "tokenizer", device),
            self._part(Qwen3VLModel, "text_encoder", device),
        )
        pipeline = Krea2Pipeline(None, None, network, tokenizer, None)

        def encode(prompt: str) -> Tensor:
            layers, real = pipeline.encode_prompt(prompt, network.device, max_sequence_length=text_limit(tokenizer))
            return layers[real].flatten(1)

        return encode

    @staticmethod
    def text_width(config: Any) -> int:
        return config.num_text_layers * config.text_hidden_dim

    @staticmethod
    def time_shift(tokens: int) -> float:
        return 1.15
