"""`import`: converts an upstream project's checkpoint, or another trainer's LoRA or configuration, to our formats."""

import logging
from dataclasses import asdict

from lightning_diffusion.cache.locks import exclusive
from lightning_diffusion.checkpoint.folder import LAST
from lightning_diffusion.checkpoint.format import Checkpoint, header
from lightning_diffusion.checkpoint.run_folder import RunFolder
from lightning_diffusion.commands.import_job import import_job, is_configuration
from lightning_diffusion.commands.protected_paths import refuse_onto_inputs
from lightning_diffusion.commands.recipes import recipe_defaults
from lightning_diffusion.config.arguments import key_kinds
from lightning_diffusion.config.build import find_class
from lightning_diffusion.config.compose import Composed
from lightning_diffusion.config.schema import TrainConfig
from lightning_diffusion.config.verbs import ImportConfig
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import refuse_overwrite
from lightning_diffusion.files.tensors import write_torch_file
from lightning_diffusion.models.pretrained import lasting_name
from lightning_diffusion.training.importing import ImportedModel, ImportsOriginals
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.stepping import Progress
from lightning_diffusion.training.weights import stored_state, trainable_parameters

log = logging.getLogger(__name__)


def run(composed: Composed) -> None:
    request = ImportConfig.parse(composed)
    refuse_onto_inputs(request.out, "out", TrainConfig(model=request.model))
    with exclusive(request.out, wait=False):
        if is_configuration(request.source):
            import_job(request)
        else:
            _import(request)


def _import(request: ImportConfig) -> None:
    cls = find_class(recipe_defaults(request.recipe_name).model.class_path, DiffusionModule, "model")
    if not isinstance(cls, ImportsOriginals):
        raise UserError("This recipe has no original checkpoint format to import.")
    path = request.out
    if path.suffix == ".ckpt":
        refuse_overwrite(path, request.overwrite and path.resolve() != request.source.resolve())
    elif path.suffix in (".pt", ".pth", ".safetensors"):
        raise UserError(f"out={path} must end in .ckpt, or be a folder.")
    else:
        folder = RunFolder(path)
        if folder.config.exists() or any(folder.checkpoints.glob("*.ckpt")):
            raise UserError(f"out={path} already holds a run. Choose another folder, or a file ending in .ckpt.")
        path = folder.checkpoints / LAST

    settings = request.model.given
    settings.update({key: lasting_name(str(settings[key])) for key in settings.keys() & key_kinds().paths})
    original = cls.import_original(request.source, settings)
    config = TrainConfig(recipe=request.recipe_name, read_from_file=list(original.read_keys))
    original.module.run.config = config.with_section("data", original.data)
    write_torch_file(path, _checkpoint(original))
    parts = [
        "weights",
        *(["their average"] if original.ema else []),
        *(["optimizer state"] if original.moments else []),
    ]
    log.info("Imported step %s (%s) to %s", f"{original.step:,}", ", ".join(parts), request.out)


def _checkpoint(original: ImportedModel) -> Checkpoint:
    module = original.module
    identity = {f"model.{key}": module.hparams[key] for key in module.architecture_keys}
    names = list(trainable_parameters(module))
    optimizer = {
        "state": {index: original.moments[name] for index, name in enumerate(names) if name in original.moments},
        "param_groups": [{"params": list(range(len(names)))}],
    }
    progress = asdict(Progress(step=original.step, updates=original.step))
    return {
        **header(module.run.config_of(module).plain(), {"recipe": module.run.config.recipe, **identity}, progress, {}),
        "state_dict": stored_state(module),
        "hyper_parameters": dict(module.hparams),
        "optimizer_states": [optimizer],
        "lr_schedulers": [],
        "callbacks": {},
        **({"ema": original.ema} if original.ema else {}),
    }
