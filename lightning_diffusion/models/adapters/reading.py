"""Other programs' LoRA files, in kohya's layout or diffusers', matched to a pipeline's layers."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.tensors import load_tensors
from lightning_diffusion.files.text import read_json
from lightning_diffusion.models.adapters.lora import ADAPTER, Adapter, adaptable_layers, target_endings
from lightning_diffusion.models.adapters.writing import DIFFUSERS_NAME, Networks

# Gives the names that files use for a part's layer, each with the layer's index among those fused under that name.
Aliases = Callable[[str, str], Iterable[tuple[str, int]]]

_ENDINGS = {
    "down": r"[._]lora(?:_down|_A|_linear_layer\.down|\.down)(?:\.default)?\.weight",
    "up": r"[._]lora(?:_up|_B|_linear_layer\.up|\.up)(?:\.default)?\.weight",
    "alpha": r"\.alpha",
    "magnitude": r"\.lora_magnitude_vector(?:\.default)?(?:\.weight)?",
}


class _Layer(NamedTuple):
    part: str
    name: str
    shape: tuple[int, ...]  # of its weight


class _Update(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float
    magnitude: Tensor | None


@dataclass
class ReadLora:
    adapter: Adapter
    targets: dict[str, list[str]]  # by part
    weights: dict[str, dict[str, Tensor]]  # by part, under peft's names
    notes: Mapping[str, str]  # the file's metadata


def lora_path(path: Path) -> Path:
    """Returns the weights' file in a folder that diffusers or peft wrote, or else `path`."""
    return next(
        (path / name for name in (DIFFUSERS_NAME, "adapter_model.safetensors") if (path / name).is_file()), path
    )


def read_lora(path: Path, networks: Networks, aliases: Aliases) -> ReadLora:
    """Reads a LoRA or DoRA file, and refuses one with layers that `networks` lack.

    All layers get one rank and alpha without changing their effect: lower ranks are zero-padded, other alphas rescaled.
    """
    tensors, metadata = load_tensors(path)
    known: dict[str, dict[_Layer, int]] = defaultdict(dict)
    for part, network in networks.items():
        for name, module in adaptable_layers(network).items():
            for alias, place in aliases(part, name):
                known[_flat(alias)][_Layer(part, name, tuple(module.weight.shape))] = place
    entries = _entries(tensors, path)
    if strange := [name for name in entries if _flat(name) not in known]:
        raise UserError(f"{path} is not a LoRA for model.pretrained, which has no {listing(strange, 3)}.")
    stated = {part: stated_alpha(metadata, part, path) for part in networks}
    updates: dict[_Layer, _Update] = {}
    for name, entry in entries.items():
        fused = sorted(places := known[_flat(name)], key=places.__getitem__)
        updates.update(_updates(f"{name} in {path}", entry, fused, stated[fused[0].part]))

    rank = max(len(update.down) for update in updates.values())
    ((scale, _),) = Counter(update.scale for update in updates.values()).most_common(1)
    if len(kinds := {update.magnitude is not None for update in updates.values()}) > 1:
        raise UserError(f"{path} mixes LoRA and DoRA layers, which is not supported.")
    weights: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for layer, update in updates.items():
        weights[layer.part].update(_peft_weights(layer, update, rank, scale))
    targets = {
        part: target_endings(networks[part], [one.name for one in updates if one.part == part]) for part in weights
    }
    return ReadLora(Adapter(rank, round(scale * rank, 6), kinds.pop()), targets, dict(weights), metadata)


def _flat(name: str) -> str:
    """Normalises a layer's name for lookup. Older diffusers files name a processor, and no index after `to_out`."""
    return re.sub(r"\.processor\.to_out$", ".to_out.0", name).replace(".processor.", ".").replace(".", "_")


def _entries(tensors: Mapping[str, Tensor], path: Path) -> dict[str, dict[str, Tensor]]:
    if any(name.endswith(".dora_scale") for name in tensors):
        raise UserError(
            f"{path} is a DoRA in kohya's layout, on whose meaning programs disagree. Give diffusers' layout."
        )
    entries: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        found = [(m[1], role) for role, ending in _ENDINGS.items() if (m := re.fullmatch(f"(.+?){ending}", name))]
        if not found:
            raise UserError(f"{path} is not a plain LoRA or DoRA: it has {name}. LoHa and LoKr are not supported.")
        if not tensor.float().isfinite().all():
            raise UserError(f"{path} is damaged: {name} is not finite.")
        entries[found[0][0]][found[0][1]] = tensor.float()
    if not entries:
        raise UserError(f"{path} has no tensors.")
    return entries


def stated_alpha(metadata: Mapping[str, str], part: str, path: Path) -> tuple[float | None, bool]:
    """Returns the alpha that is noted outside the tensors, if any, and whether it is divided by the rank's root.

    peft writes it to a file beside them, diffusers to a JSON entry of the header, and others to a plain entry.
    """
    beside = path.with_name("adapter_config.json")
    has_config = beside.is_file() and path.stem == "adapter_model"
    try:
        noted = dict(json.loads(metadata.get("lora_adapter_metadata", "{}")))
        stated = {
            "lora_alpha": metadata.get("lora_alpha") or metadata.get("ss_network_alpha"),
            **(dict(read_json(beside)) if has_config else {}),
            **{key.removeprefix(f"{part}."): value for key, value in noted.items()},
        }
        alpha = None if stated["lora_alpha"] in (None, "None", "Dynamic") else float(stated["lora_alpha"])
    except (ValueError, TypeError) as error:
        raise UserError(f"Cannot read the alpha that is noted for {path}.") from error
    if stated.get("alpha_pattern"):
        raise UserError(f"{path} has an alpha_pattern, which is not supported.")
    return alpha, bool(stated.get("use_rslora"))


def _updates(
    origin: str, entry: Mapping[str, Tensor], fused: list[_Layer], stated: tuple[float | None, bool]
) -> dict[_Layer, _Update]:
    if not {"down", "up"} <= entry.keys() or min(entry["down"].ndim, entry["up"].ndim) < 2:
        raise UserError(f"{origin} lacks one of its two matrices.")
    down, up, rows = entry["down"].flatten(1), entry["up"].flatten(1), [layer.shape[0] for layer in fused]
    found, wanted = (len(up), down.shape[1]), (sum(rows), math.prod(fused[0].shape[1:]))
    magnitude, rank = entry.get("magnitude"), len(down)
    if found != wanted or up.shape[1] != rank or (magnitude is not None and magnitude.numel() != len(up)):
        raise UserError(f"{origin} is for a weight of shape {found}, and model.pretrained has {wanted}.")
    alpha = float(entry["alpha"].flatten()[0]) if "alpha" in entry else stated[0]
    scale = (alpha or rank) / (math.sqrt(rank) if stated[1] else rank)  # To kohya, an alpha of 0 is the rank.
    magnitudes = [None] * len(rows) if magnitude is None else magnitude.flatten().split(rows)
    parts = zip(fused, up.split(rows), magnitudes, strict=True)
    return {layer: _Update(down, own, scale, size) for layer, own, size in parts}


def _peft_weights(layer: _Layer, update: _Update, rank: int, scale: float) -> dict[str, Tensor]:
    spare, ones = rank - len(update.down), [1] * (len(layer.shape) - 2)
    down = functional.pad(update.down, (0, 0, 0, spare)).view(rank, *layer.shape[1:])
    up = functional.pad(update.up * (update.scale / scale), (0, spare)).view(-1, rank, *ones)
    halves = {"lora_A": down, "lora_B": up}
    if update.magnitude is not None:
        halves["lora_magnitude_vector"] = update.magnitude.view(1, -1, *ones) if ones else update.magnitude
    return {f"{layer.name}.{half}.{ADAPTER}.weight": tensor for half, tensor in halves.items()}
