"""Settings that a run takes from elsewhere: from the checkpoint that it resumes, or from the file in `init_from`."""

import logging
from copy import deepcopy
from pathlib import Path

from lightning_diffusion.checkpoint.folder import find_checkpoint
from lightning_diffusion.checkpoint.format import Checkpoint, is_imported, read_checkpoint
from lightning_diffusion.config.arguments import as_argument
from lightning_diffusion.config.build import find_class, settings_of
from lightning_diffusion.config.compose import Config, flatten
from lightning_diffusion.config.origin import Origin
from lightning_diffusion.config.overlay import class_name, overlay, value_at
from lightning_diffusion.config.schema import PER_LAUNCH, TrainConfig, TrainerSettings
from lightning_diffusion.config.sections import Settings
from lightning_diffusion.config.trust import require_trust, untrusted_modules
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.export.weights_file import is_foreign_safetensors, is_safetensors, read_safetensors
from lightning_diffusion.training.importing import ForeignWeights, ReadsForeignWeights
from lightning_diffusion.training.module import DiffusionModule

log = logging.getLogger(__name__)


def _per_launch(schema: type[Settings], prefix: str = "") -> list[str]:
    return [f"{prefix}{name}" for name, field in schema.model_fields.items() if PER_LAUNCH in field.metadata]


_OF_THE_LAUNCH = (*_per_launch(TrainConfig), *_per_launch(TrainerSettings, "trainer."), "data.num_workers")
# Keys that decide one thing together. A new value for one is meant to go with the command's values for the others.
_TOGETHER = (
    ("data.batch_size", "trainer.accumulate_grad_batches"),
    ("trainer.max_steps", "trainer.max_epochs"),
    ("save_every", "save_every_epochs"),
    ("eval_every", "eval_every_epochs"),
)


def resumed(current: TrainConfig, origin: Origin, checkpoint: Checkpoint, path: Path) -> TrainConfig:
    """Returns `current` with the checkpoint's value for every key that the user has not typed or written."""
    config, stored = current.plain(), deepcopy(checkpoint["config"])
    if is_imported(checkpoint):
        return _with_read_keys(current, TrainConfig.parse(stored), origin)
    _refuse_other_classes(config, stored, path)
    if current.experiment and stored.get("experiment", current.experiment) != current.experiment:
        return current  # Naming another experiment chooses all of its values, which are then compared with the run's.

    def is_changed(key: str) -> bool:
        return origin.gives(key) and value_at(config, key) != value_at(stored, key)

    own = [*_OF_THE_LAUNCH, *(key for keys in _TOGETHER if any(map(is_changed, keys)) for key in keys)]
    for source, keys in find_class(config["model"]["_target_"], DiffusionModule, "model").derived_keys.items():
        own += [f"model.{key}" for key in keys] if is_changed(f"model.{source}") else []
    for group in ("callbacks", "logger"):
        own += [f"{group}.{name}" for name, part in (stored.get(group) or {}).items() if untrusted_modules(part)]
    nested = "optimizer", "model.network", "model.objective", "model.conditioning", "sample.solver"
    own += [key for key in nested if untrusted_modules(value_at(stored, key))]
    own += [key for key, source in origin.references.items() if source == "run_dir"]
    if config["experiment"]:
        own.append("experiment")

    before = flatten(config)
    if not origin.gives("logger") and not origin.gives_within("logger") and "logger" in stored:
        stored["logger"] = _moved(stored["logger"], stored.get("run_dir"), config["run_dir"])
        config["logger"] = {
            name: part for name, part in (config.get("logger") or {}).items() if name in stored["logger"]
        }
    if class_name(value_at(stored, "optimizer._target_")) == class_name(value_at(config, "optimizer._target_")):
        removed = config["optimizer"].keys() - stored["optimizer"].keys()
        config["optimizer"] = {
            key: value
            for key, value in config["optimizer"].items()
            if key not in removed or origin.gives(f"optimizer.{key}")
        }
    overlay(config, stored, Origin([*origin.given, *own], references=origin.references))
    _report_kept(before, flatten(config))
    return TrainConfig.parse(config)


def _moved(loggers: Config | None, before: str | None, now: str) -> Config:
    """Returns the loggers' settings, with any `save_dir` that was the run's old folder changed to its new one."""
    return {
        name: {**part, "save_dir": now} if part and part.get("save_dir") == before else part
        for name, part in (loggers or {}).items()
    }


def _refuse_other_classes(config: Config, stored: Config, path: Path) -> None:
    """Refuses to resume a checkpoint of another recipe, module class or data class.

    Classes never come from a checkpoint: a command without the user's own subclass asks for the baseline, a new run.
    """
    if (recipe := stored.get("recipe")) not in (None, config["recipe"]):
        raise UserError(f"{path} belongs to the recipe {recipe}, not {config['recipe']}. Choose another run_dir.")
    for key in ("model._target_", "data._target_"):
        then, now = value_at(stored, key), value_at(config, key)
        if then and class_name(then) != class_name(now) and key not in config["allow_changes"]:
            raise UserError(
                f"Cannot resume from {path}, because it has another class:\n  {key}: {then} there, {now} now\n"
                f"To continue it, give {as_argument(key, then)}. For a new run choose another run_dir. "
                f'If the class has only moved, add "allow_changes=[{key}]".'
            )


def _report_kept(before: Config, after: Config) -> None:
    """Logs the checkpoint's values that replace the command's, except those that it left to be detected."""
    kept = [
        as_argument(key, after.get(key))
        for key, value in before.items()
        if after.get(key) != value
        and (value is not None or key == "data.root")
        and not key.startswith("logger.")
        and key not in ("data.overrides", "sample.prompts")
        and (key in after or not key.startswith("callbacks."))
    ]
    if kept:
        log.info("Keeping the run's own %s.", listing(kept, 8, " "))


def initialized(config: TrainConfig, origin: Origin) -> tuple[TrainConfig, ForeignWeights | None]:
    """Returns a new run's `config` as `init_from` completes it, and the weights if that is another program's file."""
    if config.init_from is None:
        return config, None
    model, cls = settings_of(config.model, "model"), find_class(config.model.class_path, DiffusionModule, "model")
    foreign = cls.read_foreign(config.init_from, model) if isinstance(cls, ReadsForeignWeights) else None
    if foreign is None:
        path = find_checkpoint(config.init_from, "init_from")
        if is_foreign_safetensors(path):  # It is refused later.
            return config, None
        stored = read_safetensors(path).config if is_safetensors(path) else read_checkpoint(path)["config"]
        return _with_read_keys(config, TrainConfig.parse(stored), origin), None
    if config.init_optimizer:
        raise UserError(f"init_from={config.init_from} has no optimizer state, so leave out init_optimizer.")
    typed = [key.removeprefix("model.") for key in origin.typed]
    config, read = config.with_section("model", foreign.completed(model, typed)), foreign.untyped(typed)
    sizes = (
        as_argument(f"model.{key}", value)
        for key, value in read.items()
        if not key.endswith("targets") and "lokr" not in key
    )
    log.info("%s sets %s and the layers to adapt.", foreign.path.name, " ".join(sizes))
    return config.model_copy(update={"read_from_file": list(read)}), foreign


def _with_read_keys(config: TrainConfig, stored: TrainConfig, origin: Origin) -> TrainConfig:
    """Returns `config` with the model settings that the stored weights were trained under and so must keep."""
    if stored.recipe != config.recipe:  # It is refused later.
        return config
    defaults = find_class(config.model.class_path, DiffusionModule, "model").defaults
    keys = [*stored.read_from_file, *defaults.inherited_keys(config.model)]
    kept = {key: stored.model[key] for key in keys if key in stored.model and f"model.{key}" not in origin.typed}
    require_trust(kept, f"init_from={config.init_from}")
    config = config.with_section("model", kept)
    return config.model_copy(update={"read_from_file": stored.read_from_file}) if stored.read_from_file else config
