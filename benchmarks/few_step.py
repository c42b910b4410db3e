"""Two-step samples of Fashion-MNIST, beside those of their parent and of a parent that trains for as long in all.

It trains its models into the folder of `benchmarks.time_to_quality`, unless they are there. Every run has one thread.
"""

import argparse
import shlex
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.fashion_judge import DEBIAN_FOLDER, Judge
from benchmarks.race import hardware
from benchmarks.time_to_quality import Trial, stored_score, trained

PARENT_SECONDS, STAGE_SECONDS = 60, 180
COLUMNS = {"distance": ".1f", "accuracy": ".1%", "recall": ".2f", "fd_dinov2": ".0f", "recall_dinov2": ".2f"}


def measure(out: Path, root: Path, seed: int) -> dict[str, dict[str, Any]]:
    fast = Trial("maskdit_fashion_fast", "experiment=maskdit_fashion_fast", seed, ())
    parent, longer = (trained(fast, stop, out, root) for stop in (PARENT_SECONDS, PARENT_SECONDS + STAGE_SECONDS))
    words = shlex.join(["experiment=maskdit_fashion_few_step", f"init_from={parent}"])
    stage = trained(Trial("maskdit_fashion_few_step", words, seed, ()), STAGE_SECONDS, out, root)
    score = partial(stored_score, root=root, dinov2=True)
    return {
        "Post-trained, 2 passes": score(stage),
        "The parent, 16 passes": score(parent, solver="dpmpp_2m", steps=16),
        "The parent, 2 passes": score(parent, solver="euler", steps=2),
        "Trained as long, 16 passes": score(longer, solver="dpmpp_2m", steps=16),
        "Trained as long, 2 passes": score(longer, solver="euler", steps=2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/time_to_quality"))
    parser.add_argument("--root", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    Judge(options.root)  # Trained once, before anything is timed.
    with ThreadPoolExecutor(options.jobs) as pool:
        seeds = list(pool.map(partial(measure, options.out, options.root), range(3)))
    print(f"{hardware()}\n\n| Model | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    for name in seeds[0]:
        cells = (", ".join(format(seed[name][key], style) for seed in seeds) for key, style in COLUMNS.items())
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
