"""MaskDiT's step time and peak memory: the `train` command beside a plain PyTorch loop.

Each contender runs in a process of its own, in turns, so that drift hits all alike and memory peaks do not mix.
"""

import argparse
import json
import platform
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_diffusion.data.latent_lmdb import latent_writer

SIDE, CLASSES = 32, 1000
# On a CPU, DiT-XL/2 at a quarter of its width, depth and heads.
CPU_SIZE = {"width": 288, "depth": 7, "heads": 4, "decoder_width": 128, "decoder_depth": 2, "decoder_heads": 4}
GPU_SIZE = {name: 4 * value for name, value in CPU_SIZE.items()}
OURS = {
    "ours": [],
    "ours, compile=true": ["compile=true"],
    "ours, activation_checkpointing=true": ["activation_checkpointing=true"],
}

Lines = list[dict[str, Any]]


def run(*words: str) -> str:
    result = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def run_plain(size: dict[str, int], batch: int, steps: int, window: int) -> Lines:
    arguments = {"size": size, "batch": batch, "steps": steps, "window": window, "side": SIDE, "classes": CLASSES}
    return [json.loads(line) for line in run("benchmarks.plain_maskdit", json.dumps(arguments)).splitlines()]


def run_ours(size: dict[str, int], batch: int, steps: int, window: int, data: Path, extra: list[str]) -> Lines:
    with tempfile.TemporaryDirectory() as folder:
        run(
            *("lightning_diffusion", "train", "recipe=maskdit", f"run_dir={folder}", f"data.root={data}"),
            *(f"model.{name}={value}" for name, value in {**size, "patch": 2, "classes": CLASSES}.items()),
            *(f"data.batch_size={batch}", f"data.num_workers={4 * torch.cuda.is_available()}", "optimizer.lr=1e-4"),
            *(
                f"trainer.max_steps={steps}",
                f"log_every={window}",
                "eval_every=0",
                "trainer.enable_checkpointing=false",
            ),
            *extra,
        )
        return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=64 if gpu else 16)
    parser.add_argument("--window", type=int, default=10 if gpu else 3, help="steps per timing")
    options = parser.parse_args()
    size, batch, window = GPU_SIZE if gpu else CPU_SIZE, options.batch, options.window

    results: dict[str, Lines] = {name: [] for name in ["plain loop", *OURS]}
    with tempfile.TemporaryDirectory() as data:
        random, shape = np.random.default_rng(0), (8, SIDE, SIDE)
        with latent_writer(Path(data) / "train", 512, shape) as writer:
            writer.append(random.normal(size=(512, *shape)), random.integers(CLASSES, size=512).tolist())
        for _ in range(options.rounds):
            # Of five windows, the first is warm-up and compilation.
            results["plain loop"] += run_plain(size, batch, 5 * window, window)[1:]
            for name, extra in OURS.items():
                results[name] += run_ours(size, batch, 5 * window, window, Path(data), extra)[1:]

    hardware = torch.cuda.get_device_name() if gpu else f"{platform.machine()}, {torch.get_num_threads()} threads"
    print(f"{hardware}, torch {torch.__version__}, batch {batch}, {size}\n")
    print("| Loop | Median step (ms) | Range (ms) | Speed | Peak memory (MB) |\n|---|---|---|---|---|")
    baseline = 0.0
    for name, lines in results.items():
        times = [1000 * batch / line["perf/examples_per_second"] for line in lines]
        median = statistics.median(times)
        baseline = baseline or median
        memory = max(line["perf/peak_memory_mb"] for line in lines)
        print(
            f"| {name} | {median:.0f} | {min(times):.0f}–{max(times):.0f} | {baseline / median:.2f}× | {memory:,.0f} |"
        )


if __name__ == "__main__":
    main()
