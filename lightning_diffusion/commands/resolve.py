"""Completing a composed configuration: with its classes' defaults, and with those that suit the user's model."""

from collections.abc import Collection
from pathlib import Path

import yaml
from lightning import Callback

from lightning_diffusion.config.arguments import as_argument, key_kinds
from lightning_diffusion.config.build import find_class, settings_of
from lightning_diffusion.config.compose import Composed, Config, flatten, no_recipe, unknown_key
from lightning_diffusion.config.origin import Origin
from lightning_diffusion.config.overlay import overlay, value_at
from lightning_diffusion.config.schema import TrainConfig
from lightning_diffusion.config.search_path import CONF
from lightning_diffusion.config.sections import Section, as_plain
from lightning_diffusion.config.signatures import defaults_of, parameters_of, takes_any_key
from lightning_diffusion.config.trust import modules_named_in, trust
from lightning_diffusion.data.captioned.prompt_file import read_prompts
from lightning_diffusion.errors import UserError
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.defaults import ADAPTER_KEYS
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.trainer import lightning_arguments


def resolve(composed: Composed, without: Collection[str] = ()) -> TrainConfig:
    """Returns the checked configuration of a new run. No value that the user gave is changed."""
    values = {key: as_plain(value) for key, value in composed.items() if key not in without}
    if values["recipe"] is None:
        raise no_recipe()
    trust([*modules_named_in(values), *TrainConfig.parse({"trust": values["trust"]}).trust])
    _add_class_defaults(values)
    _make_paths_absolute(values)
    _add_suitable_defaults(values, composed.origin)
    _refuse_stale_mentions(composed, values)
    config = TrainConfig.parse(values)
    lightning_arguments(config.trainer)
    _refuse_conflicts(config)
    return config


def _refuse_conflicts(config: TrainConfig) -> None:
    if config.schedule.cycles > 1 and config.schedule.shape == "constant":
        raise UserError("schedule.cycles repeats a decay, so it needs schedule.shape=cosine or linear.")
    if config.trainer.strategy == "fsdp" and str(config.optimizer.class_path).endswith(("Prodigy", "Adafactor")):
        raise UserError("Prodigy and Adafactor need whole tensors, so they cannot go with trainer.strategy=fsdp.")
    if str(config.optimizer.class_path).endswith("Prodigy") and config.model.get("text_encoder_lr") not in (
        None,
        config.optimizer.get("lr"),
    ):
        raise UserError("Prodigy finds one step size for all weights, so leave out model.text_encoder_lr.")
    if config.fsdp.cpu_offload and config.trainer.strategy != "fsdp":
        raise UserError("fsdp.cpu_offload=true needs trainer.strategy=fsdp.")


def check_keys(composed: Composed) -> None:
    """Refuses the keys that the configuration's classes do not take, without reading any model or data."""
    if composed.recipe is None:
        raise no_recipe()
    _add_class_defaults(as_plain(composed))


def classes_of(values: Config) -> dict[str, type]:
    """Returns the class of each section whose keys are a class's arguments, by the section's dotted key."""
    bases: dict[str, type] = {"model": DiffusionModule, "data": DiffusionData}
    for name, section in (values.get("callbacks") or {}).items():
        if section:
            _refuse_keys_without_callback(name, section)
            bases[f"callbacks.{name}"] = Callback
    classes: dict[str, type] = {}
    for key, base in bases.items():
        settings_of(section := value_at(values, key) or {}, key)
        classes[key] = find_class(section["_target_"], base, key)
    return classes


def _refuse_keys_without_callback(name: str, section: Config) -> None:
    usual = yaml.safe_load((CONF / "callbacks" / "default.yaml").read_bytes()).get(name)
    if usual and isinstance(section, dict) and "_target_" not in section:
        keys = ",".join(f"{key}:{value}" for key, value in {"_target_": usual["_target_"], **section}.items())
        raise UserError(f'callbacks.{name} is off. Turn it on with "callbacks.{name}={{{keys}}}".')


def _add_class_defaults(values: Config) -> None:
    """Fills in the classes' defaults, and refuses the keys that they do not take.

    Checkpoints then hold every default, so that correcting one later leaves their runs as they were.
    """
    classes = classes_of(values)
    for key, cls in classes.items():
        section = value_at(values, key)
        section.update({name: default for name, default in defaults_of(cls).items() if name not in section})
    for key, cls in classes.items():
        unknown = [name for name in settings_of(value_at(values, key), key) if name not in parameters_of(cls)]
        if unknown and not takes_any_key(cls):
            raise unknown_key(f"{key}.{unknown[0]}", flatten(values).keys() - {f"{key}.{name}" for name in unknown})


def _make_paths_absolute(values: Config) -> None:
    """Makes the configured paths absolute, so that once stored they work from any working directory."""
    for section in (values, values["data"], values["model"], values["sample"]):
        for key in section.keys() & key_kinds().paths:
            # What is not on the disk may be the id of something on the Hub.
            if isinstance(section[key], str) and (section is values or Path(section[key]).exists()):
                section[key] = str(Path(section[key]).absolute())
            elif isinstance(section[key], list) and key != "prompts":
                section[key] = [str(Path(str(entry)).expanduser().absolute()) for entry in section[key]]


def _add_suitable_defaults(values: Config, origin: Origin) -> None:
    """Applies the defaults that follow from a full-size model, a LoRA rank, an epoch count or the prompts."""
    model = values["model"]
    if model.get("adapter") == "none" and any(origin.gives(f"model.{key}") and model.get(key) for key in ADAPTER_KEYS):
        overlay(values, {"model": {"adapter": "lora"}}, origin)

    defaults = find_class(model["_target_"], DiffusionModule, "model").defaults
    if not origin.has_experiment:  # An experiment has the settings of its own model already.
        for name in defaults.for_full_size(Section(model)):
            overlay(values, _defaults_named(name), origin)
    for name in defaults.for_method(Section(model), Section(values["data"])):
        overlay(values, _defaults_named(name), origin)
    overlay(values, {"model": defaults.for_files(Section(model))}, origin)
    if str(value_at(values, "optimizer._target_")).startswith("prodigyopt."):
        overlay(values, {"optimizer": {"lr": 1.0}}, origin)  # It finds its own step size, which `lr` only multiplies.

    for key in ("save_every", "eval_every"):
        if origin.chose(key) and values.get(f"{key}_epochs"):
            if origin.chose(f"{key}_epochs"):
                raise UserError(f"Give either {key} or {key}_epochs. To drop the second, add {key}_epochs=null.")
            values[f"{key}_epochs"] = None
    epochs = values["trainer"].get("max_epochs")
    only_epochs = "trainer.max_epochs" in origin.typed and "trainer.max_steps" not in origin.typed
    if only_epochs and isinstance(epochs, int) and epochs >= 0:
        values["trainer"]["max_steps"] = -1

    prompts, count = values["sample"].get("prompts"), value_at(values, "callbacks.previews.count")
    if isinstance(prompts, str):
        prompts = read_prompts(Path(prompts), "sample.prompts")
    if isinstance(prompts, list) and isinstance(count, int):
        overlay(values, {"callbacks": {"previews": {"count": max(count, len(prompts))}}}, origin)


def _refuse_stale_mentions(composed: Composed, values: Config) -> None:
    """Refuses a text such as `runs/${optimizer.lr}` that was filled in before the key had its value."""
    for key, sources in composed.origin.mentions.items():
        for source in sources:
            value = value_at(values, source)
            is_path = source.rpartition(".")[2] in key_kinds().paths  # It has only been made absolute.
            if value is None or (value != value_at(composed, source) and not is_path):
                example = f"{source}=..." if value is None else as_argument(source, value)
                raise UserError(f"{key} refers to {source}, whose value is not known yet. Set it, as in {example}")


def _defaults_named(name: str) -> Config:
    return yaml.safe_load((CONF / "defaults" / f"{name}.yaml").read_bytes())
