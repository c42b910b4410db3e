"""Fashion-MNIST quality against training time: `maskdit_fashion` beside `maskdit_fashion_fast`, and an ablation.

Every run has one thread, and `--jobs` of them go at once. Results are kept in the folder, so the command resumes.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.fashion_judge import DEBIAN_FOLDER, Judge
from benchmarks.race import hardware
from lightning_diffusion import load_model
from lightning_diffusion.artifacts.checkpoints import find_checkpoint
from lightning_diffusion.files.atomic import write_text

SAMPLES = 1000

# The experiment, the seconds of training after which it is scored, and whether its rate falls.
CURVES = {"maskdit_fashion": ((200, 400, 600), False), "maskdit_fashion_fast": ((50, 100, 200), True)}
# Each changes one thing about the fast experiment.
ABLATIONS = {
    "Patch 4, routing half": "model.patch=4 model.route_ratio=0.5 data.batch_size=32",
    "With REPA": "model.repa_weight=0.5 model.repa_teacher=facebook/dinov2-small model.repa_hidden=256",
    "Routing half": "model.route_ratio=0.5",
    "AdamW for Muon": "optimizer=adamw ~optimizer.momentum ~optimizer.ns_steps optimizer.lr=3e-3",
    "EDM for flow": "model.objective=edm model.noise_mean=null model.noise_std=null",
    "The original block": "model.rms_norm=false model.swiglu=false model.rope=false model.qk_norm=false",
    "The original class embedding": "model.label_init=0.02",
    "A constant rate": "schedule.shape=constant optimizer.lr=4e-3",
}
# Neighbours of the faithful experiment's rate and batch size.
TUNINGS = {
    "Faithful at batch 32 and 3e-3": "data.batch_size=32 optimizer.lr=3e-3",
    "Faithful at batch 32 and 6e-3": "data.batch_size=32 optimizer.lr=6e-3",
    "Faithful at batch 128 and 6e-3": "data.batch_size=128 optimizer.lr=6e-3",
}


@dataclass(frozen=True)
class Trial:
    name: str
    words: str
    seed: int
    stops: tuple[int, ...]
    falling_rate: bool = False


def _run(*words: object) -> str:
    command, environment = [sys.executable, "-m", *map(str, words)], {**os.environ, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def score(checkpoint: Path, root: Path) -> dict[str, Any]:
    """Unguided, with the run's own sampler, and the classes in turn."""
    module = load_model(checkpoint)
    sampling = module.sampling(class_idx="all", guidance=1)
    pictures = torch.cat([module.pictures(range(first, first + 50), sampling) for first in range(0, SAMPLES, 50)])
    found = Judge(root).score(pictures, torch.arange(SAMPLES) % 10)
    return {**asdict(found), "examples": module.progress.step * module.config["data"]["batch_size"]}


def measure(trial: Trial, out: Path, root: Path) -> dict[int, dict[str, Any]]:
    """At a constant rate, one run is extended from stop to stop. A falling rate needs a run for each."""
    results = {}
    for stop in trial.stops:
        folder = out / f"{trial.name} {trial.seed} {stop if trial.falling_rate else trial.stops[-1]}"
        path = folder / f"score-{stop}.json"
        if not path.exists():
            keys = [*trial.words.split(), f"seed={trial.seed}", f"data.root={root}", f"run_dir={folder}"]
            _run(
                "lightning_diffusion",
                "train",
                *keys,
                f"trainer.max_time=00:00:{stop // 60:02}:{stop % 60:02}",
                "keep_checkpoints=null",
            )
            write_text(path, _run(__spec__.name, "--score", find_checkpoint(folder, "run"), "--root", root))
        results[stop] = json.loads(path.read_text())
    return results


def plot(results: dict[Trial, dict[int, dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    labels = {"distance": "Fréchet distance", "accuracy": "Class accuracy"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for trial, scores in results.items():
            if trial.name in CURVES:
                style = f"C{list(CURVES).index(trial.name)}o{'--' if trial.seed else '-'}"
                axes.plot(
                    list(scores), [s[key] for s in scores.values()], style, label=f"{trial.name}, seed {trial.seed}"
                )
        axes.set(xlabel="Seconds of training", ylabel=label, xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/time_to_quality"))
    parser.add_argument("--root", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--ablate", action="store_true")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--score", type=Path, help="only score this checkpoint")
    options = parser.parse_args()
    if options.score:
        print(json.dumps(score(options.score, options.root)))
        return

    trials = [Trial(name, f"experiment={name}", seed, *curve) for name, curve in CURVES.items() for seed in (0, 1)]
    if options.ablate:
        trials += [Trial(name, f"{trials[-1].words} {words}", 0, (200,), True) for name, words in ABLATIONS.items()]
    if options.tune:
        trials[:0] = [Trial(name, f"{trials[0].words} {words}", 0, (600,)) for name, words in TUNINGS.items()]
    Judge(options.root)  # Trained once, before anything is timed.
    print(f"{hardware()}\n\n| Run | Seed | Seconds | Examples | Distance | Accuracy |\n{'|---' * 6}|")
    results = {}
    with ThreadPoolExecutor(options.jobs) as pool:
        for trial, scores in zip(
            trials, pool.map(lambda t: measure(t, options.out, options.root), trials), strict=True
        ):
            results[trial] = scores
            for stop, s in scores.items():
                figures = f"{s['examples']:,} | {s['distance']:.1f} | {s['accuracy']:.1%}"
                print(f"| {trial.name} | {trial.seed} | {stop} | {figures} |", flush=True)
    plot(results, options.out / "curves.png")


if __name__ == "__main__":
    main()
