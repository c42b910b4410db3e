"""Finding the checkpoint that a run resumes from, and restoring the run's data split."""

from contextlib import suppress
from pathlib import Path

from lightning_diffusion.checkpoint.folder import checkpoints_by_age, find_checkpoint, set_aside_damaged
from lightning_diffusion.checkpoint.format import Checkpoint, read_checkpoint
from lightning_diffusion.checkpoint.run_folder import RunFolder
from lightning_diffusion.commands.building import completed_by
from lightning_diffusion.config.schema import TrainConfig
from lightning_diffusion.data.history import History, empty_split
from lightning_diffusion.errors import UserError
from lightning_diffusion.export.weights_file import is_safetensors
from lightning_diffusion.files.tensors import DamagedFileError
from lightning_diffusion.runtime import ranks
from lightning_diffusion.training.datamodule import DiffusionData


def agreed_checkpoint(folder: RunFolder) -> Path | None:
    """Returns on every rank the newest intact checkpoint, which rank 0 finds while it holds the folder's lock."""
    found = None
    if ranks.rank() == 0:
        set_aside_damaged(folder.checkpoints)
        found = folder.resume_point()
    if (name := ranks.gather(found and found.name)[0]) is None:
        return None
    if ranks.highest(not (folder.checkpoints / name).exists()):
        raise UserError(f"The nodes see different checkpoints. Put run_dir={folder.path} on a shared disk.")
    return folder.checkpoints / name


def stored_run(folder: RunFolder) -> tuple[Path, Checkpoint] | None:
    """Returns the newest checkpoint that opens, whose settings are needed before the process group exists."""
    for path in checkpoints_by_age(folder.checkpoints):
        with suppress(DamagedFileError, FileNotFoundError):  # `agreed_checkpoint` deals with it.
            return path, read_checkpoint(path)
    return None


def borrow_split(data: DiffusionData, config: TrainConfig, start: Path) -> None:
    """Holds out what the run in `init_from` held out, since it has trained on all of its other examples."""
    path = find_checkpoint(start, "init_from")
    if not is_safetensors(path):
        saved = read_checkpoint(path)
        if all(saved["config"].get("data", {}).get(key) == config.data.get(key) for key in ("val_size", "val_max")):
            split = None if callable(saved["split"]) else saved["split"]
            data.reset(History(data.root, split=split, borrowed=True))


def completed_as_begun(data: DiffusionData, config: TrainConfig, saved: Checkpoint, folder: RunFolder) -> TrainConfig:
    """Restores the run's data split, and returns `config` with the settings that the data decides.

    With `skip_unreadable`, examples that were lost or changed keep their places.
    """
    wanted, split = saved["identity"].get("data.root"), saved["split"]
    if config.data.get("val_size") == 0 and isinstance(split, dict):
        split = empty_split()
    data.reset(History(data.root, split=split))
    may_skip = wanted and getattr(data, "skip_unreadable", False) and "data.root" not in config.allow_changes
    try:
        completed = completed_by(data, config)
        if not (manifest := may_skip and wanted != data.fingerprint() and folder.manifest.read(wanted)):
            return completed
    except UserError:
        if not (manifest := may_skip and folder.manifest.read(wanted)):
            raise
    data.reset(History(data.root, manifest, split))
    return completed_by(data, config)
