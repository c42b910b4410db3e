"""Qwen-Image 2.1."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_diffusion.models.families.flow_transformer import FlowTransformer, linear_shift


class QwenImage21(FlowTransformer):
    key = "qwen21"
    transformer_class = "QwenImage21Transformer2DModel"
    published = "Qwen/Qwen-Image-2.1"

    def prompt_encoder(self, device: torch.device) -> Callable[[str], Tensor]:
        from diffusers import QwenImage21Pipeline
        from transformers import Qwen3VLForConditionalGeneration, Qwen3VLProcessor

        processor, network = (
            self._part(Qwen3VLProcessor, "processor", device),
            self._part(Qwen3VLForConditionalGeneration, "text_encoder", device),
        )
        pipeline = QwenImage21Pipeline(None, None, network, processor, None)
        return lambda prompt: pipeline.encode_prompt(prompt, device=network.device)[0][0]

    @staticmethod
    def text_width(config: Any) -> int:
        return config.context_in_dim

    @staticmethod
    def time_shift(tokens: int) -> float:
        return linear_shift(tokens, 0.9, 8192)
