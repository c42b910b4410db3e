"""Finding a recipe's classes from its name."""

from typing import Any

from lightning_diffusion.config.compose import Config, compose, no_recipe


def recipe_defaults(name: Any) -> Config:
    """The configuration that `train recipe=<name>` would start from."""
    if name is None:
        raise no_recipe()
    return compose("train", [f"recipe={name}"])
