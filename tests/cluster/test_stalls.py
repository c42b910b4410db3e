"""A job that stops making progress ends, and one that is only slow does not."""

import ctypes
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import psutil
import pytest
from filelock import FileLock, Timeout
from huggingface_hub import get_hf_file_metadata
from lightning import Callback

from lightning_diffusion.cache.hashing import file_stamp
from lightning_diffusion.distributed.stall_reports import RankReport, verdict
from lightning_diffusion.heartbeat import report_progress
from lightning_diffusion.training import strategies
from tests.running import TINY, checkpoint, finish, forked_training, on_two_ranks, series, training, wait_until
from tests.soak.faults import is_gone

ENDLESS = "trainer.max_steps=100000"


class Trouble(Callback):
    """After the third step, on the last rank. `once` names a file that says it has happened."""

    def __init__(self, kind, hook, once=None):
        def act(trainer, *args, **kwargs):
            if trainer.global_step == 3 and trainer.global_rank == trainer.world_size - 1:
                if once and os.path.exists(once):  # noqa: PTH110
                    return
                if once:
                    os.mkdir(once)  # noqa: PTH102
                globals()[kind]()

        setattr(self, hook, act)


def wait_for_ever():
    threading.Event().wait()


def wait_in_c():
    """As in a driver, where Python's signal handlers never get their turn."""
    library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)


def work_slowly():
    for _ in range(80):
        time.sleep(0.05)
        report_progress()


def stat_slowly():
    file_stamp(time.sleep(0.05) or __file__ for _ in range(80))


def wait_for_another_job():
    with TemporaryDirectory() as folder, suppress(Timeout), FileLock(f"{folder}/lock"):
        FileLock(f"{folder}/lock").acquire(timeout=4)


def wait_for_a_download():
    """A server that is slow to answer causes no I/O, as a whole download causes none that macOS reports."""
    with socket.create_server(("127.0.0.1", 0)) as server, suppress(Exception):
        get_hf_file_metadata(f"http://127.0.0.1:{server.getsockname()[1]}/a", token=False, timeout=4)


def trouble(kind, hook="on_train_batch_start", **more):
    keys = {"_target_": f"{__name__}.Trouble", "kind": kind, "hook": hook, **more}
    return [f"+callbacks.trouble.{key}={value}" for key, value in keys.items()]


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
def test_a_stall_ends_the_job_with_its_stacks(tmp_path, hook):
    with forked_training(tmp_path, "stall_timeout=2", "data.num_workers=1", *trouble("wait_for_ever", hook)) as child:
        output = finish(child, 75)
    for report in (output, (tmp_path / "stall.txt").read_text()):
        assert "stalled after step 3" in report and "Rank 0 is in wait" in report and "in wait_for_ever" in report


@pytest.mark.slow
def test_a_long_phase_that_reports_its_progress_and_a_suspended_job_are_no_stall(tmp_path):
    with forked_training(tmp_path, "stall_timeout=2", *trouble("work_slowly")) as child:
        wait_until(lambda: 3 in series(tmp_path), child)
        os.killpg(child.pid, signal.SIGSTOP)
        time.sleep(3)
        os.killpg(child.pid, signal.SIGCONT)
        finish(child)
    assert checkpoint(tmp_path)["global_step"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stat_slowly", "wait_for_another_job", "wait_for_a_download"])
def test_a_slow_file_system_another_jobs_lock_and_a_download_are_no_stall(tmp_path, kind):
    with forked_training(tmp_path, "stall_timeout=2", *trouble(kind, "on_train_batch_end")) as child:
        assert "Finished" in finish(child)


@pytest.mark.slow
def test_the_rank_that_holds_the_others_up_is_named(tmp_path):
    with training(tmp_path, "trainer.devices=2", "stall_timeout=5", *trouble("wait_in_c")) as child:
        output = finish(child, 75)
    assert output.count("error:") == 1 and "Rank 1 is in wait_in_c" in output and "Rank 0 is" not in output


@pytest.mark.slow
def test_a_rank_that_waits_for_a_busy_one_is_not_stalled(tmp_path):
    with training(tmp_path, "trainer.devices=2", "stall_timeout=3", *trouble("work_slowly")) as child:
        assert "Finished" in finish(child)


def test_who_is_blamed():
    waiting, busy = (RankReport(waits_for_ranks=flag, doing="reads", stacks="") for flag in (True, False))
    assert verdict({0: waiting, 2: busy}, 3) == "Rank 1 does not answer."
    assert verdict({0: waiting, 1: waiting, 2: busy}, 3) == "Rank 2 reads."
    assert "each other" in verdict({0: waiting, 1: waiting}, 2)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, (2)])
def test_a_second_ctrl_c_ends_every_process(tmp_path, ranks):
    words = [ENDLESS, "data.num_workers=1", f"trainer.devices={ranks}", *trouble("wait_in_c")]
    with (forked_training if ranks == 1 else training)(tmp_path, *words) as child:
        wait_until(lambda: 3 in series(tmp_path), child)
        time.sleep(0.5)
        members = psutil.Process(child.pid).children(recursive=True)
        for member in members:
            member.suspend()
        for _ in range(2):
            os.killpg(child.pid, signal.SIGINT)
            time.sleep(0.3)
        finish(child, 130)
        wait_until(lambda: all(map(is_gone, members)), SimpleNamespace(poll=lambda: None))


@pytest.mark.slow
def test_a_killed_worker_saves_the_run_and_ends_it(tmp_path):
    with forked_training(tmp_path, ENDLESS, "data.num_workers=2", "save_every=0") as child:
        wait_until(lambda: 3 in series(tmp_path), child)
        psutil.Process(child.pid).children()[-1].kill()
        output = finish(child, 1)
    assert "worker was killed by SIGKILL" in output and "Traceback" not in output
    assert checkpoint(tmp_path)["global_step"] == max(series(tmp_path))


class Suspended(Callback):
    """Shortens the time that ranks have to meet, and then keeps one away for longer than that."""

    def __init__(self):
        strategies.MEETING_TIMEOUT = timedelta(seconds=8)

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == 3 and trainer.global_rank == 1:
            time.sleep(10)


@pytest.mark.slow
def test_ranks_outwait_pytorchs_timeout(tmp_path):
    callback = f"+callbacks.suspended={{_target_:{__name__}.Suspended}}"
    on_two_ranks("train", *TINY, f"run_dir={tmp_path}", "trainer.devices=2", callback)
    assert checkpoint(tmp_path)["global_step"] == 6
