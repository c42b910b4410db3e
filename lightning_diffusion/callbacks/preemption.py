"""Turning a stop signal into a checkpoint."""

import logging
import os
import signal
import threading
from types import FrameType

from lightning import LightningModule, Trainer

from lightning_diffusion import ranks
from lightning_diffusion.callbacks.base import StepCallback, callbacks_of
from lightning_diffusion.callbacks.checkpointer import Checkpointer

log = logging.getLogger(__name__)


class Preempted(SystemExit):
    """The run stopped on request. The exit status is the shell's for that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


class Preemption(StepCallback):
    """A signal only sets a flag. The ranks compare flags between optimizer steps, where the state is whole."""

    def __init__(self) -> None:
        self._received = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This replaces Lightning's handler, which hangs under DDP. Lightning restores the earlier ones afterwards.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGINT and self.trainer.is_global_zero:
            # Not through logging, whose lock the interrupted code may hold.
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to quit without saving.\n")
        self._received = number

    def requested(self) -> int:
        """The signal that any rank has received, or 0. Every rank must call this."""
        return ranks.highest(self._received)

    def on_step_end(self) -> None:
        number = self.requested()
        if not number:
            return
        stop = Preempted(number)
        for checkpointer in callbacks_of(self.trainer, Checkpointer):
            checkpointer.save()
            log.info("%s: saved %s. Run the same command to continue.", stop.signal.name, checkpointer.path)
        raise stop


class EvaluationAbandoned(Exception):
    """A stop was requested during an evaluation, which the resumed run will do again."""


def abandon_if_stopping(trainer: Trainer) -> None:
    """For long evaluations to call between batches, on every rank."""
    if any(preemption.requested() for preemption in callbacks_of(trainer, Preemption)):
        raise EvaluationAbandoned
