"""Ending a command and all of its child processes, even when its threads are stuck."""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

# A wrapper may pass on the key press that the terminal has already delivered.
_SAME_PRESS_SECONDS = 0.05


def kill_descendants(process: int) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(process).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def quit_now(status: int) -> NoReturn:
    """Kills all child processes and exits without cleanup, which could hang. This is safe: all writes are atomic."""
    kill_descendants(os.getpid())
    os._exit(status)


@contextmanager
def quitting_on_second_interrupt() -> Iterator[None]:
    """Makes a second Ctrl-C within the block quit at once.

    A separate thread counts the presses, because Python's handlers wait for the main thread to return from C code.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    counter = threading.Thread(target=_count_presses, args=(reader,), daemon=True)
    counter.start()
    earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        writer.send(b"\0")
        counter.join()
        reader.close()
        writer.close()


def _count_presses(signals: socket.socket) -> None:
    first = None
    while number := signals.recv(1)[0]:
        if number == signal.SIGINT:
            first = first or time.monotonic()
            if time.monotonic() - first > _SAME_PRESS_SECONDS:
                quit_now(128 + number)
