"""Latents as a WebDataset: tar files of `<n>.cls` and pickled `<n>.latent` members.

Shards are indexed once and then read at random, because each holds only a few classes and streams would mix poorly.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightning_diffusion.cache.hashing import Arrays, cached, file_stamp
from lightning_diffusion.data.labelled.source import Source
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.archives import tar_members
from lightning_diffusion.files.array_pickles import unpickle_arrays
from lightning_diffusion.runtime.threads import map_in_threads


def _unpickle(data: bytes, name: str) -> np.ndarray:
    array = unpickle_arrays(data, name)
    if not (isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.ndim == 3 and len(array) % 2 == 0):
        raise UserError(f"{name} is not an array of moments, shaped (2·channels, side, side).")
    return array.astype(np.float32, copy=False)


def _index_shard(path: Path) -> Arrays:
    """Returns a shard's index: each record's (offset, size, label) and name, and the shape that all share."""
    places, labels, shapes = {}, {}, set()
    for name, member, read in tar_members(path):
        key, origin = str(name.with_suffix("")), f"{member.name} in {path}"
        if name.suffix == ".latent":
            shapes.add(_unpickle(read(), origin).shape)
            places[key] = (member.offset_data, member.size)
        elif name.suffix == ".cls":
            if not (label := read().strip()).removeprefix(b"-").isdigit():
                raise UserError(f"{origin} is not a class number.")
            labels[key] = int(label)
    if not places:
        raise UserError(f"{path} has no .latent members. Unpack archives of pictures into a folder first.")
    if lone := sorted(places.keys() ^ labels.keys()):
        raise UserError(f"Record {lone[0]} in {path} lacks its .cls or its .latent member.")
    if len(shapes) > 1:
        raise UserError(f"The latents in {path} differ in shape: {sorted(shapes)}.")
    rows = [(*place, labels[key]) for key, place in places.items()]
    return {"rows": np.array(rows, np.int64), "names": np.array(list(places)), "shape": np.array(shapes.pop())}


class LatentShards(Source):
    def __init__(self, paths: Sequence[Path]) -> None:
        def index(path: Path) -> Arrays:
            return cached("shard-1", file_stamp([path]), lambda: _index_shard(path))

        self.paths = paths
        indexes = list(map_in_threads(index, paths, "Indexing shards"))
        self.shape = tuple(indexes[0]["shape"].tolist())
        for path, shard in zip(paths, indexes, strict=True):
            if (shape := tuple(shard["shape"].tolist())) != self.shape or shape[1] != shape[2]:
                raise UserError(f"{path} holds latents of shape {shape}; all shards need one square shape.")
        self._shards = np.repeat(np.arange(len(paths)), [len(shard["rows"]) for shard in indexes])
        self._names = np.concatenate([shard["names"] for shard in indexes])
        self._offsets, self._sizes, self.labels = np.concatenate([shard["rows"] for shard in indexes]).T

    def read(self, index: int) -> np.ndarray:
        with self.paths[self._shards[index]].open("rb", buffering=0) as file:
            file.seek(self._offsets[index])
            return _unpickle(file.read(self._sizes[index]), self.name(index))

    def name(self, index: int) -> str:
        return f"{self._names[index]}.latent in {self.paths[self._shards[index]]}"

    @property
    def stamp(self) -> str:
        return file_stamp(self.paths)
