"""What the commands know about recipes by name."""

from pathlib import Path
from typing import Any

from lightning_diffusion.config.compose import Config, compose, no_recipe
from lightning_diffusion.errors import UserError

# The file that each recipe's `prepare` leaves. Its first entry names a format of ours.
_MARKERS = {
    "maskdit": "dataset.json",
    "latent_unet": "encoded.json",
    "ultratex": "ultratex.json",
    "osufusion": "osufusion.json",
}


def recipe_defaults(name: Any) -> Config:
    """The configuration that `train recipe=<name>` would start from."""
    if name is None:
        raise no_recipe()
    return compose("train", [f"recipe={name}"])


def refuse_other_recipes_data(data: Config) -> None:
    """UltraTex's assets, for one, would pass for class folders. Recipes from outside may read what they like."""
    own = str(data.get("_target_")).removeprefix("lightning_diffusion.recipes.")
    if data.get("root") is None or own == str(data.get("_target_")):
        return
    for recipe, name in _MARKERS.items():
        if not own.startswith(f"{recipe}.") and _is_ours(Path(data["root"], name)):
            raise UserError(f"data.root={data['root']} was prepared for recipe={recipe}. Give this recipe's own data.")


def _is_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return b'"lightning_diffusion.' in file.read(100)
    except OSError:
        return False
