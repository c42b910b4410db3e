"""Reports of what each rank was doing when a job stalled, and of which rank caused the stall."""

import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress

import psutil
from pydantic import BaseModel

from lightning_diffusion.errors import listing

# Loader workers print their stacks on this signal, which every other process ignores.
STACKS_SIGNAL = getattr(signal, "SIGURG", None)

_COLLECTIVE = re.compile(r"torch.(distributed|autograd.graph|nn.parallel)")
_LOADER = re.compile(r"torch.utils.data.dataloader")


class RankReport(BaseModel):
    waits_for_ranks: bool
    doing: str
    stacks: str

    @classmethod
    def of_this_process(cls) -> "RankReport":
        frames = sys._current_frames()
        main = traceback.extract_stack(frames[threading.main_thread().ident or 0])
        doing = f"is in {main[-1].name} ({main[-1].filename}, line {main[-1].lineno})"
        if any(_LOADER.search(frame.filename) for frame in main):
            doing = f"is waiting for its data loader{_stuck_children()}"
        stacks = (
            f"Thread {thread.name}:\n" + "".join(traceback.format_stack(frames[thread.ident]))
            for thread in threading.enumerate()
            if thread.ident in frames and not thread.name.startswith("watchdog")
        )
        return cls(waits_for_ranks=bool(_COLLECTIVE.search(main[-1].filename)), doing=doing, stacks="".join(stacks))


def _stuck_children() -> str:
    stuck = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP):
                stuck.append(f"process {child.pid} ({child.status()})")
    return f", which has a frozen worker: {listing(stuck)}" if stuck else ""


def print_workers_stacks() -> None:
    if not STACKS_SIGNAL:
        return
    for child in psutil.Process().children():
        with suppress(OSError):
            os.kill(child.pid, signal.SIGURG)


def verdict(reports: Mapping[int, RankReport], ranks: int) -> str:
    """Names the ranks that caused a stall: those that sent no report, or else those that the others are waiting for."""
    if silent := [str(rank) for rank in range(ranks) if rank not in reports]:
        return f"Rank {listing(silent)} does not answer."
    busy = {rank: report for rank, report in sorted(reports.items()) if not report.waits_for_ranks}
    if not busy and ranks > 1:
        return "All ranks are waiting for each other, or for their GPUs."
    return listing([f"Rank {rank} {report.doing}." for rank, report in (busy or reports).items()], 4, " ")


def all_stacks(reports: Mapping[int, RankReport]) -> str:
    """Returns the stack traces of all ranks as text. Ranks with identical traces share an entry."""
    alike: dict[str, list[str]] = {}
    for rank, report in sorted(reports.items()):
        alike.setdefault(report.stacks, []).append(str(rank))
    return "".join(f"\nThe stacks of rank {', '.join(ranks)}:\n{stacks}" for stacks, ranks in alike.items())
