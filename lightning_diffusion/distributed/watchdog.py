"""Ending a job that has stopped making progress.

Each rank has a thread that polls its main thread for progress. The ranks share their progress through the rendezvous
store, so a rank that waits for a busy one does not count as stalled.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, Self

import psutil

from lightning_diffusion.distributed.interrupts import quit_now
from lightning_diffusion.distributed.stall_reports import RankReport, all_stacks, print_workers_stacks, verdict
from lightning_diffusion.heartbeat import progress_reported

STALLED = 75  # the exit status: EX_TEMPFAIL

_LEAST_TRAFFIC = 2**16  # bytes of I/O between two polls that count as progress
_HANDLER_SECONDS = 70


class Watchdog:
    """A context manager that ends the job after `timeout` seconds without progress on any rank.

    Within a training step that is expected to be quick, only `report_progress` counts as progress. Elsewhere, so do a
    changing call stack and I/O. On a stall, one rank prints a report and passes it to `on_stall`. Then all ranks exit.
    """

    def __init__(self, timeout: float, on_stall: Callable[[str], None]) -> None:
        self.timeout, self.on_stall = timeout, on_stall
        self.position = "before the first step"
        self.in_steady_step = False
        self._interval = min(timeout / 8, 10)
        self._store: Any = None
        self._rank, self._ranks, self._answered = 0, 1, False
        self._moves = self._everyones_moves = 0
        self._ended = threading.Event()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        if self.timeout:
            self._threads = [_start_thread(work) for work in (self._watch, self._share)[: 1 + (self._ranks > 1)]]
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        for thread in self._threads:
            thread.join(2)

    def connect(self, store: Any, rank: int, ranks: int) -> None:
        """Lets the watchdog share progress with the other ranks. `store` must have a connection of its own."""
        self._store, self._rank, self._ranks = store, rank, ranks

    def _share(self) -> None:
        """Shares progress counts between ranks. It has its own thread, since a frozen store host blocks it."""
        shared = 0
        with suppress(RuntimeError):  # The store's host has exited.
            while not self._ended.wait(self._interval):
                moves = self._moves
                self._everyones_moves, shared = self._store.add("watchdog/moves", moves - shared), moves

    def _watch(self) -> None:
        # Idle polls are counted rather than timed, so that suspending the whole job does not look like a stall.
        idle, reports, place, traffic, everyones = 0, progress_reported(), _main_stack(), _io_bytes(), 0
        while not self._ended.wait(self._interval):
            before, (reports, place, traffic) = (
                (reports, place, traffic),
                (progress_reported(), _main_stack(), _io_bytes()),
            )
            # "convert_frame" on the stack means that torch.compile is running, which can make any step slow.
            patient = not self.in_steady_step or any("convert_frame" in file for file, _ in place)
            moved = reports != before[0] or (patient and (place != before[1] or traffic - before[2] > _LEAST_TRAFFIC))
            # Another job downloads or converts, or this one downloads. macOS counts no I/O, and Windows no sockets.
            moved |= patient and any("filelock" in file or "huggingface_hub" in file for file, _ in place)
            self._moves += moved
            idle, everyones = 0 if moved or everyones != self._everyones_moves else idle + 1, self._everyones_moves
            if idle * self._interval >= self.timeout:
                self._stall()

    def _stall(self) -> NoReturn:
        try:
            reports = {self._rank: RankReport.of_this_process()}
            patience = 4 * self._interval + 2
            if self._store is not None:
                _start_thread(lambda: self._exchange(reports, patience)).join(patience + 1)
            print_workers_stacks()
            # If the store does not answer, each rank has only its own report, and blames rank 0, the store's host.
            cut_off = self._ranks > 1 and not self._answered
            if self._rank != (min(self._rank, 1) if cut_off else min(reports)):
                # Wait for the reporting rank, because launchers kill all ranks as soon as one exits.
                time.sleep(_HANDLER_SECONDS if "SLURM_JOB_ID" in os.environ else 10)
            headline = f"The job stalled {self.position}: no progress for stall_timeout={self.timeout:g} seconds."
            blame = "Rank 0 does not answer." if cut_off and self._rank else verdict(reports, self._ranks)
            stacks = all_stacks(reports)
            time.sleep(0.2)  # Let the loader workers print their stacks first.
            message = f"{stacks}\nerror: {headline} {blame}\nThe same command resumes from the last checkpoint.\n"
            _start_thread(lambda: _write_stderr(message)).join(5)  # The output or the disk may be what is stuck.
            _start_thread(lambda: self.on_stall(f"{headline}\n{blame}\n{stacks}")).join(_HANDLER_SECONDS)
        finally:
            quit_now(STALLED)

    def _exchange(self, reports: dict[int, RankReport], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with suppress(RuntimeError):
            self._store.set(f"watchdog/{self._rank}", reports[self._rank].model_dump_json())
            self._answered = True
            while len(reports) < self._ranks and time.monotonic() < deadline:
                time.sleep(0.1)
                for rank in range(self._ranks):
                    if rank not in reports and self._store.check([f"watchdog/{rank}"]):
                        reports[rank] = RankReport.model_validate_json(self._store.get(f"watchdog/{rank}"))


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="watchdog", daemon=True)
    thread.start()
    return thread


def _write_stderr(text: str) -> None:
    """Writes to stderr directly, bypassing Python's streams, whose locks the stuck thread may hold."""
    with suppress(OSError), os.fdopen(2, "wb", closefd=False) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def _main_stack() -> list[tuple[str, int]]:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return [(outer.f_code.co_filename, line) for outer, line in traceback.walk_stack(frame)]


def _io_bytes() -> int:
    with suppress(AttributeError, ValueError, RuntimeError, psutil.Error):  # Not every system counts it.
        counters = psutil.Process().io_counters()
        # On Linux, `write_bytes` also grows when the system flushes what was written long ago.
        written = getattr(counters, "write_chars", counters.write_bytes)
        return counters.read_bytes + getattr(counters, "read_chars", 0) + written
    return 0
