"""Exporting LoRAs in upstream UltraTex's format, which adapts fused layers, and importing that format or diffusers'."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.config.build import checked
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.atomic import write_text
from lightning_diffusion.files.stored_tensors import list_tensors
from lightning_diffusion.files.tensors import load_tensors, save_tensors
from lightning_diffusion.files.text import read_json
from lightning_diffusion.models.adapters.lora import ADAPTER, adapted_layers
from lightning_diffusion.models.adapters.reading import stated_alpha
from lightning_diffusion.models.adapters.writing import DIFFUSERS_NAME, scaled_pair
from lightning_diffusion.models.families.registry import FAMILIES
from lightning_diffusion.models.tiny.flow_transformers import MINIATURE
from lightning_diffusion.models.weight_source import architectures_only
from lightning_diffusion.recipes.ultratex.backbones import BACKBONES
from lightning_diffusion.recipes.ultratex.backbones.base import Backbone
from lightning_diffusion.training.importing import ImportedModel
from lightning_diffusion.training.weights import check_weights, stored_state

ORIGINAL_NAME, ARGUMENTS_NAME = "dit_lora.safetensors", "train_args.json"

Pair = tuple[Tensor, Tensor]  # A and B

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.default\.weight|transformer\.(.+)\.lora_([AB])\.weight")
# These settings cannot be inferred from the weights. Our exports record them, so that an import gives the same model.
_NOTED = ("resolution", "attention", "keep_ratio", "ref_timestep_zero", "mu", "published_sampling")
_NOTES, _TARGET = "lightning_diffusion_settings", "lightning_diffusion_target"


def file_notes(settings: Mapping[str, Any], target: str) -> dict[str, str]:
    noted = {key: settings[key] for key in _NOTED}
    return {"backbone": settings["backbone"], _NOTES: json.dumps(noted), _TARGET: target}


def has_our_notes(path: Path) -> bool:
    return _NOTES in list_tensors(path)[1]


def original_pairs(backbone: Backbone, block_indices: list[int] | None) -> dict[str, Pair]:
    """Returns the LoRA matrices (A, B) of each of upstream's fused layers, zero-padded to one rank.

    Parts that share A fuse at the same rank. Other parts need the sum of their ranks.
    """
    ours, fused = adapted_layers(backbone.transformer), {}
    for name, parts in backbone.adapted_modules(block_indices).items():
        downs, ups = zip(*(scaled_pair(ours[part]) for part in parts), strict=True)
        shared = all(down.is_meta or torch.equal(down, downs[0]) for down in downs[1:])
        fused[name] = (downs[0], torch.cat(ups)) if shared else (torch.cat(downs), torch.block_diag(*ups))
    rank = max(len(down) for down, _ in fused.values())
    return {
        name: (functional.pad(down, (0, 0, 0, rank - len(down))), functional.pad(up, (0, rank - len(down))))
        for name, (down, up) in fused.items()
    }


def write_original(backbone: Backbone, settings: Mapping[str, Any], notes: Mapping[str, str], out: Path) -> None:
    pairs = original_pairs(backbone, settings["block_indices"])
    rank = len(next(iter(pairs.values()))[0])
    tensors = {
        f"base_model.model.{name}.lora_{letter}.default.weight": tensor.float()
        for name, pair in pairs.items()
        for letter, tensor in zip("AB", pair, strict=True)
    }
    is_file = out.suffix == ".safetensors"
    save_tensors(out if is_file else out / ORIGINAL_NAME, tensors, {**notes, "lora_rank": str(rank)})
    if not is_file:
        arguments = {"backbone": settings["backbone"], "lora_rank": rank, "lora_alpha": rank}
        write_text(out / ARGUMENTS_NAME, json.dumps({**arguments, "block_indices": settings["block_indices"]}) + "\n")


def import_lora(cls: Any, source: Path, given: Mapping[str, Any]) -> ImportedModel:
    """Builds a module from a LoRA file in upstream's or diffusers' format.

    It refuses a file that does not adapt exactly the target layers of the blocks that it touches.
    """
    found = (path for name in (ORIGINAL_NAME, DIFFUSERS_NAME) if (path := source / name).is_file())
    path = next(found, source / ORIGINAL_NAME) if source.is_dir() else source
    tensors, metadata = load_tensors(path)
    matches = {key: _KEY.fullmatch(key) for key in tensors}
    strange = sorted(key for key, match in matches.items() if not match or tensors[key].ndim != 2)
    if strange or not tensors:
        raise UserError(f"{path} is not an UltraTex LoRA. It has {listing(strange, 3) or 'no tensors'}.")
    halves = {(m[1] or m[3], m[2] or m[4]): tensors[key].float() for key, m in matches.items() if m}
    is_original = next(iter(tensors)).startswith("base_model.")
    names = {name for name, _ in halves}

    settings = _settings(path, metadata, halves, is_original, given)
    # The checkpoint leaves the base out, so its weights need not be read.
    with architectures_only(), torch.device("meta"):
        whole = cls(**checked(cls, {**settings, "block_indices": None}, "model.")).model
        blocks = range(len(whole.blocks()))
        indices = [index for index in blocks if names & _layout(whole, [index], is_original).keys()]
        indices_given = settings.get("block_indices") or (indices if 0 < len(indices) < len(blocks) else None)
        module = cls(**checked(cls, {**settings, "block_indices": indices_given}, "model."))
    layout = _layout(module.model, module.hparams.block_indices, is_original)
    wanted = {(name, letter) for name in layout for letter in "AB"}
    problems = [f"{name}.lora_{letter} is missing" for name, letter in sorted(wanted - halves.keys())]
    problems += [f"{name} is not a target" for name in sorted(names - layout.keys())]
    if problems:
        raise UserError(f"{path} does not fit model.backbone={settings['backbone']}: {listing(problems, 4, '; ')}.")

    weights = {}
    for name, parts in layout.items():
        for part, up in zip(parts, halves[name, "B"].tensor_split(len(parts)), strict=True):
            weights[f"model.transformer.{part}.lora_A.{ADAPTER}.weight"] = halves[name, "A"].clone()
            weights[f"model.transformer.{part}.lora_B.{ADAPTER}.weight"] = up.clone()
    check_weights(module, {**stored_state(module), **weights}, path)
    module.load_state_dict(weights, strict=False, assign=True)
    step = re.fullmatch(r"checkpoint-(\d+)", path.absolute().parent.name)
    data = {"target": "roughness_metallic"} if metadata.get(_TARGET) == "roughness_metallic" else {}
    return ImportedModel(module, None, int(step[1]) if step else 0, {}, data=data)


def _layout(backbone: Backbone, indices: list[int] | None, is_original: bool) -> dict[str, list[str]]:
    modules = backbone.adapted_modules(indices)
    return modules if is_original else {part: [part] for parts in modules.values() for part in parts}


def _settings(
    path: Path,
    metadata: Mapping[str, str],
    halves: Mapping[tuple[str, str], Tensor],
    is_original: bool,
    given: Mapping[str, Any],
) -> dict[str, Any]:
    beside = path.with_name(ARGUMENTS_NAME)
    arguments = read_json(beside) if is_original and beside.is_file() and _NOTES not in metadata else {}
    try:
        noted = {key: value for key, value in json.loads(metadata.get(_NOTES, "{}")).items() if key in _NOTED}
        alpha, by_root = stated_alpha(metadata, "transformer", path)
        alpha = arguments.get("lora_alpha") or alpha
    except (ValueError, AttributeError) as error:
        raise UserError(f"Cannot read the metadata of {path}, or the {ARGUMENTS_NAME} beside it.") from error
    if by_root:
        raise UserError(f"{path} scales its modules in a way that UltraTex's LoRAs do not.")
    ranks = {len(tensor) for (_, letter), tensor in halves.items() if letter == "A"}
    if len(ranks) != 1:
        raise UserError(f"{path} must have one rank, not {sorted(ranks)}.")
    backbone = given.get("backbone") or metadata.get("backbone") or _backbone_of({name for name, _ in halves})
    if backbone not in BACKBONES:
        raise UserError(f"{path} is for {backbone}. The backbones are: {', '.join(BACKBONES)}.")
    pretrained = given.get("pretrained", FAMILIES[backbone].published)
    return {
        **{"backbone": backbone, "pretrained": pretrained, "rank": min(ranks), "alpha": alpha, "adapter": "lora"},
        **{"resolution": 2048, "published_sampling": True, "half_precision_base": pretrained != MINIATURE},
        **{key: arguments[key] for key in ("resolution", "ref_timestep_zero") if key in arguments},
        **({"mu": arguments["krea2_mu"]} if backbone == "krea2" and "krea2_mu" in arguments else {}),
        **noted,
        **given,
    }


def _backbone_of(names: set[str]) -> str:
    if any(".img_mlp." in name for name in names):
        return "qwen21"
    return "krea2" if any(name.endswith(("attn.gate", "attn.to_gate")) for name in names) else "flux2"
