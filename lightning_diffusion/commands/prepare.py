"""`prepare`: raw files to a training set."""

from pathlib import Path

from lightning_diffusion.commands.devices import inference_device
from lightning_diffusion.commands.loading import given
from lightning_diffusion.commands.recipes import recipe_defaults
from lightning_diffusion.config.build import checked, find_class
from lightning_diffusion.config.compose import Config, flatten
from lightning_diffusion.files import refuse_inside
from lightning_diffusion.training.datamodule import DiffusionData


def run(config: Config) -> None:
    target = recipe_defaults(config["recipe_name"])["data"]["_target_"]
    prepare = find_class(target, DiffusionData, "data").prepare_dataset
    source, out = Path(config["source"]), Path(config["out"])
    refuse_inside(out, "out", source, "source")
    options = checked(prepare, given(flatten({"data": config["data"], "model": config["model"]})))
    with inference_device(config["trainer"]) as device:
        prepare(source, out, device, **options)
