"""Latents as EDM2's and REPA's `dataset_tool` writes them: a `.npy` file of means and deviations for each image."""

import io
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from lightning_diffusion.cache.fault_lists import report_problems
from lightning_diffusion.cache.hashing import digest, file_stamp
from lightning_diffusion.data.cached_map import cached_map
from lightning_diffusion.data.labelled.source import Source
from lightning_diffusion.data.twins import ExampleHashes
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files.archives import LastingArchive

_LEAST_DEVIATION = 1e-7


class LatentArrays(Source):
    """The files `names` within a folder or a zip archive."""

    def __init__(
        self, place: Path | LastingArchive, names: Sequence[str], labels: Sequence[int], skip_unreadable: bool
    ) -> None:
        self.place = place
        archive_stamp = "" if isinstance(place, Path) else file_stamp([place.name])

        def stamp(name: str) -> str:
            return file_stamp([place / name]) if isinstance(place, Path) else digest(archive_stamp, name)

        def inspect(name: str) -> bytes:
            moments = self._moments(name)
            return f"{digest(moments)} {len(moments)} {moments.shape[-1]}".encode()

        origin = str(place.absolute() if isinstance(place, Path) else place.name)
        findings = cached_map(digest("latent arrays", origin), names, stamp, inspect, "Checking latents")[1]
        report_problems([one for one in findings if isinstance(one, str)], len(names), "latents", skip_unreadable)
        kept = [(index, one.decode().split()) for index, one in enumerate(findings) if isinstance(one, bytes)]
        self._names, self._contents = [names[index] for index, _ in kept], [facts[0] for _, facts in kept]
        self.labels = np.array([labels[index] for index, _ in kept], np.int64)
        channels, side = map(int, kept[0][1][1:])
        self.shape = (channels, side, side)
        if odd := next((names[index] for index, facts in kept if facts[1:] != kept[0][1][1:]), None):
            raise UserError(f"{self._named(odd)} has another shape than the first latents, {self.shape}.")

    def _named(self, name: str) -> str:
        return str(self.place / name) if isinstance(self.place, Path) else f"{name} in {self.place.name}"

    def _moments(self, name: str) -> np.ndarray:
        """Returns the means and log-variances."""
        place = self.place
        try:
            data = (place / name).read_bytes() if isinstance(place, Path) else place.read(PurePosixPath(name))
            array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        except (OSError, ValueError, EOFError, MemoryError) as error:
            raise UserError(f"{self._named(name)}: {first_line(error)}") from error
        array = array[0] if array.ndim == 4 and len(array) == 1 else array
        is_square = array.ndim == 3 and array.size and array.shape[1] == array.shape[2]
        if not (is_square and array.dtype.kind == "f" and len(array) % 2 == 0 and np.isfinite(array).all()):
            raise UserError(f"{self._named(name)}: it is not finite floats, shaped (2·channels, side, side)")
        mean, deviation = np.split(array.astype(np.float32), 2)
        if deviation.min() < 0:
            raise UserError(f"{self._named(name)}: its second half is not standard deviations")
        return np.concatenate([mean, 2 * np.log(deviation.clip(_LEAST_DEVIATION))])

    def read(self, index: int) -> np.ndarray:
        return self._moments(self._names[index])

    def name(self, index: int) -> str:
        return self._named(self._names[index])

    def hashes(self) -> ExampleHashes:
        return ExampleHashes.of(self._contents)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.labels, self._contents)

    @property
    def stamp(self) -> str:
        return self.fingerprint
