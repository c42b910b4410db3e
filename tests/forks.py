"""Fresh processes that start at once, as copies of one that has imported the libraries and done nothing else."""

import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

from lightning_diffusion.distributed.interrupts import kill_descendants

WINDOWS = sys.platform == "win32"
_SERVER = multiprocessing.get_context("spawn" if WINDOWS else "forkserver")
if not WINDOWS:
    _SERVER.set_forkserver_preload(["tests.preloaded"])


def kill_group(leader):
    if WINDOWS:
        kill_descendants(leader.pid)
    else:
        with suppress(ProcessLookupError):
            os.killpg(leader.pid, signal.SIGKILL)
    leader.kill()


class Fork:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, folder, function, arguments, variables):
        self._log, (self._results, sender) = folder / "log", _SERVER.Pipe(duplex=False)
        self._log.touch()
        environment = {**os.environ, **variables}
        self._process = _SERVER.Process(target=_run, args=(function, arguments, environment, self._log, sender))
        self._process.start()
        sender.close()
        self.pid, self.sentinel = self._process.pid, self._process.sentinel

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=600):
        self._process.join(timeout)
        return self.returncode

    def communicate(self, timeout=600):
        self.wait(timeout)
        return self._log.read_text("utf-8"), None

    def send_signal(self, number):
        os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()

    def result(self):
        """What the function returned."""
        with suppress(EOFError):
            if self._results.poll(600):
                return self._results.recv()
        raise AssertionError(self.communicate(1)[0])


def _run(function, arguments, environment, log, results):
    if not WINDOWS:
        os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they do for a user.
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if threads := environment.get("OMP_NUM_THREADS"):
        import_module("torch").set_num_threads(int(threads))
    results.send(function(*arguments))


@contextmanager
def forked(function, *arguments, **variables):
    """`function` in a process group of its own, none of which outlives the block."""
    with tempfile.TemporaryDirectory() as folder:
        child = Fork(Path(folder), function, arguments, variables)
        try:
            yield child
        finally:
            kill_group(child)
            child.wait()


def in_a_fork(function, *arguments, **variables):
    with forked(function, *arguments, **variables) as child:
        return child.result()


def first_to_end(children):
    ended = wait([child.sentinel for child in children], 600)
    return next((child for child in children if child.sentinel in ended), children[0])
