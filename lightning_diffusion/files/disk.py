"""Checking that a disk has room before hours are spent on filling it."""

import shutil
from pathlib import Path

from tqdm import tqdm

from lightning_diffusion.files.atomic import WriteError


def nearest_folder(path: Path) -> Path:
    """Returns `path`, or the nearest of its parents that exists."""
    whole = path.absolute()
    return next(place for place in (whole, *whole.parents) if place.is_dir())


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_folder(path)).free


def spelled_size(size: float) -> str:
    return tqdm.format_sizeof(size, "B") if size >= 1000 else f"{size:.0f}B"


def require_space(folder: Path, size: int, what: str, remedy: str) -> None:
    """Raises a `WriteError` unless `size` bytes are free on the disk of `folder`."""
    if size > (free := free_bytes(folder)):
        raise WriteError(
            f"{what} need about {spelled_size(size)} in {folder}, where {spelled_size(free)} is free. {remedy}"
        )
