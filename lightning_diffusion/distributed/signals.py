"""The signals that ask a run to stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

# SLURM's warning before a time limit: USR1 by convention, USR2 under submitit.
TIME_LIMIT_SIGNALS = tuple(getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name))
_CTRL_BREAK = tuple(filter(None, [getattr(signal, "SIGBREAK", None)]))  # Windows has it
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, *_CTRL_BREAK, *TIME_LIMIT_SIGNALS)

Handler = Callable[[int, FrameType | None], None]


class Preempted(SystemExit):
    """The run was stopped by a signal. The exit status is 128 plus the signal's number, as in a shell."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


@contextmanager
def handling(numbers: Iterable[int], handler: Handler) -> Iterator[None]:
    """Installs `handler` for these signals within the block. It does nothing outside the main thread."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
