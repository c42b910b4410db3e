"""Comparing what a run will write with the free space on this machine's disks."""

from dataclasses import dataclass
from pathlib import Path

from lightning_diffusion.cache.contents import encoded_bytes
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.files.disk import free_bytes, nearest_folder, spelled_size


@dataclass(frozen=True)
class DiskNeeds:
    """The bytes that a run will write. `cache` is None if the data is only assumed, as for a run on another machine."""

    run_dir: Path
    checkpoints: float
    cache: int | None

    def shortage(self) -> str | None:
        """Returns a message about the first disk that lacks room, or None."""
        if self.cache is None:
            return None
        # Without the encoders, nothing tells which entries are this run's. `train` knows, and checks again.
        cache = max(0, self.cache - encoded_bytes())
        needs = {cache_folder(): float(cache), self.run_dir: self.checkpoints}
        if len({nearest_folder(folder).stat().st_dev for folder in needs}) == 1:
            needs = {cache_folder() if cache > self.checkpoints else self.run_dir: cache + self.checkpoints}
        for folder, size in needs.items():
            if size > (free := free_bytes(folder)):
                return f"The disk of {folder} has {spelled_size(free)} free, and the run needs {spelled_size(size)}."
        return None
