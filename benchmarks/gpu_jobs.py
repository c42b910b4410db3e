"""One measurement of the GPU report, which prints its part in Markdown: `peak <experiment>` or `steps <name>`."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.full_size import briefly, substitutes
from benchmarks.race import known_peak_tflops, ours, race, script, table
from benchmarks.steps import CLASSES, SIDE, XL
from lightning_diffusion.commands.console import configure_console

# 53,000 tokens, which is long enough to run in pieces. A step on the largest asset would take minutes.
LONG_COVERAGE, USUAL_COVERAGE = 0.25, 0.1
# A title, the contenders' commands with the baseline first, and the steps in each of three timings.
Contest = tuple[str, dict[str, list[str]], int]


def peak(experiment: str, folder: Path) -> None:
    words = [*substitutes(experiment, folder, LONG_COVERAGE), *briefly(experiment), f"run_dir={folder / 'run'}"]
    python, plan = [sys.executable, "-m"], folder / "plan.json"
    with subprocess.Popen(
        [*python, "lightning_diffusion", "plan", *words, f"out={plan}"], stdout=sys.stderr
    ) as planning:
        subprocess.run([*python, "benchmarks.full_size", "train", *words], stdout=sys.stderr, check=True)
    if planning.returncode:
        sys.exit(planning.returncode)
    planned = json.loads(plan.read_text())["peak_memory_gib"]
    measured = json.loads((folder / "run" / "metrics.jsonl").read_text().splitlines()[-1])["perf/peak_memory_mb"] / 1024
    print(f"`{experiment}`: planned {planned:.2f} GiB, measured {measured:.2f} GiB ({planned / measured - 1:+.1%})")


def _ours(*words: str) -> list[str]:
    """Eager unless `words` say otherwise, since only MaskDiT's few kinds of block compile within the report's time."""
    return ["benchmarks.full_size", *ours("compile=false", *words, "trainer.devices=1")[1:]]


def maskdit(folder: Path) -> Contest:
    words = [*substitutes("maskdit_imagenet256", folder), "trainer.precision=auto", "compile=auto"]
    plain = script("plain_maskdit", size=XL, batch=128, side=SIDE, classes=CLASSES)
    return "MaskDiT-XL/2 at batch 128", {"plain loop": plain, "ours": _ours(*words)}, 10


def sdxl_lora(folder: Path) -> Contest:
    contenders = {"plain loop, encoders live": script("plain_sdxl"), "ours": _ours(*substitutes("sdxl_lora", folder))}
    return "An SDXL LoRA at 1,024 px and batch 1", contenders, 5


def ultratex(folder: Path) -> Contest:
    words = [*substitutes("ultratex_qwen21", folder, USUAL_COVERAGE), "data.num_workers=2"]
    contenders = {"dense attention": _ours(*words, "model.keep_ratio=1"), "ours": _ours(*words)}
    return "UltraTex's qwen21 on an asset of about 22,000 tokens", contenders, 1


CONTESTS: dict[str, Callable[[Path], Contest]] = {make.__name__: make for make in (maskdit, sdxl_lora, ultratex)}


def steps(name: str, folder: Path) -> None:
    title, contenders, window = CONTESTS[name](folder)
    # One after the other, since two would not fit on the card together.
    results = {key: race({key: words}, 3, window)[key] for key, words in contenders.items()}
    print(f"{title}\n\n{table(results, known_peak_tflops())}")


if __name__ == "__main__":
    configure_console()
    with tempfile.TemporaryDirectory() as scratch:
        {"peak": peak, "steps": steps}[sys.argv[1]](sys.argv[2], Path(scratch))
