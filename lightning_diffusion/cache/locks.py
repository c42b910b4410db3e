"""Keeping two commands from writing to one destination at the same time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import make_folder
from lightning_diffusion.files.cache_location import private_cache


@contextmanager
def exclusive(path: Path, *, wait: bool) -> Iterator[None]:
    """Locks `path` against this user's other commands. The lock file is in the cache, to leave none beside `path`."""
    lock = FileLock(private_cache("locks") / digest(os.path.normcase(path.resolve())), blocking=wait)
    with suppress(OSError):  # The cache may be deleted at any time, and some file systems have no locks.
        make_folder(Path(lock.lock_file).parent)
        try:
            lock.acquire()
        except Timeout as error:
            raise UserError(f"Another command is writing {path}. Choose another out=, or wait for it.") from error
    try:
        yield
    finally:
        lock.release()
