"""Captioned images for a flow transformer, whose captions are all encoded before the first step."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt

from lightning_diffusion.config.build import checked
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.text import PromptEncoder
from lightning_diffusion.models.families.registry import open_family
from lightning_diffusion.recipes.text_to_image.datamodule import CaptionedData
from lightning_diffusion.recipes.text_to_image.module import TextToImageModule
from lightning_diffusion.recipes.text_to_image.prior_preservation import ClassImages

log = logging.getLogger(__name__)


class FlowFinetuneData(CaptionedData):
    """Reads captioned images, and encodes all of their captions before the first step.

    Args:
        caption_variants: How many versions are encoded of each caption whose tags are shuffled or dropped.
        prior_root: A folder of class images for prior preservation.
        class_prompt: The caption of class images without one.
    """

    can_encode_live, usual_caption_lines = False, "whole"
    _one_at_a_time = False

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        caption_variants: PositiveInt = 4,
        prior_root: Path | None = None,
        class_prompt: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(root, **checked(CaptionedData, options, "data."))
        self.caption_variants, self.class_images = caption_variants, ClassImages(self, prior_root, class_prompt)
        self.bucketing = replace(self.bucketing, least_step=32)
        if self.cache_text is False:
            raise UserError("data.cache_text=false would keep a language model on the card. Leave it out.")
        if class_prompt and not self.class_images.has_files:
            raise UserError("This recipe does not draw class pictures. Give them as data.prior_root.")

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        family = open_family(configured["pretrained"], configured.get("family"), configured.get("base_pipeline"))
        if family.is_miniature and self.root is None:
            log.info("Using a miniature of %s. Add model.pretrained=<hub id, folder or file>.", family.pipeline_class)
        self.resolution = self.resolution or family.resolution
        return {**configured, "resolution": self.resolution}

    @property
    def validation_batch_size(self) -> int:
        return 1 if self._one_at_a_time else super().validation_batch_size

    def live_text(self, text: PromptEncoder) -> bool:
        return False

    def encode_for(self, module: TextToImageModule, device: torch.device) -> None:
        self._one_at_a_time = not module.family.takes_batches
        super().encode_for(module, device)
