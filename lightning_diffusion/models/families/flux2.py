"""FLUX.2 Klein."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.models.encoders.text import Condition
from lightning_diffusion.models.families.flow_transformer import (
    FlowTransformer,
    as_grid,
    as_sequence,
    linear_shift,
    references_of,
    rows_and_columns,
    text_limit,
)
from lightning_diffusion.runtime.ragged import unpadded

_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")


class Flux2Klein(FlowTransformer):
    key, title = "flux2", "FLUX.2 klein"
    transformer_class, pipeline_class = "Flux2Transformer2DModel", "Flux2KleinPipeline"
    text_encoder_class = "Qwen3ForCausalLM"
    published = "black-forest-labs/FLUX.2-klein-base-9B"
    file_marks = ("double_stream_modulation_img.",)

    main_blocks = ("transformer_blocks", "single_transformer_blocks")
    native_names: ClassVar = {
        "double_blocks": ["transformer_blocks"],
        "img_attn.qkv": [f"attn.to_{letter}" for letter in "qkv"],
        "txt_attn.qkv": [f"attn.add_{letter}_proj" for letter in "qkv"],
        "img_attn.proj": ["attn.to_out.0"],
        "txt_attn.proj": ["attn.to_add_out"],
        **{"img_mlp.0": ["ff.linear_in"], "img_mlp.2": ["ff.linear_out"]},
        **{"txt_mlp.0": ["ff_context.linear_in"], "txt_mlp.2": ["ff_context.linear_out"]},
        "single_blocks": ["single_transformer_blocks"],
        **{"linear1": ["attn.to_qkv_mlp_proj"], "linear2": ["attn.to_out"]},
        **{"img_in": ["x_embedder"], "txt_in": ["context_embedder"], "final_layer.linear": ["proj_out"]},
        "time_in.in_layer": ["time_guidance_embed.timestep_embedder.linear_1"],
        "time_in.out_layer": ["time_guidance_embed.timestep_embedder.linear_2"],
        **{f"{name}.lin": [f"{name}.linear"] for name in _MODULATIONS},
        "final_layer.adaLN_modulation.1": ["norm_out.linear"],
        "img_attn.norm.query_norm.scale": ["attn.norm_q.weight"],
        "img_attn.norm.key_norm.scale": ["attn.norm_k.weight"],
        "txt_attn.norm.query_norm.scale": ["attn.norm_added_q.weight"],
        "txt_attn.norm.key_norm.scale": ["attn.norm_added_k.weight"],
    }
    swapped_halves = ("final_layer.adaLN_modulation.1",)
    edits, pads_text = True, True
    usual_sampling, distilled_steps = (50, 4.0), 4
    distilled_names = ("flux.2-klein-4b", "flux.2-klein-9b", "flux-2-klein-4b", "flux-2-klein-9b")

    def native_name(self, layer: str) -> tuple[str, int]:
        name, place = super().native_name(layer)
        return name.replace("img_attn.", "") if name.startswith("single_blocks.") else name, place

    @staticmethod
    def velocity(
        network: Any, x: Tensor, time: Tensor, texts: Sequence[Tensor], references: Sequence[Tensor] = ()
    ) -> Tensor:
        """Predicts the velocity. The texts are padded to one length, and the padding is attended to.

        The references' tokens follow the image's, and only their first position id tells them apart.
        """
        images, positions = [x, *references], torch.arange(len(texts[0]), device=x.device).float()[:, None]
        ids = [functional.pad(rows_and_columns(one), (1, 0), value=10 * number) for number, one in enumerate(images)]
        image_ids, text_ids = functional.pad(torch.cat(ids), (0, 1)), functional.pad(positions, (3, 0))
        tokens = torch.cat(list(map(as_sequence, images)), 1) if references else as_sequence(x)
        output = network(tokens, torch.stack(list(texts)), time, image_ids, text_ids, return_dict=False)
        return as_grid(output[0][:, : len(ids[0])], x)

    def denoise(self, network: Any, x: Tensor, time: Tensor, condition: Condition) -> Tensor:
        texts = [text.float() for text in unpadded(condition)]
        return self.velocity(network, x, time, texts, references_of(condition)).float()

    @property
    def editing_refusal(self) -> str | None:
        if re.search(r"(?i)\db[-_]kv(?![a-z])", Path(self.name).name):
            return f"{self.name} is klein's KV variant, which attends to references in another way. Use the base model."
        return None

    def encode_prompt(self, pipeline: Any, prompt: str, device: torch.device) -> Tensor:
        return pipeline.encode_prompt(prompt, device, max_sequence_length=text_limit(pipeline.tokenizer))[0][0]

    @staticmethod
    def text_width(config: Any) -> int:
        return config.joint_attention_dim

    @staticmethod
    def training_shift(tokens: int) -> float:
        return linear_shift(tokens, 1.15, 4096)

    def sampling_shift(self, tokens: int, steps: int) -> float:
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        return compute_empirical_mu(tokens, steps)
