"""Building a run's data module, module and callbacks from its configuration, for `train` and `plan`."""

import torch
from lightning import Callback

from lightning_diffusion.commands.protected_paths import refuse_inside_data
from lightning_diffusion.commands.recipes import refuse_other_recipes_data
from lightning_diffusion.config.build import build, checked, settings_of
from lightning_diffusion.config.origin import Origin
from lightning_diffusion.config.schema import TrainConfig
from lightning_diffusion.data.captioned.kohya_toml import is_toml
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.frozen_base import postponing_bases
from lightning_diffusion.training.acceleration import accelerate
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.optimization import optimizer_factory
from lightning_diffusion.training.run import Run


def build_data(config: TrainConfig, origin: Origin) -> tuple[DiffusionData, TrainConfig]:
    """Returns the data module, which has read nothing yet, and `config` with what a TOML dataset file decides."""
    optimizer_factory(config.optimizer)  # Its keys are checked first, since reading the data can take long.
    refuse_other_recipes_data(config.data)
    if has_subsets := is_toml(config.data.get("root")) and "overrides" in config.data:
        typed = [key.replace("condition_dropout", "data.caption_dropout") for key in origin.typed]
        names = [key.removeprefix("data.") for key in typed if key.startswith("data.")]
        config = config.with_section("data", {"overrides": list(dict.fromkeys([*config.data.overrides, *names]))})
    data = build(config.data, DiffusionData, "data", seed=config.seed)
    refuse_inside_data(config.run_dir, "run_dir", config)
    return data, config.with_section("data", {"batch_size": data.batch_size}) if has_subsets else config


def completed_by(data: DiffusionData, config: TrainConfig) -> TrainConfig:
    """Reads the data, and returns `config` with the model's and the previews' settings that it decides."""
    config = config.with_section("model", data.model_settings(settings_of(config.model, "model")))
    return config.with_section("sample", data.sample_settings(config.sample))


def with_batch_for(data: DiffusionData, config: TrainConfig, origin: Origin, batches_per_step: int) -> TrainConfig:
    """Lowers a default batch size until a step has no more examples than the data has."""
    if origin.gives("data.batch_size") or data.states_batch_size or config.published_batch_size:
        return config
    data.batch_size = min(data.batch_size, max(1, len(data.splits[0].indices) // batches_per_step))
    return config.with_section("data", {"batch_size": data.batch_size})


def build_module(config: TrainConfig, origin: Origin, data: DiffusionData, compile: bool | str) -> DiffusionModule:
    """Builds the module. Its `run.config` also has the settings that its constructor has worked out."""
    torch.manual_seed(config.seed)  # The same on every rank, so that all start from the same weights.
    with postponing_bases():
        module = build(config.model, DiffusionModule, "model")
    config = config.with_section("model", module.hparams)
    module.run = Run(config, make_optimizer=optimizer_factory(config.optimizer), data=data, origin=origin)
    checked(module.sampling_type, config.sample, "sample.")
    try:
        module.sampling()
    except UserError as error:
        # The message spells its first key as the verb `sample` does, without the section.
        if str(error).partition("=")[0].partition(" ")[0] in config.sample:
            raise UserError(f"sample.{error}") from error
        raise
    return accelerate(module, compile=compile, activation_checkpointing=config.activation_checkpointing)


def configured_callbacks(config: TrainConfig) -> list[Callback]:
    return [build(section, Callback, f"callbacks.{name}") for name, section in config.callbacks.items() if section]
