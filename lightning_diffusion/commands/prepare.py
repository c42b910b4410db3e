"""`prepare`: raw files to a training set."""

from pathlib import Path

from lightning_diffusion.commands.inference import inference
from lightning_diffusion.commands.model_choice import given
from lightning_diffusion.commands.recipes import recipe_defaults
from lightning_diffusion.config.build import checked, find_class
from lightning_diffusion.config.compose import Config, flatten
from lightning_diffusion.distributed.placement import Placement
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import refuse_inside
from lightning_diffusion.training.datamodule import DiffusionData


def run(config: Config) -> None:
    if Placement.of(config["trainer"]).world_size > 1:
        raise UserError("prepare writes from one process. Run it as a single task.")
    target = recipe_defaults(config["recipe_name"])["data"]["_target_"]
    prepare = find_class(target, DiffusionData, "data").prepare_dataset
    source, out = Path(config["source"]), Path(config["out"])
    refuse_inside(out, "out", source, "source")
    options = checked(prepare, given(flatten({"data": config["data"], "model": config["model"]})))
    with inference(config["trainer"]) as runtime:
        prepare(source, out, runtime.device, **options)
