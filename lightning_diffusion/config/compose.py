"""Compose a verb's configuration with Hydra, and hand it on as plain dictionaries."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lightning_diffusion.config.arguments import as_text, key_kinds
from lightning_diffusion.config.origin import find_origin
from lightning_diffusion.config.search_path import CONF, MAX_YAML_DEPTH, choices
from lightning_diffusion.errors import UserError, first_line, suggestion

Config = dict[str, Any]

TRAINING_VERBS = ("train", "plan")
_OPEN_VERBS = ("sample", "evaluate")  # Their further keys are a recipe's sampling options, which it checks.
# Each with a key that its error message can offer.
_SECTIONS = {"data": "root", "model": "<name>", "schedule": "shape", "sample": "steps", "fsdp": "hybrid"}


def compose(verb: str, overrides: Sequence[str] = (), *, allow_missing: bool = False, sweep: bool = False) -> Config:
    """Returns the verb's configuration. That of a training verb also has its `origin`, and its `experiment`'s name."""
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        try:
            composed = hydra.compose(verb, list(overrides), return_hydra_config=True)
            experiment = composed.hydra.runtime.choices.get("experiment")
            if verb in TRAINING_VERBS:
                _follow_hydras_folder(composed, overrides, "sweep" if sweep else "run")
            with open_dict(composed):
                del composed["hydra"]
            origin = None if verb in _OPEN_VERBS else find_origin(verb, overrides, composed)
            config = resolve(composed, allow_missing=allow_missing)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, RecursionError) as error:
            raise explain(error, verb, overrides) from error
    if verb in TRAINING_VERBS:
        config.update(experiment=experiment, origin=origin)
    # In other verbs, `schedule` is a sampler's option.
    for key in _SECTIONS if verb in TRAINING_VERBS else ("data", "model"):
        if not isinstance(config.get(key, {}), dict):
            raise UserError(
                f"{key} is a section, not a setting. Set the keys under it, as in {key}.{_SECTIONS[key]}=..."
            )
    return config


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


def resolve(config: DictConfig, *, allow_missing: bool = False) -> Config:
    """Plain values, so that nothing later reads a user's `${...}` as an interpolation."""
    try:
        values = cast(Config, OmegaConf.to_container(config, resolve=True, throw_on_missing=not allow_missing))
    except MissingMandatoryValue as error:
        raise missing_key(str(error.full_key)) from error
    _expand_homes(values, key_kinds().paths | {"dirpath", "save_dir"})
    return values


def _expand_homes(section: Config, paths: set[str]) -> None:
    """No shell sees a YAML file. A path that exists as it is written stays, since a run may be there."""
    for key, value in section.items():
        if isinstance(value, dict):
            _expand_homes(value, paths)
        elif key in paths and isinstance(value, str) and value.startswith("~") and not os.path.lexists(value):
            section[key] = os.path.expanduser(value)  # noqa: PTH111  (It leaves an unknown user's name alone.)


def flatten(config: Mapping[str, Any], prefix: str = "") -> Config:
    """Nested dictionaries as one, with dotted keys."""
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
        section, _, name = key.rpartition(".")
        if known.get(section, "") is None and (target := _default_target(section)):
            value = next(word.partition("=")[2] for word in overrides if word.startswith(f"{key}="))
            return UserError(f'{section} is off. Turn it on with "{section}={{_target_:{target},{name}:{value}}}".')
        return UserError(f"Unknown key {key}. {suggestion(key, (name for name in known if '_target_' not in name))}")
    if ambiguous := re.match(r"Ambiguous value for argument '(.*)'", str(error)):
        return UserError(f"{ambiguous[1]} has several values. Add -m to sweep over them, or write a list as [a,b].")
    return UserError(f"Cannot compose the configuration: {first_line(error)}")


def _default_target(section: str) -> str | None:
    callbacks = yaml.safe_load((CONF / "callbacks" / "default.yaml").read_text(encoding="utf-8"))
    return flatten(callbacks, "callbacks.").get(f"{section}._target_")


def missing_key(key: str) -> UserError:
    return UserError(f"{key} is required. Add {key}=... to the command.")


def no_recipe() -> UserError:
    return UserError(f"Name a recipe: {', '.join(f'recipe={name}' for name in choices('recipe'))}.")
