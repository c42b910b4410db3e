"""The checkpoint format, and reading and writing it safely."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.plugins.io import CheckpointIO

from lightning_diffusion.checkpoint import sharded
from lightning_diffusion.checkpoint.migrate import SCHEMA, upgrade_checkpoint
from lightning_diffusion.errors import UserError, newer_format
from lightning_diffusion.files.checksums import zip_is_intact
from lightning_diffusion.files.tensors import DamagedFileError, ForeignFileError, read_torch_file, write_torch_file

FORMAT_VERSION = 1  # of single-file checkpoints

Checkpoint = dict[str, Any]


def header(
    config: Mapping[str, Any], identity: Mapping[str, Any], progress: Mapping[str, int], log_window: Mapping[str, Any]
) -> Checkpoint:
    """Returns the entries that this package adds to Lightning's checkpoint. docs/formats.md describes them."""
    return {
        "format_version": FORMAT_VERSION,
        "schema": SCHEMA,
        "config": config,
        "identity": identity,
        "contents": {},
        "split": None,
        "validation": None,
        "notes": {},
        "progress": progress,
        "log_window": log_window,
        "global_step": progress["step"],
        "epoch": 0,
        "pytorch-lightning_version": lightning.__version__,
    }


def is_imported(checkpoint: Mapping[str, Any]) -> bool:
    """Returns whether `import` wrote the checkpoint, which then describes a network but no training run."""
    return bool(checkpoint["identity"]) and "seed" not in checkpoint["identity"]


def verify(path: Path) -> None:
    """Refuses a checkpoint that does not match its own checksums."""
    if path.is_dir():
        intact = (path / sharded.META).is_file() and _is_intact(path / sharded.META) and sharded.shards_are_intact(path)
    else:
        intact = _is_intact(path)
    if not intact:
        raise damaged(path, f"{path} is damaged: its checksums do not match.")


def _is_intact(path: Path) -> bool:
    with path.open("rb") as file:
        return zip_is_intact(file)


def names_of(path: Path) -> list[Path]:
    """Returns every path in the checkpoint's folder that is a link to it, including its own."""
    return [other for other in sorted(path.parent.glob("*.ckpt")) if other.exists() and other.samefile(path)] or [path]


def damaged(path: Path, problem: str) -> DamagedFileError:
    names = " and ".join(other.name for other in names_of(path))
    return DamagedFileError(f"{problem}\nMove {names} out of that folder to use an earlier one.")


def check_version(path: Path, version: object, newest: int) -> None:
    if version not in range(1, newest + 1):
        raise newer_format(path, version, newest)


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads and upgrades a checkpoint. A file is memory-mapped, and a sharded one's large tensors stay `Unread`."""
    advice = "If it comes from a recipe's original project, convert it with `lightning-diffusion import`."
    try:
        checkpoint = sharded.read_meta(path) if path.is_dir() else read_torch_file(path)
    except ForeignFileError as error:
        raise UserError(f"{error} {advice}") from error
    if not isinstance(checkpoint, dict) or not {"format_version", "config"} <= checkpoint.keys():
        raise UserError(f"{path} is not a lightning_diffusion checkpoint. {advice}")
    check_version(path, checkpoint["format_version"], sharded.FORMAT_VERSION)
    upgrade_checkpoint(checkpoint, path)
    return checkpoint


class AtomicCheckpointIO(CheckpointIO):
    """Checkpoint I/O that writes atomically.

    Lightning's own writer goes through the system's temporary folder, and can destroy the file that it replaces.
    """

    def __init__(self, for_fsdp: bool = False) -> None:
        """Takes `for_fsdp`, which leaves tensors on disk when loading, so that each rank can read only its shards."""
        super().__init__()
        self.for_fsdp = for_fsdp

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        write_torch_file(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Checkpoint:
        checkpoint = read_checkpoint(Path(path))
        if self.for_fsdp:
            return checkpoint
        if Path(path).is_dir():
            return {**sharded.read_whole({**checkpoint, "state_dict": None}), "state_dict": checkpoint["state_dict"]}
        # On a CPU the optimizer would go on using the mapped file, and hold its space after it is deleted.
        checkpoint["optimizer_states"] = deepcopy(checkpoint["optimizer_states"])
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
