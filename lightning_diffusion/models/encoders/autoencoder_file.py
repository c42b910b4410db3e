"""An autoencoder as one file, under the names of diffusers, of the latent diffusion code or of Wan's."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.models.comfy_files import tensors_of
from lightning_diffusion.models.lazy_weights import misfits
from lightning_diffusion.models.ldm_names import ldm_state

_WAN_RESIDUAL = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}
_WAN_PARTS = {
    **{"post_quant_conv": "conv2", "quant_conv": "conv1", "conv_in": "conv1", "conv_shortcut": "shortcut"},
    **{"norm_out": "head.0", "conv_out": "head.2", "down_blocks": "downsamples", "up_blocks": "upsamples"},
    **{"mid_block.resnets.0": "middle.0", "mid_block.attentions.0": "middle.1", "mid_block.resnets.1": "middle.2"},
}


def read_autoencoder(network: Any, path: Path, key: str) -> Any:
    """Loads the file's weights into `network` and returns it. Other tensors, such as a discriminator's, are ignored."""
    # FLUX.2's authors keep the two outer convolutions inside the encoder and the decoder.
    stored = {re.sub(r"^\w+coder\.(?=\w*quant_conv)", "", name): t for name, t in tensors_of(path, "vae").items()}
    wanted = {name: tensor for name, tensor in network.state_dict().items() if tensor.is_floating_point()}
    names = max(_namings(network.config, wanted), key=lambda names: sum(name in stored for name in names))
    tensors = {ours: stored[theirs] for ours, theirs in zip(wanted, names, strict=True) if theirs in stored}
    if problems := misfits(tensors, {name: tensor.shape for name, tensor in wanted.items()}):
        raise UserError(
            f"{key}={path} is not an autoencoder like the pipeline's own, which is an {type(network).__name__}: "
            f"{listing(problems, 2, '; ')}. Give a file of that kind, or a diffusers folder."
        )
    for name, tensor in wanted.items():
        tensor.copy_(tensors[name].read(False).reshape(tensor.shape))
    return network


def _namings(config: Any, state: Mapping[str, Tensor]) -> list[list[str]]:
    """Returns each list of names that a file may have for the tensors of `state`."""
    if "z_dim" in config:
        return [list(state), [wan_name(name, config.num_res_blocks, config.get("is_residual")) for name in state]]
    return [list(state), list(ldm_state(state, len(config.get("block_out_channels") or ())))]


def wan_name(name: str, blocks: int, is_nested: bool | None) -> str:
    """Returns a tensor's name in Wan's code, which has `blocks` residual blocks on each level of its encoder.

    Wan 2.1 numbers all of the encoder's or decoder's blocks in one list, and Wan 2.2 has a list for each level.
    """
    name = re.sub(r"\.(norm[12]|conv[12])\.", lambda match: f".residual.{_WAN_RESIDUAL[match[1]]}.", name)
    if match := re.fullmatch(r"(\w+\.(up|down)_blocks)\.(\d+)\.(?:resnets\.(\d+)|\w+samplers?(?:\.0)?)\.(.+)", name):
        start, direction, level, block, rest = match.groups()
        count = blocks + (direction == "up")
        place = count if block is None else int(block)
        inner = f"{level}.{direction}samples.{place}" if is_nested else int(level) * (count + 1) + place
        name = f"{start}.{inner}.{rest}"
    for ours, theirs in _WAN_PARTS.items():
        name = name.replace(ours, theirs)
    return name
