"""Latents and embeddings that the user computed: `latents`, `embeddings` and `null_embedding`, a file each."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lightning_diffusion.cache.hashing import digest, file_stamp
from lightning_diffusion.data.splitting import hashes_of_arrays
from lightning_diffusion.data.stream import Examples
from lightning_diffusion.data.twins import ExampleHashes
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files.tensors import read_torch_file

_SUFFIXES = (".npy", ".safetensors", ".pt")
_DIMENSIONS = {"latents": 4, "embeddings": 3, "null_embedding": 2}


def find_array(root: Path, name: str) -> Path | None:
    return next((path for suffix in _SUFFIXES if (path := root / f"{name}{suffix}").is_file()), None)


def read_array(path: Path) -> np.ndarray:
    """Returns the file's one floating-point array, memory-mapped where the format allows."""
    try:
        if path.suffix == ".npy":
            content = np.load(path, mmap_mode="r", allow_pickle=False)
        else:
            content = load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
    except (OSError, ValueError, EOFError, SafetensorError) as error:
        raise UserError(f"Cannot read {path} as an array: {first_line(error).split('. ')[0]}.") from error
    if isinstance(content, dict) and len(content) == 1:
        (content,) = content.values()
    if isinstance(content, Tensor):
        content = (content.float() if content.dtype == torch.bfloat16 else content).detach().numpy()
    if not isinstance(content, np.ndarray) or content.dtype.kind != "f" or not content.size:
        raise UserError(f"{path} must hold one array of floating-point numbers.")
    return content


class SuppliedArrays:
    def __init__(self, root: Path) -> None:
        self.root, arrays = root, []
        for name, dimensions in _DIMENSIONS.items():
            path = find_array(root, name)
            if path is None:
                raise UserError(f"{root} has latents, but no {name}.npy (or .safetensors, or .pt).")
            array = read_array(path)
            arrays.append(array[0] if name == "null_embedding" and array.shape[:-2] == (1,) else array)
            if arrays[-1].ndim != dimensions:
                raise UserError(f"{path} has shape {array.shape}, and should have {dimensions} dimensions.")
        self.latents, self.embeddings, self.null = arrays
        if len(self.latents) != len(self.embeddings):
            raise UserError(f"{root} has {len(self.latents):,} latents and {len(self.embeddings):,} embeddings.")
        if self.null.shape != self.embeddings.shape[1:]:
            raise UserError(
                f"In {root}, null_embedding has shape {self.null.shape}, and the others {self.embeddings.shape[1:]}."
            )

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self.root,)  # Spawned workers map the files again, and are not sent their content.

    def hashes(self) -> ExampleHashes:
        stamp = file_stamp([cast(Path, find_array(self.root, "latents"))])
        return hashes_of_arrays(stamp, len(self.latents), self.latents.__getitem__)

    def fingerprint(self) -> str:
        spread = np.unique(np.linspace(0, len(self.latents) - 1, 64).astype(int))
        return digest(self.latents.shape, self.latents[spread], self.embeddings[spread], self.null)


class SuppliedExamples(Examples):
    def __init__(self, arrays: SuppliedArrays, indices: Sequence[int], dropout: float = 0.0) -> None:
        self.arrays, self.indices, self.dropout = arrays, indices, dropout

    def load(self, indices: Sequence[int], random: ExampleRandom) -> Mapping[str, Tensor]:
        arrays, rows = self.arrays, list(indices)
        dropped = (random.uniform("caption dropout", 1, 1) < self.dropout).numpy()
        tensors = {"latents": arrays.latents[rows], "hidden": np.where(dropped, arrays.null, arrays.embeddings[rows])}
        return {name: torch.from_numpy(np.array(values, np.float32)) for name, values in tensors.items()}

    def name(self, index: int) -> str:
        return f"row {index} of the latents in {self.arrays.root}"
