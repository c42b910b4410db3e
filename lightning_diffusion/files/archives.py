"""Reading zip and tar archives. Members are never extracted, so their names cannot choose a path."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files.folders import is_hidden

MAX_MEMBER_BYTES = 2**30
MAX_EXPANSION = 100

_ALLOWANCE = 2**28  # extra bytes, since small archives of text or silence may exceed MAX_EXPANSION
_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, OSError, EOFError, RuntimeError, ValueError)


class Archive:
    """An open zip archive, whose visible files are read with limits on their size."""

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
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Others unpack without a bound.
            raise UserError(f"{self.name}: {path} is not compressed with Deflate. Zip it again with default settings.")
        try:
            with self._archive.open(entry) as file:
                return file.read(entry.file_size + 1)  # The size bounds a member whose header understates it.
        except _FAULTS as error:
            raise UserError(f"{self.name}: cannot unpack {path}: {first_line(error)}.") from error


class LastingArchive(Archive):
    """A zip archive that stays open, and that data loader workers can read too."""

    def __init__(self, path: Path) -> None:
        super().__init__(_opened(path, str(path)), str(path))
        self._process = os.getpid()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (Path(self.name),)

    def read(self, path: PurePosixPath, limit: int = MAX_MEMBER_BYTES) -> bytes:
        if self._process != os.getpid():  # A fork shares its parent's position in the file.
            self._archive.fp, self._process = Path(self.name).open("rb"), os.getpid()  # noqa: SIM115
        return super().read(path, limit)


@contextmanager
def open_archive(file: Path | IO[bytes], name: str | None = None) -> Iterator[Archive]:
    with _opened(file, name or str(file)) as archive:
        yield Archive(archive, name or str(file))


def _opened(file: Path | IO[bytes], name: str) -> zipfile.ZipFile:
    """Opens a zip file, and refuses one that would unpack to far more than its size (a zip bomb)."""
    try:
        archive = zipfile.ZipFile(file)
    except _FAULTS as error:
        raise UserError(f"{name} is not a readable zip archive: {first_line(error)}.") from error
    size = file.stat().st_size if isinstance(file, Path) else file.seek(0, 2)
    if sum(entry.file_size for entry in archive.infolist()) > MAX_EXPANSION * size + _ALLOWANCE:
        archive.close()
        raise UserError(f"{name} unpacks to more than {MAX_EXPANSION} times its size.")
    return archive


def tar_members(path: Path) -> Iterator[tuple[PurePosixPath, tarfile.TarInfo, Callable[[], bytes]]]:
    """Yields each visible file's name, its header, and a function that reads it. Refuses a truncated archive."""
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:

                def read(member: tarfile.TarInfo = member) -> bytes:
                    file.seek(member.offset_data)
                    return file.read(member.size)

                name = PurePosixPath(member.name)
                if member.isfile() and not any(map(is_hidden, name.parts)):
                    yield name, member, read
            # tarfile takes a file that stops between two members for a finished one.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it is cut short or damaged")
    except (tarfile.TarError, OSError, EOFError) as error:
        raise UserError(f"Cannot read {path} as an uncompressed tar file: {first_line(error)}.") from error
