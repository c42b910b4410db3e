"""Reading zip archives. Members are read into memory and never extracted, so their names cannot choose a path."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from lightning_diffusion.data.folders import is_hidden
from lightning_diffusion.errors import UserError, first_line

MAX_MEMBER_BYTES = 2**30
MAX_EXPANSION = 100

_ALLOWANCE = 2**28  # Small archives of text or silence may shrink by more.
_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, OSError, EOFError, RuntimeError, ValueError)


class Archive:
    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive, self.name = archive, name
        paths = ((PurePosixPath(entry.filename.replace("\\", "/")), entry) for entry in archive.infolist())
        self.members = {
            path: entry
            for path, entry in paths
            if not entry.is_dir() and not any(is_hidden(part) for part in path.parts if part != "..")
        }

    def read(self, path: PurePosixPath, limit: int = MAX_MEMBER_BYTES) -> bytes:
        entry = self.members[path]
        if entry.file_size > limit:
            raise UserError(f"{self.name}: {path} unpacks to more than {limit >> 20:,} MB.")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Python unpacks others unbounded.
            raise UserError(f"{self.name}: {path} is not compressed with Deflate. Zip it again with default settings.")
        try:
            with self._archive.open(entry) as file:
                return file.read(entry.file_size + 1)  # With a size, a member that lies about its own stays bounded.
        except _FAULTS as error:
            raise UserError(f"{self.name}: cannot unpack {path}: {first_line(error)}.") from error


@contextmanager
def open_archive(file: Path | IO[bytes], name: str | None = None) -> Iterator[Archive]:
    name = name or str(file)
    try:
        archive = zipfile.ZipFile(file)
    except _FAULTS as error:
        raise UserError(f"{name} is not a readable zip archive: {first_line(error)}.") from error
    with archive:
        size = file.stat().st_size if isinstance(file, Path) else file.seek(0, 2)
        if sum(entry.file_size for entry in archive.infolist()) > MAX_EXPANSION * size + _ALLOWANCE:
            raise UserError(f"{name} unpacks to more than {MAX_EXPANSION} times its size.")
        yield Archive(archive, name)
