"""Compose a verb's configuration with Hydra, and hand it on as plain dictionaries."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, Self, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lightning_diffusion.config.arguments import as_text, key_kinds
from lightning_diffusion.config.build import find_class
from lightning_diffusion.config.origin import Origin, find_origin
from lightning_diffusion.config.schema import FROM_FILES
from lightning_diffusion.config.search_path import CONF, MAX_YAML_DEPTH, choices
from lightning_diffusion.config.sections import Section, Settings, as_plain
from lightning_diffusion.config.signatures import defaults_of
from lightning_diffusion.config.verbs import TRAINING_VERBS, VERBS
from lightning_diffusion.errors import UserError, first_line, suggestion

Config = dict[str, Any]  # nested dictionaries: a configuration while it is being composed, or as it is stored

_OPEN_VERBS = ("sample", "evaluate")  # Their further keys are a recipe's sampling options, which it checks.
# Each with a key that its error message can offer.
_SECTIONS = {"data": "root", "model": "<name>", "schedule": "shape", "sample": "steps", "fsdp": "hybrid"}


class Composed(Section):
    """The values that Hydra has composed for a command, still unchecked, and what is known of how they came about."""

    def __init__(
        self, values: Mapping[str, Any], origin: Origin, words: Sequence[str] = (), quiet: bool = False
    ) -> None:
        super().__init__(values)
        self.origin, self.words = origin, list(words)  # as typed
        self.quiet = quiet  # whether the result is left for a sweep to print

    def as_json(self) -> Config:
        """Returns it as JSON values, for sending to other processes."""
        return {"values": dict(self), "origin": asdict(self.origin), "words": self.words, "quiet": self.quiet}

    @classmethod
    def from_json(cls, content: Config) -> Self:
        return cls(**{**content, "origin": Origin(**content["origin"])})


def schema_defaults(schema: type[Settings]) -> Config:
    """Returns a schema's defaults as a node for Hydra, in which `???` marks a required key."""
    node: Config = {}
    for name, field in schema.model_fields.items():
        if FROM_FILES in field.metadata:
            continue
        if isinstance(field.default, Settings):
            node[name] = schema_defaults(type(field.default))
        elif isinstance(field.default, Path):
            node[name] = field.default.as_posix()
        else:
            node[name] = "???" if field.is_required() else as_plain(field.default)
    return node


@cache
def register_schemas() -> None:
    """Gives Hydra each verb's keys. The training verbs have files in conf/, which add their config groups."""
    for verb, schema in VERBS.items():
        ConfigStore.instance().store(f"{verb}_keys" if verb in TRAINING_VERBS else verb, schema_defaults(schema))


def compose(verb: str, overrides: Sequence[str] = (), *, allow_missing: bool = False, sweep: bool = False) -> Composed:
    register_schemas()
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        try:
            config = hydra.compose(verb, list(overrides), return_hydra_config=True)
            experiment = config.hydra.runtime.choices.get("experiment")
            if verb in TRAINING_VERBS:
                _follow_hydras_folder(config, overrides, "sweep" if sweep else "run")
            with open_dict(config):
                del config["hydra"]
            return from_hydra(verb, config, overrides, experiment, allow_missing=allow_missing)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, RecursionError) as error:
            raise explain(error, verb, overrides) from error


def from_hydra(
    verb: str, config: DictConfig, overrides: Sequence[str], experiment: str | None, *, allow_missing: bool = False
) -> Composed:
    """Converts a configuration that Hydra has composed from these `overrides` to plain values, with their origin."""
    origin = Origin() if verb in _OPEN_VERBS else find_origin(verb, overrides, config)
    if verb in TRAINING_VERBS:
        with open_dict(config):
            config.experiment = experiment or config.get("experiment")
    values = _plain_values(config, allow_missing)
    # In other verbs, `schedule` is a sampler's option.
    for key in _SECTIONS if verb in TRAINING_VERBS else ("data", "model"):
        if not isinstance(values.get(key, {}), dict):
            raise UserError(
                f"{key} is a section, not a setting. Set the keys under it, as in {key}.{_SECTIONS[key]}=..."
            )
    return Composed(values, origin)


def _follow_hydras_folder(config: DictConfig, overrides: Sequence[str], mode: str) -> None:
    given = any(word.lstrip("+").startswith("run_dir=") for word in overrides)
    if (folder := config.hydra[mode].dir) and not given:
        config.run_dir = as_text(str(Path(str(folder)).expanduser()))
    elif any(word.lstrip("+").startswith(f"hydra.{mode}.dir=") for word in overrides):
        raise UserError(f"Give either run_dir or hydra.{mode}.dir, not both.")
    elif mode == "run" and any(word.lstrip("+").startswith("hydra.sweep.dir=") for word in overrides):
        raise UserError("hydra.sweep.dir applies only with -m.")
    elif mode == "sweep" and any(word.lstrip("+").startswith("hydra.run.dir=") for word in overrides):
        raise UserError("hydra.run.dir applies only without -m.")


def _plain_values(config: DictConfig, allow_missing: bool) -> Config:
    """Resolves the interpolations, so that nothing later reads a user's `${...}` as one."""
    referred = re.findall(r"\$\{(model|data)\.(\w*)", str(config))
    for key in {section for section, name in referred if section in config and name not in config[section]}:
        # Only now, since importing the class takes seconds: the key that is referred to may be one of its defaults.
        with open_dict(config):
            config[key] = OmegaConf.merge(
                defaults_of(find_class(config[key].get("_target_"), object, key)), config[key]
            )
    try:
        values = cast(Config, OmegaConf.to_container(config, resolve=True, throw_on_missing=not allow_missing))
    except MissingMandatoryValue as error:
        raise missing_key(str(error.full_key)) from error
    _expand_homes(values, key_kinds().paths | {"dirpath", "save_dir"})
    return values


def _expand_homes(section: Config, paths: set[str]) -> None:
    """Expands `~` in paths, which no shell does for YAML. A path that exists as written stays: a run may be there."""
    for key, value in section.items():
        if isinstance(value, dict):
            _expand_homes(value, paths)
        elif key in paths and isinstance(value, str) and value.startswith("~") and not os.path.lexists(value):
            section[key] = os.path.expanduser(value)  # noqa: PTH111  (It leaves an unknown user's name alone.)


def flatten(config: Mapping[str, Any], prefix: str = "") -> Config:
    """Returns nested dictionaries as one, with dotted keys."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True, width=120)


def explain(error: Exception, verb: str, overrides: Sequence[str]) -> UserError:
    if isinstance(error, OverrideParseException):
        return UserError(f"Cannot read {error.override!r}. Put text with special characters in quotes: \"key='text'\".")
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return UserError(f"The configuration is nested too deeply. The limit is {MAX_YAML_DEPTH} levels.")
    if isinstance(error, yaml.YAMLError):
        return UserError(f"A configuration file is not valid YAML: {' '.join(str(error).split())}")
    if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
        group, _, name = str(error.missing_cfg_file).partition("/")
        other = next((other for other in ("recipe", "experiment") if name in choices(other)), None)
        hint = f"Did you mean {other}={name}?" if other else suggestion(name, choices(group))
        return UserError(f"There is no {group} named {name!r}. {hint}")
    if unknown := re.match(r"Could not override '([^']+)'\.\s+To append", str(error)):
        key = unknown[1]
        groups = [word for word in overrides if (CONF / word.partition("=")[0]).is_dir()]
        known = flatten(cast(Config, OmegaConf.to_container(hydra.compose(verb, groups))))
        if "recipe" in known and known["recipe"] is None:
            return no_recipe()
        for section in ("model", "data"):
            if target := known.get(f"{section}._target_"):
                known.update(flatten(defaults_of(find_class(target, object, section)), f"{section}."))
        return unknown_key(key, known)
    if ambiguous := re.match(r"Ambiguous value for argument '(.*)'", str(error)):
        return UserError(f"{ambiguous[1]} has several values. Add -m to sweep over them, or write a list as [a,b].")
    return UserError(f"Cannot compose the configuration: {first_line(error)}")


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    return UserError(f"Unknown key {key}. {suggestion(key, (name for name in known if '_target_' not in name))}")


def missing_key(key: str) -> UserError:
    return UserError(f"{key} is required. Add {key}=... to the command.")


def no_recipe() -> UserError:
    return UserError(f"Name a recipe: {', '.join(f'recipe={name}' for name in choices('recipe'))}.")
