"""Keeping captions and local paths out of exports, which get published.

An export replaces each local path with a random token. Only the exporting user's cache maps the token to its path.
"""

import json
import os
import secrets
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from lightning_diffusion.cache.notes import read_note, write_note
from lightning_diffusion.checkpoint.nested import map_leaves
from lightning_diffusion.config.arguments import key_kinds
from lightning_diffusion.config.compose import flatten
from lightning_diffusion.errors import UserError

_TOKEN = "local:"


def publishable(config: Mapping[str, Any], data_keys: Collection[str], captions: bool) -> dict[str, Any]:
    """Returns the part of a run's configuration that an export holds. `captions` keeps its preview prompts."""
    texts = {"prompts", *key_kinds().free_text, *(config.get("free_text_keys") or ())} - {"negative_prompt"}
    sample = {key: value for key, value in (config.get("sample") or {}).items() if captions or key not in texts}
    if "prompts" in sample:  # A prompt's references are local files.
        lines = sample["prompts"]
        sample["prompts"] = [_without(line, "reference") if isinstance(line, Mapping) else line for line in lines]
    if isinstance(sample.get("reference"), list):
        del sample["reference"]
    kept = {**{key: config[key] for key in ("recipe", "model") if key in config}, "sample": sample}
    if data := {key: value for key, value in config.get("data", {}).items() if key in data_keys}:
        kept["data"] = data
    return map_leaves(_token_if_local, kept)


def _without(values: Mapping[str, Any], left_out: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != left_out}


def _token_if_local(value: Any, name: str) -> Any:
    if not isinstance(value, str | Path) or name.startswith(("sample/prompt", "sample/negative_prompt")):
        return value
    text = str(value)
    may_be_relative = name.rpartition("/")[2] in key_kinds().paths or "/" in text or os.sep in text
    if not (_is_absolute(text) or (may_be_relative and os.path.exists(text))):  # noqa: PTH110  (It never raises.)
        return text
    path = str(Path(text).absolute())
    token = read_note(f"token of {path}") or f"{_TOKEN}{secrets.token_hex(8)}"
    write_note(f"token of {path}", token)
    write_note(token, path)
    return token


def _is_absolute(text: str) -> bool:
    return PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute()


def _is_token(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_TOKEN) and len(value) == len(_TOKEN) + 16


def with_local_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Replaces tokens with the paths in this user's cache, and drops sampling options whose token is unknown."""
    config = map_leaves(lambda value, _: (read_note(value) or value) if _is_token(value) else value, config)
    config["sample"] = {key: value for key, value in (config.get("sample") or {}).items() if not _is_token(value)}
    return config


def require_local_paths(model: Mapping[str, Any], origin: object) -> None:
    if keys := [key for key, value in flatten(model, "model.").items() if _is_token(value)]:
        words = " ".join(f"{key}=..." for key in keys)
        raise UserError(f"{origin} needs files from the disk that it was made on, and holds no path. Give {words}")


def remove_local_paths(folder: Path) -> None:
    """Removes the source paths that diffusers and transformers record in a pipeline's JSON files."""

    def cleaned(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        noted = [
            key for key, item in value.items() if key.endswith(("name_or_path", "_file")) and isinstance(item, str)
        ]
        return {key: cleaned(item) for key, item in value.items() if key not in noted}

    for path in [*folder.rglob("*config.json"), *folder.glob("model_index.json")]:
        content = json.loads(path.read_bytes())
        if cleaned(content) != content:
            path.write_text(json.dumps(cleaned(content), indent=2) + "\n", encoding="utf-8")
