"""Finding assets, from upstream's manifests or from their folders."""

import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from lightning_diffusion.data.prepared import read_versioned
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.folders import visible_entries
from lightning_diffusion.files.text import read_json
from lightning_diffusion.recipes.ultratex.data.assets import FRONT_NAMES, NORMALS, Asset

TRAIN, EVAL, RATIOS, VERSION = "train.json", "eval.json", "foreground_ratios.json", "ultratex.json"

T = TypeVar("T")


class AssetsMarker(BaseModel):
    format: Literal["lightning_diffusion.ultratex"] = "lightning_diffusion.ultratex"
    format_version: Literal[1] = 1
    complete: bool


def find_assets(root: Path, key: str) -> tuple[list[Asset], list[Asset] | None]:
    """Returns the assets of a manifest, a folder of assets or one asset, and the validation assets if it lists any."""
    if root.is_file():
        return read_manifest(root), None
    if not root.is_dir():
        raise UserError(f"{key}={root} does not exist.")
    if (version := read_versioned(root / VERSION, AssetsMarker)) and not version.complete:
        raise UserError(f"{root} is only partly prepared. Run the same `prepare` command again.")
    if (root / TRAIN).is_file():
        return read_manifest(root / TRAIN, root), read_manifest(root / EVAL, root) if (root / EVAL).is_file() else None
    folders = [root] if (root / NORMALS).is_dir() else [path for path in visible_entries(root) if path.is_dir()]
    if not any((folder / kind).is_dir() for folder in folders for kind in (NORMALS, "albedo")):
        raise UserError(
            f"{key}={root} has no asset folders. To make them from meshes or bucket zips, run: "
            "lightning-diffusion prepare recipe=ultratex source=... out=..."
        )
    return [asset_in(folder) for folder in folders], None


def asset_in(folder: Path, name: str | None = None, prompt: str = "", picture: Path | None = None) -> Asset:
    name = name or folder.absolute().name
    own = folder / f"{name}_resize.webp"
    picture = picture or (own if own.is_file() and not (folder / "render_ref_0").is_dir() else None)
    return Asset(name, folder, prompt, picture, all((folder / front).is_file() for front in FRONT_NAMES))


def read_manifest(path: Path, root: Path | None = None) -> list[Asset]:
    """Returns a manifest's assets, located at `<root>/<id>` if `root` holds any, and else at each one's `image_dir`."""
    content = read_json(path)
    if not isinstance(content, list):
        raise UserError(f"{path} is not a manifest: a JSON list of objects with id, image_dir and prompt.")
    entries = [_entry(entry, f"Entry {number} of {path}") for number, entry in enumerate(content, 1)]
    in_root = root and any((root / entry["id"]).is_dir() for entry in entries)

    def locate(name: str) -> Path:
        """Resolves a path from the working directory, as upstream does, or else from the manifest's folder."""
        return next((place for place in (Path(name), path.parent / name) if place.exists()), Path(name)).absolute()

    return [
        asset_in(
            root / entry["id"] if root and in_root else locate(entry["image_dir"]),
            entry["id"],
            entry.get("prompt", ""),
            locate(entry["ref_image_path"]) if entry.get("ref_image_path") else None,
        )
        for entry in entries
    ]


def _entry(entry: Any, where: str) -> dict[str, str]:
    fields = {key.strip().lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
    texts = {}
    for key in ("id", "image_dir", "prompt", "ref_image_path"):
        if (value := fields.get(key)) is not None:
            if not isinstance(value, str | int) or "\0" in str(value):
                raise UserError(f"{where} has a {key} that is not text.")
            texts[key] = str(value) if key == "prompt" else str(value).replace("\\", "/")
            if key != "prompt" and max(map(len, texts[key].split("/"))) > 255:
                raise UserError(f"{where} has a {key} that is too long for a file's name.")
    name = texts.get("id") or Path(texts.get("image_dir", "")).name
    if not name or "/" in name or name in (".", ".."):
        raise UserError(f"{where} needs an id that is a folder's name, or an image_dir.")
    return {**texts, "id": name, "image_dir": texts.get("image_dir") or name}


def read_ratios(path: Path) -> dict[str, float]:
    ratios = read_json(path)
    if not isinstance(ratios, dict) or not all(type(r) in (int, float) and 0 <= r <= 1 for r in ratios.values()):
        raise UserError(f"{path} must map each asset's id to a number from 0 to 1.")
    return ratios


def reserve(items: Sequence[T], size: float | None, limit: int | None = None) -> tuple[list[T], list[T]]:
    """Splits sorted items into training and validation sets as upstream does, after a shuffle with seed 0.

    Without `size`, the first 32 are held out, or a fifth if that is fewer.
    """
    count = min(32, len(items) // 5) if size is None else int(size) if size >= 1 else math.ceil(size * len(items))
    if limit and (size or 0) < 1:
        count = min(count, limit)
    if count >= len(items):
        raise UserError(f"data.val_size={size:g} leaves none of the {len(items)} assets to train on.")
    shuffled = list(items)
    random.Random(0).shuffle(shuffled)
    return shuffled[count:], shuffled[:count]
