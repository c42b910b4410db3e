"""The progress bar."""

import time
from typing import Any

from lightning import LightningModule, Trainer

from lightning_diffusion.callbacks.base import StepCallback
from lightning_diffusion.runtime.progress import progress_bar


class ProgressBar(StepCallback):
    """Shows the step, loss, throughput and time left. It reuses the last loss that was read, to avoid a GPU sync."""

    _bar: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.max_steps if trainer.max_steps > 0 else None
        self._bar = progress_bar("Training", total, initial=self.step, unit="step", smoothing=0.05, delay=0)
        self._start, self._position = time.perf_counter(), self.module.progress.position

    def on_step_end(self) -> None:
        rate = (self.module.progress.position - self._position) / (time.perf_counter() - self._start)
        losses = {
            "loss": self.module.stepping.losses.latest_loss,
            "val/loss": self.trainer.callback_metrics.get("val/loss"),
        }
        parts = [f"{name} {float(value):.4f}" for name, value in losses.items() if value is not None]
        self._bar.set_postfix_str(", ".join([*parts, f"{rate:,.{0 if rate >= 100 else 1}f} examples/s"]), refresh=False)
        self._bar.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._bar is not None:
            self._bar.close()
