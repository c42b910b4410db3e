"""`export`: a model's weights in a format that other tools read."""

import logging

import torch

from lightning_diffusion.cache.locks import exclusive
from lightning_diffusion.checkpoint.folder import find_checkpoint
from lightning_diffusion.commands.checkpoint_names import checkpoints_named, labels_of
from lightning_diffusion.commands.model_choice import load_chosen
from lightning_diffusion.commands.protected_paths import refuse_onto_inputs
from lightning_diffusion.config.compose import Composed
from lightning_diffusion.config.verbs import ExportConfig
from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.export.weights_file import is_safetensors
from lightning_diffusion.files.atomic import refuse_overwrite
from lightning_diffusion.training.run import ExportRequest

log = logging.getLogger(__name__)

_DTYPES: dict[str | None, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def run(composed: Composed) -> None:
    request = ExportConfig.parse(composed)
    paths = checkpoints_named(request.checkpoint)
    if len(paths) == 1:
        jobs = {request.out: paths[0]}
    else:
        paths, out = [find_checkpoint(path, "checkpoint") for path in paths], request.out
        ending = "" if request.format in ("diffusers", "peft") else ".safetensors"
        names = (
            out.with_stem(f"{out.stem}-{one}") if out.suffix else out / f"{one}{ending}" for one in labels_of(paths)
        )
        jobs = dict(zip(names, paths, strict=True))
    for out in jobs:
        refuse_overwrite(out, request.overwrite)
    for out, path in jobs.items():
        with exclusive(out, wait=False):
            _export(request.model_copy(update={"checkpoint": path, "out": out}))


def _export(request: ExportConfig) -> None:
    refuse_overwrite(request.out, request.overwrite)  # Another export may have had the lock.
    if request.captions and not request.metadata:
        raise UserError("captions=true adds to the metadata, so it cannot go with metadata=false.")
    if request.out.suffix == ".ckpt":
        raise UserError(f"out={request.out} would pass for a checkpoint. Give it another ending.")
    if request.format in (None, "safetensors") and request.out.suffix in (".pt", ".pth", ".bin"):
        raise UserError(f"out={request.out} would be a safetensors file. Change its ending, or format=.")
    module = load_chosen(request.checkpoint, request)
    refuse_onto_inputs(request.out, "out", module.run.config)
    if (request.dtype or not request.metadata) and not module.takes_export_options:
        raise UserError("dtype and metadata apply only to the recipes that fine-tune a text-to-image pipeline.")
    module.run.export = ExportRequest(_DTYPES.get(request.dtype), request.metadata, request.captions)
    exporters = module.exporters()
    name = request.format or next(iter(exporters))
    if name not in exporters:
        lacks_adapter = module.hparams.get("adapter") == "none"
        hint = " The adapter formats need a run with model.adapter=lora." if lacks_adapter else ""
        raise UserError(f"This model has no format {name!r}. {suggestion(name, exporters)}{hint}")
    exporters[name](request.out)
    if request.out.is_file() and is_safetensors(request.out) and request.out.suffix != ".safetensors":
        log.warning("Other tools look for the ending .safetensors, which %s lacks.", request.out)
    log.info("Wrote %s", request.out)
