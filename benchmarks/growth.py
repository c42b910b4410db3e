"""How costs grow: with the dataset, with the step that a run resumes at, with its length, and with a song's."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.race import hardware
from lightning_diffusion.checkpoint.folder import LAST
from lightning_diffusion.checkpoint.format import read_checkpoint
from lightning_diffusion.commands.cli import main as command
from lightning_diffusion.data.labelled.latent_lmdb import latent_writer
from lightning_diffusion.recipes.osufusion.data.generated import write_generated_set

TINY = ["recipe=maskdit", "model.width=16", "model.depth=1", "model.decoder_width=8", "model.decoder_depth=1"]
TINY += ["data.batch_size=8", "sample.steps=2"]
LOG_EVERY = 50


def train(run: Path, *words: str) -> None:
    keys = [*TINY, f"run_dir={run}", f"log_every={LOG_EVERY}", *words]
    result = subprocess.run([sys.executable, "-m", "lightning_diffusion", "train", *keys], capture_output=True)
    if result.returncode:
        sys.exit(result.stderr.decode())


def seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(jobs: Mapping[str, Callable[[], None]], rounds: int = 3) -> None:
    for name, times in zip(
        jobs, zip(*([*map(seconds, jobs.values())] for _ in range(rounds)), strict=True), strict=True
    ):
        print(f"| {name} | {statistics.median(times):.1f} s | {min(times):.1f}–{max(times):.1f} s |", flush=True)


def write_records(root: Path, count: int) -> None:
    random, shape = np.random.default_rng(0), (8, 4, 4)
    with latent_writer(root / "train", count, shape) as writer:
        for _ in range(count // 32_000):
            writer.append(random.normal(size=(32_000, *shape)), random.integers(1000, size=32_000).tolist())


def first_step(root: Path) -> None:
    with tempfile.TemporaryDirectory() as run:
        train(Path(run), f"data.root={root}", "trainer.max_steps=1", "eval_every=0")


def aged(run: Path, out: Path, step: int) -> Path:
    """A copy of a run, with the counters and the log that it would have at `step`."""
    shutil.copytree(run, out, ignore=shutil.ignore_patterns("*.ckpt"))
    saved, line = read_checkpoint(run / "checkpoints" / LAST), json.loads((run / "metrics.jsonl").read_text())
    batch = saved["progress"]["position"] // saved["global_step"]
    saved.update(global_step=step, progress={"step": step, "updates": step, "position": step * batch})
    torch.save(saved, out / "checkpoints" / LAST)
    lines = (json.dumps({**line, "step": logged}) + "\n" for logged in range(LOG_EVERY, step + 1, LOG_EVERY))
    (out / "metrics.jsonl").write_text("".join(lines))
    return out


def resume(run: Path, root: Path, step: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(run, Path(folder) / "run")
        train(copy, f"data.root={root}", f"trainer.max_steps={step + 1}", "eval_every=0")


def datasets(folder: Path) -> None:
    roots = {count: folder / str(count) for count in (128_000, 1_280_000)}
    for count, root in roots.items():
        write_records(root, count)
    compare({f"First step, {count:,} records, indexing": partial(first_step, roots[count]) for count in roots}, 1)
    compare({f"First step, {count:,} records, indexed": partial(first_step, roots[count]) for count in roots})

    root, young = roots[1_280_000], folder / "young"
    train(young, f"data.root={root}", "trainer.max_steps=10", "eval_every=0")
    runs = {10: young, 1_000_000: aged(young, folder / "old", 1_000_000)}
    compare({f"Resuming at step {step:,}": partial(resume, run, root, step) for step, run in runs.items()})


def long_run(folder: Path) -> None:
    train(folder, "trainer.max_steps=10000", "save_every=250", "eval_every=250", "callbacks.posthoc_ema.every=250")
    for record in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()):
        if record["step"] in (1000, 10_000):
            print(f"| Peak memory at step {record['step']:,} | {record['perf/peak_memory_mb']:,.0f} MB | |", flush=True)


def songs(folder: Path) -> None:
    """In this process, so that loading the libraries does not flatter the ratio."""
    command(words=["train", "recipe=osufusion", f"run_dir={folder / 'run'}", "trainer.max_steps=300", "eval_every=0"])

    def sample(minutes: int) -> None:
        (audio,) = (folder / str(minutes)).glob("*.wav")
        command(words=["sample", f"checkpoint={folder / 'run'}", f"audio={audio}", f"out={folder / f'out{minutes}'}"])

    for minutes in (1, 10):
        write_generated_set(0, folder / str(minutes), 60 * minutes)
    sample(1)
    compare({f"Sampling a {minutes}-minute song": partial(sample, minutes) for minutes in (1, 10)})


def main() -> None:
    print(f"{hardware()}\n\n| Measure | Median | Range |\n|---|---|---|", flush=True)
    for measure in (datasets, long_run, songs):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder))


if __name__ == "__main__":
    main()
