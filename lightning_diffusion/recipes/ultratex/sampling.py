"""The options of `sample`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from lightning_diffusion.config.build import TimeShift
from lightning_diffusion.diffusion.flow import FlowSampling


@dataclass(frozen=True, kw_only=True)
class UltraTexSampling(FlowSampling):
    mesh: Path | None = None
    reference: Path | None = None
    assets: Path | None = None  # instead of a mesh: an asset folder, a folder of them, or a manifest
    prompt: str | None = None  # None: an asset's own, or the empty one
    negative_prompt: str = ""
    steps: Annotated[int, Field(gt=0, le=10_000)] = 25
    mu: TimeShift | None = None  # type: ignore[assignment]  # None: the model's
    degrade: bool | None = None  # passes the reference through 512 px; None: as in training
    drop_background: bool = True
    cache_prefix: bool = True
    # Training is sparse; the original's cached steps are dense.
    cached_attention: Literal["sparse", "dense"] = "sparse"
    texture_size: Annotated[int, Field(ge=16, le=8192)] = 2048
    unwrap: bool | None = None  # None: if the mesh's own UVs cannot hold a texture

    def degrades(self, in_training: bool) -> bool:
        return in_training if self.degrade is None else self.degrade
