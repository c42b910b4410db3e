"""Periodic and final checkpoints."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer

from lightning_diffusion.callbacks.adapter_files import adapter_path, write_adapter_file
from lightning_diffusion.callbacks.base import StepCallback
from lightning_diffusion.callbacks.ema import EMA
from lightning_diffusion.checkpoint.folder import (
    LAST,
    link_checkpoint,
    numbered_checkpoints,
    remove_checkpoint,
    step_name,
)
from lightning_diffusion.checkpoint.run_folder import RunFolder
from lightning_diffusion.errors import DataError, UserError
from lightning_diffusion.files.atomic import WriteError, is_in_use
from lightning_diffusion.files.disk import require_space
from lightning_diffusion.runtime import ranks
from lightning_diffusion.training.lightning_internals import callbacks_of
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.saving import Saver
from lightning_diffusion.training.weights import trainable_parameters

log = logging.getLogger(__name__)


class Checkpointer(StepCallback):
    """Saves a checkpoint every `every` steps and at the end, and keeps the newest `keep` (None: all).

    `best` is how many more the `Monitor` keeps, which need disk space too.
    """

    def __init__(
        self, folder: RunFolder, every: int, keep: int | None, sharded: bool, background: bool, best: int
    ) -> None:
        self.best = best
        self.folder, self.every, self.keep, self.background = folder, every, keep, background
        self._saver = Saver(sharded)
        self._saved_step: int | None = None
        self._has_stepped = False

    @property
    def path(self) -> Path:
        return self.folder.checkpoints / step_name(self.step)

    def require_space(self, trainer: Trainer, module: DiffusionModule, step: int) -> None:
        """Refuses a run whose further checkpoints will not fit on the disk. Every rank must call this."""
        present = len(numbered_checkpoints(self.folder.checkpoints)) + len(numbered_checkpoints(self.folder.best))
        count = checkpoints_to_come(step, trainer.max_steps, self.every, self.keep and self.keep + self.best, present)
        size, problem = count * _checkpoint_bytes(trainer, module), None
        if adapter_path(self.folder, module):  # These are all kept.
            files = checkpoints_to_come(step, trainer.max_steps, self.every, None)
            size += files * sum(weight.nbytes for weight in trainable_parameters(module).values())
        try:
            remedy = "Free some space, choose another run_dir, or keep fewer with keep_checkpoints or save_every."
            require_space(self.folder.checkpoints, size, f"{count:,} further checkpoints", remedy)
        except UserError as error:
            problem = str(error)
        if problem := ranks.gather(problem)[0]:
            raise UserError(problem)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.require_space(trainer, self.module, self.step)  # Check again: the cache may have grown since.
        self._saved_step = self.step if trainer.ckpt_path else None
        if trainer.ckpt_path:  # The last save may have stopped halfway.
            if trainer.is_global_zero and self.path.exists():
                self._link_last(self.path)
            adapter = adapter_path(self.folder, self.module)
            if adapter and not ranks.gather(adapter.exists())[0]:
                write_adapter_file(trainer, self.module, adapter)

    def on_step_end(self) -> None:
        self._has_stepped = True
        self._saver.check()
        # The last step is saved here, not only in `on_train_end`, so that it is safe before it is evaluated.
        if self.step == self.trainer.max_steps:
            self.save()
        elif self.due(self.every):
            self.save(self.background)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saved_step is None:  # No step was taken.
            self.save()
        self._saver.wait()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            self._saver.wait()
            if isinstance(exception, DataError) and self._has_stepped:
                self.save()
                ranks.barrier()  # Launchers end the job as soon as one rank exits.
                log.info("Saved %s. Run the same command to continue.", self.path)
        except (UserError, RuntimeError) as error:  # Only warn, so as not to hide the first exception.
            log.warning("%s", error)

    def save(self, background: bool = False) -> None:
        """Saves a checkpoint of this step, unless it is already saved. Every rank must call this."""
        if self._saved_step != self.step:
            if self.trainer.is_global_zero:
                self.folder.metrics.sync()
            self._saver.save(self.trainer, self.path, partial(self._link_last_and_prune, self.path), background)
            self._saved_step = self.step
            if adapter := adapter_path(self.folder, self.module):
                write_adapter_file(self.trainer, self.module, adapter)
        elif not background:
            self._saver.wait()

    def save_what_validation_changed(self) -> None:
        """Saves this step again if a callback such as `EarlyStopping` has state, which validation may have changed."""
        watchers = callbacks_of(self.trainer, Callback)
        if self._saved_step == self.step and any(one.state_dict() for one in watchers if not isinstance(one, Timer)):
            self._saved_step = None
            self.save()

    def _link_last_and_prune(self, path: Path) -> None:
        self._link_last(path)
        if self.keep:
            for old in numbered_checkpoints(self.folder.checkpoints)[: -self.keep]:
                with _unless_in_use(f"{old} is not deleted"):
                    remove_checkpoint(old)

    def _link_last(self, path: Path) -> None:
        with _unless_in_use(f"{LAST} is older than {path.name}"):
            link_checkpoint(path, self.folder.checkpoints / LAST)


@contextmanager
def _unless_in_use(consequence: str) -> Iterator[None]:
    """Lets the run go on if Windows refuses to change a file that another program has open."""
    try:
        yield
    except (PermissionError, WriteError) as error:
        if not is_in_use(error.__cause__ or error):
            raise
        log.warning("Until the next save, %s, because another program has it open.", consequence)


def checkpoints_to_come(step: int, last_step: int, every: int, keep: int | None, present: int = 0) -> int:
    """Returns the most checkpoints that the run will add to the disk. A new one is written before an old one goes."""
    if 0 <= last_step <= step:
        return 0
    if last_step < 0:  # The run has no step limit.
        saves = keep + 1 if keep and every else 1
    else:
        saves = -(-last_step // every) - step // every if every else 1
    return max(1, min(saves, keep + 1 - present)) if keep else saves


def _checkpoint_bytes(trainer: Trainer, module: DiffusionModule) -> int:
    """Estimates a checkpoint's size, counting two moments per weight for Adam and no state for other optimizers."""
    weights = sum(weight.numel() for weight in trainable_parameters(module).values())
    optimizer = str(module.run.config.optimizer.class_path)
    moments = 2 if optimizer.startswith("torch.optim.Adam") else 0
    values = 1 + moments + len(callbacks_of(trainer, EMA))
    return weights * values * (2 if trainer.precision == "bf16-true" else 4)
