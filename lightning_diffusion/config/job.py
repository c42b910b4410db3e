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
from lightning_diffusion.config.search_path import check_yaml_limits, recipe_files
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
    includes: list[Any] = field(default_factory=list)  # the other entries of a Hydra defaults list

    @property
    def is_recorded(self) -> bool:
        """Whether it is a whole configuration, as a run or `--cfg` writes it, to which nothing is to be added."""
        return "published_batch_size" in self.values and "model._target_" in flatten(self.values)

    @classmethod
    def read(cls, path: Path) -> "Job":
        if not path.is_file():
            raise UserError(f"The job file {path} does not exist.")
        check_yaml_limits(path)
        try:
            content = yaml.load(decode_text(path.read_bytes(), path), get_yaml_loader())
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
        if not isinstance(content, dict):
            raise UserError(f"{path} must hold keys and values, as in `seed: 1`.")
        job = cls(path, {})
        for entry in content.pop("defaults", None) or []:
            job._take_default(entry)
        is_recorded = cls(path, content).is_recorded
        for key, value in content.items():
            if key in _GROUPS and isinstance(value, str | list) and not is_recorded:
                job.choices[key] = value
            elif value is not None or key not in _SECTIONS:  # A section whose keys are all commented out is null.
                _put(job.values, str(key), value, path)
        return job

    def _take_default(self, entry: Any) -> None:
        if isinstance(entry, dict):
            for key, value in entry.items():
                if (group := str(key).removeprefix("override ").lstrip("/")) in _GROUPS:
                    self.choices[group] = value
                else:
                    self.includes.append({f"/{group}": value})
        elif str(entry).lstrip("/") not in ("_self_", "train", "plan"):
            self.includes.append(f"/{str(entry).lstrip('/')}")

    def overrides(self, typed: Sequence[str]) -> list[str]:
        """Registers the file with Hydra. Returns the overrides that compose it, followed by the `typed` ones."""
        given = dict(word.partition("=")[::2] for word in typed)
        if self.is_recorded:
            name, values = "recorded", self._recorded_values(given)
            first = [word for word in GROUP_REMOVALS if word[1:] not in given]
            typed = [word for word in typed if word.partition("=")[0] not in _MODEL_GROUPS]
        else:
            name, values = "file", _with_text(self.values, everywhere=False)
            chosen = {group: choice for group, choice in self.choices.items() if choice and group not in given}
            first = [f"{group}={_spelled(choice)}" for group, choice in chosen.items()]
        if self.includes:
            values = {"defaults": [*self.includes, "_self_"], **values}
        try:
            ConfigStore.instance().store(name, values, group="job", package="_global_")
        except OmegaConfBaseException as error:
            raise UserError(f"Cannot read {error.full_key} in {self.path}: {first_line(error)}") from error
        return [*first, f"+job={name}", *typed]

    def _recorded_values(self, given: Mapping[str, str]) -> Config:
        for group in _MODEL_GROUPS:
            if group in given and given[group] != self.values.get(group):
                raise UserError(f"{self.path} is a run's whole configuration, so leave out {group}={given[group]}.")
        dropped = {
            "allow_changes",
            "trust",
            *(group for group in ("optimizer", "callbacks", "logger") if group in given),
        }
        values = _with_text({key: value for key, value in self.values.items() if key not in dropped}, everywhere=True)
        # The file has the values of references. They must follow their sources again if those are overridden.
        flat = flatten(self.values)
        references = flatten(recipe_files().get(str(flat.get("recipe")), {}))
        references.update(
            {key: "${run_dir}" for key in flat if key.startswith("logger.") and key.endswith(".save_dir")}
        )
        for key, reference in references.items():
            source = str(reference).removeprefix("${").removesuffix("}")
            if source != str(reference) and key.partition(".")[0] in values and flat.get(key, ...) == flat.get(source):
                _put(values, key, reference, self.path)
        return values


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
