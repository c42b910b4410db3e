"""What a captioned dataset costs as it grows: `python -m benchmarks.many_pictures 10000 100000`."""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback
from PIL import Image

from benchmarks.race import hardware

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_FOLDER_SIZE = 1000


class FirstStep(Callback):
    """It is built before anything is read, and first imports the classes that the recipe would import later."""

    def __init__(self) -> None:
        from diffusers import AutoencoderKL, UNet2DConditionModel  # noqa: F401
        from transformers import AutoTokenizer, CLIPTextModel  # noqa: F401

        self.start: float | None = time.perf_counter()

    def on_train_batch_end(self, *args: Any) -> None:
        if self.start:
            print(time.perf_counter() - self.start, flush=True)
        self.start = None


class OpenedPictures(Callback):
    """Counts those that a rank opens before training starts."""

    def __init__(self) -> None:
        self.opened = 0
        sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        self.opened += event == "open" and str(arguments[0]).endswith(".png")

    def on_fit_start(self, *args: Any) -> None:
        print(f"opened {self.opened:,} ", flush=True)


def write_pictures(root: Path, numbers: range) -> None:
    """Each has a caption of its own, which the miniature's tokenizer tells from all others."""
    for number in numbers:
        path = root / f"{number // _FOLDER_SIZE:04d}" / f"{number:07d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
        path.with_suffix(".txt").write_text(" ".join(WORDS[int(digit)] for digit in f"{number:07d}"))


def train(folder: Path, cache: str, *words: str) -> tuple[str, float, float]:
    """The output, which begins with the seconds to the first step; the command's seconds, and its CPU seconds."""
    keys = [f"data.root={folder / 'pictures'}", "eval_every=0", "data.batch_size=4", *words]
    keys += ["recipe=latent_unet", "model.autoencoder=miniature", "model.text_encoder=miniature"]
    keys += ["+callbacks.first={_target_:benchmarks.many_pictures.FirstStep}"]
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    result = subprocess.run(
        [sys.executable, "-m", "lightning_diffusion", "train", *keys],
        env={**os.environ, "LIGHTNING_DIFFUSION_CACHE": str(folder / cache)},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(result.stderr)
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
    return result.stdout, time.perf_counter() - start, cpu


def measure(folder: Path, count: int) -> dict[str, str]:
    def timed(*words: str) -> str:
        output, whole, cpu = train(folder, "cache", *words)
        return f"{float(output.split()[0]):.1f} s ({whole:.1f} s, {cpu:.0f} CPU s)"

    write_pictures(folder / "pictures", range(count))
    run = f"run_dir={folder / 'run'}"
    row = {"First launch": timed(run, "trainer.max_steps=1")}
    row["Files in the cache"] = str(sum(path.is_file() for path in (folder / "cache").rglob("*")))
    row["Resume"] = timed(run, "trainer.max_steps=2")
    write_pictures(folder / "pictures", range(count, count + 10))
    row["New run with ten more pictures"] = timed(f"run_dir={folder / 'grown'}", "trainer.max_steps=1")
    uncached = "data.cache_latents=false", "data.cache_text=false"
    two = "trainer.devices=2", "+callbacks.opens={_target_:benchmarks.many_pictures.OpenedPictures}"
    output = train(folder, "shared", f"run_dir={folder / 'two'}", "trainer.max_steps=1", *two, *uncached)[0]
    return {**row, "Pictures read by each of two ranks": " and ".join(re.findall(r"opened (\S+)", output))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="+", type=int)
    print(hardware())
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as folder:
            for name, value in measure(Path(folder), count).items():
                print(f"| {count:,} | {name} | {value} |", flush=True)


if __name__ == "__main__":
    main()
