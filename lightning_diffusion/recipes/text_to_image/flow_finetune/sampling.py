"""The sampling options of a flow transformer, and the reference images that they name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lightning_diffusion.config.build import Side, TimeShift
from lightning_diffusion.data.captioned.buckets import BucketSpec
from lightning_diffusion.data.captioned.references import ReferenceSizing, Sizing
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import open_image
from lightning_diffusion.models.families.flow_transformer import FlowTransformer
from lightning_diffusion.recipes.text_to_image.module import Prompting


def family_sizing(family: FlowTransformer, keys: ReferenceSizing) -> ReferenceSizing:
    """Completes the user's keys with the rule of the family's pipeline."""
    return replace(keys, multiple=family.side_multiple, stretches=family.stretches_references)


@dataclass(frozen=True, kw_only=True)
class FlowTextSampling(Prompting):
    """A flow transformer's sampling options. The family decides the defaults of `steps` and `guidance`.

    Args:
        mu: The shift of the sampling times towards the noise; by default the times are the pipeline's own.
        reference: The image to edit, or a list of images. The result gets its shape, unless you give a size.
        reference_sizing: As `data.reference_sizing`, with the result as the image. An editing run records its own.
        reference_resolution: As `data.reference_resolution`, and likewise recorded.
    """

    mu: TimeShift | None = None
    reference: Path | Sequence[Path] | None = None
    reference_sizing: Sizing | None = None
    reference_resolution: Side | None = None

    @property
    def reference_files(self) -> list[Path]:
        return [self.reference] if isinstance(self.reference, Path) else list(self.reference or ())

    def require_edit(self) -> None:
        """Refuses to sample from a model that was trained to edit, without an image or without an instruction."""
        if self.reference_sizing and self.reference is None:
            raise UserError("This model edits images. Give reference=<image>, or reference=[] to draw from text alone.")
        if self.reference_files and self.prompt is None and not self.prompts:
            raise UserError('Say what to do with the reference, as in "prompt=make it night".')

    def _sizing(self, family: FlowTransformer) -> ReferenceSizing:
        return family_sizing(family, ReferenceSizing(self.reference_sizing or "auto", self.reference_resolution))

    def sized_by_reference(self, family: FlowTransformer, resolution: int) -> "FlowTextSampling":
        """Checks the references, and fills in an unset width or height from the one that the pipeline goes by."""
        if not self.reference_files:
            return self
        if family.editing_refusal:
            raise UserError(family.editing_refusal)
        sizes = [open_image(path).size for path in self.reference_files]
        width, height = self._sizing(family).free_frame(sizes[family.sizing_reference], resolution).size
        step, scale = family.side_multiple, (self.width or 0) / width or (self.height or 0) / height or 1
        width, height = (max(1, round(side * scale / step)) * step for side in (width, height))
        return replace(self, width=self.width or width, height=self.height or height)

    def reference_pixels(self, family: FlowTransformer, resolution: int) -> Sequence[np.ndarray]:
        """Returns the references as the model sees them, each as uint8 (3, height, width)."""
        sizing, size, prepared = self._sizing(family), (self.width or resolution, self.height or resolution), []
        for image in map(open_image, self.reference_files):
            frame = sizing.free_frame(image.size, resolution)
            if frame.size != size and sizing.is_aligned(image.size, size):
                prepared.append(BucketSpec(resolution=resolution).frame(image, size))
            else:
                prepared.append(frame.pixels(image))
        return prepared


@dataclass(frozen=True, kw_only=True)
class PreparedEdit(FlowTextSampling):
    """The options for an edit of references that have been prepared already, as a dataset's are."""

    pixels: Sequence[np.ndarray]

    @classmethod
    def of(cls, options: FlowTextSampling, pixels: Sequence[np.ndarray], **changes: object) -> "PreparedEdit":
        return cls(**{**vars(options), **changes}, pixels=pixels)

    def reference_pixels(self, family: FlowTransformer, resolution: int) -> Sequence[np.ndarray]:
        return self.pixels
