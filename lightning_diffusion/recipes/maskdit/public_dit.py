"""Importing the checkpoints of DiT, SiT and REPA, and diffusers' DiT folders.

Their conventions are folded into the weights, exactly: the null class's embedding, and SiT's reversed time.
"""

import argparse
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_diffusion.config.build import checked
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.tensors import load_tensors, read_torch_file
from lightning_diffusion.models.encoders.autoencoder import DEFAULT_AUTOENCODER, Autoencoder
from lightning_diffusion.models.pretrained import lasting_name, load_pretrained, read_first, read_index
from lightning_diffusion.recipes.maskdit.layers import position_table
from lightning_diffusion.recipes.maskdit.original import fill_in_heads, without_wrappers
from lightning_diffusion.training.importing import ImportedModel
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.weights import check_weights, load_weights, trainable_parameters

log = logging.getLogger(__name__)

State = dict[str, Tensor]

_LABELS, _OUTPUT = "y_embedder.embedding_table.weight", "final_layer.linear."
_DIFFUSERS_NAMES = {
    r"transformer_blocks\.0\.norm1\.emb\.timestep_embedder\.linear_1": "t_embedder.mlp.0",
    r"transformer_blocks\.0\.norm1\.emb\.timestep_embedder\.linear_2": "t_embedder.mlp.2",
    r"transformer_blocks\.0\.norm1\.emb\.class_embedder": "y_embedder",
    **{"transformer_blocks": "blocks", r"norm1\.linear": "adaLN_modulation.1", r"attn1\.to_out\.0": "attn.proj"},
    **{r"ff\.net\.0\.proj": "mlp.fc1", r"ff\.net\.2": "mlp.fc2", r"pos_embed\.proj": "x_embedder.proj"},
    **{"proj_out_1": "final_layer.adaLN_modulation.1", "proj_out_2": "final_layer.linear"},
}


class _Found(NamedTuple):
    project: str  # DiT, SiT or REPA
    states: Mapping[str, State]  # `model`, `ema` or both, under DiT's names
    settings: Mapping[str, Any]
    step: int = 0


def read(cls: type[DiffusionModule], source: Path, given: Mapping[str, Any]) -> ImportedModel | None:
    """Returns the model in `source`, or None if that is a file of some other kind."""
    if not source.exists() and len(source.parts) != 2:  # It is no hub id either.
        return None
    is_file = source.is_file() or source.suffix in (".pt", ".pth", ".ckpt", ".safetensors")
    found = _in_file(source, given) if is_file else _in_pipeline(lasting_name(source.as_posix()))
    if found is None:
        return None
    try:
        detected = {**_settings_of(found), **found.settings}
        states = {name: _converted(state, found.project, detected) for name, state in found.states.items()}
    except (KeyError, ValueError, IndexError, RuntimeError) as error:
        raise UserError(f"{source} is not a whole {found.project} checkpoint: {error}.") from error
    if given.get("objective", detected["objective"]) != detected["objective"]:
        raise UserError(
            f"{source} is {found.project}'s, whose objective is {detected['objective']}. Leave that key out."
        )
    settings = {**detected, **given}
    fill_in_heads(settings)
    module = cls(**checked(cls, settings, "model."))
    for name, state in states.items():
        check_weights(module, state, f"{source} ({name})")
    load_weights(module, states.get("model") or states["ema"], source)
    ema = {name: states["ema"][name] for name in trainable_parameters(module)} if "ema" in states else None
    log.info("Read it as a checkpoint of %s, with model.objective=%s.", found.project, settings["objective"])
    return ImportedModel(module, ema, found.step, {}, list(settings))


def _in_file(path: Path, given: Mapping[str, Any]) -> _Found | None:
    is_safetensors = path.suffix == ".safetensors"
    content: Any = load_tensors(path)[0] if is_safetensors else read_torch_file(path, [argparse.Namespace])
    if not isinstance(content, dict):
        return None
    states = {name: without_wrappers(content[name]) for name in ("model", "ema") if isinstance(content.get(name), dict)}
    states = states or {"model": without_wrappers(content)}
    first = next(iter(states.values()))
    if "x_embedder.proj.weight" not in first:
        return None
    arguments = getattr(content.get("args"), "__dict__", {})
    for key, usual in (("path_type", ("linear",)), ("prediction", ("velocity", "v"))):
        if str(arguments.get(key, usual[0])).lower() not in usual:
            raise UserError(
                f"{path} was trained with {key}={arguments[key]}. Only a linear path's velocity is supported."
            )
    if any(name.endswith("q_norm.weight") for name in first):
        raise UserError(f"{path} was trained with --qk-norm, whose LayerNorm is not supported.")
    if any(name.startswith("projectors.") for name in first):
        project = "REPA"
    elif arguments:
        project = "SiT" if "path_type" in arguments else "DiT"
    elif named := re.match("[DS]iT-", path.name):  # as their authors publish them
        project = named[0][:3]
    elif given.get("objective") in ("ddpm", "flow"):
        project = "DiT" if given["objective"] == "ddpm" else "SiT"
    else:
        raise UserError(f"{path} may be DiT's or SiT's. Add model.objective=ddpm for DiT, or flow for SiT.")
    step = content.get("steps")
    return _Found(
        project, states, {}, step if isinstance(step, int) else int(path.stem) if path.stem.isdecimal() else 0
    )


def _in_pipeline(name: str) -> _Found:
    from diffusers import DDIMScheduler, DiTTransformer2DModel

    if (kind := read_index(name, "source").get("_class_name")) != "DiTPipeline":
        raise UserError(f"source={name} is a {kind}, and not a DiTPipeline.")
    schedule = read_first(DDIMScheduler.load_config, name, "source", ["scheduler"])[0]
    usual = {"beta_start": 1e-4, "beta_end": 0.02, "beta_schedule": "linear", "num_train_timesteps": 1000}
    for key, value in {**usual, "prediction_type": "epsilon"}.items():
        if schedule.get(key, value) != value:
            raise UserError(f"source={name} has a scheduler with {key}={schedule[key]}, and DiT's has {value}.")
    network = load_pretrained(DiTTransformer2DModel, name, "source", "transformer")
    if network.config.activation_fn != "gelu-approximate":
        raise UserError(f"source={name} has activation_fn={network.config.activation_fn}, unlike DiT.")
    config, space = network.config, Autoencoder(name, key="source").latent_space()
    state = _under_dits_names(network.state_dict(), name)
    state["pos_embed"] = position_table(config.sample_size // config.patch_size, network.inner_dim)
    settings = {"heads": config.num_attention_heads, "diffusers_frequencies": True, "autoencoder": name}
    return _Found("DiT", {"model": state}, {**settings, "latent_scale": space.scale, "latent_shift": space.shift})


def _under_dits_names(state: State, origin: str) -> State:
    renamed = {}
    for name, tensor in state.items():
        first = re.sub(r"(?<=blocks\.)\d+", "0", name)
        if ".norm1.emb." in name and name != first:  # diffusers repeats the embedders in every block.
            if not torch.equal(tensor, state[first]):
                raise UserError(f"source={origin} has trained each block's embedders apart, and DiT shares one.")
            continue
        if re.search(r"attn1\.to_[qkv]\.", name):
            tensor = torch.cat([state[re.sub(r"to_[qkv]\.", f"to_{letter}.", name)] for letter in "qkv"])
            name = re.sub(r"attn1\.to_[qkv]", "attn.qkv", name)
        for theirs, ours in _DIFFUSERS_NAMES.items():
            name = re.sub(theirs, ours, name)
        renamed[name] = tensor
    return renamed


def _settings_of(found: _Found) -> dict[str, Any]:
    state = next(iter(found.states.values()))
    width, channels, patch, _ = state["x_embedder.proj.weight"].shape
    is_ddpm = found.project == "DiT"
    return {
        **{"channels": channels, "resolution": math.isqrt(state["pos_embed"].shape[1]) * patch, "patch": patch},
        **{"width": width, "depth": len({name.split(".")[1] for name in state if name.startswith("blocks.")})},
        **{"classes": len(state[_LABELS]) - 1, "use_decoder": False, "mask_ratio": 0.0},
        "objective": "ddpm" if is_ddpm else "flow",
        "time_distribution": "logit_normal" if is_ddpm else "uniform",
        "learn_variance": is_ddpm and len(state[f"{_OUTPUT}bias"]) == 2 * patch**2 * channels,
        "autoencoder": DEFAULT_AUTOENCODER if channels == 4 else None,
    }


def _converted(theirs: State, project: str, settings: Mapping[str, Any]) -> State:
    state = {name: tensor.float() for name, tensor in theirs.items() if not name.startswith("projectors.")}
    # Our null class is zero, so theirs moves into the bias of the time's embedding, which is added to every class's.
    labels = state[_LABELS]
    state[_LABELS] = (labels[:-1] - labels[-1]).T.contiguous()
    state["t_embedder.mlp.2.bias"] = state["t_embedder.mlp.2.bias"] + labels[-1]
    if project == "SiT":
        state["t_embedder.mlp.0.weight"] = _for_reversed_time(state["t_embedder.mlp.0.weight"])
        for name in (f"{_OUTPUT}weight", f"{_OUTPUT}bias"):  # It has channels for a variance, which it never uses.
            velocity = state[name].unflatten(0, (settings["patch"] ** 2, -1))[:, : settings["channels"]]
            state[name] = -velocity.flatten(0, 1)
    return {f"model.{name}": tensor for name, tensor in state.items()}


def _for_reversed_time(weight: Tensor) -> Tensor:
    """Returns the matrix that gives for the cosines and sines of f·t what `weight` gives for those of f·(1 − t)."""
    frequencies = torch.exp(-math.log(10000) / 128 * torch.arange(128))
    cosine, sine, (of_cosines, of_sines) = frequencies.cos(), frequencies.sin(), weight.chunk(2, 1)
    return torch.cat([of_cosines * cosine + of_sines * sine, of_cosines * sine - of_sines * cosine], 1)
