"""From `train`'s configuration to its data, module and callbacks, which `plan` builds too."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from lightning import Callback
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lightning_diffusion.callbacks.monitor import Mode
from lightning_diffusion.commands.defaults import apply_defaults
from lightning_diffusion.commands.protected_paths import refuse_inside_data
from lightning_diffusion.commands.recipes import refuse_other_recipes_data
from lightning_diffusion.config.arguments import key_kinds
from lightning_diffusion.config.build import Fraction, build, checked, settings_of, take
from lightning_diffusion.config.compose import Config, no_recipe
from lightning_diffusion.config.origin import Origin
from lightning_diffusion.config.trust import modules_named_in, trust
from lightning_diffusion.data.captioned.kohya_toml import is_toml
from lightning_diffusion.models.frozen_base import postponing_bases
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.run import Run


@dataclass(frozen=True)
class RunSettings:
    """The top-level keys of conf/train.yaml."""

    run_dir: Path
    seed: NonNegativeInt
    init_from: Path | None
    init_optimizer: bool
    save_every: NonNegativeInt
    keep_checkpoints: PositiveInt | None
    sharded_checkpoints: bool
    save_in_background: bool
    stall_timeout: NonNegativeFloat | None
    keep_best: bool | NonNegativeInt
    log_every: NonNegativeInt
    eval_every: NonNegativeInt
    compile: bool | str
    activation_checkpointing: bool
    fp16_loss_scale: PositiveFloat
    tf32: bool
    monitor: str | None
    monitor_mode: Mode
    requeue: bool
    published_batch_size: PositiveInt | None
    allow_changes: list[str]
    trust: list[str]
    condition_dropout: Fraction | None = None  # A recipe that has one passes it on in its YAML file.
    origin: Origin = field(default_factory=Origin)


def new_run_config(config: Config) -> Origin:
    """Turns a composed `config` into that of a new run, and returns which of its keys the user gave."""
    origin = Origin(**config.pop("origin"))
    if config["recipe"] is None:
        raise no_recipe()
    trust([*modules_named_in(config), *checked(RunSettings, {"trust": config["trust"]})["trust"]])
    # Absolute paths hold from any working directory once they are stored.
    for section in (config, config["data"], config["model"], config["sample"]):
        for key in section.keys() & key_kinds().paths:
            # What is not on the disk may be the id of something on the hub.
            if isinstance(section[key], str | Path) and (section is config or Path(section[key]).exists()):
                section[key] = str(Path(section[key]).absolute())
    apply_defaults(config, origin)
    return origin


def read_settings(config: Config, origin: Origin) -> RunSettings:
    return take(RunSettings, {**config, "origin": origin})


def build_data(config: Config, settings: RunSettings) -> DiffusionData:
    """It reads nothing yet. The optimizer's keys are checked first, since reading can take long."""
    Run.of(config)
    refuse_other_recipes_data(config)
    section = config["data"]
    if has_subsets := is_toml(section.get("root")) and "overrides" in section:
        typed = [key.replace("condition_dropout", "data.caption_dropout") for key in settings.origin.typed]
        names = [key.removeprefix("data.") for key in typed if key.startswith("data.")]
        section["overrides"] = list(dict.fromkeys([*section["overrides"], *names]))
    data = build(section, DiffusionData, "data", seed=settings.seed)
    if has_subsets:
        section["batch_size"] = data.batch_size
    refuse_inside_data(settings.run_dir, "run_dir", config)
    return data


def complete_from(data: DiffusionData, config: Config) -> None:
    config["model"].update(data.model_settings(settings_of(config["model"], "model")))
    config["sample"] = data.sample_settings(config["sample"])


def build_module(config: Config, settings: RunSettings, data: DiffusionData | None = None) -> DiffusionModule:
    """Completes `config` with the settings that the module worked out."""
    torch.manual_seed(settings.seed)  # The same on every rank, so that all start from the same weights.
    with postponing_bases():
        module = build(config["model"], DiffusionModule, "model")
    config["model"].update(module.hparams)
    module.run = Run.of(config, data)
    module.run.origin = settings.origin
    checked(module.sampling_type, config["sample"], "sample.")
    module.sampling()
    return module.accelerate(compile=settings.compile, activation_checkpointing=settings.activation_checkpointing)


def configured_callbacks(config: Config) -> list[Callback]:
    sections = {name: section for name, section in config["callbacks"].items() if section}
    return [build(section, Callback, f"callbacks.{name}") for name, section in sections.items()]
