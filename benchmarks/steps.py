"""Training steps of the `train` command, each beside its baseline. A GPU runs the full sizes, a CPU smaller ones."""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.plain_sd import save_random_sd15
from benchmarks.race import hardware, known_peak_tflops, ours, race, script, table
from lightning_diffusion.commands.console import configure_console
from lightning_diffusion.data.labelled.latent_lmdb import latent_writer
from lightning_diffusion.runtime.hardware import has_bf16

GPU = torch.cuda.is_available()
SIDE, CLASSES = 32, 1000
XL = {"width": 1152, "depth": 28, "heads": 16, "decoder_width": 512, "decoder_depth": 8, "decoder_heads": 16}
# On a CPU, a quarter of the width, depth and heads.
DIT = XL if GPU else {name: value // 4 for name, value in XL.items()}
DIT_BATCH = 32 if GPU else 16
OSU = dict(zip(("width", "depth", "heads", "head_width"), (512, 3, 16, 64) if GPU else (64, 1, 4, 32), strict=True))
WORKERS = f"data.num_workers={4 * GPU}"

# A title, the contenders' commands, the rounds, and the steps in a turn on a CPU.
Race = tuple[str, dict[str, list[str]], int, int]


def _model_keys(size: Mapping[str, Any]) -> list[str]:
    return [f"model.{name}={value}" for name, value in size.items()]


def _maskdit(folder: Path, batch: int, *words: str) -> list[str]:
    if not (folder / "train").exists():
        random, shape = np.random.default_rng(0), (8, SIDE, SIDE)
        with latent_writer(folder / "train", 512, shape) as writer:
            writer.append(random.normal(size=(512, *shape)), random.integers(CLASSES, size=512).tolist())
    keys = [*_model_keys({**DIT, "patch": 2, "classes": CLASSES}), "optimizer.lr=1e-4", WORKERS]
    return ours("recipe=maskdit", f"data.root={folder}", f"data.batch_size={batch}", *keys, *words)


def maskdit(folder: Path) -> Iterator[Race]:
    shape = {"size": DIT, "batch": DIT_BATCH, "side": SIDE, "classes": CLASSES}
    mine = {"ours": _maskdit(folder, DIT_BATCH), "ours, compiled": _maskdit(folder, DIT_BATCH, "compile=true")}
    baselines = {"plain loop": script("plain_maskdit", **shape), "diffusers' dense DiT": script("plain_dit", **shape)}
    if not GPU and has_bf16("cpu"):
        baselines["plain loop in bf16"] = script("plain_maskdit", **shape, bf16=True)
    for name, baseline in baselines.items():
        # Three at full size would not fit on one GPU.
        for group in [{key: mine[key]} for key in mine] if GPU else [mine]:
            yield f"MaskDiT, batch {DIT_BATCH}, {DIT}", {name: baseline, **group}, 12, 2


def overhead(folder: Path) -> Iterator[Race]:
    batch = 64 if GPU else 4  # For a step of a little over 0.2 s.
    bare = script("bare_loop", size=DIT, batch=batch, root=folder, classes=CLASSES)
    yield f"The whole trainer, batch {batch}", {"bare loop": bare, "ours": _maskdit(folder, batch)}, 24, 5


def checkpointing(folder: Path) -> Iterator[Race]:
    on = _maskdit(folder, DIT_BATCH, "activation_checkpointing=true")
    yield f"MaskDiT, batch {DIT_BATCH}", {"ours": _maskdit(folder, DIT_BATCH), "ours, with checkpointing": on}, 6, 1


def sd_finetune(folder: Path) -> Iterator[Race]:
    side, batch, random = 512 if GPU else 256, 8 if GPU else 1, np.random.default_rng(0)
    pipeline, pictures = save_random_sd15(folder / "sd15"), folder / "pictures"
    pictures.mkdir()
    for index in range(4 * batch):
        Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8)).save(pictures / f"{index}.png")
        (pictures / f"{index}.txt").write_text(f"digit {index}")
    keys = ["experiment=sd15_lora", f"model.pretrained={pipeline}", f"data.root={pictures}", "data.buckets=false"]
    keys += [f"data.resolution={side}", f"data.batch_size={batch}", "data.val_size=0", WORKERS]
    # Two whole UNets in training take 30 GB.
    for adapter in ("lora", "none") if GPU else ("lora",):
        plain = script("plain_sd", pipeline=pipeline, side=side, batch=batch, lora=adapter == "lora")
        contenders = {"plain loop, encoders live": plain, "ours, cached": ours(*keys, f"model.adapter={adapter}")}
        yield f"Stable Diffusion 1.5's architecture, adapter {adapter}, {side} px, batch {batch}", contenders, 8, 1


def osufusion(folder: Path) -> Iterator[Race]:
    frames, batch = 4096 if GPU else 1024, 4
    keys = [
        "recipe=osufusion",
        *_model_keys({**OSU, "attention_from": 0, "objective": "diffusion", "audio_skips": False, "pulses": False}),
        WORKERS,
    ]
    keys += [f"data.frames={frames}", f"data.batch_size={batch}", "callbacks.ema=null", "optimizer.lr=1e-5"]
    keys += ["trainer.gradient_clip_val=null"]
    plain = script("plain_osufusion", size=OSU, batch=batch, frames=frames)
    mine = {"ours": ours(*keys), "ours, compiled": ours(*keys, "compile=true")}
    for group in [{key: mine[key]} for key in mine] if GPU else [mine]:
        yield f"OsuFusion, {frames} frames, batch {batch}, {OSU}", {"plain loop": plain, **group}, 12, 2


RACES: dict[str, Callable[[Path], Iterator[Race]]] = {
    races.__name__: races for races in (maskdit, overhead, checkpointing, sd_finetune, osufusion)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--rounds", type=int, help="timings of each contender, at least 2")
    parser.add_argument("--peak-tflops", type=float, default=known_peak_tflops(), help="the device's, for MFU")
    options = parser.parse_args()
    configure_console()
    print(hardware())
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            for title, contenders, rounds, window in RACES[name](Path(folder)):
                results = race(contenders, options.rounds or rounds, 10 if GPU else window)
                print(f"\n{title}\n\n{table(results, options.peak_tflops)}", flush=True)


if __name__ == "__main__":
    main()
