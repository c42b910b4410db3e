"""Captioned pictures for a flow transformer, whose captions are all encoded before the first step."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from pydantic import PositiveInt
from torch import Tensor

from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.text import PromptEncoder
from lightning_diffusion.models.families.flow_text import FlowTextEncoder
from lightning_diffusion.models.families.registry import open_family
from lightning_diffusion.recipes.text_to_image.module import TextToImageModule
from lightning_diffusion.recipes.text_to_image.prior_preservation import FineTuningData
from lightning_diffusion.runtime.ragged import LENGTHS, TEXT
from lightning_diffusion.training.datamodule import shaped

log = logging.getLogger(__name__)


class FlowFinetuneData(FineTuningData):
    """Where tags are shuffled or dropped, `caption_variants` versions of each caption are encoded."""

    can_encode_live = False
    _one_at_a_time = False

    def __init__(self, root: str | Path | None = None, *, caption_variants: PositiveInt = 4, **options: Any) -> None:
        super().__init__(root, **options)
        self.caption_variants = caption_variants
        self.bucketing = replace(self.bucketing, least_step=32)
        if self.cache_text is False:
            raise UserError("data.cache_text=false would keep a language model on the card. Leave it out.")
        if self.class_prompt and not (self.prior_root or any(subset.is_prior for subset in self.source.subsets)):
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

    def text_of(self, module: TextToImageModule) -> dict[str, Tensor]:
        text, count = cast(FlowTextEncoder, module.text), self.batch_size
        longest = shaped(count, text.longest, text.width, dtype=torch.bfloat16)
        return {TEXT: longest, LENGTHS: torch.full((count,), text.longest)}

    def encode_for(self, module: TextToImageModule, device: torch.device) -> None:
        self._one_at_a_time = not module.family.takes_batches
        super().encode_for(module, device)
