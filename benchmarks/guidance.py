"""Fashion-MNIST quality against the cost of sampling, for each kind of guidance.

It trains its models into the folder of `benchmarks.time_to_quality`, unless they are there.
"""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.fashion_judge import DEBIAN_FOLDER
from benchmarks.time_to_quality import ABLATIONS, Trial, stored_score, trained

FLOW = Trial("With every checkpoint", "experiment=maskdit_fashion_flow save_every=100 keep_checkpoints=null", 0, (60,))
EARLY = Trial("With an early output", ABLATIONS["With an early output"], 0, (60,))


def _few(steps: int, **options: Any) -> dict[str, Any]:
    return {"solver": "dpmpp_2m", "steps": steps, **options}


SAMPLERS = {
    FLOW: [*({"guidance": scale} for scale in (1.5, 2, 3)), _few(8, guidance=2), _few(8, autoguidance=1.5)],
    EARLY: [_few(16), _few(16, internal_guidance=1.3), _few(8, guidance=2)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/time_to_quality"))
    parser.add_argument("--root", type=Path, default=DEBIAN_FOLDER)
    options = parser.parse_args()
    print(f"| Model | Sampling keys | GFLOP a sample | Distance | Accuracy |\n{'|---' * 5}|")
    for trial, samplers in SAMPLERS.items():
        folder = trained(trial, trial.stops[0], options.out, options.root)
        for keys in samplers:
            words = " ".join(f"{key}={value}" for key, value in keys.items())
            weak = {"weak_model": str(folder / "checkpoints" / "step-00000100.ckpt")} if "autoguidance" in keys else {}
            found = stored_score(folder, options.root, **keys, **weak)
            figures = f"{found['gflop']:.2f} | {found['distance']:.1f} | {found['accuracy']:.1%}"
            print(f"| {trial.name} | `{words}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
