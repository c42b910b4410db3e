"""Checksums that detect damaged files."""

import lzma
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from lightning_diffusion.errors import failed_read

# What a flipped bit in a zip file's headers can raise.
_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, RuntimeError, OverflowError, OSError)


def zip_is_intact(file: IO[bytes]) -> bool:
    """Verifies a zip file's checksums, which PyTorch and NumPy write but do not always check when loading."""
    try:
        with zipfile.ZipFile(file) as archive:
            # PyTorch's reader skips the data of any member that has the MS-DOS folder attribute.
            return not any(entry.external_attr & 0x10 for entry in archive.infolist()) and archive.testzip() is None
    except _FAULTS as error:
        if cause := failed_read(error):
            raise OSError(cause.errno, cause.strerror, getattr(file, "name", None)) from error
        return False


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**20):
            total = zlib.crc32(block, total)
    return total


def have_checksums(folder: Path, wanted: Mapping[str, int]) -> bool:
    return all((folder / name).is_file() and checksum(folder / name) == value for name, value in wanted.items())
