"""Starting one node's ranks and supervising them until they exit.

Lightning's launcher makes rank 0 the parent process. It starts the other ranks only after its own imports, and is
killed when one of them exits after a stop signal. This launcher is a plain supervisor that treats all ranks alike.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from lightning_diffusion.distributed.interrupts import kill_descendants, quit_now
from lightning_diffusion.distributed.placement import Placement, threads_per_process
from lightning_diffusion.distributed.signals import STOP_SIGNALS, Preempted, handling
from lightning_diffusion.distributed.watchdog import STALLED
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import write_text

_JOB = "LIGHTNING_DIFFUSION_JOB"
# How long the other ranks may take to exit after one has saved and exited.
_GRACE_SECONDS = 60
_WINDOWS_INTERRUPTED = 0xC000013A  # the status of a process that Ctrl-C has ended
_SIGKILL = 9  # Windows has no name for it.


class StalledError(UserError):
    """The watchdog ended a stalled job. One of the ranks has already printed the report."""


def launch(verb: str, config: dict[str, Any], placement: Placement) -> Any:
    """Runs the command `verb` in a new process per device, and returns rank 0's result. If one fails, all are ended."""
    ranks: list[subprocess.Popen[bytes]] = []
    received = []

    def forward(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if os.name == "posix":  # Windows sends Ctrl-C to every process of a console, and has no way to send it to one.
            for rank in ranks:
                rank.send_signal(number)

    with tempfile.TemporaryDirectory(prefix="lightning-diffusion-") as name, handling(STOP_SIGNALS, forward):
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "supervisor").write_text(str(os.getpid()))
        try:
            for environment in _environments(placement):
                # A rank sees its standard input close when this process dies, however it dies.
                command = [sys.executable, "-m", "lightning_diffusion", verb]
                ranks.append(subprocess.Popen(command, env={**environment, _JOB: name}, stdin=subprocess.PIPE))
            _supervise(ranks, folder / "error", received)
        finally:
            for rank in ranks:
                if rank.poll() is None:
                    kill_descendants(rank.pid)
                    rank.kill()
            for rank in ranks:
                rank.communicate()
        result = folder / "result.json"
        return json.loads(result.read_text()) if result.exists() else None


def _environments(placement: Placement) -> list[dict[str, str]]:
    shared = dict(os.environ)
    if sys.platform == "win32":
        shared.setdefault("USE_LIBUV", "0")  # torch's builds for Windows lack it.
    if placement.world_size == 1:
        return [shared]
    if placement.nodes == 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            shared.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]), NODE_RANK="0")
    shared.setdefault("OMP_NUM_THREADS", str(threads_per_process(placement.devices)))
    first = int(shared["NODE_RANK"]) * placement.devices
    return [
        {**shared, "WORLD_SIZE": str(placement.world_size), "RANK": str(first + local), "LOCAL_RANK": str(local)}
        for local in range(placement.devices)
    ]


def _supervise(ranks: Sequence["subprocess.Popen[bytes]"], error: Path, received: Sequence[int]) -> None:
    deadline = None
    while True:
        statuses = [rank.poll() for rank in ranks]
        if error.exists():
            raise UserError(error.read_text(encoding="utf-8"))
        stops = [status - 128 for status in statuses if status and status - 128 in STOP_SIGNALS]
        for number, status in enumerate(statuses):
            if status == _WINDOWS_INTERRUPTED:
                raise Preempted(signal.SIGINT)
            if status and -status in received:  # The signal came during start-up, with nothing to save.
                raise Preempted(-status)
            if status == STALLED:
                raise StalledError("The job stalled.")
            if status and status - 128 not in STOP_SIGNALS:
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                if status == -_SIGKILL:
                    how += ", as happens when a machine runs out of memory"
                raise UserError(f"Process {number} of {len(ranks)} {how}. Running the command again resumes a run.")
        if stops:
            deadline = deadline or time.monotonic() + _GRACE_SECONDS
            if None not in statuses or time.monotonic() > deadline:
                raise Preempted(stops[0])
        elif None not in statuses:
            return
        time.sleep(0.02)


class LaunchedJob:
    """A rank's link to the `launch` that started it: it reads the config and reports the result or an error."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_text())
        threading.Thread(target=_die_with_parent, args=[int((folder / "supervisor").read_text())], daemon=True).start()

    @classmethod
    def find(cls) -> "LaunchedJob | None":
        return cls(Path(os.environ.pop(_JOB))) if _JOB in os.environ else None

    def report_result(self, result: Any) -> None:
        write_text(self.folder / "result.json", json.dumps(result))

    def report_error(self, message: str) -> None:
        """Passes an error to the supervisor, which prints it once however many ranks report it."""
        write_text(self.folder / "error", message)


def _die_with_parent(supervisor: int) -> None:
    if sys.platform == "win32":  # A thread that waits on standard input would block the loading of some libraries.
        with suppress(psutil.NoSuchProcess):
            psutil.Process(supervisor).wait()
    else:
        while os.read(0, 1):
            pass
    quit_now(1)
