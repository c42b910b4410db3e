"""Qwen-Image 2.1."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_diffusion.models.families.flow_transformer import (
    FlowTransformer,
    as_grid,
    as_sequence,
    linear_shift,
    rows_and_columns,
)


class QwenImage21(FlowTransformer):
    key = "qwen21"
    transformer_class, pipeline_class = "QwenImage21Transformer2DModel", "QwenImage21Pipeline"
    text_encoder_class = "Qwen3VLForConditionalGeneration"
    tokenizer_part = ("processor", "Qwen3VLProcessor")
    published = "Qwen/Qwen-Image-2.1"
    file_marks = ("txt_in.text_norm.",)

    native_names: ClassVar = {"img_mlp.gate_up": ["img_mlp.gate_layer", "img_mlp.proj"]}
    side_multiple, samples_posterior, takes_batches = 32, True, False
    usual_sampling = (40, 1.0)

    @staticmethod
    def velocity(network: Any, x: Tensor, time: Tensor, texts: Sequence[Tensor]) -> Tensor:
        """Predicts the velocity one example at a time, since an image's positions depend on the length of its text."""
        examples = zip(x.split(1), time.split(1), texts, strict=True)
        return torch.cat([network(*example) for example in examples])

    def lazy_network(self, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
        network, lazy = super().lazy_network(dtype)
        network.forward = _forward.__get__(network)
        return network, lazy

    def caption_limit(self) -> tuple[Any, int | None]:
        return self.tokenizer.tokenizer, None

    def encode_prompt(self, pipeline: Any, prompt: str, device: torch.device) -> Tensor:
        return pipeline.encode_prompt(prompt, device=device)[0][0]

    @staticmethod
    def text_width(config: Any) -> int:
        return config.context_in_dim

    @staticmethod
    def training_shift(tokens: int) -> float:
        return linear_shift(tokens, 0.9, 8192)


def _forward(network: Any, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
    """Runs the transformer on one text and image. diffusers' own locates the image by a mask, forcing a GPU sync."""
    length, (rows, columns) = len(text), x.shape[2:]
    hidden = torch.cat([network.txt_in(text[None]), network.img_in(as_sequence(x))], 1)
    # The image is one frame after the text, and is centred on row and column 0.
    row, column = rows_and_columns(x).unbind(1)
    words = torch.arange(length, device=x.device).float()
    axes = (torch.full_like(row, length), row - (rows + 1) // 2, column - (columns + 1) // 2)
    rope = network.pos_embed
    angles = [
        torch.cat([words, axis])[:, None] * rope.theta ** -(torch.arange(0, width, 2, device=x.device) / width)
        for axis, width in zip(axes, rope.axes_dim, strict=True)
    ]
    rotation = torch.polar(torch.ones_like(joined := torch.cat(angles, 1)), joined)

    timed = None
    if network.config.causal_condition:  # The text is then modulated by time 0.
        time, timed = torch.cat([time, torch.zeros_like(time)]), torch.arange(len(rotation), device=x.device) >= length
    embedded = network.time_text_embed(time, hidden)
    modulation = network.modulation(embedded)
    for block in network.transformer_blocks:
        hidden = block(hidden, modulation, rotation, target_token_mask=timed, segments=[(0, length, True)])
    return as_grid(network.proj_out(network.norm_out(hidden[:, length:], embedded[:1])), x)
