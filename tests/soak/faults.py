"""A run that is launched again and again, and the things that happen to it."""

import os
import resource
import shutil
import signal
import time
from contextlib import ExitStack, suppress

import psutil

from lightning_diffusion.checkpoint.folder import numbered_checkpoints
from lightning_diffusion.distributed.watchdog import STALLED
from tests.forks import forked
from tests.running import command, finish, process, series, wait_until

ENDLESS = "trainer.max_steps=100000"
HANG_SECONDS = 120


def damage(path, random):
    """Cut the file short, or flip a bit that is not padding."""
    data = bytearray(path.read_bytes())
    if random.random() < 0.3:
        del data[random.randrange(len(data)) :]
    else:
        place = next(place for place in iter(lambda: random.randrange(len(data)), None) if data[place])
        data[place] ^= 1 << random.randrange(8)
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.write(data)
        file.truncate()


def is_gone(member):
    try:
        return not member.is_running() or member.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Run:
    """One rank is a fork, and two are started by the command's own launcher."""

    def __init__(self, folder, words, ranks, random):
        self.folder, self.cache, self.random = folder / "run", folder / "cache", random
        self.words, self.ranks, self.furthest = words(self.folder), ranks, 0
        self.child, self._stack = None, ExitStack()

    def launch(self, *further):
        variables = {"LIGHTNING_DIFFUSION_CACHE": str(self.cache), "OMP_NUM_THREADS": "1"}
        if self.ranks == 1:
            job = forked(command, *self.words, *further, **variables)
        else:
            job = process(*self.words, *further, env={**os.environ, **variables})
        self.child = self._stack.enter_context(job)

    def close(self):
        self._stack.close()
        self.child = None

    def to_the_end(self, step):
        self.close()
        self.launch(f"trainer.max_steps={step}", "sharded_checkpoints=false")
        finish(self.child)
        return self.folder

    def advance(self):
        """To a random moment of a step that the run has not reached before."""
        if self.child is None:
            self.launch(ENDLESS)
        goal = self.reached() + self.random.randint(1, 4)
        wait_until(lambda: self.reached() >= goal, self.child)
        time.sleep(self.random.random() / 10)

    def reached(self):
        self.furthest = max([self.furthest, *series(self.folder)])
        return self.furthest

    def members(self):
        """All processes of the job, its ranks, and their workers."""
        first = psutil.Process(self.child.pid)
        ranks = [first] if self.ranks == 1 else sorted(first.children(), key=lambda rank: rank.environ()["RANK"])
        workers = [child for rank in ranks for child in rank.children() if child.cmdline() == rank.cmdline()]
        return [first, *first.children(recursive=True)], ranks, workers

    def ended(self, everyone, *statuses):
        """The job's output, once every process has gone by itself."""
        output = self.child.communicate(timeout=HANG_SECONDS)[0]
        assert self.child.returncode in statuses, output
        deadline = time.monotonic() + HANG_SECONDS
        while not all(map(is_gone, everyone)):
            assert time.monotonic() < deadline, output
            time.sleep(0.05)
        self.reached()
        self.close()
        return output


def killed_job(run):
    run.advance()
    everyone, _, _ = run.members()
    os.killpg(run.child.pid, signal.SIGKILL)
    run.ended(everyone, -signal.SIGKILL)


def killed_while_starting(run):
    if run.child:
        killed_job(run)
    run.launch(ENDLESS)
    time.sleep(run.random.uniform(0.5, 3) + 6 * (run.ranks > 1))
    os.killpg(run.child.pid, signal.SIGKILL)
    run.ended([], -signal.SIGKILL)


def dead_rank(run):
    run.advance()
    everyone, ranks, _ = run.members()
    run.random.choice(ranks).kill()
    run.ended(everyone, 1 if run.ranks > 1 else -signal.SIGKILL)


def frozen_rank(run):
    run.advance()
    everyone, ranks, _ = run.members()
    ranks[number := run.random.randrange(len(ranks))].suspend()
    assert f"Rank {number} does not answer" in run.ended(everyone, STALLED)


def dead_worker(run):
    run.advance()
    everyone, _, workers = run.members()
    run.random.choice(workers).kill()
    output = run.ended(everyone, 1)
    assert "worker was killed by SIGKILL" in output and "Saved " in output, output


def frozen_worker(run):
    run.advance()
    everyone, _, workers = run.members()
    (worker := run.random.choice(workers)).suspend()
    assert f"frozen worker: process {worker.pid}" in run.ended(everyone, STALLED)


def full_disk(run):
    """Only root could fill a disk of its own. A limit on file sizes fails the same writes."""
    with_checkpoints(run)
    everyone, ranks, _ = run.members()
    size = 0
    while not size:
        with suppress(OSError):
            size = max(path.stat().st_size for path in files_of(numbered_checkpoints(run.folder / "checkpoints")[-1]))
    for rank in ranks:
        rank.rlimit(resource.RLIMIT_FSIZE, (size // 2, size // 2))
    output = run.ended(everyone, 1)
    assert "File too large" in output, output


def damaged_checkpoint(run):
    with_checkpoints(run)
    killed_job(run)
    damage(run.random.choice(files_of(numbered_checkpoints(run.folder / "checkpoints")[-1])), run.random)
    run.advance()


def damaged_cache(run):
    """Any file, between two launches."""
    killed_job(run)
    files = [path for path in files_of(run.cache) if path.stat().st_size and ".partial" not in str(path)]
    if files:
        damage(run.random.choice(files), run.random)


def damaged_entry(run):
    """While the run reads it."""
    run.advance()
    if packs := [path for path in files_of(run.cache) if path.suffix == ".sqlite" and "checks" not in str(path)]:
        damage(run.random.choice(packs), run.random)
        run.advance()
    else:
        damaged_cache(run)


def deleted_cache(run):
    run.advance()
    shutil.rmtree(run.cache, ignore_errors=True)
    run.advance()


def with_checkpoints(run):
    run.advance()
    wait_until(lambda: len(numbered_checkpoints(run.folder / "checkpoints")) >= 2, run.child)


def files_of(path):
    return sorted(filter(lambda file: file.is_file(), [path, *path.rglob("*")]))


FAULTS = [killed_job, killed_while_starting, dead_rank, dead_worker, frozen_worker, full_disk]
FAULTS += [damaged_checkpoint, damaged_cache, damaged_entry, deleted_cache]
