"""Walking through an uncompressed tar file without unpacking it."""

import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from lightning_diffusion.data.folders import is_hidden
from lightning_diffusion.errors import UserError, first_line


def tar_members(path: Path) -> Iterator[tuple[PurePosixPath, tarfile.TarInfo, Callable[[], bytes]]]:
    """Each visible file's name, its header, and a function that reads it. A file cut short is an error."""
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
