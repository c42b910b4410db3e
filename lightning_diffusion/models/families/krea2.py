"""Krea 2."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_diffusion.models.families.flow_transformer import (
    FlowTransformer,
    as_grid,
    as_sequence,
    linear_shift,
    rows_and_columns,
    text_limit,
)
from lightning_diffusion.runtime.ragged import LENGTHS, TEXT, padded

TURBO_SHIFT = 1.15


class Krea2(FlowTransformer):
    key, title = "krea2", "Krea 2"
    transformer_class, pipeline_class = "Krea2Transformer2DModel", "Krea2Pipeline"
    text_encoder_class = "Qwen3VLModel"
    published = "krea/Krea-2-Raw"
    file_marks = ("txtfusion.", "text_fusion.")

    other_blocks = ("text_fusion.layerwise_blocks", "text_fusion.refiner_blocks")
    native_names: ClassVar = {
        **{"blocks": ["transformer_blocks"], "txtfusion": ["text_fusion"], "mlp": ["ff"]},
        **{f"attn.w{letter}": [f"attn.to_{letter}"] for letter in "qkv"},
        **{"attn.wo": ["attn.to_out.0"], "attn.gate": ["attn.to_gate"]},
        **{"first": ["img_in"], "last": ["final_layer"], "tproj.1": ["time_mod_proj"]},
        **{"tmlp.0": ["time_embed.linear_1"], "tmlp.2": ["time_embed.linear_2"]},
        **{"txtmlp.1": ["txt_in.linear_1"], "txtmlp.3": ["txt_in.linear_2"]},
        **{"txtmlp.0.scale": ["txt_in.norm.weight"], "last.norm.scale": ["last.norm.weight"]},
        **{"last.modulation.lin": ["last.scale_shift_table"], "mod.lin": ["scale_shift_table"]},
        **{f"attn.qknorm.{letter}norm.scale": [f"attn.norm_{letter}.weight"] for letter in "qk"},
        **{"prenorm.scale": ["norm1.weight"], "postnorm.scale": ["norm2.weight"]},
    }
    unquantized = ("text_fusion.",)
    samples_posterior, noise_fold = True, 2
    usual_sampling = (28, 5.5)
    distilled_names = ("krea-2-turbo", "turbo", "krea2_turbo")
    published_training_adapter = "ostris/krea2_turbo_training_adapter/krea2_turbo_training_adapter_v1.safetensors"

    def native_state(self, network: nn.Module) -> dict[str, Tensor]:
        state = super().native_state(network)
        return {name: tensor.flatten() if name.endswith(".mod.lin") else tensor for name, tensor in state.items()}

    @staticmethod
    def velocity(network: Any, x: Tensor, time: Tensor, texts: Sequence[Tensor]) -> Tensor:
        batch, mask = padded(texts), None
        text = batch[TEXT].unflatten(2, (network.config.num_text_layers, -1))
        if len(set(map(len, texts))) > 1:  # Attention is faster without a mask.
            mask = (torch.arange(text.shape[1]) < batch[LENGTHS][:, None]).to(x.device, non_blocking=x.is_cuda)
        ids = functional.pad(rows_and_columns(x), (1, 0, text.shape[1], 0))
        return as_grid(network(as_sequence(x), text, time, ids, mask, return_dict=False)[0], x)

    def encode_prompt(self, pipeline: Any, prompt: str, device: torch.device) -> Tensor:
        layers, real = pipeline.encode_prompt(prompt, device, max_sequence_length=text_limit(pipeline.tokenizer))
        return layers[real].flatten(1)

    @staticmethod
    def text_width(config: Any) -> int:
        return config.num_text_layers * config.text_hidden_dim

    @staticmethod
    def training_shift(tokens: int) -> float:
        return linear_shift(tokens, 1.15, 6400)

    def sampling_shift(self, tokens: int, steps: int) -> float:
        return TURBO_SHIFT if self.is_distilled else super().sampling_shift(tokens, steps)
