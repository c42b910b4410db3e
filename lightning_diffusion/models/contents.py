"""Identifying a pretrained model by the content of its weight files, wherever they are."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from lightning_diffusion.cache.hashing import Arrays, cached, digest, file_stamp
from lightning_diffusion.files.stored_tensors import shards_of
from lightning_diffusion.models.pretrained import MINIATURES, read_first
from lightning_diffusion.models.weight_source import weight_source
from lightning_diffusion.runtime.progress import progress_bar

# diffusers' names and transformers', in the order in which they are preferred.
_WEIGHT_FILES = [
    f"{stem}.{ending}"
    for stem in ("diffusion_pytorch_model", "model", "pytorch_model")
    for ending in ("safetensors.index.json", "safetensors", "fp16.safetensors", "bin.index.json", "bin")
]


def weight_files(source: str, subfolder: str = "") -> list[Path]:
    """Returns the weight files of a model in a folder or on the Hub, from where it downloads them if need be."""
    from transformers.utils import cached_file

    def fetched(name: str, required: bool = True) -> str | None:
        return cached_file(source, name, subfolder=subfolder, _raise_exceptions_for_missing_entries=required)

    config = Path(str(fetched("config.json")))
    names = [name for name in _WEIGHT_FILES if config.with_name(name).is_file()]
    if not names:
        is_diffusers = "_class_name" in json.loads(config.read_bytes())
        names = [name for name in _WEIGHT_FILES if name.startswith("diffusion") == is_diffusers]
    path = next(filter(None, (fetched(name, required=False) for name in names)), None)
    if path is None:
        raise OSError(f"its {subfolder or 'folder'} has no weights")
    if not path.endswith(".json"):
        return [Path(path)]
    shards = sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))
    return [Path(str(fetched(shard))) for shard in shards]


def file_hash(path: Path) -> str:
    """Returns a file's SHA-256, which is worked out once for as long as the file stays as it is."""
    target = path.readlink() if path.is_symlink() else path
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # The Hub's cache names a large file by it.
    return cached("file-hash-1", file_stamp([path]), partial(_hashed, path))["sha256"].tobytes().hex()


def _hashed(path: Path) -> Arrays:
    state = hashlib.sha256()
    with (
        path.open("rb") as file,
        progress_bar(f"Identifying {path.name}", path.stat().st_size >> 20, leave=False) as bar,
    ):
        while block := file.read(2**20):
            state.update(block)
            bar.update()
    return {"sha256": np.frombuffer(state.digest(), np.uint8)}


def weights_hash(name: str, key: str, subfolders: Sequence[str | None] = (None,)) -> str:
    """Returns a hash of the weights that the setting `key` names, from the first of `subfolders` that has any."""
    if name in MINIATURES:
        return name

    def of_files() -> str:
        files = shards_of(Path(name)) if Path(name).is_file() else read_first(weight_files, name, key, subfolders)[0]
        return digest(*map(file_hash, files))

    return weight_source().content_hash(name, of_files)
