"""Turn command-line words into Hydra overrides without letting Hydra's grammar touch the user's text."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from omegaconf import OmegaConf

from lightning_diffusion.config.search_path import recipe_files
from lightning_diffusion.errors import UserError


class KeyKinds(NamedTuple):
    """The keys whose values bypass Hydra's grammar, by kind. They match the last part of a dotted key."""

    paths: set[str]
    text: set[str]
    free_text: set[str]  # which may also be `null` or empty


def key_kinds() -> KeyKinds:
    """Returns the path and text keys: the verbs' own, and those that any recipe's file lists."""
    kinds = KeyKinds(
        {"autoencoder", "checkpoint", "dinov2_model", "images", "inception_weights", "init_from", "out"}
        | {"prompts", "reference", "root", "run_dir", "save_statistics", "source"},
        {"lora_scale", "seeds"},
        {"prompt", "negative_prompt"},
    )
    for recipe in recipe_files().values():
        for keys, name in zip(kinds, ("path_keys", "text_keys", "free_text_keys"), strict=True):
            keys.update(key.rpartition(".")[2] for key in recipe.get(name) or [])
    return kinds


_PATH_LISTS = ("reference", "reference_root")  # the keys that take a path, or a list of them

_OVERRIDE = re.compile(r"(?P<prefix>\+{0,2}|~)(?P<key>[A-Za-z_][\w./@-]*)(?:=(?P<value>.*))?", re.DOTALL)

_ENTRY = re.compile(
    r"""\s*(?P<quote>['"])(?P<quoted>(?:\\.|[^\\])*?)(?P=quote)\s*(?=,|$)|(?:\$\{[^}]*\}|\\,|[^,])+""", re.DOTALL
)

# Text travels through Hydra and OmegaConf as hexadecimal, which neither can mistake for syntax.
OmegaConf.register_new_resolver("text", lambda code: os.fsdecode(bytes.fromhex(code[1:])), replace=True)


def to_overrides(words: Iterable[str], open_keys: Sequence[str] = (), *, sweep: bool = False) -> list[str]:
    """Returns Hydra overrides for `key=value` words.

    Keys that start with one of `open_keys` need not be in the YAML files: the code that takes them checks them.
    In a sweep, commas keep their meaning of "one job each".
    """
    overrides, kinds = [], key_kinds()
    for word in words:
        match = _OVERRIDE.fullmatch(word)
        if not match or (match["value"] is None and match["prefix"] != "~"):
            raise UserError(f"Cannot read {word!r}. Arguments look like key=value; quote a value that has spaces.")
        prefix, key, value = match.group("prefix", "key", "value")
        if prefix != "~":
            is_list = value.startswith("[") and value.endswith("]")
            is_text = any(key.rpartition(".")[2] in keys for keys in kinds)
            if is_list and key.endswith("prompts"):  # Any other value names a file of them.
                value = f"[{_protect_entries(value[1:-1])}]"
            elif is_list and key.endswith(_PATH_LISTS) and not os.path.lexists(value):
                paths = (_entry_text(entry) for entry in _ENTRY.finditer(value[1:-1]))
                value = f"[{','.join(_protect(key, path, kinds) for path in paths)}]"
            elif is_text and sweep and "," in value:
                value = _protect_entries(value)
            elif is_text:
                value = _protect(key, value, kinds)
            if key.startswith(tuple(open_keys)) and not key.startswith("hydra"):
                prefix = "++"
            word = f"{prefix}{key}={value}"
        overrides.append(word)
    return overrides


def _protect_entries(entries: str) -> str:
    """Keeps `${...}` as text in each of some comma-separated values, which may be in Hydra's quotes."""

    def protected(entry: re.Match[str]) -> str:
        return as_text(text) if "${" in (text := _entry_text(entry)) else entry[0]

    return _ENTRY.sub(protected, entries)


def _entry_text(entry: re.Match[str]) -> str:
    return entry["quoted"].replace(f"\\{entry['quote']}", entry["quote"]) if entry["quote"] else entry[0].strip()


def as_typed(word: str) -> str:
    """Returns an override with its protected text spelled out again, for people to read."""
    return re.sub(r"""['"]?\$\{text:x([0-9a-f]*)\}['"]?""", lambda code: os.fsdecode(bytes.fromhex(code[1])), word)


def _protect(key: str, value: str, kinds: KeyKinds) -> str:
    if key.rpartition(".")[2] in kinds.free_text:
        return as_text(value)
    if value == "null":
        return value
    if not value:
        raise UserError(f"{key} is empty. Give it a value, or leave it out.")
    if key.rpartition(".")[2] in kinds.paths and value.startswith("~/"):
        value = str(Path(value).expanduser())  # Shells leave `data.root=~/x` unexpanded.
    return as_text(value)


def as_argument(key: str, value: object) -> str:
    """Returns the shell-quoted argument that gives `key` this value."""
    return quoted(f"{key}={_spelled(value)}")


def quoted(word: str) -> str:
    """Quotes a word for the user's shell. Windows' command prompt knows only double quotes."""
    if sys.platform != "win32":
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w=:./\\+~-]+", word) else '"{}"'.format(word.replace('"', '""'))


def _spelled(value: object) -> str:
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{_spelled(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spelled, value))}]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def as_text(value: str) -> str:
    """Returns a configuration value that resolves to exactly `value`."""
    return f"${{text:x{os.fsencode(value).hex()}}}"
