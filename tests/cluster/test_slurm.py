"""Requeueing on a real one-node SLURM, whose daemons these tests start and stop on loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.conftest import unavailable
from tests.running import TINY, assert_same_run, checkpoint, finish, free_port, series, training

pytestmark = pytest.mark.slurm

SCRIPT = Path(__file__).resolve().parents[2] / "slurm" / "train.sbatch"
STEPS = 600
WORDS = [f"trainer.max_steps={STEPS}", "data.batch_size=4", "save_every=0", "log_every=7", "eval_every=200"]

CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
SlurmdUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
KillWait=30
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=localhost Default=YES State=UP PriorityTier=1
PartitionName=urgent Nodes=localhost State=UP PriorityTier=2
"""


def ask(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout.strip()


def eventually(condition, logs):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "".join(path.read_text() for path in logs.rglob("*.out"))[-6000:]
        time.sleep(0.1)


def state(job):
    return ask("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")


@contextmanager
def daemon(folder, *words):
    with (folder / f"{words[0]}.out").open("w") as log, subprocess.Popen(words, stdout=log, stderr=log) as child:
        try:
            yield
        finally:
            child.terminate()


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))) or os.geteuid():
        unavailable("SLURM's daemons are not installed, or this is not root")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # A socket's path is short.
        folder.chmod(0o755)
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o400)
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, ports=[free_port(), free_port()]))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        patch.setenv("OMP_NUM_THREADS", "1")

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(daemon(folder, "munged", "-F", f"--socket={folder}/munge.sock", *files))
        eventually((folder / "munge.sock").exists, folder)
        stack.enter_context(daemon(folder, "slurmctld", "-D"))
        stack.enter_context(daemon(folder, "slurmd", "-D", "-N", "localhost"))
        eventually(lambda: subprocess.getoutput("sinfo --noheader --format=%T") == "idle", folder)
        yield
        ask("scancel", "--me")
        eventually(lambda: not ask("squeue", "--noheader"), folder)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    with training(folder, *WORDS, "trainer.devices=2") as child:
        finish(child)
    return folder


def submit(tmp_path, *words, options=()):
    options = ["--parsable", "--ntasks-per-node=2", f"--output={tmp_path}/job.out", *options]
    return ask("sbatch", *options, str(SCRIPT), *TINY, *WORDS, f"run_dir={tmp_path / 'run'}", *words)


def assert_was_requeued(job, run, undisturbed, logs):
    eventually(lambda: state(job) in ("COMPLETED", "FAILED", "CANCELLED"), logs)
    assert state(job) == "COMPLETED"
    assert "Restarts=1" in ask("scontrol", "show", "job", job)
    assert len(list((run / "checkpoints").glob("step-*"))) == 2  # one from the signal, one from the end
    assert_same_run(run, undisturbed)


@pytest.mark.parametrize("disturbance", ["USR1", "preemption"])
def test_sbatch(undisturbed, tmp_path, disturbance):
    job, run = submit(tmp_path), tmp_path / "run"
    eventually(lambda: series(run), tmp_path)
    if disturbance == "USR1":
        ask("scancel", "--signal=USR1", job)
    else:
        ask("sbatch", "--partition=urgent", "--ntasks=2", f"--output={tmp_path}/urgent.out", "--wrap=true")
    assert_was_requeued(job, run, undisturbed, tmp_path)
    assert "Resuming from" in (tmp_path / "job.out").read_text()


def test_the_hydra_launcher(undisturbed, tmp_path):
    with training(tmp_path, "-m", "hydra/launcher=slurm", *WORDS, "trainer.devices=2") as child:
        eventually(lambda: series(tmp_path) or child.poll() is not None, tmp_path)
        assert child.poll() is None, child.communicate()[0]
        job = ask("squeue", "--noheader", "--format=%i")
        ask("scancel", "--signal=USR2", job)
        assert_was_requeued(job, tmp_path, undisturbed, tmp_path)
        assert finish(child).split()[-1] == "done"


def test_the_time_limits_own_warning_requeues_and_a_cancelled_job_stays_cancelled(tmp_path):
    job = submit(tmp_path, "trainer.max_steps=1000000", options=["--time=2", "--signal=USR1@70"])
    log = tmp_path / "job.out"
    eventually(lambda: log.exists() and "Resuming from" in log.read_text(), tmp_path)
    assert "SIGUSR1: saved" in log.read_text()
    first = checkpoint(tmp_path / "run")["global_step"]
    eventually(lambda: max(series(tmp_path / "run")) > first, tmp_path)
    ask("scancel", job)
    eventually(lambda: state(job) == "CANCELLED", tmp_path)
    assert checkpoint(tmp_path / "run")["global_step"] > first
    assert log.read_text().count("Requeueing") == 1


def test_a_mismatch_between_tasks_and_devices_is_explained(tmp_path):
    job = submit(tmp_path, "trainer.devices=4")
    eventually(lambda: state(job) == "FAILED", tmp_path)
    assert "SLURM started 2 tasks per node, but trainer.devices=4" in (tmp_path / "job.out").read_text()
