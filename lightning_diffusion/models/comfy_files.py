"""Model files as ComfyUI keeps them: one part of a pipeline or all, quantised or not, in one file or shards."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.stored_tensors import StoredTensor, StoredTensors, list_tensors, shards_of
from lightning_diffusion.models.int8 import hadamard, rotate

Part = Literal["denoiser", "text_encoder", "vae"]

_PREFIXES: Mapping[Part, tuple[str, ...]] = {
    "denoiser": ("model.diffusion_model.", "diffusion_model.", "net."),
    "text_encoder": ("text_encoders.",),
    "vae": ("vae.", "first_stage_model."),
}
_WEIGHT_SCALES = ("weight_scale", "scale_weight")
# What describes a quantised layer. The scales of its input matter only to a product in 8 bits.
_DESCRIPTIONS = (*_WEIGHT_SCALES, "input_scale", "scale_input", "comfy_quant", "scaled_fp8")
_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
_OF_OTHER_FORMATS = ("weight_scale_2", "weight_scale_inv", "absmax", "qweight", "pre_quant_scale")


def has_part(path: Path, part: Part, mark: str) -> bool:
    """Returns whether an all-in-one file has this part, with a tensor whose name contains `mark`."""
    return any(name.startswith(_PREFIXES[part]) and mark in name for name in _listed(path)[0])


def tensors_of(path: Path, part: Part) -> StoredTensors:
    """Returns the tensors of one part, without its prefix. Quantised weights are dequantised as they are read."""
    tensors, layers = _listed(path)
    prefix = next((one for one in _PREFIXES[part] if any(name.startswith(one) for name in tensors)), "")
    others = () if prefix else tuple(one for prefixes in _PREFIXES.values() for one in prefixes)
    own = {name: one for name, one in tensors.items() if name.startswith(prefix) and not name.startswith(others)}
    found = {}
    for name, tensor in own.items():
        layer, _, role = name.rpartition(".")
        if role in _OF_OTHER_FORMATS:
            raise _unreadable(path, f"its tensor {name} belongs to another kind")
        if role == "weight":
            described = layers.get(layer) or layers.get(layer.removeprefix(prefix)) or {}
            tensor = _dequantizing(path, layer, own, described)
        if role not in _DESCRIPTIONS:
            found[name.removeprefix(prefix)] = tensor
    return found


def _listed(path: Path) -> tuple[StoredTensors, dict[str, Any]]:
    """Returns the tensors of all shards, and what their headers say of quantised layers."""
    tensors, layers = {}, {}
    for shard in shards_of(path):
        own, metadata = list_tensors(shard)
        tensors.update(own)
        layers.update(_parsed(metadata.get("_quantization_metadata", "{}"), shard).get("layers", {}))
    return tensors, layers


def _parsed(description: str | bytes, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(description))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: the description of its quantisation is not a JSON object.") from error


def _unreadable(path: Path, reason: str) -> UserError:
    return UserError(
        f"{path} is quantised in a way that cannot be read: {reason}. Give a bf16, fp8, int8 or GGUF file."
    )


def _dequantizing(path: Path, layer: str, tensors: StoredTensors, described: Mapping[str, Any]) -> StoredTensor:
    weight = tensors[f"{layer}.weight"]
    if description := tensors.get(f"{layer}.comfy_quant"):
        described = _parsed(description.read(False).numpy().tobytes(), path)
    described = {**described.get("params", {}), **described}
    if described.get("format", _FORMATS[0]) not in _FORMATS:
        raise _unreadable(path, f"{layer} is {described['format']}")
    scale = next((tensors[name] for role in _WEIGHT_SCALES if (name := f"{layer}.{role}") in tensors), None)
    if scale is None:
        if described.get("format") == "int8_tensorwise" and weight.is_quantized:
            raise UserError(f"{path} is damaged: {layer} has no weight_scale.")
        return weight
    group = described.get("convrot_groupsize", 256) if described.get("convrot") else 1
    if scale.is_quantized or not _scales_fit(weight.shape, scale.shape, group):
        raise _unreadable(path, f"{layer} has scales of the shape {scale.shape}, for rotated groups of {group}")
    return weight._replace(read=partial(_dequantized, weight, scale, group))


def _scales_fit(weight: tuple[int, ...], scale: tuple[int, ...], group: Any) -> bool:
    """Returns whether there is one scale, one for each row, or one for each equal piece of a row."""
    rows, pieces = (*scale, 1, 1)[:2]
    is_rotation = group in [4**power for power in range(7)] and weight[-1] % group == 0
    return is_rotation and rows in (1, weight[0]) and pieces > 0 and weight[-1] % pieces == 0


def _dequantized(weight: StoredTensor, scale: StoredTensor, group: int, may_map: bool) -> Tensor:
    rows, pieces = (*scale.shape, 1, 1)[:2]
    exact = weight.read(False).float()
    exact.view(rows, pieces, -1).mul_(scale.read(False).view(rows, pieces, 1))
    return rotate(exact, hadamard(group, largest=group)) if group > 1 else exact
