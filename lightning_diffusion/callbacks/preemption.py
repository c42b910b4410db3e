"""Turning a stop signal into a checkpoint."""

import logging
import os
import signal
from contextlib import ExitStack
from types import FrameType

from lightning import LightningModule, Trainer

from lightning_diffusion.callbacks.base import StepCallback
from lightning_diffusion.callbacks.checkpointer import Checkpointer
from lightning_diffusion.distributed import slurm
from lightning_diffusion.distributed.placement import is_first_process
from lightning_diffusion.distributed.signals import STOP_SIGNALS, Preempted, handling
from lightning_diffusion.runtime import ranks
from lightning_diffusion.training.lightning_internals import callbacks_of, ignore_signals

log = logging.getLogger(__name__)


class Preemption(StepCallback):
    """Saves a checkpoint and stops the run when any rank receives a stop signal.

    The signal only sets a flag. The ranks compare flags between optimizer steps, where the state is consistent.
    """

    def __init__(self, requeue: bool = True) -> None:
        self.requeue = requeue
        self._received = 0
        self._handlers = ExitStack()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._handlers.enter_context(handling(STOP_SIGNALS, self.note))
        ignore_signals(trainer)

    def note(self, number: int, frame: FrameType | None) -> None:
        """Handles a stop signal by recording it."""
        if not self._received:
            self._received = number
            if number == signal.SIGINT and is_first_process():
                # Not through logging, whose lock the interrupted code may hold.
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to quit without saving.\n")

    def requested(self) -> int:
        """Returns the number of a signal that any rank has received, or 0. Every rank must call this."""
        return ranks.highest(self._received)

    def on_step_end(self) -> None:
        number = self.requested()
        if not number:
            return
        stop = Preempted(number)
        for checkpointer in callbacks_of(self.trainer, Checkpointer):
            checkpointer.save()
            log.info("%s: saved %s. Run the same command to continue.", stop.signal.name, checkpointer.path)
            if self.requeue and self.trainer.is_global_zero and number != signal.SIGINT:
                slurm.requeue()
        ranks.barrier()  # Launchers end the job as soon as one rank exits, so all wait for the save.
        raise stop

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._handlers.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._handlers.close()


class EvaluationAbandoned(Exception):
    """A stop was requested during an evaluation, which the resumed run will do again."""


def abandon_if_stopping(trainer: Trainer) -> None:
    """Raises `EvaluationAbandoned` after a stop signal. Long evaluations call it between batches, on every rank."""
    if any(preemption.requested() for preemption in callbacks_of(trainer, Preemption)):
        raise EvaluationAbandoned
