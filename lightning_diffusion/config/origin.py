"""Which of a run's settings the user chose. Defaults and checkpoints may fill in only the others."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_diffusion.config.search_path import CONF, USERS_PROVIDER
from lightning_diffusion.config.verbs import OPEN_KEYS
from lightning_diffusion.errors import UserError, suggestion

_REFERENCE = re.compile(r"\$\{([A-Za-z_][\w.]*)\}")
# Choosing an optimizer chooses its class, and leaves its arguments to the defaults.
_GROUPS = {"optimizer": "optimizer._target_"}
# They keep our config groups from adding anything to a run's config.yaml.
GROUP_REMOVALS = ("~optimizer", "~callbacks", "~logger")
_CHOICES = ("recipe", "experiment", "stage", "job")
_OF_GROUPS = ("optimizer", "callbacks", "condition_dropout", "read_from_file")
_ALWAYS_KNOWN = ("experiment", "hydra", "logger", "recipe_name", "model", "data")


@dataclass
class Origin:
    typed: list[str] = field(default_factory=list)  # the keys on the command line, or in a job file
    written: list[str] = field(default_factory=list)  # the keys in the user's own files
    recorded: list[str] = field(default_factory=list)  # the keys of a run's config.yaml, which holds defaults too
    references: dict[str, str] = field(default_factory=dict)  # from each key that is `${another}` to that one
    mentions: dict[str, list[str]] = field(default_factory=dict)  # the keys within a text, as in `runs/${seed}`
    has_experiment: bool = False  # whether a built-in experiment is selected

    @property
    def given(self) -> list[str]:
        return [*self.typed, *self.written, *self.recorded]

    def gives(self, key: str) -> bool:
        """Returns whether the user set this key, or a section that holds it."""
        return any(key == other or key.startswith(f"{other}.") for other in self.given)

    def chose(self, key: str) -> bool:
        """Returns whether the user set this key, not counting a run's config.yaml."""
        return key in (*self.typed, *self.written)

    def gives_within(self, section: str) -> bool:
        return any(key.startswith(f"{section}.") for key in self.given)

    def chose_within(self, section: str) -> bool:
        """Returns whether the user set a key of this section, not counting those in a run's config.yaml."""
        return any(key.startswith(f"{section}.") for key in (*self.typed, *self.written))


def find_origin(verb: str, overrides: Sequence[str], composed: DictConfig) -> Origin:
    """Finds where each key came from, and refuses top-level keys that nothing would read. Hydra must be set up."""
    loader = GlobalHydra.instance().config_loader()
    typed = [word.lstrip("+~").partition("=")[0] for word in overrides if word not in GROUP_REMOVALS]
    origin = Origin([_GROUPS.get(key, key) for key in typed if key not in _CHOICES and not key.startswith("hydra")])
    known, mentioned = set[str](), set[str]()
    adds_keys = any(word.startswith("+") and not word.lstrip("+").startswith(OPEN_KEYS[verb]) for word in overrides)
    if adds_keys or any(source.provider == USERS_PROVIDER for source in loader.get_sources()):
        entries = loader.compute_defaults_list(verb, list(overrides), RunMode.RUN).defaults
    else:  # Only our own files have keys, and reading them again would take as long as composing did.
        entries, known = [], set(map(str, composed))
        origin.has_experiment = any(word.startswith("experiment=") and word != "experiment=null" for word in overrides)
    for entry in entries:
        path = str(entry.config_path)
        source = next(source for source in loader.get_sources() if source.is_config(path))
        content = cast(dict[str, Any], OmegaConf.to_container(source.load_config(path).config))
        overridden = [key.removeprefix("override /") for one in content.pop("defaults", []) for key in _keys_of(one)]
        leaves = dict(_leaves(content, f"{entry.package}." if entry.package else ""))
        mentioned.update(_REFERENCE.findall(str(leaves)))
        if path in ("job/recorded", "job/derived"):
            origin.recorded += leaves if path == "job/recorded" else []
            known.update(key.partition(".")[0] for key in leaves if key.startswith(_OF_GROUPS))
        elif path == "job/file":
            origin.typed += leaves
        elif source.provider != USERS_PROVIDER or Path(source.path).samefile(CONF):
            known.update(key.partition(".")[0] for key in leaves)
            origin.has_experiment |= path.startswith("experiment/")
        elif entry.package in ("recipe", "experiment"):
            raise UserError(f"{Path(source.path, path)}.yaml must begin with the line `# @package _global_`.")
        else:
            origin.written += [*leaves, *(_GROUPS[group] for group in overridden if group in _GROUPS)]
            origin.written += ["logger"] if "logger" in overridden else []

    values = dict(_leaves(cast(dict[str, Any], OmegaConf.to_container(composed))))
    mentioned.update(_REFERENCE.findall(str(values)))
    known.update(key.partition(".")[0] for key in mentioned)
    for key in composed:
        if key not in {*known, *_ALWAYS_KNOWN}:
            names = [name for name in values if name.partition(".")[0] in known and "_target_" not in name]
            raise UserError(f"Unknown key {key!s}. {suggestion(str(key), names)}")
    for key, value in values.items():
        if match := _REFERENCE.fullmatch(str(value)):
            origin.references[key] = match[1]
        elif sources := _REFERENCE.findall(str(value)):
            origin.mentions[key] = sources
    return origin


def _keys_of(entry: Any) -> list[str]:
    return list(entry) if isinstance(entry, Mapping) else []


def _leaves(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
