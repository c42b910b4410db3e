"""The options of `sample`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from lightning_diffusion.config.build import TimeShift
from lightning_diffusion.diffusion.flow import FlowSampling


@dataclass(frozen=True, kw_only=True)
class UltraTexSampling(FlowSampling):
    """The options for texturing a mesh, or for generating the views of rendered assets.

    Args:
        mesh: The mesh file to texture; it needs `reference`.
        reference: The reference image. With `assets`, it replaces each asset's own.
        cut_out: Removes the corner's colour from an opaque reference. By default a busy background is refused.
        assets: An asset folder, a folder of them, or a manifest, to sample instead of a mesh.
        prompt: The text prompt; by default an asset's own, or else empty.
        negative_prompt: The prompt of classifier-free guidance's unconditional branch.
        steps: The number of solver steps.
        mu: The timestep shift; by default the model's.
        degrade: Resizes the reference image to 512 px and back; by default as in training.
        drop_background: Drops background tokens, as training does.
        cache_prefix: With block-causal attention, keeps the text, normals and reference image in a KV cache.
        cached_attention: Attention in steps that use the KV cache: `sparse` matches training; upstream uses `dense`.
        texture_size: The texture's side in pixels.
        unwrap: Adds a UV set with xatlas; by default only if none of the mesh's own can hold a texture.
    """

    mesh: Path | None = None
    reference: Path | None = None
    cut_out: bool | None = None
    assets: Path | None = None
    prompt: str | None = None
    negative_prompt: str = ""
    steps: Annotated[int, Field(gt=0, le=10_000)] = 25
    mu: TimeShift | None = None  # type: ignore[assignment]
    degrade: bool | None = None
    drop_background: bool = True
    cache_prefix: bool = True
    cached_attention: Literal["sparse", "dense"] = "sparse"
    texture_size: Annotated[int, Field(ge=16, le=8192)] = 2048
    unwrap: bool | None = None

    def degrades(self, in_training: bool) -> bool:
        return in_training if self.degrade is None else self.degrade
