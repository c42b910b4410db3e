"""Fashion-MNIST quality against training time: the fast experiments beside the baselines, and ablations.

Every run has one thread, and `--jobs` of them go at once. Results are kept in the folder, so the command resumes.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from math import nan
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.fashion_judge import DEBIAN_FOLDER, Judge
from benchmarks.race import hardware
from lightning_diffusion import load_model
from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.files.atomic import write_text

SAMPLES = 1000

# Each experiment, and the seconds of training after which it is scored.
CURVES = {
    "maskdit_fashion": (600,),
    "maskdit_fashion_dit": (600,),
    "maskdit_fashion_flow": (60,),
    "maskdit_fashion_fast": (60,),
}
_FAST, _FLOW = "experiment=maskdit_fashion_fast", "experiment=maskdit_fashion_flow"
_ROUTED = f"{_FLOW} model.depth=4 model.route_ratio=0.5 model.route_start=1 model.route_end=2"
_CLEAN = "model.prediction=clean"
ABLATIONS = {
    "AdamW for Muon": f"{_FAST} optimizer=adamw ~optimizer.momentum ~optimizer.ns_steps optimizer.lr=3e-3",
    "EDM for flow": f"{_FAST} model.objective=edm model.noise_mean=null model.noise_std=null",
    "With an early output": f"{_FAST} model.internal_weight=0.5",
    "Without Mix-FFN": f"{_FLOW} model.mix_ffn=false",
    "Routed": _ROUTED,
    "Routed without Mix-FFN": f"{_ROUTED} model.mix_ffn=false",
    "x-prediction": f"{_FLOW} {_CLEAN}",
    "Patch 14": f"{_FLOW} model.patch=14",
    "Patch 14 with x-prediction": f"{_FLOW} model.patch=14 {_CLEAN}",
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


def _run(*words: object) -> str:
    command, environment = [sys.executable, "-m", *map(str, words)], {**os.environ, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def score(checkpoint: Path, root: Path, dinov2: bool = False, **options: Any) -> dict[str, Any]:
    """By default unguided, with the run's own sampler. The classes take turns."""
    module = load_model(checkpoint)
    sampling = module.sampling(class_idx="all", **options)
    with FlopCounterMode(display=False) as counter:
        module.pictures([0], sampling)
    pictures = torch.cat([module.pictures(range(first, first + 50), sampling) for first in range(0, SAMPLES, 50)])
    judge = Judge(root)
    found = asdict(judge.score(pictures, torch.arange(SAMPLES) % 10)) | (
        judge.dinov2_scores(pictures) if dinov2 else {}
    )
    examples = module.progress.step * module.run.config.data.batch_size
    return {**found, "examples": examples, "gflop": counter.get_total_flops() / 1e9}


def trained(trial: Trial, stop: int, out: Path, root: Path) -> Path:
    """The folder of a run of `stop` seconds."""
    folder = out / f"{trial.name} {trial.seed} {stop}"
    keys = [*shlex.split(trial.words), f"seed={trial.seed}", f"data.root={root}", f"run_dir={folder}"]
    if not any(folder.glob("score *.json")):
        _run("lightning_diffusion", "train", *keys, f"trainer.max_time=00:00:{stop // 60:02}:{stop % 60:02}")
    return folder


def stored_score(folder: Path, root: Path, **options: Any) -> dict[str, Any]:
    """Runs `score` on one thread, unless the folder has its result."""
    path = folder / f"score {digest(options)[:8]}.json"
    if not path.exists():
        write_text(path, _run(__spec__.name, "--score", folder, "--root", root, "--options", json.dumps(options)))
    return json.loads(path.read_text())


def measure(trial: Trial, out: Path, root: Path) -> dict[int, dict[str, Any]]:
    """Each stop has a run of its own, since the learning rate may decay over it."""
    return {
        stop: stored_score(trained(trial, stop, out, root), root, dinov2=trial.name in CURVES) for stop in trial.stops
    }


def plot(results: dict[Trial, dict[int, dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    labels = {"distance": "Fréchet distance", "accuracy": "Class accuracy"}
    stops = sorted({stop for stops in CURVES.values() for stop in stops})
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for trial, scores in results.items():
            if trial.name in CURVES:
                style, name = f"C{list(CURVES).index(trial.name)}o-", None if trial.seed else trial.name
                axes.plot(list(scores), [s[key] for s in scores.values()], style, label=name)
        axes.set(xlabel="Seconds of training", ylabel=label, xscale="log")
        axes.set_xticks(stops, map(str, stops))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize=8, loc="upper center")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/time_to_quality"))
    parser.add_argument("--root", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ablate", action="store_true")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--score", type=Path, help="only score this checkpoint")
    parser.add_argument("--options", type=json.loads, default={}, help="the further arguments of `score`, as JSON")
    options = parser.parse_args()
    if options.score:
        print(json.dumps(score(options.score, options.root, **options.options)))
        return

    trials = [
        Trial(name, f"experiment={name}", seed, stops)
        for name, stops in CURVES.items()
        for seed in range(options.seeds)
    ]
    if options.ablate:
        trials += [Trial(name, words, 0, (60,)) for name, words in ABLATIONS.items()]
    if options.tune:
        trials[:0] = [Trial(name, f"{trials[0].words} {words}", 0, (600,)) for name, words in TUNINGS.items()]
    Judge(options.root)  # Trained once, before anything is timed.
    print(f"{hardware()}\n\n| Run | Seed | Seconds | Examples | Distance | Accuracy | DINOv2 |\n{'|---' * 7}|")
    results = {}
    with ThreadPoolExecutor(options.jobs) as pool:
        for trial, scores in zip(
            trials, pool.map(lambda t: measure(t, options.out, options.root), trials), strict=True
        ):
            results[trial] = scores
            for stop, s in scores.items():
                figures = (
                    f"{s['examples']:,} | {s['distance']:.1f} | {s['accuracy']:.1%} | {s.get('fd_dinov2', nan):.0f}"
                )
                print(f"| {trial.name} | {trial.seed} | {stop} | {figures} |", flush=True)
    plot(results, options.out / "curves.png")


if __name__ == "__main__":
    main()
