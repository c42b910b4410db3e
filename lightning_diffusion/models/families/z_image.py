"""Z-Image."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.models.families.flow_transformer import FlowTransformer, text_limit


class ZImage(FlowTransformer):
    key = "zimage"
    transformer_class, pipeline_class = "ZImageTransformer2DModel", "ZImagePipeline"
    text_encoder_class = "Qwen3Model"
    published = "Tongyi-MAI/Z-Image"
    file_marks = ("cap_pad_token",)

    main_blocks, other_blocks = ("layers",), ("noise_refiner", "context_refiner")
    native_names: ClassVar = {
        "attention.qkv": [f"attention.to_{letter}" for letter in "qkv"],
        "attention.out": ["attention.to_out.0"],
    }
    noise_fold, usual_sampling = 2, (50, 6.0)
    distilled_names = ("z-image-turbo", "z_image_turbo_bf16")

    @staticmethod
    def token_width(config: Any) -> int:
        return 4 * config.in_channels

    @staticmethod
    def velocity(network: Any, x: Tensor, time: Tensor, texts: Sequence[Tensor]) -> Tensor:
        """Predicts the velocity. Z-Image patchifies latents itself, and its time runs from noise at 0 to data at 1."""
        latents = list(functional.pixel_shuffle(x, 2)[:, :, None])
        output = network(latents, 1 - time, list(texts), return_dict=False)[0]
        return -functional.pixel_unshuffle(torch.stack(output)[:, :, 0], 2)

    def encode_prompt(self, pipeline: Any, prompt: str, device: torch.device) -> Tensor:
        limit = text_limit(pipeline.tokenizer)
        return pipeline.encode_prompt(prompt, device, False, max_sequence_length=limit)[0][0]

    @staticmethod
    def text_width(config: Any) -> int:
        return config.cap_feat_dim

    @staticmethod
    def training_shift(tokens: int) -> float:
        return math.log(2)
