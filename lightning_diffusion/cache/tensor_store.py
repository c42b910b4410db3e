"""A disk cache of latents and text embeddings, keyed by a hash of what they were computed from.

So an edit re-encodes one example, an interrupted run continues, and ranks can share the work.
"""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load, save
from torch import Tensor

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.cache.packs import Packs
from lightning_diffusion.errors import UserError, as_problem
from lightning_diffusion.files.cache_location import VARIABLE, cache_folder, in_cache
from lightning_diffusion.files.disk import require_space
from lightning_diffusion.heartbeat import report_progress
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.threads import map_in_threads

Tensors = Mapping[str, Tensor]

_SAMPLED_ENTRIES = 32  # After this many entries, the size of the rest is estimated.


class LostEntryError(UserError):
    """A damaged or missing entry, which filling the store again restores."""


class TensorStore:
    """A store of named tensors by key. Each entry is serialised as safetensors and kept in a pack."""

    def __init__(self, folder: Path, threads: int | None = None, remedy: str | None = None) -> None:
        """Opens a store whose inputs are read in `threads` threads.

        For a store that cannot be filled again, `remedy` tells the user what to do about damage.
        """
        self.folder, self.threads, self.remedy = folder, threads, remedy
        self.unreadable: dict[str, str] = {}  # why the latest `fill` could not make an entry
        self._packs = Packs(folder)

    def lacking(self, keys: Collection[str]) -> list[str]:
        return self._packs.lacking(keys)

    def find(self, key: str) -> dict[str, Tensor] | None:
        if (data := self._packs.get(key)) is None:
            self._packs.refresh()
            data = self._packs.get(key)
        return None if data is None else load(data)

    def read(self, key: str) -> dict[str, Tensor]:
        if (tensors := self.find(key)) is not None:
            return tensors
        if key in self.unreadable:
            raise UserError(self.unreadable[key])
        problem = f"An entry of {self.folder} is damaged or gone."
        raise UserError(f"{problem} {self.remedy}") if self.remedy else LostEntryError(problem)

    def ensure(self, wanted: Mapping[str, Any], make: Callable[[Any], Tensors]) -> None:
        """Makes those of a few entries that are missing or damaged. Unlike `fill`, it involves no other rank."""
        if missing := [key for key in wanted if self.find(key) is None]:
            self._packs.tidy()
            with self._packs.adding() as add:
                for key in missing:
                    report_progress()
                    add(key, _serialised(make(wanted[key])))

    def verify(self, keys: Collection[str]) -> None:
        """Reads these entries now, so that the next `fill` knows of all damage."""
        self._packs.tidy(verify=True)
        for key in self._packs.lacking(keys):
            self.find(key)

    def fill(
        self, wanted: Mapping[str, Any], read: Callable[[Any], Any], encode: Callable[[Any], Tensors], title: str
    ) -> int:
        """Encodes the missing entries, and returns how many there were. Every rank must call this."""
        if not ranks.rank() or self._packs.has_faults:
            self._packs.tidy()
        ranks.barrier()
        for key in self.unreadable.keys() & wanted.keys():
            del self.unreadable[key]
        missing = self.lacking(wanted)
        count = len(missing)
        # Ranks that lack the same entries divide them. Each node may have its own cache, so this takes two rounds.
        for _ in range(2 if ranks.world_size() > 1 else 0):
            lacks = ranks.gather(digest(missing))
            peers = [rank for rank, theirs in enumerate(lacks) if theirs == lacks[ranks.rank()]]
            self._encode(missing[peers.index(ranks.rank()) :: len(peers)], wanted, read, encode, title)
            ranks.barrier()
            missing = self.lacking(missing)
        self._encode(missing, wanted, read, encode, title)
        self._packs.refresh()
        return count - len(self.unreadable.keys() & wanted.keys())

    def _encode(
        self,
        keys: list[str],
        wanted: Mapping[str, Any],
        read: Callable[[Any], Any],
        encode: Callable[[Any], Tensors],
        title: str,
    ) -> None:
        def attempt(key: str) -> Any:
            try:
                return read(wanted[key])
            except UserError as error:
                self.unreadable[key] = as_problem(error)

        keys = [key for key in keys if key not in self.unreadable]
        written = 0
        with self._packs.adding() as add:
            # One at a time: in a batch, rounding would make a result depend on its neighbours.
            for done, (key, value) in enumerate(
                zip(keys, map_in_threads(attempt, keys, title, self.threads), strict=True), 1
            ):
                if key not in self.unreadable:
                    entry = _serialised({name: tensor[0] for name, tensor in encode(value).items()})
                    add(key, entry)
                    written += len(entry)
                if done == _SAMPLED_ENTRIES:
                    self.require_space(written // done * (len(keys) - done))

    def require_space(self, size: int) -> None:
        """Refuses to go on unless the disk has room for `size` more bytes of entries."""
        remedy = "Free some space"
        if in_cache(self.folder):
            remedy += f" with `lightning-diffusion cache prune=true`, or set {VARIABLE} to a folder on a larger disk"
        require_space(self.folder, size, "The encoded examples", f"{remedy}.")


def encoded_cache() -> TensorStore:
    return TensorStore(cache_folder() / "encoded-1")


def _serialised(tensors: Tensors) -> bytes:
    return save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})
