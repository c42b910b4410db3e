"""Managing a folder of checkpoints. Each checkpoint is a file, or a folder if it is sharded."""

import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from lightning_diffusion.checkpoint.format import damaged, names_of, read_checkpoint, verify
from lightning_diffusion.checkpoint.sharded import META
from lightning_diffusion.errors import UserError, failed_allocation
from lightning_diffusion.files.atomic import WriteError, atomic_folder, link_or_copy, replacing
from lightning_diffusion.files.partial import discard, partial_beside
from lightning_diffusion.files.tensors import DamagedFileError

log = logging.getLogger(__name__)

LAST, BEST = "last.ckpt", "best.ckpt"


def step_name(step: int) -> str:
    return f"step-{step:08d}.ckpt"


def numbered_checkpoints(folder: Path) -> list[Path]:
    """Returns the `step-*.ckpt` checkpoints, oldest first. It skips renamed ones, so that those are never pruned."""
    paths = [path for path in folder.glob("step-*.ckpt") if re.fullmatch(r"step-\d{8,}\.ckpt", path.name)]
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def _newest(folder: Path, without: frozenset[Path] = frozenset()) -> list[Path]:
    """Returns the candidates for the newest checkpoint: the highest numbered one, and `last.ckpt` if that differs.

    They can differ because a run may be killed between writing a numbered file and pointing `last.ckpt` at it.
    """
    candidates, last = [path for path in numbered_checkpoints(folder) if path not in without][-1:], folder / LAST
    if last.exists() and last not in without and not any(path.exists() and path.samefile(last) for path in candidates):
        candidates.append(last)
    return candidates


def checkpoints_by_age(folder: Path) -> list[Path]:
    """Returns the folder's checkpoints, newest first, without opening any."""
    return [*reversed(numbered_checkpoints(folder)), *filter(Path.exists, [folder / LAST])]


def newest_checkpoint(folder: Path) -> Path | None:
    steps = {}
    for path in _newest(folder):
        try:
            steps[path] = read_checkpoint(path)["global_step"]
        except DamagedFileError as error:
            raise damaged(path, str(error)) from error
    return max(steps, key=steps.__getitem__, default=None)


def set_aside_damaged(folder: Path) -> None:
    """Renames damaged checkpoints until the newest is intact. If all are damaged, it raises and renames none."""
    bad: dict[Path, DamagedFileError] = {}
    while (candidates := _newest(folder, frozenset(bad))) and (faults := _faults(candidates)):
        bad.update({name: error for path, error in faults.items() for name in names_of(path)})
    if bad and not candidates:
        names = " and ".join(path.name for path in bad)
        raise UserError(
            f"{next(iter(bad))} is damaged, and the run has no intact checkpoint. "
            f"Restore it, or move {names} out of that folder to start again."
        )
    for path in bad:
        if path.is_symlink():
            path.unlink()
            continue
        names_left = (path.with_name(f"{path.name}.damaged{f'-{number}' if number > 1 else ''}") for number in count(1))
        aside = path.rename(next(name for name in names_left if not name.exists()))
        log.warning("%s is damaged. It is now %s, and the run resumes from an intact one.", path, aside.name)


def _faults(paths: list[Path]) -> dict[Path, DamagedFileError]:
    faults = {}
    for path in paths:
        # Some readers report a transient I/O error as damage, so a checkpoint must fail twice.
        if _fault(path) and (error := _fault(path)):
            faults[path] = error
    return faults


def _fault(path: Path) -> DamagedFileError | None:
    try:
        verify(path)
        read_checkpoint(path)
    except DamagedFileError as error:
        if failed_allocation(error):
            raise
        return error
    return None


def find_checkpoint(path: Path, key: str) -> Path:
    """Returns the checkpoint that `path` means: itself, a run folder's newest, or the best of a `best` folder."""
    if path.is_file() or (path / META).is_file() or any(path.glob("*.distcp")):
        return path
    if not path.is_dir():
        hint = " A run has one only with keep_best." if path.name == "best" else ""
        raise UserError(f"{key}={path} does not exist.{hint}")
    if path.resolve().name == "best" and (path / BEST).exists():
        return path / BEST
    if found := newest_checkpoint(path / "checkpoints") or newest_checkpoint(path):
        return found
    raise UserError(f"{key}={path} has no checkpoints. Give a run folder, a .ckpt file or an exported .safetensors.")


@contextmanager
def pinned(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yields paths to the checkpoints that stay valid while a running job saves and prunes.

    They are hard links in a hidden folder of the run. Where linking fails, the checkpoint's own path is used.
    """
    names, folders = [], []
    try:
        for path in paths:
            names.append(path)
            if path.absolute().parent.name in ("checkpoints", "best"):
                folders.append(partial_beside(path.absolute().parent))
                with suppress(OSError):
                    folders[-1].mkdir()
                    link = folders[-1] / path.name
                    shutil.copytree(path, link, copy_function=os.link) if path.is_dir() else link.hardlink_to(path)
                    names[-1] = link
        yield names
    finally:
        for folder in folders:
            discard(folder)


def link_checkpoint(source: Path, path: Path) -> None:
    """Links `path` to the checkpoint `source`. A link in another folder survives the removal of `source`."""
    if source.is_dir() and source.parent == path.parent:
        if not path.is_symlink() and path.is_dir():  # Copying a run can turn the link into a real folder.
            remove_checkpoint(path)
        try:
            with replacing(path, durable=False) as partial:
                partial.symlink_to(source.name, target_is_directory=True)
        except WriteError:  # The file system has no symbolic links, and the newest is found without this one.
            remove_checkpoint(path)
        return
    if source.is_dir() or (path.is_dir() and not path.is_symlink()):
        remove_checkpoint(path)
    if source.is_dir():
        with atomic_folder(path) as partial:
            for file in source.iterdir():
                link_or_copy(file, partial / file.name)
    else:
        link_or_copy(source, path)


def remove_checkpoint(path: Path) -> None:
    with suppress(FileNotFoundError):
        discard(path.rename(partial_beside(path))) if path.is_dir() else path.unlink()
