"""What the commands know about recipes by name."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_diffusion.config.compose import compose, no_recipe
from lightning_diffusion.config.overlay import class_name, value_at
from lightning_diffusion.config.schema import TrainConfig
from lightning_diffusion.config.search_path import recipe_files
from lightning_diffusion.config.sections import Section
from lightning_diffusion.errors import UserError


def recipe_defaults(name: Any) -> TrainConfig:
    """Returns the configuration that `train recipe=<name>` would start from."""
    if name is None:
        raise no_recipe()
    return TrainConfig.parse(compose("train", [f"recipe={name}"]))


def refuse_other_recipes_data(data: Section) -> None:
    """Refuses a `data.root` that was prepared for another recipe, since it could pass for raw files.

    Data classes from outside this package are not checked.
    """
    root, target = data.get("root"), str(data.class_path)
    if root is None or not target.startswith("lightning_diffusion."):
        return
    for name, recipe in recipe_files().items():
        if (marker := recipe.get("prepared_marker")) and class_name(value_at(recipe, "data._target_")) != class_name(
            target
        ):
            with suppress(OSError), Path(root, marker).open("rb") as file:
                if b'"lightning_diffusion.' in file.read(100):
                    raise UserError(f"data.root={root} was prepared for recipe={name}. Give this recipe's own data.")
