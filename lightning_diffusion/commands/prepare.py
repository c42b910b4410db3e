"""`prepare`: turns raw files into a training set."""

from lightning_diffusion.commands.inference import inference
from lightning_diffusion.commands.recipes import recipe_defaults
from lightning_diffusion.config.build import checked, find_class
from lightning_diffusion.config.compose import Composed, flatten
from lightning_diffusion.config.verbs import PrepareConfig
from lightning_diffusion.distributed.placement import Placement
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import refuse_inside
from lightning_diffusion.training.datamodule import DiffusionData


def run(composed: Composed) -> None:
    config = PrepareConfig.parse(composed)
    if Placement.of(dict(config.trainer)).world_size > 1:
        raise UserError("prepare writes from one process. Run it as a single task.")
    prepare = find_class(recipe_defaults(config.recipe_name).data.class_path, DiffusionData, "data").prepare_dataset
    refuse_inside(config.out, "out", config.source, "source")
    options = checked(prepare, flatten({"data": config.data.given, "model": config.model.given}))
    with inference(config.trainer) as runtime:
        prepare(config.source, config.out, runtime.device, **options)
