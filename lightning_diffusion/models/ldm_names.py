"""Diffusers' weight names as the latent diffusion (LDM) code has them, for single files and kohya's SDXL LoRAs."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_ATTENTION = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}
_PARTS = {
    **{"down_blocks": "down", "resnets": "block", "samplers.0": "sample"},
    **{"conv_shortcut": "nin_shortcut", "conv_norm_out": "norm_out"},
}


def ldm_state(state: Mapping[str, Tensor], levels: int) -> dict[str, Tensor]:
    """Converts a VAE's state to the LDM layout: decoder levels count from the finest, attention is 1×1 convs."""
    renamed = {}
    for name, tensor in state.items():
        name = re.sub(r"up_blocks\.(\d+)", lambda match: f"up.{levels - 1 - int(match[1])}", name)
        name = re.sub(r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}", name)
        if attention := re.fullmatch(r"(\w+)\.mid_block\.attentions\.0\.(.+)\.(\w+)", name):
            name = f"{attention[1]}.mid.attn_1.{_ATTENTION[attention[2]]}.{attention[3]}"
            tensor = tensor[..., None, None] if tensor.ndim == 2 else tensor
        for ours, theirs in _PARTS.items():
            name = name.replace(ours, theirs)
        renamed[name] = tensor
    return renamed


_UNET_ENDS = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_RESNET_PARTS = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_OPEN_CLIP = {
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.token_embedding": "token_embedding",
    "final_layer_norm": "ln_final",
    "encoder.layers": "transformer.resblocks",
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
    "self_attn": "attn",
}


def unet_module(name: str, config: Any) -> str:
    """Returns a UNet module's LDM name.

    LDM numbers blocks consecutively, with each downsampler as a block of its own.
    """
    if name in _UNET_ENDS:
        return _UNET_ENDS[name]
    match = re.fullmatch(r"(down|mid|up)_blocks?(?:\.(\d+))?\.(\w+)\.(\d+)\.(.+)", name)
    if match is None:
        raise KeyError(name)
    side, level, kind, index, rest = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    rest = _RESNET_PARTS[rest] if kind == "resnets" else rest
    stride, slot = config.layers_per_block + 1, int(kind == "attentions")
    if side == "mid":
        return f"middle_block.{2 * index + slot}.{rest}"
    if kind == "downsamplers":
        return f"input_blocks.{stride * (level + 1)}.0.op"
    if kind == "upsamplers":
        return f"output_blocks.{stride * (level + 1) - 1}.{1 + ('Attn' in config.up_block_types[level])}.conv"
    block = (
        f"input_blocks.{stride * level + index + 1}" if side == "down" else f"output_blocks.{stride * level + index}"
    )
    return f"{block}.{slot}.{rest}"


def unet_state(unet: Any) -> dict[str, Tensor]:
    names = ((name.rpartition("."), tensor) for name, tensor in unet.state_dict().items())
    return {f"{unet_module(module, unet.config)}.{leaf}": tensor for (module, _, leaf), tensor in names}


def clip_name(name: str) -> str:
    """Adds the `text_model.` prefix, which transformers has dropped from some CLIP classes and other tools expect."""
    return name if name.startswith(("text_model.", "text_projection")) else f"text_model.{name}"


def open_clip_state(encoder: Any) -> dict[str, Tensor]:
    state = {_renamed(name.removeprefix("text_model."), _OPEN_CLIP): t for name, t in encoder.state_dict().items()}
    for name in [name for name in state if ".q_proj." in name]:
        parts = [state.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        state[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    state["text_projection"] = state.pop("text_projection.weight").T
    return state


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    for ours, theirs in renames.items():
        name = name.replace(ours, theirs)
    return name
