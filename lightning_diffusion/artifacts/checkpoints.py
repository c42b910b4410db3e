"""The checkpoint format, and reading and writing it safely."""

import re
import zipfile
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.plugins.io import CheckpointIO

from lightning_diffusion.errors import UserError, newer_format
from lightning_diffusion.files.tensors import DamagedFileError, ForeignFileError, read_torch_file, write_torch_file

FORMAT_VERSION = 1
LAST, BEST = "last.ckpt", "best.ckpt"

Checkpoint = dict[str, Any]


def header(
    config: Mapping[str, Any], identity: Mapping[str, Any], progress: Mapping[str, int], log_window: Mapping[str, Any]
) -> Checkpoint:
    """What we add to Lightning's entries; docs/formats.md describes them."""
    return {
        "format_version": FORMAT_VERSION,
        "config": config,
        "identity": identity,
        "progress": progress,
        "log_window": log_window,
        "global_step": progress["step"],
        "epoch": 0,
        "pytorch-lightning_version": lightning.__version__,
    }


def step_name(step: int) -> str:
    return f"step-{step:08d}.ckpt"


def numbered_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. Files that the user renamed are not ours to count or delete."""
    paths = [path for path in folder.glob("step-*.ckpt") if re.fullmatch(r"step-\d{8,}\.ckpt", path.name)]
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def newest_checkpoint(folder: Path) -> Path | None:
    """A kill can fall between writing a numbered file and pointing `last.ckpt` at it, so both are asked."""
    candidates, last = numbered_checkpoints(folder)[-1:], folder / LAST
    if last.exists() and not any(path.exists() and path.samefile(last) for path in candidates):
        candidates.append(last)
    steps = {}
    for path in candidates:
        try:
            steps[path] = read_checkpoint(path)["global_step"]
        except DamagedFileError as error:
            raise _damaged(path, str(error)) from error
    return max(steps, key=steps.__getitem__, default=None)


def verify(path: Path) -> None:
    """Compare the file with its own checksums, which torch writes but does not read."""
    try:
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, ValueError):
        intact = False
    if not intact:
        raise _damaged(path, f"{path} is damaged: its checksums do not match.")


def _damaged(path: Path, problem: str) -> UserError:
    names = [other.name for other in sorted(path.parent.glob("*.ckpt")) if other.exists() and other.samefile(path)]
    return UserError(f"{problem}\nMove {' and '.join(names or [path.name])} out of that folder to use an earlier one.")


def find_checkpoint(path: Path, key: str) -> Path:
    """The file itself, the newest checkpoint of a run folder, or the best of its `best` folder."""
    if path.is_file():
        return path
    if not path.is_dir():
        hint = " A run has one only with keep_best." * (path.name == "best")
        raise UserError(f"{key}={path} does not exist.{hint}")
    if path.resolve().name == "best" and (path / BEST).is_file():
        return path / BEST
    if found := newest_checkpoint(path / "checkpoints") or newest_checkpoint(path):
        return found
    raise UserError(f"{key}={path} has no checkpoints. Give a run folder, a .ckpt file or an exported .safetensors.")


def check_version(path: Path, version: object, newest: int) -> None:
    if version not in range(1, newest + 1):
        raise newer_format(path, version, newest)


def read_checkpoint(path: Path) -> Checkpoint:
    advice = "If it comes from a recipe's original project, convert it with `lightning-diffusion import`."
    try:
        checkpoint = read_torch_file(path)
    except ForeignFileError as error:
        raise UserError(f"{error} {advice}") from error
    if not isinstance(checkpoint, dict) or not {"format_version", "config"} <= checkpoint.keys():
        raise UserError(f"{path} is not a lightning_diffusion checkpoint. {advice}")
    check_version(path, checkpoint["format_version"], FORMAT_VERSION)
    return checkpoint


class AtomicCheckpointIO(CheckpointIO):
    """Lightning's own writer goes through the system's temporary folder, and can destroy the file it replaces."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        write_torch_file(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Checkpoint:
        checkpoint = read_checkpoint(Path(path))
        # On a CPU the optimizer would go on using the mapped file, and hold its space after it is deleted.
        checkpoint["optimizer_states"] = deepcopy(checkpoint["optimizer_states"])
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
