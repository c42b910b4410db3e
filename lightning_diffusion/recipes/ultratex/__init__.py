"""UltraTex (arXiv 2609.23169) generates six albedo views of a mesh from its normals and one reference image."""

from lightning_diffusion.recipes.ultratex.datamodule import UltraTexData
from lightning_diffusion.recipes.ultratex.decoder.module import UltraTexDecoderModule
from lightning_diffusion.recipes.ultratex.module import UltraTexModule

__all__ = ["UltraTexData", "UltraTexDecoderModule", "UltraTexModule"]
