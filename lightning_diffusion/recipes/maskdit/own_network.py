"""A user's network in the place of the transformer."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_diffusion.config.build import build
from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.maskdit.architecture import BLOCK_OPTIONS

# Each technique's keys, and the argument of `forward` by which a network offers it.
_OFFERED_BY = {
    "mask_ratio": "keep",
    "mask_ratio_min": "keep",
    "route_ratio": "route",
    "repa_weight": "observe",
    "internal_weight": "early",
}
_TRANSFORMERS_OWN = ("heads", "decoder_width", "decoder_depth", "decoder_heads", "pad_cls_token", "direct_cls_token")


def offers(network: nn.Module, key: str) -> bool:
    """Returns whether the network's `forward` takes the argument that the technique of `model.<key>` needs."""
    return _OFFERED_BY[key] in inspect.signature(network.forward).parameters


def own_network(settings: Mapping[str, Any]) -> nn.Module:
    """Builds `model.network`, and refuses it if its `forward` lacks an argument that the settings need."""
    sizes = {key: settings[key] for key in ("channels", "resolution", "classes")}
    if settings["internal_block"] is not None:
        raise UserError("model.internal_block cannot shape model.network, which places its early output itself.")
    sizes["early"] = bool(settings["internal_weight"])
    network = build(settings["network"], nn.Module, "model.network", offered=sizes)
    try:
        inspect.signature(network.forward).bind("x", "time", "labels")
    except TypeError as error:
        raise UserError(f"The forward method of model.network must take (x, time, labels): {error}.") from error
    for key, argument in _OFFERED_BY.items():
        if settings[key] and not offers(network, key):
            raise UserError(
                f"model.{key}={settings[key]} needs a network whose forward takes `{argument}`. Set it to 0."
            )
    return network


def transformer_keys(network: nn.Module) -> list[str]:
    """Returns the keys that shape only the built-in transformer, and mean nothing for this network."""
    takes_tokens = any(offers(network, key) for key in ("mask_ratio", "route_ratio", "repa_weight"))
    return [*_TRANSFORMERS_OWN, *BLOCK_OPTIONS, *(() if takes_tokens else ("patch", "width", "depth"))]
