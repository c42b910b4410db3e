"""Results that are slow to work out and safe to delete, kept outside the user's data."""

import hashlib
import logging
import os
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import atomic_file
from lightning_diffusion.files.cache_location import cache_folder

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]


def digest(*parts: object) -> str:
    """A short hash of arrays, bytes, and values with a stable repr."""
    state = hashlib.blake2b(digest_size=12)
    for part in parts:
        data = part.tobytes() if isinstance(part, np.ndarray) else part
        state.update(hashlib.blake2b(data if isinstance(data, bytes) else ascii(data).encode()).digest())
    return state.hexdigest()


def file_stamp(paths: Iterable[Path]) -> str:
    """A hash that changes when any of the files is edited, replaced or renamed."""
    state = hashlib.blake2b(digest_size=12)
    for path in paths:
        try:
            status = path.stat()
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        except OSError:
            stamp = "unreadable"
        state.update(os.fsencode(f"{path.absolute()} {stamp}\0"))
    return state.hexdigest()


def cached(kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
    """`compute()`, remembered on disk. `kind` ends in a version, to be raised when the result's meaning changes."""
    arrays = read_cached(kind, key)
    if arrays is None:
        arrays = compute()
        write_cached(kind, key, arrays)
    return arrays


def read_cached(kind: str, key: str) -> Arrays | None:
    try:
        with (cache_folder() / kind / f"{key}.npz").open("rb") as file:
            return dict(np.load(file, allow_pickle=False))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None


def write_cached(kind: str, key: str, arrays: Arrays) -> None:
    try:
        with atomic_file(cache_folder() / kind / f"{key}.npz", durable=False) as file:
            np.savez(file, allow_pickle=False, **arrays)
    except UserError as error:
        log.warning("Going on without a cache. %s", error)
