"""Post-hoc EMA (Karras et al., 2024): an EMA of any length, rebuilt from snapshots of two tracked EMAs.

A power-function EMA at time t weights each earlier time τ by τ^γ. Its length σ is the standard deviation of that
profile, as a fraction of t.
"""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.checkpoint.format import check_version
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.tensors import load_tensors, save_tensors

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER = "ema"
LENGTHS = (0.05, 0.1)

_ENTRY = "lightning_diffusion.ema"

Profile = tuple[float, float]  # t, σ


def exponent(length: float) -> float:
    """Returns the exponent γ for the EMA length σ, by solving σ² = (γ + 1)/((γ + 2)²·(γ + 3))."""
    return float(np.roots([1, 7, 16 - length**-2, 12 - length**-2]).real.max())


def _products(rows: Sequence[Profile], columns: Sequence[Profile]) -> np.ndarray:
    """Returns the matrix of inner products: the integral of the product of each pair of profiles."""
    t_a, g_a = np.array([(t, exponent(length)) for t, length in rows]).T[..., None]
    t_b, g_b = np.array([(t, exponent(length)) for t, length in columns]).T
    power = np.where(t_a < t_b, g_b, -g_a)
    return (g_a + 1) * (g_b + 1) * (t_a / t_b) ** power / ((g_a + g_b + 1) * np.maximum(t_a, t_b))


def mixture(stored: Sequence[Profile], target: Profile) -> tuple[np.ndarray, float]:
    """Returns the stored profiles' weights, summing to 1, that approximate `target`, and the relative error."""
    gram, wanted, own = _products(stored, stored), _products(stored, [target])[:, 0], _products([target], [target])
    shares = np.linalg.solve(gram, wanted)
    shares /= shares.sum()
    return shares, float(np.sqrt(max(0, 1 + (shares @ gram @ shares - 2 * shares @ wanted) / own.item())))


def snapshot_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.safetensors"


def write_snapshot(folder: Path, step: int, examples: int, averages: Mapping[str, Tensor]) -> dict[str, Any]:
    """Writes `averages`, keyed `<length>/<weight>`, in float16. Returns the record that a checkpoint must keep."""
    halved = {name: tensor.to("cpu", torch.float16) for name, tensor in averages.items()}
    record = {"step": step, "examples": examples, "digest": _digest(halved)}
    save_tensors(
        snapshot_path(folder, step), halved, {_ENTRY: json.dumps({"format_version": FORMAT_VERSION, **record})}
    )
    return record


def _read_snapshot(path: Path, record: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors, metadata = load_tensors(path)
    if _ENTRY in metadata:
        check_version(path, json.loads(metadata[_ENTRY])["format_version"], FORMAT_VERSION)
    if _digest(tensors) != record["digest"]:
        raise UserError(f"{path} is damaged, or comes from another run. Move it away to do without it.")
    return tensors


def _digest(tensors: Mapping[str, Tensor]) -> str:
    return digest(*(tensors[name].numpy() for name in sorted(tensors)))


def rebuild(checkpoint: Path, state: Mapping[str, Any] | None, length: float) -> dict[str, Tensor]:
    """Returns the EMA of that length at a checkpoint, from its `posthoc_ema` entry and its run's earlier snapshots."""
    if not 0.01 <= length <= 0.28:
        raise UserError(f"ema_length={length} must lie between 0.01 and 0.28.")
    if not state or not state["examples"]:
        raise UserError(f"ema_length needs a checkpoint trained with callbacks.posthoc_ema.every, unlike {checkpoint}.")
    folder = checkpoint.absolute().parent.parent / FOLDER
    earlier = [record for record in state["snapshots"] if record["examples"] < state["examples"]]
    records = [record for record in earlier if snapshot_path(folder, record["step"]).exists()]
    if len(records) < len(earlier):
        log.warning("%s lacks %s of this run's %s snapshots.", folder, len(earlier) - len(records), len(earlier))
    profiles = [(record["examples"], tracked) for record in [*records, state] for tracked in LENGTHS]
    shares, error = mixture(profiles, (state["examples"], length))
    if error > 0.1:
        log.warning("These snapshots give ema_length=%s only roughly: its profile is %.0f%% off.", length, 100 * error)

    def snapshots() -> Iterator[Mapping[str, Tensor]]:  # One at a time: together they may not fit in memory.
        yield from (_read_snapshot(snapshot_path(folder, record["step"]), record) for record in records)
        yield state["averages"]

    total: dict[str, Tensor] = {}
    for averages, pair in zip(snapshots(), shares.reshape(-1, len(LENGTHS)), strict=True):
        for key, tensor in averages.items():
            tracked, _, name = key.partition("/")
            total[name] = total.get(name, 0) + float(pair[LENGTHS.index(float(tracked))]) * tensor.float()
    return total
