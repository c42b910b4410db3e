"""The safetensors export: weights, with the configuration that builds their model in the file's metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_diffusion.checkpoint.format import check_version
from lightning_diffusion.checkpoint.migrate import SCHEMA, upgrade_config
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.export.privacy import with_local_paths
from lightning_diffusion.files.tensors import load_tensors, save_tensors

FORMAT_VERSION = 1

_ENTRY = "lightning_diffusion"


def write_safetensors(
    path: Path, weights: Mapping[str, Tensor], config: Mapping[str, Any], contents: Mapping[str, str]
) -> None:
    """Writes an export. `config` must be fit to publish, and `contents` are the hashes of its pretrained parts."""
    entry = json.dumps({"format_version": FORMAT_VERSION, "schema": SCHEMA, "config": config, "contents": contents})
    save_tensors(path, weights, {"format": "pt", _ENTRY: entry})


def is_safetensors(path: Path) -> bool:
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'


def is_foreign_safetensors(path: Path) -> bool:
    """Returns whether this is a safetensors file without this package's metadata, such as another program's LoRA."""
    return path.is_file() and is_safetensors(path) and _ENTRY not in load_tensors(path)[1]


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any], dict[str, str]]:
    """Returns the weights, the configuration, and the hashes of the pretrained parts."""
    weights, metadata = load_tensors(path)
    if _ENTRY not in metadata:
        raise UserError(
            f"{path} does not describe its model. Give the run's folder, or an export with format=safetensors. "
            "`lightning-diffusion import` makes a checkpoint of another program's LoRA."
        )
    try:
        header = json.loads(metadata[_ENTRY])
        check_version(path, header["format_version"], FORMAT_VERSION)
        upgrade_config(header["config"], header.get("schema", 1), path)
        return weights, with_local_paths(header["config"]), header.get("contents", {})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error
