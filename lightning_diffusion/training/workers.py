"""Data loader workers, which ignore stop signals but never outlive their run."""

import faulthandler
import multiprocessing
import multiprocessing.util
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from lightning_diffusion.distributed.signals import STOP_SIGNALS
from lightning_diffusion.distributed.stall_reports import STACKS_SIGNAL


def prepare_worker(number: int) -> None:
    # Terminals and schedulers signal every process, and a dying worker would abort the parent's save.
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)  # It is the parent's.
    if STACKS_SIGNAL:
        faulthandler.register(STACKS_SIGNAL, file=2, all_threads=False)


class Workers:
    def __init__(self) -> None:
        self._processes: list[BaseProcess] = []

    def start(self, make_iterator: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        before = set(multiprocessing.active_children())
        iterator = make_iterator()
        if started := [child for child in multiprocessing.active_children() if child not in before]:
            self._processes = started
            # At exit, Python would send them SIGTERM and wait.
            multiprocessing.util.Finalize(None, _kill, [started], exitpriority=100)
            # PyTorch's handler raises wherever the main thread is, even halfway through an update. It also polls.
            if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        return iterator

    def death(self) -> str | None:
        """Returns how a worker died, if one did, and then kills the others. Call it after the loader has failed."""
        ended = wait([worker.sentinel for worker in self._processes], 1) if self._processes else []
        if not (dead := next((worker for worker in self._processes if worker.sentinel in ended), None)):
            return None
        dead.join()
        _kill(self._processes)
        if (status := dead.exitcode or 0) >= 0:
            return f"A data loader worker exited with status {status}."
        name = signal.Signals(-status).name
        cause = {"SIGKILL": "a machine runs out of memory", "SIGBUS": "/dev/shm is full"}.get(name)
        advice = f", as happens when {cause}. A lower data.num_workers needs less" if cause else ""
        return f"A data loader worker was killed by {name}{advice}."


def _kill(workers: list[BaseProcess]) -> None:
    for worker in workers:
        worker.kill()
