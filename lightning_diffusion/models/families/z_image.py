"""Z-Image."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.models.families.flow_transformer import FlowTransformer, runs_in_fp16, text_limit

# The outputs of its attention and feed-forward layers pass fp16's largest value. They are computed smaller by these
# factors, which musubi-tuner and ComfyUI use too, and are scaled back in fp32.
_ATTENTION_FACTOR, _FEED_FORWARD_FACTOR = 4, 32


class ZImage(FlowTransformer):
    key, title = "zimage", "Z-Image"
    transformer_class, pipeline_class = "ZImageTransformer2DModel", "ZImagePipeline"
    text_encoder_class = "Qwen3Model"
    published = "Tongyi-MAI/Z-Image"
    file_marks = ("cap_pad_token",)

    main_blocks, other_blocks = ("layers",), ("noise_refiner", "context_refiner")
    native_names: ClassVar = {
        "attention.qkv": [f"attention.to_{letter}" for letter in "qkv"],
        "attention.out": ["attention.to_out.0"],
        **{f"attention.{letter}_norm": [f"attention.norm_{letter}"] for letter in "qk"},
        **{name: [f"all_{name}.2-1"] for name in ("x_embedder", "final_layer")},
    }
    unquantized = ("adaLN_modulation",)
    noise_fold, usual_sampling = 2, (50, 6.0)
    distilled_names = ("z-image-turbo", "z_image_turbo")
    published_training_adapter = "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors"

    def lazy_network(self, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
        network, lazy = super().lazy_network(dtype)
        blocks: list[Any] = self.blocks(network)
        for block in blocks:
            for layer, forward in ((block.feed_forward, _feed_forward), (block.attention, _attention)):
                if forward is _feed_forward or network.config.qk_norm:
                    layer.stock_forward, layer.forward = layer.forward, forward.__get__(layer)
        return network, lazy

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


def _clamped(x: Tensor) -> Tensor:
    return x.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)


def _feed_forward(layer: Any, x: Tensor) -> Tensor:
    if not runs_in_fp16(x):
        return layer.stock_forward(x)
    hidden = _clamped(functional.silu(layer.w1(x)) * (layer.w3(x) / _FEED_FORWARD_FACTOR))
    return _clamped(layer.w2(hidden)).float() * _FEED_FORWARD_FACTOR


def _attention(layer: Any, x: Tensor, **options: Any) -> Tensor:
    """Runs an attention layer. Its queries and keys are normalised, so a smaller input only scales its output."""
    if not runs_in_fp16(x):
        return layer.stock_forward(x, **options)
    return _clamped(layer.stock_forward(x / _ATTENTION_FACTOR, **options)).float() * _ATTENTION_FACTOR
