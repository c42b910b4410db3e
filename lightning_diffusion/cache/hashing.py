"""Hashes for cache keys, and a disk cache for arrays that are slow to compute and safe to delete."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import atomic_file
from lightning_diffusion.files.cache_location import cache_folder, mark_used
from lightning_diffusion.files.checksums import zip_is_intact
from lightning_diffusion.heartbeat import report_progress

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]


def digest(*parts: object) -> str:
    """Returns a short hexadecimal hash of arrays, bytes, and values with a stable repr."""
    return joined_digest(*map(part_digest, parts))


def part_digest(part: object) -> bytes:
    """Hashes one part for `joined_digest`, so that a part common to many digests is hashed only once."""
    data = part.tobytes() if isinstance(part, np.ndarray) else part
    return hashlib.blake2b(data if isinstance(data, bytes) else ascii(data).encode()).digest()


def joined_digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=12).hexdigest()


def file_stamp(paths: Iterable[Path | str]) -> str:
    """Returns a hash of the files' paths, sizes and times, which changes if any is edited, replaced or renamed."""
    state = hashlib.blake2b(digest_size=12)
    for path in paths:
        report_progress()
        try:
            status = os.stat(path)  # noqa: PTH116
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        except (OSError, ValueError):
            stamp = "unreadable"
        whole = path if isinstance(path, str) and path[0] == "/" else Path(path).absolute()
        state.update(os.fsencode(f"{whole} {stamp}\0"))
    return state.hexdigest()


def cached(kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
    """Returns `compute()`, cached on disk. `kind` ends in a version; increase it when the result's meaning changes."""
    arrays = read_cached(kind, key)
    if arrays is None:
        arrays = compute()
        write_cached(kind, key, arrays)
    return arrays


def read_cached(kind: str, key: str) -> Arrays | None:
    """Returns the cached arrays, or None if they are missing or damaged."""
    try:
        mark_used(path := cache_folder() / kind / f"{key}.npz")
        with path.open("rb") as file:
            if not zip_is_intact(file):
                return None
            file.seek(0)
            return dict(np.load(file, allow_pickle=False))
    except (OSError, ValueError):
        return None


def write_cached(kind: str, key: str, arrays: Arrays) -> None:
    try:
        with atomic_file(cache_folder() / kind / f"{key}.npz", durable=False) as file:
            np.savez(file, allow_pickle=False, **arrays)
    except UserError as error:
        log.warning("Going on without a cache. %s", error)
