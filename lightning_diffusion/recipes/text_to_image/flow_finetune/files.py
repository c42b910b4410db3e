"""Reading other trainers' LoRAs for a flow transformer, and writing the formats that other programs read."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.export.pipeline_folder import pipeline_folder
from lightning_diffusion.models.adapters.lokr import lokr_layers
from lightning_diffusion.models.adapters.lora import adapted_layers
from lightning_diffusion.models.adapters.reading import Alias, ReadLora, lora_path, read_lora
from lightning_diffusion.models.adapters.writing import (
    ExportOptions,
    write_comfyui_dora,
    write_diffusers_lora,
    write_lokr,
    write_plain_lora,
)
from lightning_diffusion.models.families.flow_transformer import FlowTransformer
from lightning_diffusion.models.families.registry import open_family
from lightning_diffusion.models.tiny.flow_transformers import MINIATURE
from lightning_diffusion.models.weight_source import architectures_only
from lightning_diffusion.recipes.text_to_image import fine_tuning
from lightning_diffusion.training.exporting import Exporters, refuse_subclass
from lightning_diffusion.training.importing import ForeignWeights

log = logging.getLogger(__name__)

_PREFIXES = ("transformer.", "diffusion_model.", "lora_unet_", "lora_transformer_", "lycoris_", "base_model.model.", "")


def read_flow_lora(path: Path, family: FlowTransformer) -> ReadLora:
    def aliases(part: str, layer: str) -> Iterator[Alias]:
        native, place = family.native_name(layer)
        for prefix in _PREFIXES:
            yield Alias(prefix + layer)
            yield Alias(prefix + native, place, native in family.swapped_halves)

    with architectures_only():
        network = family.network()
    return read_lora(path, {"transformer": network}, aliases)


def read_foreign_lora(path: Path, settings: Mapping[str, Any]) -> ForeignWeights:
    """Reads a LoRA for the base that `settings` name."""
    family = open_family(settings.get("pretrained", MINIATURE), settings.get("family"), settings.get("base_pipeline"))
    lora = read_flow_lora(path := lora_path(path), family)
    return fine_tuning.foreign_weights(path, lora, {"targets": lora.targets["transformer"]}, {}, "transformer")


def exporters(module: Any) -> Exporters:
    formats: Exporters = {"diffusers": partial(_write_pipeline, module), "single_file": partial(_write_merged, module)}
    if module.adapter:
        formats["diffusers_lora"] = partial(_write_for_diffusers, module)
        formats["comfyui"] = partial(_export_for_comfyui, module)
    return fine_tuning.with_own_format(module, formats)


def _options(module: Any) -> ExportOptions:
    return fine_tuning.export_options(module, {"ss_base_model_version": module.family.key})


def write_for_comfyui(module: Any, out: Path) -> None:
    networks, options = fine_tuning.trained_networks(module), fine_tuning.comfyui_options(module, _options(module))
    family = module.family

    def name(part: str, layer: str) -> str:
        return f"diffusion_model.{family.native_name(layer)[0]}" if family.native_in_comfyui else f"{part}.{layer}"

    if module.adapter.kind != "lora":
        (write_comfyui_dora if module.adapter.dora else write_lokr)(networks, name, out, options)
    elif family.native_in_comfyui:
        write_plain_lora(networks, name, out, options)
    else:
        write_diffusers_lora(networks, lambda part, layer: layer, out, options)


def _export_for_comfyui(module: Any, out: Path) -> None:
    if module.adapter.dora:
        module.frozen_base.load_whole()
    write_for_comfyui(module, out)
    _warn_of_outer_layers(module)


def _write_for_diffusers(module: Any, out: Path) -> None:
    fine_tuning.refuse_lokr(module, "diffusers_lora")
    write_diffusers_lora(fine_tuning.trained_networks(module), lambda part, layer: layer, out, _options(module))
    if module.family.native_in_comfyui:
        log.warning("ComfyUI does not know diffusers' names for this model. For ComfyUI, use format=comfyui.")
    elif module.adapter.dora:
        log.warning("ComfyUI would skip this DoRA's magnitudes. For ComfyUI, use format=comfyui.")
    _warn_of_outer_layers(module)


def _warn_of_outer_layers(module: Any) -> None:
    inside = tuple(f"{blocks}." for blocks in module.family.main_blocks)
    layers = [*adapted_layers(module.model), *lokr_layers(module.model)]
    if outside := [layer for layer in layers if not layer.startswith(inside)]:
        log.warning("ComfyUI may skip layers outside the main blocks: %s.", listing(outside, 3))


def _merge(module: Any, format_name: str) -> ExportOptions:
    refuse_subclass(module, format_name)
    options = _options(module)
    fine_tuning.merge(module, options.dtype)
    options.cast_network(module.model)
    return options


def _write_merged(module: Any, out: Path) -> None:
    """Writes the transformer alone under its authors' names, as ComfyUI's `diffusion_models` folder has them."""
    _merge(module, "single_file").save(out, module.family.native_state(module.model))


def _write_pipeline(module: Any, out: Path) -> None:
    family, vae = module.family, module.codec.autoencoder.network
    text_encoder = family.text_encoder("auto")
    if any(weight.flatten()[0].isnan() for weight in text_encoder.parameters()):
        raise UserError("model.text_encoder lacks its vision part, which a pipeline needs. Use format=single_file.")
    _merge(module, "diffusers")
    with pipeline_folder(out) as folder:
        family.pipeline(text_encoder, module.model, vae, family.scheduler).save_pretrained(folder)
