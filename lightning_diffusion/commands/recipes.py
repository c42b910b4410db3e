"""What the commands know about recipes by name."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_diffusion.config.compose import Config, compose, no_recipe
from lightning_diffusion.config.search_path import recipe_files
from lightning_diffusion.errors import UserError


def recipe_defaults(name: Any) -> Config:
    """The configuration that `train recipe=<name>` would start from."""
    if name is None:
        raise no_recipe()
    return compose("train", [f"recipe={name}"])


def refuse_other_recipes_data(config: Config) -> None:
    """One recipe's prepared set could pass for another's raw files. Classes from outside may read what they like."""
    root, target = config["data"].get("root"), str(config["data"].get("_target_"))
    if root is None or not target.startswith("lightning_diffusion."):
        return
    for name, recipe in recipe_files().items():
        if (marker := recipe.get("prepared_marker")) and f".{name}." not in target:
            with suppress(OSError), Path(root, marker).open("rb") as file:
                if b'"lightning_diffusion.' in file.read(100):
                    raise UserError(f"data.root={root} was prepared for recipe={name}. Give this recipe's own data.")
