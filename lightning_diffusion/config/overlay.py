"""Laying other values over a configuration, except where the user has chosen."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from lightning_diffusion.config.compose import Config
from lightning_diffusion.config.origin import Origin


def class_name(target: Any) -> Any:
    """Returns a `_target_` in a form that is the same wherever one of our classes is imported from."""
    return str(target).rpartition(".")[2] if str(target).startswith("lightning_diffusion.") else target


def value_at(config: Mapping[str, Any], key: str) -> Any:
    """Returns the value of a dotted key, or None."""
    value: Any = config
    for name in key.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def overlay(config: Config, values: Mapping[str, Any], origin: Origin) -> None:
    """Merges `values` into `config` in place, except for the keys that `origin` says the user set."""
    sources = {key: value_at(config, source) for key, source in origin.references.items()}
    # A key that interpolates one of the user's keys counts as set by the user.
    following = [key for key, source in origin.references.items() if origin.gives(source)]
    _overlay(config, values, Origin([*origin.given, *following]), "")
    for key, source in origin.references.items():
        *path, name = key.split(".")
        section = value_at(config, ".".join(path)) if path else config
        if isinstance(section, dict) and section.get(name) == sources[key] and value_at(values, key) is None:
            section[name] = value_at(config, source)


def _overlay(section: Config, values: Mapping[str, Any], origin: Origin, prefix: str) -> None:
    for name, value in values.items():
        key, present = f"{prefix}{name}", section.get(name)
        if origin.gives(key):
            continue
        if isinstance(present, dict) and isinstance(value, Mapping) and _is_same_class(present, value):
            _overlay(present, {name: one for name, one in value.items() if name != "_target_"}, origin, f"{key}.")
        elif not origin.gives_within(key):
            section[name] = deepcopy(value)


def _is_same_class(present: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    return "_target_" not in values or class_name(values["_target_"]) == class_name(present.get("_target_"))
