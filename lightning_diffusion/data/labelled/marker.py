"""`dataset.json`: the metadata that `prepare` stores beside its latents, since the LMDB layout has no place for it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveInt

from lightning_diffusion.data.prepared import read_versioned
from lightning_diffusion.models.encoders.autoencoder import LatentSpace

NAME = "dataset.json"


class LatentsMarker(BaseModel):
    format: Literal["lightning_diffusion.latents"] = "lightning_diffusion.latents"
    format_version: Literal[1] = 1
    resolution: PositiveInt  # of the images
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]  # of one record
    flip: bool
    class_names: list[str] | None
    latent_space: LatentSpace
    source_fingerprint: str


def read_marker(root: Path) -> LatentsMarker | None:
    return read_versioned(root / NAME, LatentsMarker)
