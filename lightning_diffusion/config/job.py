"""A job file: plain YAML with any of `train`'s keys. A run's `config.yaml` is one too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from lightning_diffusion.config.arguments import as_text, key_kinds
from lightning_diffusion.config.compose import Config, flatten
from lightning_diffusion.config.origin import GROUP_REMOVALS
from lightning_diffusion.config.overlay import value_at
from lightning_diffusion.config.record import Derived, unedited
from lightning_diffusion.config.search_path import check_yaml_limits
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files.text import decode_text

_MODEL_GROUPS = ("recipe", "experiment", "stage")
_GROUPS = (*_MODEL_GROUPS, "optimizer", "callbacks", "logger")
_SECTIONS = ("model", "data", "optimizer", "callbacks", "trainer", "schedule", "sample", "fsdp")


@dataclass
class Job:
    path: Path
    values: Config
    choices: dict[str, Any] = field(default_factory=dict)  # of config groups
    derived: Derived = field(default_factory=dict)  # of a run's config.yaml
    includes: list[Any] = field(default_factory=list)  # the other entries of a Hydra defaults list

    @property
    def is_recorded(self) -> bool:
        """Whether it is a whole configuration, as a run or `--cfg` writes it, to which nothing is to be added."""
        return "published_batch_size" in self.values and "model._target_" in flatten(self.values)

    @property
    def is_sweep(self) -> bool:
        return flatten(self.values).get("hydra.mode") == "MULTIRUN" or "hydra/launcher" in self.choices

    @classmethod
    def read(cls, path: Path) -> "Job":
        if not path.is_file():
            raise UserError(f"The job file {path} does not exist.")
        if not isinstance(content := read_yaml(path), dict):
            raise UserError(f"{path} must hold keys and values, as in `seed: 1`.")
        if isinstance(content.get("config"), dict) and "process" in content["config"]:
            raise UserError(
                f"{path} is for ai-toolkit. `lightning-diffusion import source={path} out=job.yaml` converts it."
            )
        job = cls(path, {})
        for entry in content.pop("defaults", None) or []:
            job._take_default(entry)
        if is_recorded := cls(path, content).is_recorded:
            job.derived = content.pop("derived", None) or {}
        for key, value in content.items():
            if key in _GROUPS and isinstance(value, str | list) and not is_recorded:
                job.choices[key] = value
            elif value is not None or key not in _SECTIONS:  # A section whose keys are all commented out is null.
                _put(job.values, str(key), value, path)
        return job

    def _take_default(self, entry: Any) -> None:
        if isinstance(entry, dict):
            for key, value in entry.items():
                if (group := str(key).removeprefix("override ").lstrip("/")) in _GROUPS or "hydra/" in group:
                    self.choices[group] = value
                else:
                    self.includes.append({f"/{group}": value})
        elif str(entry).lstrip("/") not in ("_self_", "train", "plan"):
            self.includes.append(f"/{str(entry).lstrip('/')}")

    def overrides(self, typed: Sequence[str]) -> list[str]:
        """Registers the file with Hydra. Returns the overrides that compose it, followed by the `typed` ones."""
        given = {key.lstrip("+"): value for key, _, value in (word.partition("=") for word in typed)}
        if self.is_recorded:
            derived, recorded = self._recorded_values(given)
            self._store("recorded", {"defaults": ["derived", "_self_"], **recorded})
            self._store("derived", derived)
            removals = [word for word in GROUP_REMOVALS if word[1:] not in given]
            return [*removals, "+job=recorded", *(word for word in typed if word.split("=")[0] not in _MODEL_GROUPS)]
        values = _with_text(self.values, everywhere=False)
        self._store("file", {"defaults": [*self.includes, "_self_"], **values})
        chosen = {group: choice for group, choice in self.choices.items() if choice and group not in given}
        return [*(f"{group}={_spelled(choice)}" for group, choice in chosen.items()), "+job=file", *typed]

    def _store(self, name: str, values: Config) -> None:
        try:
            ConfigStore.instance().store(name, values, group="job", package="_global_")
        except OmegaConfBaseException as error:
            raise UserError(f"Cannot read {error.full_key} in {self.path}: {first_line(error)}") from error

    def _recorded_values(self, given: Mapping[str, str]) -> tuple[Config, Config]:
        """Returns the values from which the derived keys are derived again, and the file's other values."""
        for group in _MODEL_GROUPS:
            if group in given and given[group] != self.values.get(group):
                raise UserError(f"{self.path} is a run's whole configuration, so leave out {group}={given[group]}.")
        replaced = [group for group in ("optimizer", "callbacks", "logger") if group in given]
        kept = {key: value for key, value in self.values.items() if key not in ("allow_changes", "trust", *replaced)}
        values, sources = _with_text(kept, everywhere=True), Config()
        for key, entry in unedited(self.derived, kept).items():
            section, _, name = key.rpartition(".")
            del (value_at(values, section) if section else values)[name]
            if "was" in entry:
                _put(sources, key, _with_text(entry["was"], everywhere=False, name=name), self.path)
        if "trainer.max_steps" in given and value_at(values, "trainer.max_steps") == -1:
            values["trainer"]["max_epochs"] = None  # The new length replaces the one in epochs.
        return sources, values


def read_yaml(path: Path) -> Any:
    check_yaml_limits(path)
    try:
        return yaml.load(decode_text(path.read_bytes(), path), get_yaml_loader())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def _spelled(choice: Any) -> str:
    return f"[{','.join(map(str, choice))}]" if isinstance(choice, list) else str(choice)


def _put(section: Config, key: str, value: Any, origin: Path) -> None:
    """Sets a key that may be dotted, as on the command line. A dictionary is merged into what is there."""
    name, dot, rest = key.partition(".")
    if not dot and not isinstance(value, dict):
        section[name] = value
        return
    if not isinstance(inner := section.setdefault(name, {}), dict):
        raise UserError(f"{origin} gives {name} both a value and keys of its own.")
    for inner_key, inner_value in {rest: value}.items() if dot else value.items():
        _put(inner, str(inner_key), inner_value, origin)


def _with_text(value: Any, everywhere: bool, name: str = "") -> Any:
    """Escapes prompts and captions, or with `everywhere` all strings, so that they are not read as interpolations."""
    if isinstance(value, dict):
        return {key: _with_text(item, everywhere, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_text(item, everywhere, name) for item in value]
    if not isinstance(value, str) or not ("${" in value or value == "???"):
        return value
    kinds = key_kinds()
    return as_text(value) if everywhere or name in {"prompts", *kinds.text, *kinds.free_text} else value
