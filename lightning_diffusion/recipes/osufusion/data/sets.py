"""One interface for reading beatmap sets, whether they are folders or archives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.archives import MAX_MEMBER_BYTES, Archive, open_archive
from lightning_diffusion.files.folders import files_under, find_ignoring_case, visible_entries
from lightning_diffusion.recipes.osufusion.beatmaps.reading import MAX_BYTES, beatmap_text


class BeatmapSet(ABC):
    @abstractmethod
    def maps(self) -> list[PurePosixPath]: ...

    @abstractmethod
    def find(self, parts: Sequence[str]) -> PurePosixPath | None:
        """Returns the file whose path matches `parts` in any letter case, or None."""

    @abstractmethod
    def read(self, name: PurePosixPath, limit: int = MAX_MEMBER_BYTES) -> bytes: ...

    def text(self, name: PurePosixPath) -> str:
        return beatmap_text(self.read(name, MAX_BYTES), name.name)


class _Folder(BeatmapSet):
    def __init__(self, path: Path, only: Path | None = None) -> None:
        self.path, self.only = path, only

    def maps(self) -> list[PurePosixPath]:
        files = [self.only] if self.only else visible_entries(self.path)
        return [PurePosixPath(path.name) for path in files if path.suffix.lower() == ".osu" and not path.is_dir()]

    def find(self, parts: Sequence[str]) -> PurePosixPath | None:
        path = find_ignoring_case(self.path, parts)
        return PurePosixPath(path.relative_to(self.path).as_posix()) if path else None

    def read(self, name: PurePosixPath, limit: int = MAX_MEMBER_BYTES) -> bytes:
        try:
            if (self.path / name).stat().st_size > limit:
                raise UserError(f"{name} is larger than {limit >> 20:,} MB.")
            return (self.path / name).read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {name}: {error.strerror}.") from error


class _Packed(BeatmapSet):
    def __init__(self, archive: Archive) -> None:
        self.archive = archive

    def maps(self) -> list[PurePosixPath]:
        return sorted(name for name in self.archive.members if name.suffix.lower() == ".osu")

    def find(self, parts: Sequence[str]) -> PurePosixPath | None:
        wanted = "/".join(parts).casefold()
        return next((name for name in self.archive.members if str(name).casefold() == wanted), None)

    def read(self, name: PurePosixPath, limit: int = MAX_MEMBER_BYTES) -> bytes:
        return self.archive.read(name, limit)


def find_sets(source: Path) -> list[Path]:
    """Returns the archives, and the folders that hold .osu files, at any depth below `source`."""
    if not source.is_dir():
        return [source]
    files = files_under(source, (".osu", ".osz", ".olz"))
    return list(dict.fromkeys(path.parent if path.suffix.lower() == ".osu" else path for path in files))


@contextmanager
def open_set(path: Path) -> Iterator[BeatmapSet]:
    """Opens a set, given as a folder, an archive, or one .osu file with the folder around it."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_dir():
        yield _Folder(path)
    elif path.suffix.lower() == ".osu":
        yield _Folder(path.parent, path)
    else:
        with open_archive(path) as archive:
            yield _Packed(archive)
