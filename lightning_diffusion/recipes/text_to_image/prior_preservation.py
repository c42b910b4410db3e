"""The class images of prior preservation (Ruiz et al., 2023), which keep a fine-tuned model from forgetting."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.captioned.augmentation import SubsetTransform
from lightning_diffusion.data.captioned.items import Item, RecordCheck
from lightning_diffusion.data.captioned.layouts import find_records
from lightning_diffusion.data.captioned.records import Record


@dataclass
class ClassImages:
    """The class images in `root` and in a TOML file's `is_reg` subsets. `prompt` captions those without a caption."""

    data: Any  # the CaptionedData that they belong to
    root: Path | None
    prompt: str | None
    items: list[Item] = field(default_factory=list)  # the given ones and any that the base has drawn

    @property
    def has_files(self) -> bool:
        return bool(self.root or any(subset.is_prior for subset in self.data.source.subsets))

    @property
    def is_used(self) -> bool:
        return self.has_files or bool(self.prompt)

    def _transform(self, settings: Mapping[str, Any]) -> SubsetTransform:
        """Returns a transform that makes the images square, so that any of them can join a batch from any bucket."""
        augmentation = replace(self.data.transform_for(settings).augmentation, trigger=None)
        return SubsetTransform(replace(self.data.framing, buckets=False), augmentation)

    def checked(self, records: list[Record], part: str) -> list[Item]:
        policy = replace(self.data.tolerance, default_caption=self.prompt)
        framing, augmentation = self._transform({})
        check = RecordCheck(framing, policy, self.data.history, augmentation=augmentation)
        return check.items(records, self.data.origin, part)

    @cached_property
    def given(self) -> list[Item]:
        source = self.data.source
        records = source.records(self._transform, prior=True)
        if self.root is not None:
            records += find_records(Path(self.root), source.reading, "data.prior_root").train
        return self.checked(records, "prior") if records else []

    def fingerprint(self) -> str:
        """Returns what the class images add to their dataset's fingerprint."""
        given = [(item.content, item.captions, item.repeats, *item.extras) for item in self.given]
        return f" and {len(given):,} class pictures {digest(given)[:12]}" if given else ""
