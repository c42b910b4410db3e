"""Captioned pictures, with class pictures for prior preservation (Ruiz et al., 2023)."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.config.build import checked
from lightning_diffusion.data.captioned.augmentation import SubsetTransform
from lightning_diffusion.data.captioned.buckets import Size
from lightning_diffusion.data.captioned.examples import CaptionedExamples
from lightning_diffusion.data.captioned.items import Item, RecordCheck
from lightning_diffusion.data.captioned.layouts import find_records
from lightning_diffusion.data.captioned.records import Record
from lightning_diffusion.recipes.text_to_image.datamodule import CaptionedData
from lightning_diffusion.recipes.text_to_image.module import TextToImageModule

log = logging.getLogger(__name__)

_COUNTED_TAGS = 1000


class FineTuningData(CaptionedData):
    """Class pictures come from `prior_root` and a TOML file's `is_reg` subsets. `class_prompt` captions bare ones."""

    free_keys = (*CaptionedData.free_keys, "prior_root")

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        prior_root: Path | None = None,
        class_prompt: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(root, **checked(CaptionedData, options, "data."))
        self.prior_root, self.class_prompt = prior_root, class_prompt
        self._prior_items: list[Item] = []

    def check_subsets(self) -> None:
        """Every kind is supported."""

    @property
    def has_prior(self) -> bool:
        return bool(self.prior_root or self.class_prompt or any(subset.is_prior for subset in self.source.subsets))

    def all_items(self) -> list[Item]:
        return [*super().all_items(), *self._prior_items]

    def _prior_transform(self, settings: Mapping[str, Any]) -> SubsetTransform:
        """Square, so that any class picture can join a batch from any bucket."""
        return self.transform_for(settings)._replace(framing=replace(self.framing, buckets=False))

    def checked_prior(self, records: list[Record], part: str) -> list[Item]:
        tolerance = replace(self.tolerance, default_caption=self.class_prompt)
        check = RecordCheck(self._prior_transform({}).framing, tolerance, self.history)
        return check.items(records, self.origin, part)

    @cached_property
    def given_prior(self) -> list[Item]:
        records = self.source.records(self._prior_transform, prior=True)
        if self.prior_root is not None:
            records += find_records(Path(self.prior_root), self.source.reading, "data.prior_root").train
        return self.checked_prior(records, "prior") if records else []

    def further_prior(self, module: TextToImageModule, device: torch.device) -> list[Item]:
        """Class pictures that the base draws."""
        return []

    def fingerprint(self) -> str:
        given = [(item.content, item.captions, item.repeats, *item.extras) for item in self.given_prior]
        return super().fingerprint() + (f" and {len(given):,} class pictures {digest(given)[:12]}" if given else "")

    def batch_of(self, size: Size, module: TextToImageModule) -> dict[str, Tensor]:
        tensors = super().batch_of(size, module)
        if self.has_prior:
            prior = super().batch_of((self.framing.resolution,) * 2, module)
            tensors.update({f"prior.{name}": tensor for name, tensor in prior.items()})
        return tensors

    def encode_for(self, module: TextToImageModule, device: torch.device) -> None:
        if self.has_prior:
            self._prior_items = [*self.given_prior, *self.further_prior(module, device)]
            prior = CaptionedExamples(self._prior_items, self.framing, self.encoding, self.augmentation, repeat=True)
            cast(CaptionedExamples, self.splits[0]).prior = prior
            log.info("Using %s class pictures for prior preservation.", len(self._prior_items))
        super().encode_for(module, device)
        captions = (caption for item in self.training_items for caption in item.captions)
        tags = Counter(filter(None, (tag.strip().lower() for caption in captions for tag in caption.split(","))))
        module.run.notes.update(examples=len(self.splits[0].indices), tags=dict(tags.most_common(_COUNTED_TAGS)))
