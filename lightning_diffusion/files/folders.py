"""Finding files in a user's folders."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path

from lightning_diffusion.errors import UserError
from lightning_diffusion.heartbeat import report_progress

_TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "test", "testing")


def is_hidden(name: str) -> bool:
    """Returns whether a file is hidden or system clutter. "Artist - Title" is visible even with a leading dot."""
    return name.startswith("._") or (name.startswith(".") and " - " not in name) or name in ("__MACOSX", "@eaDir")


def _scan(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if entry.name[0] not in "._@" or not is_hidden(entry.name)]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error


def _is_folder(entry: os.DirEntry[str]) -> bool:
    report_progress()
    try:
        return entry.is_dir()
    except OSError:  # A symbolic link that loops.
        return False


def visible_names(folder: Path) -> list[str]:
    """Returns the sorted names in a folder, without hidden files and operating system clutter."""
    return sorted(entry.name for entry in _scan(folder))


def visible_entries(folder: Path) -> list[Path]:
    return [folder / name for name in visible_names(folder)]


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(entry.name for entry in _scan(folder) if _is_folder(entry))]


def prefix_of(folder: Path) -> str:
    """Returns the text that the paths of all files in `folder` begin with."""
    return str(folder / "x")[:-1]


def names_under(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yields the paths of all visible files below `folder`, following links unless they form a loop.

    The paths are strings, because building a million `Path` objects takes seconds.
    """
    real, prefix = folder.resolve(), prefix_of(folder)
    if real in parents:
        return
    for entry in sorted(_scan(folder), key=attrgetter("name")):
        if _is_folder(entry):
            yield from names_under(folder / entry.name, parents | {real})
        else:
            yield prefix + entry.name


def with_suffix_in(names: Iterable[str], suffixes: Collection[str]) -> Iterator[str]:
    """Yields the names that end in one of the lower-case `suffixes`, in any letter case."""
    return (name for name in names if name[name.rfind(".") :].lower() in suffixes)


def files_under(folder: Path, suffixes: Collection[str]) -> Iterator[Path]:
    return map(Path, with_suffix_in(names_under(folder), suffixes))


def file_name(name: str) -> str:
    return name.rpartition(os.sep)[2]


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0]


def find_ignoring_case(folder: Path, parts: Sequence[str]) -> Path | None:
    """Returns the file at `parts` below `folder`, ignoring letter case as Windows does. `..` matches nothing."""
    path = folder
    for part in parts:
        try:
            matches = sorted(entry for entry in path.iterdir() if entry.name.casefold() == part.casefold())
        except OSError:
            return None
        if not matches:
            return None
        path = path / part if path / part in matches else matches[0]
    return path if path.is_file() else None


def split_folders(root: Path) -> tuple[Path, Path | None]:
    """Returns the training and validation folders, or `root` and None if it has no splits.

    A `train` folder is a split when it is alone or beside `val` or `test`. Otherwise it is a class.
    """
    folders = {path.name.lower(): path for path in subfolders(root)}
    train, val = (next((folders[n] for n in names if n in folders), None) for names in (_TRAIN_NAMES, VALIDATION_NAMES))
    return (train, val) if train and (val or len(folders) == 1) else (root, None)


def outside_splits(root: Path, suffixes: Collection[str]) -> list[str]:
    """Returns the names in `root`, other than its split folders, that are or hold files with these suffixes."""
    others = [path for path in visible_entries(root) if path.name.lower() not in (*_TRAIN_NAMES, *VALIDATION_NAMES)]
    return [p.name for p in others if (any(files_under(p, suffixes)) if p.is_dir() else p.suffix.lower() in suffixes)]


def is_validation(relative: Path) -> bool:
    """Returns whether a shard's name, or that of a folder above it, has a word such as `val` or `test`."""
    return not set(re.split(r"[^a-z]+", relative.as_posix().lower())).isdisjoint(VALIDATION_NAMES)
