"""The defaults that depend on what the user has given: a real base, a real size, a rank, prompts or little data."""

from pathlib import Path

import yaml

from lightning_diffusion.config.build import find_class, settings_of
from lightning_diffusion.config.compose import Config
from lightning_diffusion.config.origin import Origin
from lightning_diffusion.config.overlay import overlay, value_at
from lightning_diffusion.config.search_path import CONF
from lightning_diffusion.data.captioned.prompt_file import plain_prompts
from lightning_diffusion.errors import UserError
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.module import ADAPTER_KEYS, DiffusionModule


def apply_defaults(config: Config, origin: Origin) -> None:
    """Completes `config` for a new run. No value that the user gave is changed."""
    settings_of(config["model"], "model")
    model = config["model"]
    if model.get("adapter") == "none" and any(origin.gives(f"model.{key}") and model.get(key) for key in ADAPTER_KEYS):
        overlay(config, {"model": {"adapter": "lora"}}, origin)

    kind = find_class(model["_target_"], DiffusionModule, "model")
    # An experiment has the settings of its own model already.
    names = [] if origin.has_experiment else kind.full_size_defaults(config)
    for name in names:
        overlay(config, _defaults_named(name), origin)
    for name in kind.method_defaults(config):
        overlay(config, _defaults_named(name), origin)

    epochs = config["trainer"].get("max_epochs")
    if "trainer.max_epochs" in origin.typed and "trainer.max_steps" not in origin.typed and isinstance(epochs, int):
        config["trainer"]["max_steps"] = -1 if epochs >= 0 else config["trainer"]["max_steps"]

    prompts, count = config["sample"].get("prompts"), value_at(config, "callbacks.previews.count")
    if isinstance(prompts, str):
        prompts = plain_prompts(Path(prompts), "sample.prompts")
    if isinstance(prompts, list) and isinstance(count, int):
        overlay(config, {"callbacks": {"previews": {"count": max(count, len(prompts))}}}, origin)


def _defaults_named(name: str) -> Config:
    return yaml.safe_load((CONF / "defaults" / f"{name}.yaml").read_bytes())


def fit_batch_to_data(config: Config, origin: Origin, data: DiffusionData, batches_per_step: int) -> None:
    """Lowers a default batch size until a step has no more examples than the data has."""
    if not (origin.gives("data.batch_size") or data.states_batch_size or config["published_batch_size"]):
        most = max(1, len(data.splits[0].indices) // batches_per_step)
        config["data"]["batch_size"] = data.batch_size = min(data.batch_size, most)


def refuse_unused_keys(module: DiffusionModule, origin: Origin) -> None:
    for key, reason in module.unused_keys().items():
        if f"model.{key}" in origin.given and module.hparams.get(key):
            raise UserError(f"model.{key} would have no effect: {reason}")
