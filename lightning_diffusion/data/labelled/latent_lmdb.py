"""Latents in an LMDB: `length`, then `z-<i>` (raw float32 moments) and `y-<i>` (class) per record."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from lightning_diffusion.cache.hashing import Arrays, cached, digest, file_stamp
from lightning_diffusion.data.labelled.source import Source
from lightning_diffusion.data.twins import ExampleHashes
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files.tensors import load_tensors
from lightning_diffusion.runtime.progress import progress_bar

DATA_FILE, HASHES_FILE = "data.mdb", "draws.safetensors"

# LMDB allows one handle per database and process. A handle without locks can be used from forked workers.
_readers: dict[Path, tuple[str, Any]] = {}


def _reader(folder: Path, stamp: str) -> Any:
    if folder not in _readers or _readers[folder][0] != stamp:
        _close_reader(folder)
        environment = lmdb.open(str(folder), readonly=True, lock=False, readahead=False)
        # Reading a page that a truncated file lacks would kill the process with a bus error.
        if (folder / DATA_FILE).stat().st_size < (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]:
            environment.close()
            raise UserError(f"{folder / DATA_FILE} is cut short. Copy it again.")
        _readers[folder] = stamp, environment
    return _readers[folder][1]


def _close_reader(folder: Path) -> None:
    if folder in _readers:
        _readers.pop(folder)[1].close()


class LatentLMDB(Source):
    def __init__(self, folder: Path, channels: int) -> None:
        self.folder = folder.resolve()
        self._stamp = file_stamp([self.folder / DATA_FILE])
        try:
            index = cached("lmdb-1", self._stamp, self._index)
        except lmdb.Error as error:
            raise UserError(f"Cannot read {folder / DATA_FILE}: {first_line(error)}.") from error
        self.labels = index["labels"]
        values = int(index["bytes"]) / 4
        side = math.isqrt(int(values) // (2 * channels))
        if not side or 2 * channels * side**2 != values:
            raise UserError(
                f"The records in {folder} ({values:g} values) are not square moments of {channels} channels. "
                "Set data.latent_channels."
            )
        self.shape = (2 * channels, side, side)

    def _index(self) -> Arrays:
        with _reader(self.folder, self._stamp).begin(buffers=True) as transaction:
            length = bytes(transaction.get(b"length") or b"")
            if not length.isdigit() or not int(length):
                raise UserError(f"{self.folder} has no record count. If `prepare` was stopped, run it again to finish.")
            size = len(transaction.get(b"z-0") or b"")
            labels = []
            with progress_bar("Checking records", int(length)) as bar:
                for index in range(int(length)):
                    label = bytes(transaction.get(b"y-%d" % index) or b"")
                    if not label.removeprefix(b"-").isdigit() or len(transaction.get(b"z-%d" % index) or b"") != size:
                        raise UserError(f"{self.name(index)} is missing, has no class, or differs in size from z-0.")
                    labels.append(int(label))
                    bar.update()
        return {"labels": np.array(labels, np.int64), "bytes": np.array(size)}

    def read(self, index: int) -> np.ndarray:
        try:
            with _reader(self.folder, self._stamp).begin() as transaction:
                return np.frombuffer(transaction.get(b"z-%d" % index), "<f4").reshape(self.shape)
        except (lmdb.Error, TypeError, ValueError) as error:
            raise UserError(f"Cannot read {self.name(index)}: {first_line(error)}.") from error

    def hashes(self) -> ExampleHashes:
        """Returns the source images' hashes if `prepare` stored them, since latents vary in their last bits."""
        if not (path := self.folder / HASHES_FILE).is_file():
            return super().hashes()
        arrays = {name: tensor.numpy().view(np.uint64) for name, tensor in load_tensors(path)[0].items()}
        return ExampleHashes(arrays["draws"], arrays.get("perceptual"))

    def name(self, index: int) -> str:
        return f"{self.folder} record z-{index}"

    @property
    def stamp(self) -> str:
        return digest(self._stamp, self.shape)


class LatentWriter:
    """A writer with one transaction per batch, so a kill loses at most one. `length` comes last and marks the end."""

    def __init__(self, environment: Any, total: int) -> None:
        self.environment, self.total = environment, total
        self.written = environment.stat()["entries"] // 2

    def append(self, moments: np.ndarray, labels: Sequence[int]) -> None:
        with self.environment.begin(write=True) as transaction:
            for index, (record, label) in enumerate(zip(moments, labels, strict=True), self.written):
                transaction.put(b"z-%d" % index, record.astype("<f4").tobytes())
                transaction.put(b"y-%d" % index, b"%d" % label)
            if self.written + len(labels) == self.total:
                transaction.put(b"length", b"%d" % self.total)
        self.written += len(labels)


@contextmanager
def latent_writer(folder: Path, total: int, shape: Sequence[int]) -> Iterator[LatentWriter]:
    """Yields a writer for a new or unfinished database of `total` records. The caller must hold the dataset's lock."""
    _close_reader(folder.resolve())
    folder.mkdir(parents=True, exist_ok=True)
    address_space = 2 * total * (4 * math.prod(shape) + 4096) + 2**24
    try:
        with lmdb.open(str(folder), map_size=address_space, lock=False, mode=0o644) as environment:
            yield LatentWriter(environment, total)
    except lmdb.Error as error:
        raise UserError(f"Cannot write {folder}: {first_line(error)}. Check the free space and try again.") from error
