"""Importing and exporting the `<step>.pt` checkpoints of Anima-Lab/MaskDiT."""

import argparse
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_diffusion.config.build import checked
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.tensors import read_torch_file, write_torch_file
from lightning_diffusion.models.encoders.autoencoder import DEFAULT_AUTOENCODER
from lightning_diffusion.recipes.maskdit.architecture import BLOCK_OPTIONS, SIZES
from lightning_diffusion.training.importing import ImportedModel
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.weights import check_weights, load_weights, trainable_parameters

State = dict[str, Tensor]


def read(cls: type[DiffusionModule], source: Path, given: Mapping[str, Any]) -> ImportedModel:
    content = read_torch_file(source, [argparse.Namespace])
    content = content if isinstance(content, dict) else {}
    if "format_version" in content:
        raise UserError(f"{source} is already one of our checkpoints. Use it as checkpoint= or init_from=.")
    states = {name: without_wrappers(content[name]) for name in ("model", "ema") if isinstance(content.get(name), dict)}
    states = states or {"model": without_wrappers(content)}  # a bare state dict
    weights = states.get("model") or states.get("ema") or {}
    try:
        settings = _settings_from(weights)
    except (KeyError, ValueError, IndexError, AttributeError) as error:
        raise UserError(f"{source} is not a MaskDiT checkpoint: it has no usable {error}.") from error
    settings.update(given)
    fill_in_heads(settings)

    module = cls(**checked(cls, settings, "model."))
    for name, state in states.items():
        check_weights(module, state, f"{source} ({name})")
    load_weights(module, weights, source)
    ema = {name: states["ema"][name] for name in trainable_parameters(module)} if "ema" in states else None
    step, moments = _optimizer_state(content.get("opt"), weights, source)
    return ImportedModel(module, ema, step or (int(source.stem) if source.stem.isdecimal() else 0), moments)


def write(weights: State, settings: Mapping[str, Any], out: Path) -> None:
    """Writes a checkpoint for upstream, which samples from `ema` and fine-tunes from both keys. They share storage."""
    foreign = [f"model.{key}=true" for key in (*BLOCK_OPTIONS, "diffusers_frequencies") if settings[key]]
    if settings["internal_weight"]:
        foreign.append("model.internal_weight")
    if settings["objective"] == "flow":
        foreign.append("model.objective=flow")
    if foreign:
        raise UserError(f"The original's code cannot run a model with {' '.join(foreign)}. Use format=safetensors.")
    if out.suffix == ".safetensors":
        raise UserError(f"out={out} would be a PyTorch file, as the original's are. Give it the ending .pt.")
    write_torch_file(out, {"model": weights, "ema": weights})


def without_wrappers(state: Mapping[Any, Any]) -> State:
    return {re.sub(r"^(_orig_mod\.|module\.)+", "", str(name)): tensor for name, tensor in state.items()}


def _settings_from(weights: State) -> dict[str, Any]:
    def depth(stack: str) -> int:
        return len({name.split(".")[2] for name in weights if name.startswith(f"model.{stack}.")})

    width, channels, patch, _ = weights["model.x_embedder.proj.weight"].shape
    pad_cls_token = "model.cls_token" in weights
    tokens = weights["model.pos_embed"].shape[1] - pad_cls_token
    labels = weights.get("model.y_embedder.embedding_table.weight")
    decoder = weights.get("model.decoder_pos_embed")
    settings: dict[str, Any] = {
        "channels": channels,
        "resolution": math.isqrt(tokens) * patch,
        "classes": 0 if labels is None else labels.shape[1],
        "patch": patch,
        "width": width,
        "depth": depth("blocks"),
        "pad_cls_token": pad_cls_token,
        "use_decoder": decoder is not None,
        "autoencoder": DEFAULT_AUTOENCODER if channels == 4 else None,
    }
    if decoder is not None:
        settings["decoder_width"], settings["decoder_depth"] = decoder.shape[2], depth("decoder_blocks")
        settings["direct_cls_token"] = decoder.shape[1] > tokens
        settings["mae_loss_coef"] = 0.1 if "model.mask_token" in weights else 0.0
    return settings


def fill_in_heads(settings: dict[str, Any]) -> None:
    """Sets the head counts, which weights do not show, from the matching published size. Other sizes must give them."""
    missing = []
    sizes = [size for name, size in SIZES.items() if name != "tiny"]
    for part, first in [("", 0), ("decoder_", 3)][: 2 if settings["use_decoder"] else 1]:
        if settings.get(f"{part}heads") is None:
            published = {size[first : first + 2]: size[first + 2] for size in sizes}
            settings[f"{part}heads"] = published.get((settings[f"{part}width"], settings[f"{part}depth"]))
            if settings[f"{part}heads"] is None:
                missing.append(f"model.{part}heads=...")
    if missing:
        raise UserError(f"This is not a published size, and weights do not show head counts. Add {' '.join(missing)}")


def _optimizer_state(saved: Any, weights: State, source: Path) -> tuple[int, dict[str, dict[str, Tensor]]]:
    """Returns the step and Adam's moments by parameter name.

    Entry i belongs to the i-th key of the state dict. Apex keeps the step in the parameter group.
    """
    if not saved:
        return 0, {}
    names, moments = list(weights), {}
    try:
        group_step = saved["param_groups"][0].get("step", 0)
        for index, entry in saved["state"].items():
            if not entry["exp_avg"].shape == entry["exp_avg_sq"].shape == weights[names[index]].shape:
                raise ValueError(f"the moments of {names[index]} have another shape")
            step = torch.tensor(float(entry.get("step", group_step)))
            moments[names[index]] = {"step": step, "exp_avg": entry["exp_avg"], "exp_avg_sq": entry["exp_avg_sq"]}
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"The optimizer state in {source} does not fit its weights: {error}.") from error
    return max((int(entry["step"]) for entry in moments.values()), default=0), moments
