"""Cached folders, such as a converted model, which are rebuilt if they are lost or damaged."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock

from lightning_diffusion.cache.hashing import file_stamp
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import WriteError, atomic_folder, make_folder, writing
from lightning_diffusion.files.cache_location import cache_permissions, mark_used
from lightning_diffusion.files.checksums import checksum, have_checksums
from lightning_diffusion.files.partial import discard, partial_beside

log = logging.getLogger(__name__)

_CHECKSUMS = ".checksums.json"

_makers: dict[Path, Callable[[Path], object]] = {}
_verified: dict[Path, str] = {}  # the file stamps of the folders whose checksums this process has verified


def shared_folder(path: Path, fill: Callable[[Path], object]) -> Path:
    """Returns `path`, after building it with `fill` if it is missing or damaged. One process builds; others wait."""
    if not _is_whole(path):
        _make_once(path, fill)
    _makers[path] = fill
    mark_used(path)
    return path


def _make_once(path: Path, fill: Callable[[Path], object]) -> None:
    with writing(path):
        make_folder(path.parent)
        lock = FileLock(path.with_name(f".{path.name}.lock"), mode=0o644 | cache_permissions(path) & 0o666)
        lock.acquire()
    try:
        if not _is_whole(path):
            _make(path, fill)
    except WriteError as error:
        if not error.has_vanished:
            raise
        _make(path, fill)
    finally:
        lock.release()


def restore_folders(inside: Path | None = None) -> bool:
    """Rebuilds any lost or damaged folders that this process has used, since the cache may be deleted during a run.

    With `inside`, only a folder that contains that path is checked. Returns whether there was any folder to check.
    """
    paths = [path for path in _makers if inside is None or inside.is_relative_to(path)]
    ignored = (UserError,) if inside is None else ()  # A folder that is no longer needed may have lost its source.
    for path in paths:
        with suppress(*ignored):
            shared_folder(path, _makers[path])
    return bool(paths)


def _make(path: Path, fill: Callable[[Path], object]) -> None:
    if path.exists():
        log.warning("%s is damaged, so it is made again.", path)
        with writing(path):
            discard(path.rename(partial_beside(path)))
    with atomic_folder(path) as partial:
        # Building must not advance the run's random state, or depend on its default device or autocast.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            fill(partial)
        files = (file for file in partial.rglob("*") if file.is_file())
        checksums = {file.relative_to(partial).as_posix(): checksum(file) for file in files}
        (partial / _CHECKSUMS).write_text(json.dumps(checksums))


def _is_whole(path: Path) -> bool:
    """Returns whether the folder's files match its checksums. They are read again only if they have changed."""
    try:
        wanted = dict(json.loads((path / _CHECKSUMS).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return False
    stamp = file_stamp(path / name for name in [_CHECKSUMS, *wanted])
    with suppress(FileNotFoundError):
        if _verified.get(path) != stamp and have_checksums(path, wanted):
            _verified[path] = stamp
    return _verified.get(path) == stamp
