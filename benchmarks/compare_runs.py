"""The time and memory of `compare` on 100 runs of 100,000 logged lines each.

python -m benchmarks.compare_runs
"""

import json
import os
import random
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

RUNS, LINES = 100, 100_000
KEYS = ("train/loss", "train/dsm", "train/mae", "train/grad_norm", "train/lr", "perf/examples_per_second")


def write_log(path: Path) -> None:
    with path.open("w") as file:
        for step in range(1, LINES + 1):
            line = {
                "step": step,
                **{key: random.random() / step**0.2 for key in KEYS},
                "perf/elapsed_seconds": step / 7,
            }
            print(json.dumps(line if step % 1000 else {**line, "val/loss": 1 / step}), file=file)


def main() -> None:
    with TemporaryDirectory() as folder:
        write_log(log := Path(folder, "log"))
        for number in range(RUNS):
            (run := Path(folder, "sweep", str(number))).mkdir(parents=True)
            (run / "config.yaml").write_text(f"seed: {number % 5}\noptimizer: {{lr: {number // 5 + 1}}}\n")
            os.link(log, run / "metrics.jsonl")  # So the logs come from the file cache.
        start = time.perf_counter()
        command = [sys.executable, "-m", "lightning_diffusion", "compare", f"{folder}/sweep", f"out={folder}/report"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        print(
            f"{time.perf_counter() - start:.1f} s and {peak:.0f} MB, for logs of {log.stat().st_size / 1e6:.0f} MB each"
        )


if __name__ == "__main__":
    main()
