"""Reading other trainers' LoRAs for a flow transformer, and writing the formats that other programs read."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lightning_diffusion.errors import listing
from lightning_diffusion.export.pipeline_folder import pipeline_folder
from lightning_diffusion.models.adapters.lora import adapted_layers
from lightning_diffusion.models.adapters.reading import lora_path, read_lora
from lightning_diffusion.models.adapters.writing import ExportOptions, write_comfyui_dora, write_diffusers_lora
from lightning_diffusion.models.families.registry import open_family
from lightning_diffusion.models.tiny.flow_transformers import MINIATURE
from lightning_diffusion.models.weight_source import architectures_only
from lightning_diffusion.recipes.text_to_image import fine_tuning
from lightning_diffusion.training.exporting import Exporters, refuse_subclass
from lightning_diffusion.training.importing import ForeignWeights

log = logging.getLogger(__name__)

_PREFIXES = ("transformer.", "diffusion_model.", "lora_unet_", "lora_transformer_", "base_model.model.", "")


def read_foreign_lora(path: Path, settings: Mapping[str, Any]) -> ForeignWeights:
    """Reads a LoRA for the base that `settings` name."""
    family = open_family(settings.get("pretrained", MINIATURE), settings.get("family"), settings.get("base_pipeline"))

    def aliases(part: str, layer: str) -> Iterator[tuple[str, int]]:
        for name, place in ((layer, 0), family.native_name(layer)):
            for prefix in _PREFIXES:
                yield prefix + name, place

    with architectures_only():
        network = family.network()
    lora = read_lora(path := lora_path(path), {"transformer": network}, aliases)
    return fine_tuning.foreign_weights(path, lora, {"targets": lora.targets["transformer"]}, {}, "transformer")


def exporters(module: Any) -> Exporters:
    options = fine_tuning.export_options(module, {"ss_base_model_version": module.family.key})
    formats: Exporters = {"diffusers": partial(_write_pipeline, module, options)}
    if module.adapter:
        formats["diffusers_lora"] = partial(_write_adapter, module, options, False)
        formats["comfyui"] = partial(_write_adapter, module, options, True)
    return fine_tuning.with_own_format(module, formats)


def _write_adapter(module: Any, options: ExportOptions, for_comfyui: bool, out: Path) -> None:
    networks = fine_tuning.trained_networks(module)
    if for_comfyui and module.adapter.dora:
        module.frozen_base.load_whole()
        write_comfyui_dora(networks, lambda part, layer: f"{part}.{layer}", out, options)
    else:
        write_diffusers_lora(networks, lambda part, layer: layer, out, options)
        if module.adapter.dora:
            log.warning("ComfyUI would skip this DoRA's magnitudes. For ComfyUI, use format=comfyui.")
    inside = tuple(f"{blocks}." for blocks in module.family.main_blocks)
    if outside := [layer for layer in adapted_layers(module.model) if not layer.startswith(inside)]:
        log.warning("ComfyUI may skip layers outside the main blocks: %s.", listing(outside, 3))


def _write_pipeline(module: Any, options: ExportOptions, out: Path) -> None:
    refuse_subclass(module, "diffusers")
    fine_tuning.merge(module, options.dtype)
    options.cast_network(module.model)
    family, vae = module.family, module.codec.autoencoder.network
    pipeline = family.pipeline(family.text_encoder("auto"), module.model, vae, family.scheduler)
    with pipeline_folder(out) as folder:
        pipeline.save_pretrained(folder)
