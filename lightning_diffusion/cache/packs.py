"""A key-value store that packs many small values into a few SQLite files ("packs"), each value with a checksum.

A pack is written under a temporary name by one process, and never changed after it is renamed. So reading and
adding need no lock, which makes packs safe on a network file system. Only merging takes one.
"""

import os
import sqlite3
import time
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from lightning_diffusion.cache.locks import exclusive
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import WriteError, replacing
from lightning_diffusion.files.cache_location import in_cache, mark_used
from lightning_diffusion.files.partial import remove_abandoned_files

_MAX_BYTES = 2**32
# A killed process loses its open pack, so each is closed after a tenth of the time spent writing, within these bounds.
_LEAST_SECONDS, _MOST_SECONDS = 15, 600
_SMALL_BYTES, _MAX_SMALL_PACKS = 2**24, 32
_MAX_CONNECTIONS = 64


def _numbers(keys: Iterable[str]) -> np.ndarray:
    """Returns the first 64 bits of each key as an integer. Keys are hexadecimal hashes, so this suffices for lookup."""
    return np.frombuffer(bytes.fromhex("".join([key[:16] for key in keys])), "<u8")


def _checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))


def _is_intact(key: Any, value: Any, checksum: Any) -> bool:
    return isinstance(key, bytes) and isinstance(value, bytes) and _checksum(key, value) == checksum


class Packs:
    """A folder of packs. Row 0 of each pack indexes its keys, so the folder opens without reading any values."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._names: list[str] | None = None
        self._suspects: set[str] = set()
        self._replaced: set[str] = set()  # Ignored by name, since we may lack permission to delete them.
        self._used: set[str] = set()
        self._connections: dict[tuple[int, str], sqlite3.Connection] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connections": {}}

    def __del__(self) -> None:
        self._disconnect()

    @property
    def has_faults(self) -> bool:
        """Whether a read has failed since the last `tidy`."""
        return bool(self._suspects)

    def refresh(self) -> None:
        """Rebuilds the key index if packs have been added or removed."""
        try:
            names = sorted({name for name in os.listdir(self.folder) if name.endswith(".sqlite")} - self._replaced)  # noqa: PTH208
        except OSError:
            names = []
        if names == self._names:
            return
        self._disconnect()
        lists = [self._listed(name) for name in names]
        numbers = np.concatenate([_numbers([]), *lists])
        self._names, self._starts = names, np.cumsum([0, *map(len, lists)])
        self._places = numbers.argsort()
        self._numbers = numbers[self._places]

    def lacking(self, keys: Collection[str]) -> list[str]:
        """Returns the keys that no pack lists."""
        self.refresh()
        return [key for key, found in zip(keys, np.isin(_numbers(keys), self._numbers), strict=True) if not found]

    def get(self, key: str) -> bytes | None:
        """Returns the value of `key`, or None if the packs found by the last `refresh` have no intact copy."""
        if self._names is None:
            self.refresh()
        number = _numbers([key])[0]
        for place in self._places[self._numbers.searchsorted(number) : self._numbers.searchsorted(number, "right")]:
            pack = int(self._starts.searchsorted(place, "right")) - 1
            name = (self._names or [])[pack]
            found, value = self._row(name, int(place - self._starts[pack]) + 1)
            if found == key:
                self._mark_used(name)
                return value
            self._suspects.add(name)
        return None

    def everything(self) -> dict[str, bytes]:
        self.refresh()
        for name in self._names or []:
            self._mark_used(name)
        return {key: value for name in self._names or [] for key, value in self._entries(name)}

    @contextmanager
    def adding(self) -> Iterator[Callable[[str, bytes], None]]:
        """Yields a function that adds a value. What was added is kept even if the block fails."""
        writer = _Writer(self.folder)
        try:
            yield writer.add
        finally:
            writer.close()

    def tidy(self, verify: bool = False, keep: Collection[str] | None = None) -> None:
        """Drops damaged entries, merges small packs, and removes the temporary files of killed processes.

        `verify` reads all packs, not only those that have failed. With `keep`, all other keys are dropped.
        """
        remove_abandoned_files(self.folder)
        damaged, chosen = self._to_rewrite(verify, keep is not None)
        # A read-only cache is used as it is, and a folder that another job is merging is left to it.
        if chosen:
            with suppress(UserError), exclusive(self.folder, wait=False):
                if all((self.folder / name).exists() for name in chosen):  # Otherwise a job has just merged them.
                    self._merge(chosen, keep)
        self._replaced.update(damaged)
        self._suspects.clear()

    def _to_rewrite(self, verify: bool, everything: bool) -> tuple[list[str], list[str]]:
        """Returns the damaged packs, and all that are to be merged."""
        self.refresh()
        names = self._names or []
        damaged = [name for name in names if (verify or name in self._suspects) and self._is_damaged(name)]
        small = [name for name in names if _is_small_and_ours(self.folder / name)]
        if everything:
            return damaged, names
        return damaged, sorted({*damaged, *small}) if len(small) > _MAX_SMALL_PACKS else damaged

    def _merge(self, names: Sequence[str], keep: Collection[str] | None) -> None:
        merged: set[str] = set()
        with self.adding() as add:
            for key, value in (entry for name in names for entry in self._entries(name)):
                if key not in merged and (keep is None or key in keep):
                    add(key, value)
                    merged.add(key)
        self._disconnect()  # Windows deletes no file that is open.
        for name in names:
            self._replaced.add(name)
            with suppress(OSError):
                (self.folder / name).unlink()

    def _mark_used(self, name: str) -> None:
        if name not in self._used:
            self._used.add(name)
            mark_used(self.folder / name)

    def _connection(self, name: str) -> sqlite3.Connection:
        """Returns a read-only connection to a pack. Each process, such as a forked worker, opens its own."""
        key = os.getpid(), name
        if key not in self._connections:
            if len(self._connections) >= _MAX_CONNECTIONS:
                self._connections.pop(next(iter(self._connections))).close()
            uri = f"{(self.folder / name).absolute().as_uri()}?mode=ro&immutable=1"
            self._connections[key] = sqlite3.connect(uri, uri=True, check_same_thread=False)
        return self._connections[key]

    def _disconnect(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def _row(self, name: str, row: int) -> tuple[str | None, bytes]:
        try:
            query = "SELECT key, value, checksum FROM entries WHERE rowid = ?"
            found = self._connection(name).execute(query, (row,)).fetchone()
        except (sqlite3.Error, UnicodeError):
            return None, b""
        return (found[0].decode(), found[1]) if found and _is_intact(*found) else (None, b"")

    def _listed(self, name: str) -> np.ndarray:
        key, numbers = self._row(name, 0)
        if key is None:
            self._suspects.add(name)
        return np.frombuffer(numbers, "<u8")

    def _entries(self, name: str) -> Iterator[tuple[str, bytes]]:
        """Yields a pack's intact entries, stopping at any damage to the file's structure."""
        with suppress(sqlite3.Error, UnicodeError):
            for row in self._connection(name).execute("SELECT key, value, checksum FROM entries WHERE rowid > 0"):
                if _is_intact(*row):
                    yield row[0].decode(), row[1]

    def _is_damaged(self, name: str) -> bool:
        self._disconnect()  # An open connection would answer from its page cache.
        if not os.access(self.folder / name, os.R_OK):
            return False
        rows = range(1, len(self._listed(name)) + 1)
        return not rows or any(self._row(name, row)[0] is None for row in rows)


def _is_small_and_ours(path: Path) -> bool:
    try:
        status = path.stat()
    except OSError:
        return False
    return status.st_size < _SMALL_BYTES and status.st_uid == getattr(os, "getuid", int)()


class _Writer:
    """A writer that starts a new pack whenever the current one is too large or has been open too long."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._began = folder, time.monotonic()
        self._pack, self._keys = ExitStack(), list[str]()

    def add(self, key: str, value: bytes) -> None:
        if not self._keys:
            self._insert, self._bytes = self._pack.enter_context(_new_pack(self.folder, self._keys)), 0
            now = time.monotonic()
            self._deadline = now + min(max((now - self._began) / 10, _LEAST_SECONDS), _MOST_SECONDS)
        try:
            self._insert(len(self._keys) + 1, key, value)
        except sqlite3.Error as error:
            self._keys = []
            self._pack.__exit__(type(error), error, error.__traceback__)
            raise
        self._keys.append(key)
        self._bytes += len(value)
        if self._bytes > _MAX_BYTES or time.monotonic() > self._deadline:
            self.close()

    def close(self) -> None:
        self._keys = []
        try:
            self._pack.close()
        except WriteError as error:
            if not (error.has_vanished and in_cache(self.folder)):  # Its entries are made again when they are read.
                raise


@contextmanager
def _new_pack(folder: Path, keys: Sequence[str]) -> Iterator[Callable[[int, str, bytes], None]]:
    """Yields a function that inserts a row into a new pack. On exit, `keys` must list the keys from row 1 on."""

    def insert(row: int, key: str, value: bytes) -> None:
        entry = row, key.encode(), value, _checksum(key.encode(), value)
        database.execute("INSERT OR REPLACE INTO entries (rowid, key, value, checksum) VALUES (?, ?, ?, ?)", entry)

    with replacing(folder / f"{uuid.uuid4().hex}.sqlite") as partial:
        partial.touch()
        try:
            with closing(sqlite3.connect(f"{partial.absolute().as_uri()}?nolock=1", uri=True)) as database:
                database.executescript(
                    "PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
                    "CREATE TABLE entries (key BLOB, checksum INTEGER, value BLOB)"
                )
                yield insert
                insert(0, "", _numbers(keys).tobytes())
                database.commit()
        except sqlite3.Error as error:
            raise OSError(str(error)) from error
