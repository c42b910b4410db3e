"""Captioned images or editing pairs for a flow transformer, whose captions are all encoded before the first step."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from pydantic import NonNegativeInt, PositiveInt

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.config.build import Side, checked
from lightning_diffusion.data.captioned.augmentation import SubsetTransform
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.data.captioned.pair_audit import audit_pairs
from lightning_diffusion.data.captioned.prompt_file import as_prompt_lines
from lightning_diffusion.data.captioned.reference_encoding import encode_instructions, encode_references
from lightning_diffusion.data.captioned.references import ReferenceSizing, Size, Sizing
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.encoders.text import PromptEncoder
from lightning_diffusion.models.families.flow_transformer import FlowTransformer
from lightning_diffusion.models.families.registry import open_family
from lightning_diffusion.recipes.text_to_image.datamodule import CaptionedData
from lightning_diffusion.recipes.text_to_image.flow_finetune.sampling import family_sizing
from lightning_diffusion.recipes.text_to_image.flow_finetune.training_adapter import refuse_plain_distilled
from lightning_diffusion.recipes.text_to_image.module import TextToImageModule
from lightning_diffusion.recipes.text_to_image.prior_preservation import ClassImages

log = logging.getLogger(__name__)


class FlowFinetuneData(CaptionedData):
    """Reads captioned images with any references, and encodes all of their captions before the first step.

    Args:
        caption_variants: How many versions are encoded of each caption whose tags are shuffled or dropped.
        prior_root: A folder of class images for prior preservation.
        class_prompt: The caption of class images without one.
        class_word: The word that replaces the trigger in output preservation, which it turns on.
        reference_root: For editing, a folder or a list of folders with each image's references, under its name.
        reference_column: A table's column or columns of references; by default those of well-known editing datasets.
        reference_sizing: `aligned` gives a reference its image's resize and crop, `free` keeps its own shape, and
            `original` also its size. `auto` aligns those whose aspect ratio is within 1% of their image's.
        reference_resolution: The side of a square with the area of a free reference; by default `resolution`.
        skip_unpaired: Lists images without a reference and trains without them.
    """

    free_keys = (*CaptionedData.free_keys, "reference_root", "skip_unpaired")
    can_encode_live, usual_caption_lines, editing_refusal = False, "whole", None
    _one_at_a_time, _text_sees_references, _assumed_references = False, False, 0

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        caption_variants: PositiveInt = 4,
        prior_root: Path | None = None,
        class_prompt: str | None = None,
        class_word: str | None = None,
        reference_root: Path | Sequence[Path] | None = None,
        reference_column: str | Sequence[str] | None = None,
        reference_sizing: Sizing = "auto",
        reference_resolution: Side | None = None,
        skip_unpaired: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(root, **checked(CaptionedData, options, "data."))
        self.caption_variants, self.class_images = caption_variants, ClassImages(self, prior_root, class_prompt)
        self.bucketing, self.class_word = replace(self.bucketing, least_step=32), class_word
        if self.cache_text is False:
            raise UserError("data.cache_text=false would keep a language model on the card. Leave it out.")
        if class_prompt and not self.class_images.has_files:
            raise UserError("This recipe does not draw class pictures. Give them as data.prior_root.")
        if reference_sizing == "aligned" and reference_resolution:
            raise UserError("An aligned reference has its image's size. Leave out data.reference_resolution.")
        folders = [reference_root] if isinstance(reference_root, str | Path) else reference_root or ()
        columns = [reference_column] if isinstance(reference_column, str) else reference_column
        self.source.reference_roots, self.source.skip_unpaired = list(map(Path, folders)), skip_unpaired
        self.source.reading = replace(self.source.reading, reference_columns=columns)
        self.reference_sizing = ReferenceSizing(reference_sizing, reference_resolution)

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        family = open_family(configured["pretrained"], configured.get("family"), configured.get("base_pipeline"))
        if family.is_miniature and self.root is None:
            log.info("Using a miniature of %s. Add model.pretrained=<hub id, folder or file>.", family.pipeline_class)
        family.distilled, family.from_scratch = configured.get("distilled"), configured.get("from_scratch")
        refuse_plain_distilled(family, configured.get("training_adapter"))
        self.resolution = self.resolution or family.resolution
        self.suit(family)
        return {**configured, "resolution": self.resolution}

    def suit(self, family: FlowTransformer) -> None:
        """Takes over the family's rules for references and batches."""
        self.editing_refusal, self._text_sees_references = family.editing_refusal, family.sees_references
        self._one_at_a_time = not family.takes_batches
        if self.editing_refusal and (self.source.reference_roots or self._assumed_references):
            raise UserError(self.editing_refusal)
        sizing = family_sizing(family, self.reference_sizing)
        if sizing != self.reference_sizing:
            self.reference_sizing = sizing
            self.reset(self.history)

    @cached_property
    def edits(self) -> bool:
        return bool(self._assumed_references) if self.assumed else any(item.references for item in self.items[0])

    def assume(self, references: NonNegativeInt = 0) -> None:  # type: ignore[override]
        super().assume()
        self._assumed_references = references

    def trained_shapes(self) -> list[tuple[Size, ...]]:
        return [shapes * (1 + self._assumed_references) for shapes in super().trained_shapes()]

    def summary(self) -> str:
        if not self.edits:
            return super().summary()
        frames = [frame for item in self.items[0] for frame in item.free_frames(self.framing)]
        aligned = frames.count(None)
        return f"{super().summary()} References: {aligned:,} aligned, and {len(frames) - aligned:,} in their own shape."

    def sample_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        """Also checks the references before a model is loaded, and records how `sample` is to size them."""
        settings = super().sample_settings(configured)
        if not self.edits:
            if (self.reference_sizing.reference_sizing, self.reference_sizing.reference_resolution) != ("auto", None):
                raise UserError("data.reference_sizing and reference_resolution need references: data.reference_root.")
            return settings
        if self._text_sees_references and any(one.random_crop for one in self.augmentations):
            raise UserError("This model's text encoder sees the references, so data.random_crop cannot be cached.")
        sizing = self.framings[0].references
        recorded = {"reference_sizing": sizing.reference_sizing, "reference_resolution": sizing.reference_resolution}
        if not self.assumed:
            audit_pairs([*self.items[0], *self.items[1]], self.framing, self.origin, self.threads)
        if configured.get("prompts"):
            lines = as_prompt_lines(settings["prompts"])
            bare = [line.text for line in lines if "reference" not in line.options]
            if bare and not settings.get("reference"):
                log.warning("These previews have no reference (--ci), so they edit nothing: %s.", fault_list(bare))
        elif len(instructions := settings.pop("prompts", ())) == 1:  # Without its reference it is no preview.
            recorded["prompt"] = instructions[0]
        return {**recorded, **settings}

    @property
    def validation_batch_size(self) -> int:
        return 1 if self._one_at_a_time or self.edits else super().validation_batch_size

    def live_text(self, text: PromptEncoder) -> bool:
        return False

    def encode_for(self, module: TextToImageModule, device: torch.device) -> None:
        self.suit(cast(FlowTransformer, module.family))
        super().encode_for(module, device)

    def encode(
        self, items: Sequence[Item], autoencoder: Autoencoder | None, text: PromptEncoder | None, device: torch.device
    ) -> None:
        store, usual = self.encoding.store, SubsetTransform(self.framing, self.augmentation)
        edits = [item for item in items if item.references]
        if edits and autoencoder is not None and (count := encode_references(edits, store, autoencoder, usual, device)):
            log.info("Encoded %s references.", f"{count:,}")
        if not (edits and self._text_sees_references):
            super().encode(items, autoencoder, text, device)
            return
        super().encode(items, autoencoder, None, device)
        if count := encode_instructions(edits, store, text, usual, self.caption_variants, device):
            log.info("Encoded %s instructions with their references.", f"{count:,}")
        super().encode([item for item in items if not item.references], None, text, device)
