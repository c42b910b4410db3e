"""Decoder weights under upstream's key names: Wan's for the Qwen autoencoders, and LDM's for FLUX.2's."""

import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.tensors import load_tensors, read_torch_file, save_tensors, write_torch_file
from lightning_diffusion.models.encoders.autoencoder import Decoder
from lightning_diffusion.models.ldm_names import ldm_state

_WAN_PARTS = {
    **{"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"},
    "conv_shortcut": "shortcut",
}
_WAN_ENDS = {
    **{"post_quant_conv": "conv2", "decoder.conv_in": "decoder.conv1", "decoder.norm_out": "decoder.head.0"},
    **{"decoder.conv_out": "decoder.head.2", "decoder.mid_block.attentions.0": "decoder.middle.1"},
}


def original_state(decoder: Decoder) -> dict[str, Tensor]:
    """Returns the decoder's state dict under upstream's names, in unchanged order."""
    state = decoder.state_dict()
    if not decoder.takes_frames:
        renamed = ldm_state(state, len(decoder.decoder.up_blocks))
        return {name.removeprefix("decoder."): tensor for name, tensor in renamed.items()}
    resnets, nested = len(decoder.decoder.up_blocks[0].resnets), bool(decoder.options)
    return {_wan_name(name, resnets, nested): tensor for name, tensor in state.items()}


def _wan_name(name: str, resnets: int, nested: bool) -> str:
    """Translates a diffusers key to Wan's.

    Wan 2.1 numbers all upsampling layers consecutively, and Wan 2.2 (`nested`) within each level. A level's last layer
    is its upsampler.
    """
    for ours, theirs in _WAN_ENDS.items():
        if name.startswith(f"{ours}."):
            return theirs + name[len(ours) :]
    match = re.fullmatch(
        r"decoder\.(?:mid_block|up_blocks\.(\d+))\.(?:resnets\.(\d+)|upsamplers?(?:\.0)?)\.(\w+)(.+)", name
    )
    if match is None:
        raise KeyError(name)
    level, index, rest = match[1], int(match[2] or resnets), _WAN_PARTS.get(match[3], match[3]) + match[4]
    if level is None:
        return f"decoder.middle.{2 * index}.{rest}"
    place = f"{level}.upsamples.{index}" if nested else int(level) * (resnets + 1) + index
    return f"decoder.upsamples.{place}.{rest}"


def write_decoder(decoder: Decoder, metadata: Mapping[str, str], out: Path) -> None:
    if out.suffix == ".safetensors":
        save_tensors(out, original_state(decoder), metadata)
    else:
        write_torch_file(out, original_state(decoder))


def read_decoder(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    if path.suffix == ".safetensors":
        return load_tensors(path)
    state = read_torch_file(path)
    if not isinstance(state, dict) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise UserError(f"{path} is not a decoder's state dict.")
    return state, {}


def load_original(decoder: Decoder, theirs: Mapping[str, Tensor], origin: Path) -> None:
    """Loads upstream's weights strictly, but axes of length 1 may differ and an LDM file may lack `post_quant_conv`."""
    ours, state = decoder.state_dict(), {}
    names = dict(zip(original_state(decoder), ours, strict=True))
    if not decoder.takes_frames and not any(name.startswith("post_quant_conv") for name in theirs):
        theirs = {**{name: tensor for name, tensor in ours.items() if name.startswith("post_quant_conv")}, **theirs}
    problems = [f"{name} is missing" for name in names if name not in theirs]
    for name, tensor in theirs.items():
        if name not in names:
            problems.append(f"{name} is not in the decoder")
        elif tensor.squeeze().shape != ours[names[name]].squeeze().shape:
            problems.append(f"{name} has shape {tuple(tensor.shape)}, not {tuple(ours[names[name]].shape)}")
        else:
            state[names[name]] = tensor.reshape(ours[names[name]].shape)
    if problems:
        raise UserError(f"{origin} does not fit the autoencoder: {listing(problems, 4, '; ')}.")
    decoder.load_state_dict(state)
