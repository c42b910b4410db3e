"""The `.npz` sample batches of ADM (Dhariwal and Nichol, 2021): `arr_0` is uint8 (N, height, width, 3).

50,000 images of 256 px take 10 GB, so they are read and written a few at a time.
"""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files.atomic import atomic_file

_PICTURES, _LABELS = "arr_0.npy", "arr_1.npy"
_OURS = b"lightning_diffusion samples"


def names_a_batch(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and not path.is_dir()


def array_names(path: Path) -> set[str]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy") for name in archive.namelist()}


def is_our_batch(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == _OURS


class SampleBatch:
    """A reader for the images of an `.npz` batch. Reading in ascending order is fast, even from a compressed file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if "arr_0" not in array_names(path):
            raise UserError(f"{path} has no array named arr_0. Save the pictures with numpy.savez(file, pictures).")
        with _reading(path), zipfile.ZipFile(path) as archive:
            self._file, entry = archive.open(_PICTURES), archive.getinfo(_PICTURES)
            read_header = npy.read_array_header_1_0 if npy.read_magic(self._file)[0] == 1 else npy.read_array_header_2_0
            self.shape, fortran_order, dtype = read_header(self._file)
        if dtype != np.uint8 or len(self.shape) != 4 or self.shape[3] not in (1, 3) or fortran_order:
            raise UserError(
                f"arr_0 in {path} is {dtype} of shape {self.shape}. "
                "It must be uint8 of shape (pictures, height, width, 3), in C order."
            )
        self._start, self.stamp = self._file.tell(), f"{entry.CRC} {self.shape}"
        self.side = min(self.shape[1:3])

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, indices: Sequence[int]) -> Tensor:
        """Returns the images at `indices` as uint8 (N, channels, height, width)."""
        size, pictures = math.prod(self.shape[1:]), []
        with _reading(self.path):
            for index in indices:
                self._file.seek(self._start + index * size)
                pictures.append(np.frombuffer(self._file.read(size), np.uint8).reshape(self.shape[1:]))
        return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise UserError(f"{path} is not an .npz file, or is damaged: {first_line(error)}.") from error


def write_batch(path: Path, batches: Iterable[Tensor], count: int, labels: Sequence[int] | None = None) -> None:
    """Writes `count` images from uint8 batches of shape (N, channels, height, width). Grey images become RGB."""
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = _OURS
        with archive.open(_PICTURES, "w", force_zip64=True) as entry:
            for number, pictures in enumerate(batches):
                array = pictures.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy(force=True)
                if number == 0:
                    header = {"descr": "|u1", "fortran_order": False, "shape": (count, *array.shape[1:])}
                    npy.write_array_header_1_0(entry, header)
                entry.write(array.tobytes())
        if labels is not None:
            with archive.open(_LABELS, "w") as entry:
                npy.write_array(entry, np.array(labels, np.int64))
