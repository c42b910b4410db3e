"""Latents and text embeddings on disk, a file each, named by what they were made from.

So an edit re-encodes one example, an interrupted run continues, and ranks can share the work.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.tensors import save_tensors
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.threads import map_in_threads


@dataclass(frozen=True)
class TensorStore:
    folder: Path
    threads: int | None = None  # that read what is to be encoded

    def path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"

    def has(self, key: str) -> bool:
        try:
            return self.path(key).stat().st_size > 0  # A power cut can leave a file empty.
        except OSError:
            return False

    def read(self, key: str) -> dict[str, Tensor]:
        try:
            return load(self.path(key).read_bytes())
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {self.path(key)}. Delete it if it is there, and encode again.") from error

    def fill(
        self,
        wanted: Mapping[str, Any],
        read: Callable[[Any], Any],
        encode: Callable[[Any], Mapping[str, Tensor]],
        title: str,
    ) -> int:
        """Encode what is missing, and return how much that was. Every rank must call this."""
        missing = sorted({key for keys in ranks.gather([key for key in wanted if not self.has(key)]) for key in keys})
        # A node's cache may be its own, so ranks divide the work first and then make up what they still lack.
        turn = len(missing) * ranks.rank() // ranks.world_size()
        for share in (missing[ranks.rank() :: ranks.world_size()], missing[turn:] + missing[:turn]):
            keys = [key for key in share if not self.has(key)]
            inputs = map_in_threads(read, [wanted[key] for key in keys], title, self.threads)
            # One at a time: in a batch, rounding would make a result depend on its neighbours.
            for key, value in zip(keys, inputs, strict=True):
                if not self.has(key):  # Another rank of this node may have got there since.
                    save_tensors(self.path(key), {name: t[0] for name, t in encode(value).items()}, {}, durable=False)
            ranks.highest(0)
        return len(missing)
