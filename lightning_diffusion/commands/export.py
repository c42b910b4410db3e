"""`export`: a model's weights in a format that other tools read."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from lightning_diffusion.cache.locks import exclusive
from lightning_diffusion.commands.model_choice import ModelChoice
from lightning_diffusion.commands.protected_paths import refuse_onto_inputs
from lightning_diffusion.config.build import take
from lightning_diffusion.config.compose import Config
from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.export.weights_file import is_safetensors
from lightning_diffusion.files.atomic import refuse_overwrite
from lightning_diffusion.recipes.text_to_image.fine_tuning import FineTuningModule

log = logging.getLogger(__name__)

_DTYPES: dict[str | None, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class ExportSettings:
    format: str
    out: Path
    overwrite: bool
    dtype: Literal["fp16", "bf16", "fp32"] | None = None
    metadata: bool = True
    captions: bool = False


def run(config: Config) -> None:
    request, choice = take(ExportSettings, config), take(ModelChoice, config)
    with exclusive(request.out, wait=False):
        _export(request, choice)


def _export(request: ExportSettings, choice: ModelChoice) -> None:
    refuse_overwrite(request.out, request.overwrite)
    if request.captions and not request.metadata:
        raise UserError("captions=true adds to the metadata, so it cannot go with metadata=false.")
    if request.out.suffix == ".ckpt":
        raise UserError(f"out={request.out} would pass for a checkpoint. Give it another ending.")
    if request.out.suffix in ((".pt", ".pth", ".bin") if request.format == "safetensors" else ()):
        raise UserError(f"out={request.out} would be a safetensors file. Change its ending, or format=.")
    module = choice.load()
    refuse_onto_inputs(request.out, "out", module.config)
    module.run.export_captions = request.captions
    if request.dtype is None and request.metadata:
        exporters = module.exporters()
    elif isinstance(module, FineTuningModule):
        exporters = module.exporters(_DTYPES.get(request.dtype), request.metadata)
    else:
        raise UserError("dtype and metadata apply only to the recipes that fine-tune a text-to-image pipeline.")
    if request.format not in exporters:
        hint = " The adapter formats need a run with model.adapter=lora." * (module.hparams.get("adapter") == "none")
        raise UserError(f"This model has no format {request.format!r}. {suggestion(request.format, exporters)}{hint}")
    exporters[request.format](request.out)
    if request.out.is_file() and is_safetensors(request.out) and request.out.suffix != ".safetensors":
        log.warning("Other tools look for the ending .safetensors, which %s lacks.", request.out)
    log.info("Wrote %s", request.out)
