"""Other programs' LoRA, DoRA and LoKr files, in kohya's layout or diffusers', matched to a pipeline's layers."""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.tensors import load_tensors
from lightning_diffusion.files.text import read_json
from lightning_diffusion.models.adapters.lora import Adapter, adaptable_layers, target_endings
from lightning_diffusion.models.adapters.updates import Layer, as_lokr, as_lora, kronecker_update, low_rank_update
from lightning_diffusion.models.adapters.writing import DIFFUSERS_NAME, Networks

log = logging.getLogger(__name__)


class Alias(NamedTuple):
    """A name that files use for a layer."""

    name: str
    place: int = 0  # among the layers that are fused under that name
    swaps_halves: bool = False  # whether the two halves of its output are in the other order there


Aliases = Callable[[str, str], Iterable[Alias]]  # of a part's layer

_ENDINGS = {
    "down": r"[._]lora(?:_down|_A|_linear_layer\.down|\.down)(?:\.default)?\.weight",
    "up": r"[._]lora(?:_up|_B|_linear_layer\.up|\.up)(?:\.default)?\.weight",
    "alpha": r"\.alpha",
    "magnitude": r"\.lora_magnitude_vector(?:\.default)?(?:\.weight)?",
    **{f"w{factor}{half}": rf"\.lokr_w{factor}{half}(?:\.default)?" for factor in "12" for half in ("", "_a", "_b")},
}
_REFUSED = {
    r"\.dora_scale$": "a DoRA in kohya's layout, on whose meaning programs disagree. Give diffusers' layout",
    r"\.hada_": "a LoHa, which is not supported",
    r"\.(lokr_t2|lora_mid)": "an adapter with Tucker convolutions, which are not supported",
    r"\.oft_": "an OFT, which is not supported",
}


@dataclass
class ReadLora:
    adapter: Adapter
    targets: dict[str, list[str]]  # by part
    weights: dict[str, dict[str, Tensor]]  # by part, under the adapted network's names
    notes: Mapping[str, str]  # the file's metadata


def lora_path(path: Path) -> Path:
    """Returns the weights' file in a folder that diffusers or peft wrote, or else `path`."""
    return next(
        (path / name for name in (DIFFUSERS_NAME, "adapter_model.safetensors") if (path / name).is_file()), path
    )


def read_lora(path: Path, networks: Networks, aliases: Aliases) -> ReadLora:
    """Reads an adapter's file, and refuses one with layers that `networks` lack."""
    tensors, metadata = load_tensors(path)
    known: dict[str, dict[Layer, Alias]] = defaultdict(dict)
    for part, network in networks.items():
        for name, module in adaptable_layers(network).items():
            for alias in aliases(part, name):
                known[_flat(alias.name)][Layer(part, name, tuple(module.weight.shape))] = alias
    entries = _entries(tensors, path)
    if strange := [name for name in entries if _flat(name) not in known]:
        raise UserError(f"{path} is not a LoRA for model.pretrained, which has no {listing(strange, 3)}.")
    kinds = {
        "lokr" if {"w1", "w1_a"} & one.keys() else "dora" if "magnitude" in one else "lora" for one in entries.values()
    }
    if len(kinds) > 1:
        raise UserError(f"{path} mixes {' and '.join(sorted(kinds))} layers, which is not supported.")
    read, combine = (kronecker_update, as_lokr) if kinds == {"lokr"} else (low_rank_update, as_lora)
    stated, updates = {part: stated_alpha(metadata, part, path) for part in networks}, {}
    for name, entry in entries.items():
        fused = sorted(known[_flat(name)].items(), key=lambda pair: pair[1].place)
        first = fused[0][0]
        wanted, start = (sum(layer.shape[0] for layer, _ in fused), math.prod(first.shape[1:])), 0
        update = read(f"{name} in {path}", entry, wanted, stated[first.part])
        for layer, alias in fused:
            middle, stop = start + layer.shape[0] // 2, start + layer.shape[0]
            updates[layer] = update.rows([(middle, stop), (start, middle)] if alias.swaps_halves else [(start, stop)])
            start = stop
    adapter, of_layers = combine(updates, networks)
    weights: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for layer, own in of_layers.items():
        weights[layer.part].update({f"{layer.name}.{role}": tensor for role, tensor in own.items()})
    targets = {
        part: target_endings(networks[part], [one.name for one in updates if one.part == part]) for part in weights
    }
    return ReadLora(adapter, targets, dict(weights), metadata)


def _flat(name: str) -> str:
    """Normalises a layer's name for lookup. Older diffusers files name a processor, and no index after `to_out`."""
    return re.sub(r"\.processor\.to_out$", ".to_out.0", name).replace(".processor.", ".").replace(".", "_")


def _entries(tensors: Mapping[str, Tensor], path: Path) -> dict[str, dict[str, Tensor]]:
    """Returns the tensors of each layer, by their role."""
    for pattern, kind in _REFUSED.items():
        if any(re.search(pattern, name) for name in tensors):
            raise UserError(f"{path} is {kind}.")
    entries: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in _without_extras(tensors, path).items():
        found = [(m[1], role) for role, ending in _ENDINGS.items() if (m := re.fullmatch(f"(.+?){ending}", name))]
        if not found:
            raise UserError(f"{path} is not a LoRA, DoRA or LoKr: it has {name}.")
        if not tensor.float().isfinite().all():
            raise UserError(f"{path} is damaged: {name} is not finite.")
        entries[found[0][0]][found[0][1]] = tensor.float()
    if not entries:
        raise UserError(f"{path} has no tensors of an adapter.")
    return entries


def _without_extras(tensors: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Leaves out bundled embeddings, and the differences of whole weights that an extracted LoRA has, if they are 0."""
    embeddings = [name for name in tensors if name.startswith("bundle_emb.")]
    differences = [name for name in tensors if name.endswith((".diff", ".diff_b"))]
    if changed := [name for name in differences if tensors[name].float().any()]:
        raise UserError(f"{path} also changes whole norms or biases, which an adapter cannot: {listing(changed, 3)}.")
    if differences:
        log.info("%s has %s differences of whole weights, which are all zero.", path.name, len(differences))
    if words := sorted({name.split(".")[1] for name in embeddings}):
        log.warning("%s also has the embedding of %s. Only its LoRA is read.", path.name, listing(words, 3))
    extras = {*embeddings, *differences}
    return {name: tensor for name, tensor in tensors.items() if name not in extras}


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
