"""Periodic and final checkpoints."""

from pathlib import Path

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer

from lightning_diffusion.artifacts.checkpoints import LAST, numbered_checkpoints, step_name
from lightning_diffusion.artifacts.run_folder import RunFolder
from lightning_diffusion.callbacks.base import StepCallback
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import link_or_copy
from lightning_diffusion.runtime import ranks
from lightning_diffusion.training.lightning_internals import callbacks_of


class Checkpointer(StepCallback):
    """Saves every `every` steps and at the end, and keeps the newest `keep` (None: all)."""

    def __init__(self, folder: RunFolder, every: int, keep: int | None) -> None:
        self.folder, self.every, self.keep = folder, every, keep

    @property
    def path(self) -> Path:
        return self.folder.checkpoints / step_name(self.step)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(set(ranks.gather(self.step))) > 1:
            raise UserError(f"The nodes see different checkpoints. Put run_dir={self.folder.path} on a shared disk.")
        self._saved_step = self.step if trainer.ckpt_path else None
        if trainer.is_global_zero and trainer.ckpt_path and self.path.exists():
            self._link_last()  # The last save may have been killed before it got this far.

    def on_step_end(self) -> None:
        # The last step is saved here, not only in `on_train_end`, so that it is safe before it is evaluated.
        if self.due(self.every) or self.step == self.trainer.max_steps:
            self.save()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saved_step is None:  # No step was taken.
            self.save()

    def save(self) -> None:
        """Every rank must call this."""
        if self._saved_step == self.step:
            return
        if self.trainer.is_global_zero:
            self.folder.metrics.sync()
        self.trainer.save_checkpoint(self.path, weights_only=False)
        self._saved_step = self.step
        if self.trainer.is_global_zero:
            self._link_last()
            for old in numbered_checkpoints(self.folder.checkpoints)[: -self.keep] if self.keep else []:
                old.unlink(missing_ok=True)

    def save_what_validation_changed(self) -> None:
        """A step is saved before it is validated, which callbacks such as `EarlyStopping` must not forget."""
        watchers = callbacks_of(self.trainer, Callback)
        if self._saved_step == self.step and any(one.state_dict() for one in watchers if not isinstance(one, Timer)):
            self._saved_step = None
            self.save()

    def _link_last(self) -> None:
        link_or_copy(self.path, self.folder.checkpoints / LAST)
