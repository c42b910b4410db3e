"""Deciding whether a configuration continues a checkpoint's run or describes another one."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lightning_diffusion.config.compose import flatten
from lightning_diffusion.errors import UserError

# Settings that shape the weights. Everything else may change from one launch to the next.
_BINDING = (
    *("recipe", "seed", "init_from", "model.", "data.", "optimizer.", "schedule."),
    *("callbacks.ema", "trainer.gradient_clip_"),
)
_FREE = frozenset(
    {"model._target_", "model.preset", "model.autoencoder", "model.class_names"}
    | {"data._target_", "data.num_workers", "data.resolution", "data.skip_unreadable", "callbacks.ema._target_"}
)


def run_identity(config: Mapping[str, Any], global_batch: int, data_fingerprint: str) -> dict[str, Any]:
    """What two launches of one run share. The data is known by its content, and the batch by its total size."""
    identity = {key: value for key, value in flatten(config).items() if key.startswith(_BINDING) and key not in _FREE}
    identity["data.root"] = data_fingerprint
    identity["data.batch_size"] = f"{global_batch} over all devices and accumulation"
    identity["callbacks.ema"] = bool(config["callbacks"].get("ema"))
    return identity


def check_resumable(path: Path, saved: Mapping[str, Any], current: Mapping[str, Any], allowed: Collection[str]) -> None:
    """Keys that the checkpoint lacks pass: it was imported, or written before they existed."""
    differing = {key: value for key, value in saved.items() if current.get(key) != value and key not in allowed}
    if current.get("init_from") is None:  # It has done its work, so it may be left out.
        differing.pop("init_from", None)
    if differing:
        lines = "".join(f"  {key}: {value} there, {current.get(key)} now\n" for key, value in differing.items())
        raise UserError(
            f"Cannot resume from {path}, because the configuration differs:\n{lines}"
            "Choose another run_dir for a new run (init_from= carries the weights over), or continue this one "
            f'with "allow_changes=[{",".join(differing)}]" if its weights still fit.'
        )
