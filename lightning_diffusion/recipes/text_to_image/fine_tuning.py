"""What the two fine-tuning recipes share: their defaults, other trainers' LoRAs, merging, and exports' metadata."""

import json
import logging
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import nn

from lightning_diffusion.config.build import checked
from lightning_diffusion.config.sections import Section
from lightning_diffusion.errors import UserError
from lightning_diffusion.export.weights_file import is_foreign_safetensors
from lightning_diffusion.models.adapters.lora import Adapter, merge_adapters
from lightning_diffusion.models.adapters.reading import ReadLora, lora_path
from lightning_diffusion.models.adapters.writing import ExportOptions
from lightning_diffusion.models.frozen_base import postponing_bases
from lightning_diffusion.models.pretrained import MINIATURES
from lightning_diffusion.training.defaults import RecipeDefaults
from lightning_diffusion.training.exporting import Exporters, description_of, write_export
from lightning_diffusion.training.importing import ForeignWeights, ImportedModel
from lightning_diffusion.training.module import MemorySavings
from lightning_diffusion.training.stored_models import check_pretrained_parts
from lightning_diffusion.training.weights import stored_state

log = logging.getLogger(__name__)

MEMORY_SAVINGS = MemorySavings(free={"half_precision_base": True}, bf16_weights=True)
_USUAL_LOKR_FACTOR = 8

LoKrFactor = PositiveInt | Literal[-1]
Dropout = Annotated[float, Field(ge=0, lt=1)]


class FineTuningDefaults(RecipeDefaults):
    def for_method(self, model: Section, data: Section) -> list[str]:
        names = ["whole_model"] if model.pretrained not in MINIATURES and model.adapter == "none" else []
        return [*names, "preservation"] if data.get("class_word") else names

    def toy_advice(self, module: Any) -> str | None:
        return "Add model.pretrained=<hub id, folder or file>." if module.hparams.pretrained in MINIATURES else None


def adapter_of(settings: MutableMapping[str, Any]) -> Adapter | None:
    """Returns the adapter that a module's `settings` describe, and writes the defaults that it takes into them."""
    if settings["adapter"] != "lokr":
        for key in filter(settings.get, ("lokr_factor", "lokr_shapes")):
            raise UserError(f"model.{key} needs model.adapter=lokr.")
    elif settings["dropout"]:
        raise UserError("model.dropout is for a LoRA or a DoRA. Leave it out with model.adapter=lokr.")
    elif not settings["lokr_shapes"]:
        settings["lokr_factor"] = settings["lokr_factor"] or _USUAL_LOKR_FACTOR
    return Adapter.of(settings)


def warn_of_high_learning_rate(module: Any) -> None:
    rate = max(group.get("lr") or 0 for group in module.trainer.optimizers[0].param_groups)
    # Optimizers that find their own step size take a learning rate of about 1.
    if module.hparams.pretrained not in MINIATURES and 1e-3 < rate < 0.5:
        log.warning("optimizer.lr=%g can ruin a pretrained model. Usual rates are 1e-4 for LoRA, else 1e-5.", rate)


def trained_networks(module: Any) -> dict[str, nn.Module]:
    """Returns the denoiser and any trained text encoders, by their names in a pipeline."""
    encoders = {name: network for name, network in module.named_children() if name in module.family.text_parts}
    return {module.family.denoiser_name: module.model, **encoders}


def pipeline_hashes(module: Any) -> dict[str, Callable[[], str]]:
    """Returns functions that hash each pretrained part of the module's pipeline."""
    family = module.family
    if not module.hparams.autoencoder:
        return family.weight_hashes([*family.text_parts, "vae"])
    return {**family.weight_hashes(family.text_parts), "model.autoencoder/vae": module.codec.autoencoder.weights_hash}


def is_foreign_lora(path: Path) -> bool:
    return is_foreign_safetensors(lora_path(path))


def foreign_weights(
    path: Path, lora: ReadLora, layers: Mapping[str, Any], stated: Mapping[str, Any], denoiser_name: str
) -> ForeignWeights:
    """Returns a LoRA's tensors under the module's names. `layers` are the settings that choose the file's layers."""
    adapter, weights = lora.adapter, {}
    for part, own in lora.weights.items():
        weights.update({f"{'model' if part == denoiser_name else part}.{name}": t for name, t in own.items()})
    sizes: dict[str, Any] = {"adapter": adapter.kind, "rank": adapter.rank, "alpha": adapter.alpha}
    if adapter.kind == "lokr":
        sizes.update(lokr_factor=None, lokr_shapes=list(map(list, adapter.lokr_shapes)))
    return ForeignWeights(path, {**sizes, **layers}, weights, stated)


def import_lora(cls: Any, source: Path, settings: Mapping[str, Any]) -> ImportedModel:
    """Builds a module of the class `cls` that has another trainer's LoRA."""
    if not is_foreign_lora(source):
        raise UserError(f"source={source} is not a LoRA as a .safetensors file, in kohya's layout or diffusers'.")
    if "pretrained" not in settings:
        raise UserError(f"A LoRA needs its base. Add model.pretrained=<the model that {source.name} is for>.")
    foreign = cls.read_foreign(source, settings)
    with postponing_bases():
        module = cls(**checked(cls, foreign.completed(settings, settings.keys()), "model."))
    foreign.load_into(module)
    return ImportedModel(module, None, 0, {}, list(foreign.untyped(settings.keys())))


def export_options(module: Any, base_notes: Mapping[str, str]) -> ExportOptions:
    """Returns the dtype and the metadata that `export` has asked for. `base_notes` describe the base model."""
    request = module.run.export
    return ExportOptions(request.dtype, {**_training_notes(module), **base_notes} if request.metadata else {})


def comfyui_options(module: Any, options: ExportOptions) -> ExportOptions:
    """Adds the model's description to the metadata, so that `sample` and the other verbs open the adapter's file."""
    if module.adapter.dora or not module.run.export.metadata:  # A DoRA's magnitudes cannot be read back from it.
        return options
    return replace(
        options, notes={**options.notes, **description_of(module, layout="adapter", step=module.progress.step)}
    )


def _training_notes(module: Any) -> dict[str, str]:
    """Returns metadata under the names of kohya's scripts and of Stability AI's model specification."""
    name, side, learnt = module.hparams.pretrained, module.hparams.resolution, module.run.notes
    notes = {
        "ss_resolution": f"({side}, {side})",
        "modelspec.resolution": f"{side}x{side}",
        "ss_steps": str(module.progress.step),
    }
    if not (Path(name).is_absolute() or Path(name).exists()):  # No local file is named.
        notes["ss_sd_model_name"] = name
    if "examples" in learnt:
        notes["ss_num_train_images"] = str(learnt["examples"])
    if module.run.export.captions and (trigger := module.run.config.data.get("trigger")):
        notes["modelspec.trigger_phrase"] = trigger
    if "tags" in learnt and module.run.export.captions:
        notes["ss_tag_frequency"] = json.dumps({"dataset": learnt["tags"]})
    return notes


def refuse_lokr(module: Any, format_name: str) -> None:
    if module.adapter.kind == "lokr":
        raise UserError(f"format={format_name} has no place for a LoKr. Use format=comfyui, or diffusers to merge it.")


def with_own_format(module: Any, formats: Exporters) -> Exporters:
    """Adds `format=safetensors` to the `formats` that other programs read. For an adapter, ComfyUI's is the default."""
    listed = " or ".join(f"format={name}" for name in formats)

    def write(out: Path) -> None:
        if not module.run.export.metadata:
            raise UserError(f"format=safetensors needs its metadata. With metadata=false, choose {listed}.")
        write_export(module, out, ExportOptions(module.run.export.dtype).cast(stored_state(module)))
        log.info("Only this program reads format=safetensors. Others read %s.", listed)

    default = {"comfyui": formats["comfyui"]} if module.adapter else {}
    return {**default, "safetensors": write, **formats}


def merge(module: Any, dtype: torch.dtype | None = None) -> None:
    """Merges the adapters in place, which spares a copy of the base and leaves the module fit only for sampling.

    A base that is held in bf16 is first cast to fp32, unless the result is to be in bf16 too.
    """
    check_pretrained_parts(module)
    if dtype in (torch.float16, torch.float32):
        for weight in module.parameters():
            weight.data = weight.data.float()
    if module.frozen_base:
        module.frozen_base.load_whole()
    for network in trained_networks(module).values():
        merge_adapters(network)
