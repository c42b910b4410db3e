"""Whole miniature pipelines of the real classes, which diffusers can run too.

Checkpoints refer to their weights without holding them, so these must never change.
"""

import math
import re
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from lightning_diffusion.cache.folders import shared_folder
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.models.tiny.flow_transformers import TEXT_WIDTH, WORDS, text_parts
from lightning_diffusion.models.tiny.weights import averaging_autoencoder, averaging_video_autoencoder, filled
from lightning_diffusion.models.writing import ModularParts, save_on_any_rank

_MORE_WORDS = "zero one two three four five six seven eight nine the digit a handwritten sks dog cat photo of ,"
_FILLERS = ("<unk>", "<pad>", "system", "user", "assistant", "the", "digit", "a", "handwritten", "of")
_TIME_INPUTS = ("timestep_embedder.linear_1", "time_embed.linear_1", "t_embedder.mlp.0", "t_embedder.linear_1")
_QUIET = ("to_out", "to_out.0", "to_add_out", "linear_out", "ff.down", "img_mlp.out", "norm_out.linear", "ff.net.2")
_ROPE = (8, 12, 12)
_HEADS = {"attention_head_dim": 32, "num_attention_heads": 2}
_TRANSFORMERS: dict[str, dict[str, Any]] = {
    "flux2": {
        **{**_HEADS, "in_channels": 16, "num_layers": 1, "num_single_layers": 3, "mlp_ratio": 2.0},
        **{"joint_attention_dim": 3 * TEXT_WIDTH, "axes_dims_rope": (4, 12, 12, 4), "guidance_embeds": False},
        **{"rope_theta": 20, "timestep_guidance_channels": 32},
    },
    "zimage": {
        **{"in_channels": 4, "dim": 96, "n_heads": 3, "n_kv_heads": 3, "n_layers": 3, "n_refiner_layers": 1},
        **{"cap_feat_dim": TEXT_WIDTH, "axes_dims": _ROPE},
    },
    "krea2": {
        **{**_HEADS, "in_channels": 16, "num_layers": 4, "num_key_value_heads": 1, "intermediate_size": 128},
        **{"text_hidden_dim": TEXT_WIDTH, "text_num_attention_heads": 1, "text_num_key_value_heads": 1},
        **{"text_intermediate_size": 32, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1},
        **{"axes_dims_rope": _ROPE, "rope_theta": 20.0},
    },
    "qwen21": {
        **{**_HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 4, "mlp_ratio": 2},
        **{"context_in_dim": TEXT_WIDTH, "axes_dims_rope": _ROPE},
    },
    "anima": {
        **{**_HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 4, "mlp_ratio": 2.0, "adaln_lora_dim": 16},
        **{"text_embed_dim": TEXT_WIDTH, "rope_scale": (1.0, 4.0, 4.0), "extra_pos_embed_type": None},
    },
}
_DYNAMIC = {"use_dynamic_shifting": True}
_SCHEDULERS: dict[str, dict[str, Any]] = {
    "flux2": _DYNAMIC,
    "zimage": {"shift": 3.0},
    "anima": {"shift": 3.0},
    "krea2": {**_DYNAMIC, "max_image_seq_len": 6400},
    "qwen21": {**_DYNAMIC, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02},
}


def pipeline_miniature(family: str, transformer_class: str, pipeline_class: str) -> str:
    """Returns the folder of a family's miniature pipeline, which is made on first use."""
    write = partial(_write, family, transformer_class, pipeline_class)
    return str(shared_folder(cache_folder() / "miniature-2" / f"{family}-pipeline", write))


@torch.no_grad()
def _write(family: str, transformer_class: str, pipeline_class: str, folder: Path) -> None:
    import diffusers

    transformer = filled(getattr(diffusers, transformer_class)(**_TRANSFORMERS[family]), f"{family} pipeline")
    _damp_init(transformer)
    text = text_parts("flux2" if family in ("zimage", "anima") else family, f"{WORDS} {_MORE_WORDS}")
    _add_up_words(text["text_encoder"])
    if family in ("zimage", "anima"):
        text["text_encoder"] = text["text_encoder"].model
    if family == "qwen21":
        _let_see(text["text_encoder"].config, text["processor"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**_SCHEDULERS[family])
    pipeline = getattr(diffusers, pipeline_class)
    if family == "anima":
        widths = dict.fromkeys(("source_dim", "target_dim", "model_dim", "min_sequence_length"), TEXT_WIDTH)
        sizes = {"num_layers": 1, "num_attention_heads": 1, "target_vocab_size": len(text["tokenizer"])}
        text["text_conditioner"] = filled(diffusers.AnimaTextConditioner(**widths, **sizes), "conditioner")
        text["t5_tokenizer"], pipeline = _ending_each_text(text["tokenizer"]), partial(ModularParts, pipeline_class)
    save_on_any_rank(pipeline(transformer=transformer, vae=_autoencoder(family), scheduler=scheduler, **text), folder)


def _damp_init(transformer: Any) -> None:
    """Rescales random weights so an adapter can learn through them: smooth in time, with small residual branches."""
    for name, layer in transformer.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.mul_(math.sqrt(3) * (0.2 if name.endswith(_QUIET) else 1))
            if name.endswith(_TIME_INPUTS):  # Its cosines and sines run from the highest frequency to the lowest.
                layer.weight.view(layer.out_features, 2, -1)[..., : round(0.35 * layer.in_features)] = 0
                layer.weight.mul_(2)


def _add_up_words(encoder: Any) -> None:
    """Makes the encoder's first layer give each token the mean of the meaningful words so far, and damps the others."""
    embeddings = encoder.get_input_embeddings().weight.mul_(4)
    meaningful = [word not in _FILLERS for word in f"{WORDS} {_MORE_WORDS}".split()]
    embeddings.mul_(functional.pad(torch.tensor(meaningful), (0, len(embeddings) - len(meaningful)))[:, None])
    for name, weight in encoder.named_parameters():
        if first := re.search(r"layers\.0\.self_attn\.([qvo])_proj", name):
            weight.copy_(torch.eye(TEXT_WIDTH) * {"q": 0, "v": 1, "o": 4}[first[1]])
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.mul_(0.02)


def _ending_each_text(tokenizer: Any) -> Any:
    """Returns a copy of the tokenizer that adds an end token, as T5's does."""
    from tokenizers.processors import TemplateProcessing

    copy, end = deepcopy(tokenizer), "<|im_end|>"
    ending = TemplateProcessing(f"$A {end}", special_tokens=[(end, copy.convert_tokens_to_ids(end))])
    copy.backend_tokenizer.post_processor = ending
    return copy


def _let_see(config: Any, processor: Any) -> None:
    """Lets the text encoder take images of any size, by telling it the tokenizer's markers and the vision patch."""
    ids = processor.tokenizer.convert_tokens_to_ids
    config.image_token_id, config.video_token_id = ids(["<|image_pad|>", "<|video_pad|>"])
    config.vision_start_token_id, config.vision_end_token_id = ids(["<|vision_start|>", "<|vision_end|>"])
    limits = {"shortest_edge": 32 * 32, "longest_edge": 2**24}
    processor.image_processor = type(processor.image_processor)(patch_size=16, size=limits)


def _autoencoder(family: str) -> Any:
    """Returns a tiny autoencoder of the family's class, with a mean and deviation for each channel if it has those."""
    import diffusers

    if family in ("krea2", "qwen21", "anima"):
        statistics = {"latents_mean": [-0.4, -0.3, -0.5, -0.2], "latents_std": [0.7, 0.8, 0.6, 0.9]}
        if family != "qwen21":
            return averaging_video_autoencoder(diffusers.AutoencoderKLQwenImage, 3, 3, **statistics)
        plain = {"is_residual": False, "decoder_base_dim": None}
        return averaging_video_autoencoder(diffusers.AutoencoderKLQwenImage21, 4, 4, **plain, **statistics)
    small: dict[str, Any] = {"halvings": 3, "layers_per_block": 1, "mid_block_add_attention": False}
    if family == "zimage":
        return averaging_autoencoder(**small, scaling_factor=1.3, shift_factor=-0.4)
    vae = averaging_autoencoder(**small, cls=diffusers.AutoencoderKLFlux2, latent_channels=4)
    vae.bn.running_mean.copy_(torch.linspace(-0.5, -0.3, 16))
    vae.bn.running_var.copy_(torch.linspace(0.5, 0.7, 16))
    return vae
