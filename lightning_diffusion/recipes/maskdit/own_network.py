"""A user's network in the place of the transformer."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_diffusion.config.build import build
from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.maskdit.architecture import MODERN

log = logging.getLogger(__name__)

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
    return _OFFERED_BY[key] in inspect.signature(network.forward).parameters


def own_network(settings: Mapping[str, Any]) -> nn.Module:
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
    unused = [*_TRANSFORMERS_OWN, *MODERN]
    if not any(offers(network, key) for key in ("mask_ratio", "route_ratio", "repa_weight")):
        unused += ["patch", "width", "depth"]
    if given := [f"model.{key}" for key in unused if settings[key]]:
        log.warning("%s cannot shape model.network. Give its arguments beside its _target_.", ", ".join(given))
    return network
