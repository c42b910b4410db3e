"""The safetensors export: weights, with the configuration that builds their model in the file's metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from lightning_diffusion.checkpoint.format import check_version
from lightning_diffusion.checkpoint.migrate import SCHEMA, upgrade_config
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.export.privacy import with_local_paths
from lightning_diffusion.files.stored_tensors import list_tensors
from lightning_diffusion.files.tensors import load_tensors

FORMAT_VERSION = 1

_ENTRY = "lightning_diffusion"


def description(config: Mapping[str, Any], contents: Mapping[str, str], **further: Any) -> dict[str, str]:
    """Returns an export's metadata. `config` must be fit to publish, and `contents` hash its pretrained parts."""
    entry = {"format_version": FORMAT_VERSION, "schema": SCHEMA, "config": config, "contents": contents, **further}
    return {"format": "pt", _ENTRY: json.dumps(entry)}


class Export(NamedTuple):
    weights: dict[str, Tensor]
    config: dict[str, Any]
    contents: dict[str, str]  # the hashes of the pretrained parts
    has_foreign_names: bool  # whether it is an adapter under the names that other programs read
    step: int


def is_safetensors(path: Path) -> bool:
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'


def is_foreign_safetensors(path: Path) -> bool:
    """Returns whether this is a safetensors file under other programs' names, such as a LoRA for ComfyUI."""
    if not (path.is_file() and is_safetensors(path)):
        return False
    return _ENTRY not in (metadata := list_tensors(path)[1]) or '"layout": "adapter"' in metadata[_ENTRY]


def read_safetensors(path: Path) -> Export:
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
        config, is_adapter = with_local_paths(header["config"]), header.get("layout") == "adapter"
        return Export(weights, config, header.get("contents", {}), is_adapter, int(header.get("step", 0)))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error
