"""UltraTex's LoRA training step with and without token dropping and sparse attention, on real meshes' masks.

Each contender runs in a process of its own, in turns. All use the same miniature transformer and cached tokens.
"""

import argparse
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from lightning_diffusion.commands.console import configure_console
from lightning_diffusion.data.stream import Batch, BatchPlan
from lightning_diffusion.files.folders import files_under
from lightning_diffusion.recipes.ultratex import UltraTexModule
from lightning_diffusion.recipes.ultratex.backbones import BackboneName
from lightning_diffusion.recipes.ultratex.canvas import TOKEN_SIDE, frame_views
from lightning_diffusion.recipes.ultratex.meshes.mesh import Mesh
from lightning_diffusion.recipes.ultratex.meshes.reading import MESH_SUFFIXES, read_scene
from lightning_diffusion.recipes.ultratex.meshes.rendering import REFERENCE_POSES, VIEWS, Renderer
from lightning_diffusion.recipes.ultratex.meshes.shapes import generated_shape
from lightning_diffusion.runtime.hardware import peak_memory_mb
from lightning_diffusion.runtime.threads import map_in_threads
from lightning_diffusion.training.weights import trainable_parameters

# Whether each drops the background, and the share of key blocks that it keeps.
CONTENDERS = {"dense": (False, 1.0), "sparsity": (False, 0.2), "dropping": (True, 1.0), "both": (True, 0.2)}

Cells = tuple[np.ndarray, np.ndarray]  # of the canvas and of the reference


def cells_of(mesh: Mesh, side: int) -> Cells:
    renderer = Renderer(mesh)
    canvas, reference = (
        frame_views([renderer.look(pose, side).position_picture() for pose in poses], side).cells.numpy()
        for poses in (VIEWS, REFERENCE_POSES[:1])
    )
    return canvas, reference


def time_steps(backbone: BackboneName, side: int, ratio: float, masks: list[Cells]) -> tuple[list[float], float]:
    """Seconds for each mask, after a warm-up, and the peak memory."""
    configure_console()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    module = UltraTexModule(backbone, resolution=side, rank=16, keep_ratio=ratio).to(device)
    optimizer = torch.optim.AdamW(trainable_parameters(module).values(), fused=True)
    text = torch.randn(16, module.prompts.width or 0)

    def step(canvas: np.ndarray, reference: np.ndarray) -> float:
        tensors = {"0/text": text}
        for role, cells in (("target", canvas), ("normals", canvas), ("reference", reference)):
            tensors |= {f"0/{role}/cells": torch.from_numpy(cells), f"0/{role}/values": torch.randn(len(cells), 64)}
        batch = Batch(tensors, BatchPlan([0], [0]), torch.zeros(1, dtype=torch.int64)).to(device)
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = module.loss(batch)["loss"].mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for a GPU.
        return time.perf_counter() - start

    for canvas, reference in masks if device.type == "cuda" else [(masks[0][0][:500], masks[0][1])]:
        step(canvas, reference)
    return [step(*mask) for mask in masks], peak_memory_mb(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--meshes", type=Path, default=Path("../shared/data/meshes"))
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--count", type=int, default=7, help="meshes to time, at even quantiles of their token counts")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--backbones", nargs="+", default=["qwen21", "krea2", "flux2"])
    options = parser.parse_args()

    if options.meshes.is_dir():
        meshes = [read_scene(path, colours=False).mesh for path in files_under(options.meshes, MESH_SUFFIXES)]
    else:
        print(f"There is no {options.meshes}, so these are generated shapes. --meshes names a folder of real ones.")
        meshes = [generated_shape(index)[1] for index in range(40)]
    masks = sorted(
        map_in_threads(lambda mesh: cells_of(mesh, options.side), meshes), key=lambda m: 2 * len(m[0]) + len(m[1])
    )
    masks = [masks[int((index + 0.5) * len(masks) / options.count)] for index in range(options.count)]
    area = (options.side // TOKEN_SIDE) ** 2
    counts = [2 * len(canvas) + len(reference) for canvas, reference in masks]
    print(f"{len(meshes)} meshes at {options.side} px. Of {13 * area:,} image tokens, those timed keep {counts}.\n")

    print(
        "| Backbone | Technique | Median step (s) | Median speed | Range over meshes | Peak memory (MB) |\n"
        + "|---" * 6
        + "|"
    )
    for backbone in options.backbones:
        results: dict[str, list[tuple[list[float], float]]] = {name: [] for name in CONTENDERS}
        for _ in range(options.rounds):
            for name, (drops, ratio) in CONTENDERS.items():
                # Without dropping, every mesh costs the same.
                timed = masks if drops else [(np.arange(6 * area), np.arange(area))]
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    results[name].append(pool.submit(time_steps, backbone, options.side, ratio, timed).result())
        seconds = {name: np.median([times for times, _ in runs], axis=0) for name, runs in results.items()}
        for name, times in seconds.items():
            speeds, memory = seconds["dense"][0] / times, max(peak for _, peak in results[name])
            spread = f"{speeds.min():.1f}–{speeds.max():.1f}×" if len(speeds) > 1 else ""
            step, speed = f"{statistics.median(times):.2f}", f"{np.median(speeds):.1f}×"
            print(f"| {backbone} | {name} | {step} | {speed} | {spread} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
