"""Temporary names for writes in progress, and removal of the files that killed processes left behind."""

import os
import re
import shutil
import socket
import time
import uuid
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_NAME = re.compile(r"\.[0-9a-f]{32}(?:\.(?P<machine>[0-9a-f]+)-(?P<process>\d+))?\.partial")
# Only a file's age can tell whether its writer on another machine is still running.
_ABANDONED_SECONDS = 24 * 3600


@cache
def _machine() -> str:
    """Returns an id for this host and PID namespace, since containers may share a host name but not process ids."""
    space = Path("/proc/self/ns/pid")
    return f"{zlib.crc32(f'{socket.gethostname()} {space.exists() and space.stat().st_ino}'.encode()):x}"


def partial_beside(path: Path) -> Path:
    """Returns a unique hidden path next to `path`, whose name identifies this machine and process."""
    return path.with_name(f".{uuid.uuid4().hex}.{_machine()}-{os.getpid()}.partial")


def discard(path: Path) -> None:
    """Removes a file or a folder, ignoring any failure."""
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def remove_partial_files(folder: Path) -> None:
    """Removes all temporary files in `folder`. The caller must hold the folder's lock."""
    for path in folder.glob(".*.partial"):
        discard(path)


def remove_abandoned_files(folder: Path) -> None:
    """Removes the temporary files whose writer is gone. This is safe while others write to `folder`."""
    with suppress(OSError):
        for match in filter(None, map(_NAME.fullmatch, os.listdir(folder))):  # noqa: PTH208
            with suppress(OSError):
                ours, age = match["machine"] == _machine(), time.time() - (folder / match[0]).lstat().st_mtime
                if age > _ABANDONED_SECONDS or (ours and not _is_running(int(match["process"]))):
                    discard(folder / match[0])


def _is_running(process: int) -> bool:
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
