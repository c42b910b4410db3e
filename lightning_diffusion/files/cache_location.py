"""The location of the cache, and the permissions of the files in it."""

import logging
import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from lightning_diffusion.errors import UserError

log = logging.getLogger(__name__)

VARIABLE = "LIGHTNING_DIFFUSION_CACHE"


def cache_folder() -> Path:
    if os.environ.get(VARIABLE) or _home_cache_is_writable():
        return _wanted()
    return _temporary_cache(tempfile.gettempdir())


def private_cache(name: str) -> Path:
    """Returns a cache folder for this user alone, such as for a library that does not expect to share its cache."""
    folder = cache_folder() / f"{name}-{_user()}"
    return folder if _is_writable(folder.absolute()) else _temporary_cache(tempfile.gettempdir()) / name


def move_out_of_home(variable: str, name: str) -> None:
    """Points a library's environment `variable` at a private cache, if it is unset and home is read-only.

    Some libraries raise an error when they cannot write to the home folder.
    """
    if variable not in os.environ and not _home_cache_is_writable():
        os.environ[variable] = str(private_cache(name))


def cache_permissions(path: Path) -> int:
    """Returns the permission bits to add to `path`, so that whoever may write to the cache can use all of it."""
    mode = _wanted().stat().st_mode if in_cache(path) and _wanted().is_dir() else 0
    return (0o070 if mode & stat.S_IWGRP else 0) | (0o007 if mode & stat.S_IWOTH else 0)


def mark_used(path: Path) -> None:
    """Sets a cache entry's modification time to now, which tells `cache prune=true` that it is still in use."""
    if path.is_relative_to(cache_folder()):
        with suppress(OSError):  # It may be read-only, or gone.
            os.utime(path)


def in_cache(path: Path) -> bool:
    return path.is_relative_to(_wanted())


def _wanted() -> Path:
    """Returns the configured cache folder, whether or not it is writable."""
    return Path(os.environ.get(VARIABLE) or _home_cache())


def _home_cache_is_writable() -> bool:
    """Returns whether the home cache is writable. It often is not on compute nodes, or in non-root containers."""
    return _is_writable(_home_cache())


def _is_writable(folder: Path) -> bool:
    nearest = next((place for place in (folder, *folder.parents) if os.access(place, os.F_OK)), folder)
    return folder.is_absolute() and os.access(nearest, os.W_OK | os.X_OK)


def _home_cache() -> Path:
    # Unlike Path.home, this does not raise for a user who has no home.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lightning_diffusion")  # noqa: PTH111


def _user() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0


@cache
def _temporary_cache(parent: str) -> Path:
    folder = Path(parent, f"lightning_diffusion-{_user()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != _user():
        raise UserError(f"{_wanted()} is read-only, and {folder} is another user's. Set {VARIABLE} to a folder.")
    log.warning("%s is read-only, so the cache is in %s. %s moves it.", _wanted(), folder, VARIABLE)
    return folder
