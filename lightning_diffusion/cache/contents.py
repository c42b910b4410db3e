"""Listing the cache's contents, in the units in which it can be pruned."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lightning_diffusion.files.cache_location import cache_folder

# Descriptions by folder name, without its version number. Other folders are not ours to list or delete.
KINDS = {
    "encoded": "latents and caption embeddings",
    "ultratex-latents": "latents of views",
    "ultratex-text": "embeddings of assets' prompts",
    "single-file": "unpacked single-file models",
    "class-pictures": "generated class images",
    "checks": "checked files and cropped images",
    "statistics": "statistics of references",
    **dict.fromkeys(("lmdb", "shard", "captioned-shard"), "indexes of datasets"),
    "file-hash": "hashes of pretrained weights",
    "parquet": "converted Parquet files",
    "lists": "lists of faulty files",
    **dict.fromkeys(("miniature", "ultratex-shapes", "osufusion-songs"), "miniatures and built-in data"),
}
# These kinds are pruned by subfolder, or as a whole, because a part is useless without the rest.
_IN_FOLDERS = ("single-file", "class-pictures", "parquet", "miniature", "ultratex-shapes")
_WHOLE = ("osufusion-songs",)


class Entry(NamedTuple):
    path: Path
    kind: str
    size: int
    used: float  # when it was last used, in seconds since the epoch


def cache_entries() -> Iterator[Entry]:
    """Yields each pack, file or folder that can be deleted by itself. Writes in progress are left out."""
    for folder in sorted(cache_folder().glob("*-[0-9]*")):
        if (kind := re.sub(r"-\d+$", "", folder.name)) not in KINDS or not folder.is_dir():
            continue
        if kind in _WHOLE:
            paths = [folder]
        elif kind in _IN_FOLDERS:
            paths = sorted(folder.iterdir())
        else:
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
        for path in paths:
            with suppress(OSError):  # Another job has just merged or removed it.
                if not any(part.startswith(".") for part in path.relative_to(folder).parts):
                    files = [file.stat() for file in (path, *path.rglob("*")) if file.is_file()]
                    used = max(status.st_mtime for status in (path.stat(), *files))
                    yield Entry(path, kind, sum(status.st_size for status in files), used)


def encoded_bytes() -> int:
    """Returns the total size of the cached latents, with the caption embeddings that are stored among them."""
    return sum(entry.size for entry in cache_entries() if KINDS[entry.kind].startswith("latents"))
