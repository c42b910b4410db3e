"""Reading other trainers' LoRAs for Stable Diffusion, and writing the formats that other programs read."""

import logging
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lightning_diffusion.errors import UserError
from lightning_diffusion.export.pipeline_folder import pipeline_folder
from lightning_diffusion.models.adapters.lora import adaptable_layers, named_by
from lightning_diffusion.models.adapters.reading import lora_path, read_lora
from lightning_diffusion.models.adapters.writing import (
    ExportOptions,
    Naming,
    write_comfyui_dora,
    write_diffusers_lora,
    write_kohya_lora,
    write_lokr,
)
from lightning_diffusion.models.families import single_file
from lightning_diffusion.models.families.ddpm_schedule import ddim_scheduler
from lightning_diffusion.models.families.stable_diffusion import PipelineText, StableDiffusion
from lightning_diffusion.models.weight_source import architectures_only
from lightning_diffusion.recipes.text_to_image import fine_tuning
from lightning_diffusion.training.exporting import Exporters, refuse_subclass
from lightning_diffusion.training.importing import ForeignWeights

log = logging.getLogger(__name__)

ATTENTION, TEXT_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0"), ("q_proj", "k_proj", "v_proj", "out_proj")
# The layers that kohya's scripts adapt.
KOHYA_TARGETS = {
    "targets": (*ATTENTION, "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"),
    "text_targets": (*TEXT_ATTENTION, "fc1", "fc2"),
}
_COUNT = re.compile("[1-9][0-9]{0,2}")
_NOTES = {"clip_skip": "ss_clip_skip", "max_tokens": "ss_max_token_length"}


def read_foreign_lora(path: Path, settings: Mapping[str, Any]) -> ForeignWeights:
    """Reads a LoRA for the base that `settings` name."""
    family = StableDiffusion.of({"pretrained": "miniature", **settings})
    text = PipelineText(family)
    with architectures_only():
        encoders = {f"text_encoder{end}": part for end, part in zip(text.suffixes, text.load(), strict=True)}
        networks = {"unet": family.network(), **encoders}
    lora = read_lora(path := lora_path(path), networks, partial(family.aliases, unet=networks["unet"]))
    if "unet" not in lora.targets:
        raise UserError(f"{path} adapts no layer of the UNet, which this recipe always trains.")
    # Layers that only one of two text encoders has in the file start afresh in the other.
    of_text = sorted({name for part, names in lora.targets.items() if part != "unet" for name in names})
    found: dict[str, Any] = {"targets": lora.targets["unet"], **({"text_targets": of_text} if of_text else {})}
    for key, targets in found.items():
        parts = [networks["unet"]] if key == "targets" else encoders.values()
        layers = [name for network in parts for name in adaptable_layers(network)]
        if settings.get(key) == "kohya" and named_by(layers, KOHYA_TARGETS[key]) == named_by(layers, targets):
            found[key] = "kohya"
    if of_text:
        found["train_text_encoder"] = True
    return fine_tuning.foreign_weights(path, lora, found, _stated_settings(lora.notes, family), "unet")


def _stated_settings(notes: Mapping[str, str], family: StableDiffusion) -> dict[str, Any]:
    """Returns what a LoRA's metadata says of how it was trained."""
    stated = {key: int(notes[note]) for key, note in _NOTES.items() if _COUNT.fullmatch(notes.get(note, ""))}
    if stated.get("clip_skip", 0) < 2 or family.xl:  # kohya's scripts record a clip skip for SDXL, without using it.
        stated.pop("clip_skip", None)
    return stated


def exporters(module: Any) -> Exporters:
    names = ["diffusers", "single_file"]
    if module.adapter:
        names += ["diffusers_lora", "kohya", "comfyui"]
    options = fine_tuning.export_options(module, _base_notes(module))
    return fine_tuning.with_own_format(module, {name: partial(_write, module, name, options) for name in names})


def _predicts_v(module: Any) -> bool:
    return module.objective.prediction == "v_prediction"


def _base_notes(module: Any) -> dict[str, str]:
    version, architecture = module.family.version(module.model)
    return {
        "ss_base_model_version": version,
        "modelspec.architecture": f"{architecture}/lora" if module.adapter else architecture,
        "modelspec.prediction_type": "v" if _predicts_v(module) else "epsilon",
        **{note: str(module.hparams[key]) for key, note in _NOTES.items() if module.hparams[key]},
    }


def _write(module: Any, name: str, options: ExportOptions, out: Path) -> None:
    networks, family = fine_tuning.trained_networks(module), module.family
    if name in ("diffusers", "single_file"):
        refuse_subclass(module, name)
    if name == "diffusers":
        with pipeline_folder(out) as folder:
            _merged_pipeline(module, options).save_pretrained(folder)
    elif name == "single_file":
        notes = {key: note.removesuffix("/lora") for key, note in options.notes.items()}
        single_file.write(_merged_pipeline(module, options), out, notes)
    elif name == "diffusers_lora":
        fine_tuning.refuse_lokr(module, name)
        write_diffusers_lora(networks, family.diffusers_name, out, options)
    elif name == "kohya" and module.adapter.kind != "lokr":
        write_kohya_lora(networks, _kohya_naming(module), module.adapter, out, options)
    else:
        if module.adapter.dora:
            module.frozen_base.load_whole()
        write_for_comfyui(module, out)
    for advice in _advice(module, name):
        log.warning(advice)


def _kohya_naming(module: Any) -> Naming:
    return partial(module.family.kohya_name, xl_unet=module.model if module.family.xl else None)


def write_for_comfyui(module: Any, out: Path) -> None:
    networks, naming = fine_tuning.trained_networks(module), _kohya_naming(module)
    options = fine_tuning.comfyui_options(module, fine_tuning.export_options(module, _base_notes(module)))
    if module.adapter.kind == "lora":
        write_kohya_lora(networks, naming, module.adapter, out, options)
    else:
        (write_comfyui_dora if module.adapter.dora else write_lokr)(networks, naming, out, options)


def _advice(module: Any, name: str) -> Iterator[str]:
    """Yields warnings about the settings that another program needs but cannot read from the file."""
    if name == "diffusers_lora":
        yield "This file is for diffusers: ComfyUI would load none of its UNet layers. It reads format=comfyui."
    if name == "single_file":
        is_unstated = not module.family.xl  # ComfyUI reads the v_pred marker only for SDXL.
    else:
        is_unstated = name != "diffusers" and module.family.schedule()["prediction_type"] == "epsilon"
    if is_unstated and _predicts_v(module):
        yield "The model predicts v, which ComfyUI cannot tell from this file. Add a ModelSamplingDiscrete node."
    if (skip := module.hparams.clip_skip or 1) > 1:
        yield f"It needs clip skip {skip}: that is {-skip} in ComfyUI, and clip_skip={skip - 1} in diffusers."


def _merged_pipeline(module: Any, options: ExportOptions) -> Any:
    settings, vae = module.hparams, module.codec.autoencoder.network
    fine_tuning.merge(module, options.dtype)
    module.model.register_to_config(sample_size=settings.resolution // module.factor)
    if settings.autoencoder and settings.latent_scale_from == "base":
        vae.register_to_config(**module.family.latent_settings())
    for network in (module.model, module.text.network, vae):
        options.cast_network(network)
    return module.family.pipeline(module.model, vae, module.text, ddim_scheduler(settings.scheduler))
