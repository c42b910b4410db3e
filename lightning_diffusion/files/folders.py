"""Finding files in a user's folders."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from lightning_diffusion.errors import UserError

_TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "test", "testing")


def is_hidden(name: str) -> bool:
    """Music is named "Artist - Title", and some artists begin with a dot."""
    return name.startswith("._") or (name.startswith(".") and " - " not in name) or name in ("__MACOSX", "@eaDir")


def visible_entries(folder: Path) -> list[Path]:
    """The folder's contents by name, without what operating systems leave there."""
    try:
        return sorted((path for path in folder.iterdir() if not is_hidden(path.name)), key=lambda path: path.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error


def files_under(folder: Path, suffixes: Collection[str], parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Files with one of the lower-case `suffixes`, at any depth. Links are followed, except back up the tree."""
    real = folder.resolve()
    if real in parents:
        return
    for path in visible_entries(folder):
        if path.is_dir():
            yield from files_under(path, suffixes, parents | {real})
        elif path.suffix.lower() in suffixes:
            yield path


def find_ignoring_case(folder: Path, parts: Sequence[str]) -> Path | None:
    """The file at `parts` below `folder`, as Windows would find it. `..` leads nowhere."""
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
    """The training and validation folders. `train` is a split when alone or beside `val` or `test`, else a class."""
    folders = {path.name.lower(): path for path in visible_entries(root) if path.is_dir()}
    train, val = (next((folders[n] for n in names if n in folders), None) for names in (_TRAIN_NAMES, VALIDATION_NAMES))
    return (train, val) if train and (val or len(folders) == 1) else (root, None)


def outside_splits(root: Path, suffixes: Collection[str]) -> list[str]:
    """The entries of a split `root` that hold such files, though they are no split."""
    others = [path for path in visible_entries(root) if path.name.lower() not in (*_TRAIN_NAMES, *VALIDATION_NAMES)]
    return [p.name for p in others if (any(files_under(p, suffixes)) if p.is_dir() else p.suffix.lower() in suffixes)]


def is_validation(relative: Path) -> bool:
    """Whether a shard's name, or that of a folder above it, has a word such as `val` or `test`."""
    return not set(re.split(r"[^a-z]+", relative.as_posix().lower())).isdisjoint(VALIDATION_NAMES)
