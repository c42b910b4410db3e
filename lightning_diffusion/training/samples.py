"""What every recipe's `sample` has in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from lightning_diffusion.data.pictures import png_notes
from lightning_diffusion.errors import UserError
from lightning_diffusion.files import atomic_file


@dataclass(frozen=True)
class SampleRequest:
    out: Path
    seeds: Sequence[int]
    batch_size: PositiveInt = 1
    decode: bool = True
    subdirs: bool = False

    def path(self, seed: int, ending: str) -> Path:
        folder = self.out / f"{seed - seed % 1000:06d}" if self.subdirs else self.out
        return folder / f"{seed:06d}{ending}"


def finite(samples: Tensor) -> Tensor:
    if not samples.isfinite().all():
        raise UserError("The sampler diverged. Try more steps, less guidance or trainer.precision=32.")
    return samples


def save_undecoded(sample: Tensor, path: Path) -> None:
    with atomic_file(path, durable=False) as file:
        np.save(file, sample.to("cpu", torch.float32).numpy())


def refuse_foreign_file(path: Path, picture: Path | None = None) -> None:
    """Only earlier samples may be replaced. Our PNG files note their seed; `picture` vouches for another kind."""
    if path.exists() and "seed" not in png_notes(picture or path):
        raise UserError(f"{path} exists and is not an earlier sample. Choose another out=.")
