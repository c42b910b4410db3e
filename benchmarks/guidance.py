"""Fashion-MNIST quality against the cost of sampling, for each kind of guidance.

It trains its models into the folder of `benchmarks.time_to_quality`, unless they are there.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.fashion_judge import DEBIAN_FOLDER
from benchmarks.time_to_quality import ABLATIONS, Trial, score, trained
from lightning_diffusion.files.atomic import write_text

FLOW = Trial("maskdit_fashion_flow", "experiment=maskdit_fashion_flow save_every=100 keep_checkpoints=null", 0, (200,))
EARLY = Trial("With an early output", f"experiment=maskdit_fashion_fast {ABLATIONS['With an early output']}", 0, (60,))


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
            if not (path := folder / f"score {words}.json").exists():
                weak = {"weak_model": folder / "checkpoints" / "step-00000100.ckpt"} if "autoguidance" in keys else {}
                write_text(path, json.dumps(score(folder, options.root, **keys, **weak)))
            found = json.loads(path.read_text())
            figures = f"{found['gflop']:.2f} | {found['distance']:.1f} | {found['accuracy']:.1%}"
            print(f"| {trial.name} | `{words}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
