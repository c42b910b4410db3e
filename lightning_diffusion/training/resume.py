"""Deciding whether a configuration continues a checkpoint's run or describes another one."""

import logging
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lightning_diffusion.checkpoint.folder import numbered_checkpoints
from lightning_diffusion.checkpoint.format import Checkpoint, is_imported, read_checkpoint
from lightning_diffusion.checkpoint.migrate import explains_other_examples
from lightning_diffusion.config.arguments import as_argument
from lightning_diffusion.config.compose import flatten
from lightning_diffusion.config.overlay import class_name
from lightning_diffusion.errors import UserError
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.weights import check_weights

log = logging.getLogger(__name__)

# Settings that shape the weights. Everything else may change from one launch to the next.
_BINDING = (
    *("recipe", "seed", "init_from", "model.", "data.", "optimizer.", "schedule."),
    *("callbacks.ema", "trainer.gradient_clip_"),
)


def run_identity(module: DiffusionModule, data: DiffusionData, global_batch: int) -> dict[str, Any]:
    """Returns the settings that a resumed run must share. Data is compared by content, and the batch by global size."""
    config, settings = module.run.config, flatten(module.run.config.plain())
    free = {f"model.{key}" for key in module.free_keys} | {f"data.{key}" for key in data.free_keys}
    identity = {key: value for key, value in settings.items() if key.startswith(_BINDING) and key not in free}
    identity.update({key: settings.get(key) for key in data.depends_on()})
    identity["data.root"] = data.fingerprint()
    identity["data.batch_size"] = f"{global_batch} over all devices and accumulation"
    identity["callbacks.ema"] = bool(config.callbacks.get("ema"))
    if settings.get("callbacks.posthoc_ema.every"):  # It may be turned on later, but not lost.
        identity["callbacks.posthoc_ema"] = True
    return identity


def vet_checkpoint(path: Path, module: DiffusionModule, keep: int | None, allowed: Collection[str]) -> int:
    """Checks that `module` can resume from `path` without losing anything, and returns the checkpoint's step."""
    saved = read_checkpoint(path)
    _compare(path, saved, module, allowed)
    check_weights(module, saved["state_dict"], path)
    present, kept_before = len(numbered_checkpoints(path.parent)), saved["config"].get("keep_checkpoints") or math.inf
    if keep and keep < min(present, kept_before) and "keep_checkpoints" not in allowed:
        raise UserError(
            f"This run has kept {present} checkpoints, and keep_checkpoints={keep} would delete the older ones. "
            'Raise it, or add "allow_changes=[keep_checkpoints]".'
        )
    length = saved["config"].get("trainer", {}).get("max_steps")
    if module.stepping.follows_max_steps(module) and length not in (None, module.run.config.trainer.max_steps):
        log.warning("A schedule's length follows trainer.max_steps, so changing that from %s reshapes it.", length)
    return saved["global_step"]


def _stored_identity(saved: Checkpoint, module: DiffusionModule) -> dict[str, Any]:
    """Returns the checkpoint's identity, completed from its settings. An imported one binds only the architecture."""
    bound = [f"model.{key}" for key in module.architecture_keys] if is_imported(saved) else module.run.identity
    settings = flatten(saved["config"])
    completed = {key: settings[key] for key in bound if key in settings and key not in ("data.root", "data.batch_size")}
    return {**completed, **saved["identity"]}


def _differences(saved: Checkpoint, module: DiffusionModule) -> dict[str, str]:
    """Returns how each key differs. A pretrained part is compared by content where both sides have its hash."""
    then, now, contents = _stored_identity(saved, module), module.run.identity, module.run.contents
    # A key that the checkpoint lacks counts if the user gives it, or if the stored weights or moments depend on it.
    added = [
        key
        for key in sorted(now.keys() - then.keys())
        if ("seed" in then and (module.run.origin.gives(key) or key.startswith("optimizer.")))
        or key.startswith(_nested_sections(module, then))
    ]
    differences = {
        key: f"{then.get(key)} there, {now.get(key)} now"
        for key in [*then, *added]
        if _comparable(key, then.get(key)) != _comparable(key, now.get(key))
    }
    known = sorted(contents.keys() & saved["contents"].keys())
    for name in known:
        differences.pop(name.partition("/")[0], None)
    for name in known:
        if contents[name] != saved["contents"][name]:
            key, _, part = name.partition("/")
            differences[key] = f"the {part} of {now.get(key) or 'this base'} has other weights than the run's"
    if now.get("init_from") is None:
        differences.pop("init_from", None)  # It has done its work, so it may be left out.
    if "data.root" in differences and explains_other_examples(saved, module.run.config.data):
        del differences["data.root"]
    return differences


def _comparable(key: str, value: Any) -> Any:
    return class_name(value) if key.endswith("._target_") else value


def _nested_sections(module: DiffusionModule, saved: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the prefixes of the networks that are named by their class."""
    keys = {**saved, **module.run.identity}
    return tuple(f"model.{key}." for key in module.architecture_keys if f"model.{key}._target_" in keys)


def _compare(path: Path, saved: Checkpoint, module: DiffusionModule, allowed: Collection[str]) -> None:
    then, now = _stored_identity(saved, module), module.run.identity
    if (recipe := then.get("recipe")) not in (None, now.get("recipe")):
        raise UserError(f"{path} belongs to the recipe {recipe}, not {now.get('recipe')}. Choose another run_dir.")
    differences = _differences(saved, module)
    fixed = {"optimizer._target_", *(f"model.{key}" for key in module.architecture_keys)}
    fixed.update(key for key in differences if key.startswith(_nested_sections(module, then)))
    fixed.update(key for key in differences if key.startswith("optimizer.") and key not in then)
    if now.get("data.val_size") != 0:  # Another split would hold out examples that the run has trained on.
        fixed.update(("data.val_size", "data.val_max"))
    refused = [key for key in differences if key in fixed or key not in allowed]
    if not refused:
        return
    lines = "".join(f"  {key}: {differences[key]}\n" for key in refused)
    if restore := [as_argument(key, then[key]) if key in then else f"no {key}" for key in refused if key in fixed]:
        onward = f"To continue it, give {' '.join(restore)}."
    else:
        onward = f'To continue it with these changes, add "allow_changes=[{",".join(differences)}]".'
    raise UserError(
        f"Cannot resume from {path}, because the configuration differs:\n{lines}"
        f"{onward} For a new run choose another run_dir; init_from= carries the weights over."
    )
