"""Reporting training progress to the watchdog, and handling a stall."""

import time
from contextlib import suppress
from typing import Any

from lightning_diffusion.callbacks.base import StepCallback
from lightning_diffusion.checkpoint.run_folder import RunFolder
from lightning_diffusion.distributed import slurm
from lightning_diffusion.distributed.watchdog import Watchdog
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import write_text
from lightning_diffusion.heartbeat import report_progress


class StallWatch(StepCallback):
    """Reports each batch to the watchdog. It is the first callback, so that its timing omits saving and evaluating."""

    def __init__(self, folder: RunFolder, timeout: float, requeue: bool) -> None:
        self.folder, self.requeue = folder, requeue
        self.watchdog = Watchdog(timeout, self._stalled)
        self._quick = False  # whether the latest batch took well under the timeout

    def on_train_start(self, *args: Any) -> None:
        self._moved()

    def on_train_batch_start(self, *args: Any) -> None:
        self._began = time.monotonic()
        self._moved(steady=self._quick)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._quick = time.monotonic() - self._began < self.watchdog.timeout / 4
        self._moved()

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        report_progress()

    def on_exception(self, *args: Any) -> None:
        self.watchdog.in_steady_step = False

    def _moved(self, steady: bool = False) -> None:
        report_progress()
        self.watchdog.position, self.watchdog.in_steady_step = f"after step {self.step:,}", steady

    def _stalled(self, report: str) -> None:
        """Writes the stall report and requeues the job, unless it stalled here before and could loop for ever."""
        path, again = self.folder.stall_report, not self.folder.path.is_dir()
        with suppress(OSError, UserError):
            if not again:
                again = path.exists() and path.read_text(encoding="utf-8").startswith(report.partition("\n")[0])
                write_text(path, report)
        if self.requeue and not again:
            slurm.requeue()
