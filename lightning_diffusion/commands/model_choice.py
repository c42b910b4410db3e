"""Loading the trained model that `sample`, `evaluate` or `export` names, and its sampling options."""

import json
import logging
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from lightning_diffusion.commands.recipes import recipe_defaults
from lightning_diffusion.config.arguments import as_argument
from lightning_diffusion.config.build import find_class
from lightning_diffusion.config.search_path import choices
from lightning_diffusion.config.sections import Section
from lightning_diffusion.config.verbs import VERBS, ModelChoice
from lightning_diffusion.diffusion.samplers import SamplerOptions
from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.models.frozen_base import postponing_bases
from lightning_diffusion.sampling.files import sample_notes
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.stored_models import (
    ReadsPublished,
    StoredModel,
    chosen_weights,
    load_model,
    module_of,
)

log = logging.getLogger(__name__)


def load_chosen(checkpoint: Path, choice: ModelChoice) -> DiffusionModule:
    """Loads the model. Its frozen base is read when the model is placed on a device."""
    with postponing_bases():
        given = choice.model.given
        try:
            module = load_model(checkpoint, choice.weights, ema_length=choice.ema_length, trust=choice.trust, **given)
        except UserError:
            is_ours = any(checkpoint.glob("*.ckpt")) or any(checkpoint.glob("checkpoints/*.ckpt"))
            if is_ours or (stored := _published(checkpoint, given)) is None:
                raise
            module = module_of(stored, chosen_weights(stored, choice.weights, choice.ema_length), given)
    module.run.choices.update(Section({"weights": choice.weights, "ema_length": choice.ema_length}).given)
    named, recipe = choice.recipe_name, module.run.config.recipe
    if named and recipe and named != recipe:
        hint = "" if named in choices("recipe") else f" {suggestion(named, [recipe])}"
        raise UserError(f"{checkpoint} belongs to the recipe {recipe}, not {named}.{hint}")
    return module


def _published(name: Path, settings: Mapping[str, Any]) -> StoredModel | None:
    """Returns the weights that a recipe's authors have published under this name, if one of our recipes knows them."""
    for recipe in choices("recipe"):
        if str(target := recipe_defaults(recipe).model.class_path).startswith("lightning_diffusion."):
            kind = find_class(target, DiffusionModule, "model")
            if isinstance(kind, ReadsPublished) and (stored := kind.read_published(name, settings)):
                return stored
    return None


def sampling_options(module: DiffusionModule, options: Mapping[str, Any], verb: str) -> Any:
    """Returns the module's sampling options, with those of the command laid over them."""
    known, listed = [field.name for field in fields(module.sampling_type)], VERBS[verb].model_fields
    for key in sorted(options.keys() - known):
        if key in listed:
            raise UserError(f"{key} does not apply to this model. Its sampling keys are: {', '.join(known)}.")
        raise UserError(f"Unknown key {key}. {suggestion(key, {*known, *listed})}")
    sampling = module.sampling(**options)
    # A sweep over `guidance` may include 1.
    if isinstance(sampling, SamplerOptions) and not sampling.is_guided and "guidance" not in options:
        for key in ("guidance_rescale", "guidance_interval"):
            if key in options and getattr(sampling, key) != getattr(SamplerOptions, key):
                raise UserError(f"{key} needs guidance, which is off for this model. Give guidance= too.")
    return sampling


def announce_sampling(module: DiffusionModule, sampling: Any) -> None:
    """Prints the settings in force: the usual ones always, and the others where they are not at their defaults."""
    settings = json.loads(sample_notes(sampling, module.run.choices)["settings"])
    plain = json.loads(json.dumps({field.name: field.default for field in fields(sampling)}, default=str))
    usual = module.announced_options
    plain["weights"] = "ema"
    shown = {key: value for key, value in settings.items() if key in usual or value != plain.get(key)}
    if shown:
        log.info("Sampling with %s", " ".join(as_argument(key, value) for key, value in shown.items()))
