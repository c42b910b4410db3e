"""A diffusers autoencoder's weights under the names of the original LDM code."""

import re
from collections.abc import Mapping

from torch import Tensor

_ATTENTION = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}
_PARTS = {
    **{"down_blocks": "down", "resnets": "block", "samplers.0": "sample"},
    **{"conv_shortcut": "nin_shortcut", "conv_norm_out": "norm_out"},
}


def ldm_state(state: Mapping[str, Tensor], levels: int) -> dict[str, Tensor]:
    """The original numbers its decoder's levels from the finest, and its attention layers are 1×1 convolutions."""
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
