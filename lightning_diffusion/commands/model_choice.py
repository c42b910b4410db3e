"""The keys with which `sample`, `evaluate` and `export` choose a trained model."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from lightning_diffusion.config.arguments import as_argument
from lightning_diffusion.config.compose import Config, compose
from lightning_diffusion.config.search_path import choices
from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.models.frozen_base import postponing_bases
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.stored_models import Weights, load_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelChoice:
    checkpoint: Path
    weights: Weights
    model: dict[str, Any]
    recipe_name: str | None = None
    ema_length: float | None = None
    trust: Sequence[str] = ()

    @property
    def settings(self) -> Config:
        """Those that replace the stored ones."""
        return given(self.model)

    def load(self) -> DiffusionModule:
        """Its frozen base may be still to load."""
        with postponing_bases():
            module = load_model(
                self.checkpoint, self.weights, ema_length=self.ema_length, trust=self.trust, **self.settings
            )
        module.run.choices.update(given({"weights": self.weights, "ema_length": self.ema_length}))
        if (named := self.recipe_name) and named != (recipe := module.config.get("recipe", named)):
            hint = "" if named in choices("recipe") else f" {suggestion(named, [recipe])}"
            raise UserError(f"{self.checkpoint} belongs to the recipe {recipe}, not {named}.{hint}")
        return module


def given(section: Config) -> Config:
    """Without the keys left at null, which mean "whatever is stored or usual"."""
    return {key: value for key, value in section.items() if value is not None}


def sampling_options(module: DiffusionModule, leftover: Config, verb: str) -> Any:
    """The keys that the verb itself did not take are the recipe's sampling options."""
    options, known = given(leftover), [field.name for field in fields(module.sampling_type)]
    for key in sorted(options.keys() - known):
        if key in (listed := compose(verb, allow_missing=True)):
            raise UserError(f"{key} does not apply to this model. Its sampling keys are: {', '.join(known)}.")
        raise UserError(f"Unknown key {key}. {suggestion(key, {*known, *listed})}")
    return module.sampling(**options)


def announce_sampling(module: DiffusionModule, sampling: Any) -> None:
    """Prints the settings in force: the usual ones always, and the others where they are not at their defaults."""
    settings = json.loads(module.sample_notes(sampling)["settings"])
    plain = json.loads(json.dumps({field.name: field.default for field in fields(sampling)}, default=str))
    usual = ("steps", "solver", "guidance", "width", "height")
    plain["weights"] = "ema"
    shown = {key: value for key, value in settings.items() if key in usual or value != plain.get(key)}
    if shown:
        log.info("Sampling with %s", " ".join(as_argument(key, value) for key, value in shown.items()))
