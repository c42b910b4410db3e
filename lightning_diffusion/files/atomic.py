"""Atomic writes, which happen completely or not at all, and locks on folders."""

import errno
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.cache_location import VARIABLE, cache_permissions, in_cache
from lightning_diffusion.files.partial import discard, partial_beside, remove_abandoned_files

log = logging.getLogger(__name__)

_clear_once = lru_cache(maxsize=4096)(remove_abandoned_files)

_WINDOWS_IN_USE = (5, 32, 1224)  # access denied, sharing violation, mapped file
_PAUSES_IN_USE = (0.05, 0.2, 0.5, 1.5)


class WriteError(UserError):
    """A failure to write. The destination is at fault, so it is no reason to skip an input."""

    @property
    def has_vanished(self) -> bool:
        """Whether the destination's folder was deleted during the write, as can happen to the cache."""
        return isinstance(self.__cause__, FileNotFoundError)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary sibling of `path`, which replaces `path` once the block has written it.

    It is a sibling because a move between file systems is a copy that a kill can cut short.
    `durable` also waits for the disk, so that the file survives a power cut.
    """
    if not path.name:
        raise WriteError(f"Cannot write {path} itself. Name a file or folder inside it.")
    partial = partial_beside(path)
    with writing(path), _removed_afterwards(partial):
        make_folder(path.parent)
        _clear_once(path.parent)
        yield partial
        if shared := cache_permissions(path):
            _allow(partial, shared)
        if durable:
            sync_file(partial)
        _replace(partial, path)
        if durable:
            sync_folder(path.parent)


def is_in_use(error: BaseException) -> bool:
    """Returns whether this is how Windows refuses to replace or delete a file that some program has open."""
    return getattr(error, "winerror", None) in _WINDOWS_IN_USE


def _replace(partial: Path, path: Path) -> None:
    """Renames a file over another. On Windows it waits a little for virus scanners and other brief readers."""
    for pause in _PAUSES_IN_USE:
        try:
            partial.replace(path)
            return
        except PermissionError as error:
            if not is_in_use(error):
                raise
            time.sleep(pause)
    if path.is_dir():  # Windows renames nothing over a folder, even an empty one.
        path.rmdir()
    partial.replace(path)


@contextmanager
def _removed_afterwards(partial: Path) -> Iterator[None]:
    try:
        yield
    finally:
        discard(partial)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns operating system errors in the block into a `WriteError` about `path`."""
    try:
        yield
    except Exception as error:
        if (cause := _system_error(error)) is None:
            raise
        raise WriteError(
            f"Cannot write {path}: {cause.strerror or cause}. Check the path, its permissions and the free space; "
            "files written earlier are intact." + (f" {VARIABLE} moves the cache." if in_cache(path) else "")
        ) from error


def make_folder(path: Path) -> None:
    """Creates a folder and its parents. Inside a shared cache, they get the cache's permissions."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _allow(path, cache_permissions(path))


def _allow(path: Path, permissions: int) -> None:
    """Adds permissions to `path` and everything in it, if the file system supports them."""
    if not permissions:
        return
    for entry in [path, *path.rglob("*")]:
        with suppress(OSError):
            entry.chmod(entry.stat().st_mode | permissions & (0o777 if entry.is_dir() else 0o666))


def _system_error(error: Exception) -> OSError | None:
    """Returns the `OSError` that `error` is or wraps, if any."""
    if isinstance(error, UserError):
        return None
    if number := re.search(r"\(os error (\d+)\)", str(error)):  # How safetensors and tokenizers report one.
        return OSError(int(number[1]), os.strerror(int(number[1])))
    # torch.save raises a RuntimeError while handling it.
    cause = error.__context__ if isinstance(error, RuntimeError) else error
    return cause if isinstance(cause, OSError) else None


@contextmanager
def atomic_file(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    with replacing(path, durable=durable) as partial, partial.open("wb") as file:
        yield file


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that is renamed to `path` afterwards. `path` must be absent or empty."""
    with replacing(path, durable=False) as partial:
        partial.mkdir()
        yield partial
        _allow(partial, partial.stat().st_mode & 0o077)  # safetensors makes its files readable by their owner alone.


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def link_or_copy(source: Path, path: Path) -> None:
    """Hard-links `source` to `path` to save space, or copies it if the file system cannot.

    A linked file becomes read-only, since copying something over one name would destroy the other.
    """
    with replacing(path) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, partial)
        else:
            if os.name == "posix":  # Windows cannot delete a read-only file.
                with suppress(OSError):
                    source.chmod(source.stat().st_mode & ~0o222)


def portable_name(text: str, limit: int = 200) -> str:
    """Turns `text` into a file name of at most `limit` bytes that is valid and not hidden on any system."""
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]', "_", " ".join(text.split()))
    name = name.encode()[:limit].decode(errors="ignore").strip(" .") or "_"
    return f"_{name}" if re.fullmatch(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?", name) else name


def refuse_overwrite(path: Path, overwrite: bool) -> None:
    """Refuses an output path that is already in use. With `overwrite`, allows a weights file or an empty file."""
    if path.is_dir() and any(path.iterdir()):
        raise UserError(f"out={path} is a folder with files in it. Choose another out=.")
    if path.is_file() and not overwrite:
        raise UserError(f"{path} already exists. Choose another out=, or add overwrite=true.")
    if path.is_file() and path.stat().st_size and not _holds_weights(path):
        raise UserError(f"{path} is not a file of weights, so overwrite=true does not replace it. Choose another out=.")


def _holds_weights(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(256)
    return start[8:10] == b'{"' or (start.startswith(b"PK") and b"/data.pkl" in start)  # safetensors, or PyTorch's


def refuse_inside(path: Path, key: str, data: Path, data_key: str) -> None:
    """Refuses an output path inside the dataset. `key` and `data_key` name the two options in the message."""
    if path.resolve().is_relative_to(data.resolve()):
        raise UserError(f"{key}={path} lies inside {data_key}={data}, which is never written to. Choose another {key}.")


@contextmanager
def locked(folder: Path, key: str) -> Iterator[None]:
    """Locks `folder` against other processes. The system releases the lock however this process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("ab")
    except OSError as error:
        raise UserError(f"Cannot write to {key}={folder}: {error.strerror}. Choose another {key}.") from error
    with file:
        try:
            _lock(file.fileno())
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"{folder} is in use by another process. Stop it, or choose another {key}.") from error
            log.warning("The file system of %s has no locks, so a second process there would go unnoticed.", folder)
        yield


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        # Unlike flock, lockf does not pass to forked loader workers, which outlive a killed parent by seconds.
        os.lockf(descriptor, os.F_TLOCK, 0)


def sync_file(path: Path) -> None:
    # The file may be read-only. Only Windows, where we never make it so, needs write access to sync it.
    with path.open("rb+" if os.name == "nt" else "rb") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
