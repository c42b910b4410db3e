"""Turn command-line words into Hydra overrides without letting Hydra's grammar touch the user's text."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from omegaconf import OmegaConf

from lightning_diffusion.errors import UserError

# These are matched against the last part of a dotted key.
PATH_KEYS = frozenset(
    {"autoencoder", "checkpoint", "dinov2_model", "images", "inception_weights", "init_from", "out"}
    | {"reference", "root", "run_dir", "save_statistics", "source"}
    | {"embeddings", "pretrained", "prior_root", "single_file_config", "text_encoder"}
    | {"assets", "decoder", "foreground_ratios", "manifest", "mesh", "text_cache", "val_manifest"}
    | {"audio", "timing", "pictures", "repa_teacher"}
)
# Free text, which may also be `null` or empty.
PROMPT_KEYS = frozenset({"prompt", "negative_prompt", "artist", "title", "version"})
TEXT_KEYS = (
    PATH_KEYS
    | PROMPT_KEYS
    | {"class_idx", "seeds", "default_caption", "class_prompt", "caption_column", "image_column"}
)

_OVERRIDE = re.compile(r"(?P<prefix>\+{0,2}|~)(?P<key>[A-Za-z_][\w./@-]*)(?:=(?P<value>.*))?", re.DOTALL)

# Text travels through Hydra and OmegaConf as hexadecimal, which neither can mistake for syntax.
OmegaConf.register_new_resolver("text", lambda code: os.fsdecode(bytes.fromhex(code[1:])), replace=True)


def to_overrides(words: Iterable[str], open_keys: Sequence[str] = (), *, sweep: bool = False) -> list[str]:
    """Hydra overrides for `key=value` words.

    Keys that start with one of `open_keys` need not be in the YAML files: the code that takes them checks them.
    In a sweep, commas keep their meaning of "one job each".
    """
    overrides = []
    for word in words:
        match = _OVERRIDE.fullmatch(word)
        if not match or (match["value"] is None and match["prefix"] != "~"):
            raise UserError(f"Cannot read {word!r}. Arguments look like key=value; quote a value that has spaces.")
        prefix, key, value = match.group("prefix", "key", "value")
        if prefix != "~":
            if key.rpartition(".")[2] in TEXT_KEYS and not (sweep and "," in value):
                value = _protect(key, value)
            if key.startswith(tuple(open_keys)) and not key.startswith("hydra"):
                prefix = "++"
            word = f"{prefix}{key}={value}"
        overrides.append(word)
    return overrides


def _protect(key: str, value: str) -> str:
    if key.rpartition(".")[2] in PROMPT_KEYS:
        return as_text(value)
    if value == "null":
        return value
    if not value:
        raise UserError(f"{key} is empty. Give it a value, or leave it out.")
    if key.rpartition(".")[2] in PATH_KEYS and value.startswith("~/"):
        value = str(Path(value).expanduser())  # Shells leave `data.root=~/x` unexpanded.
    return as_text(value)


def as_argument(key: str, value: object) -> str:
    """The word to type in a shell to give `key` this value."""
    return shlex.quote(f"{key}={_spelled(value)}")


def _spelled(value: object) -> str:
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{_spelled(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spelled, value))}]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def as_text(value: str) -> str:
    """A configuration value that resolves to exactly `value`."""
    return f"${{text:x{os.fsencode(value).hex()}}}"
