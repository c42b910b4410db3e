"""Reading `data.root`, which is a dataset in one of the layouts or a kohya TOML file, with any masks and references."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from lightning_diffusion.data.captioned.augmentation import SubsetTransform
from lightning_diffusion.data.captioned.folder import read_subset
from lightning_diffusion.data.captioned.kohya_toml import Subset, is_toml, read_subsets
from lightning_diffusion.data.captioned.layouts import find_records
from lightning_diffusion.data.captioned.masks import AlphaMaskedFile, Channel, MaskFile, report_masks, with_masks
from lightning_diffusion.data.captioned.pairing import with_references
from lightning_diffusion.data.captioned.records import Found, ReaderOptions, Record
from lightning_diffusion.data.pictures import PictureFile, is_mask
from lightning_diffusion.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")
# Builds a subset's transform from its `data.*` keys.
Treat = Callable[[Mapping[str, Any]], SubsetTransform]


class CaptionedSource:
    """The captioned dataset at `root`. A TOML file's settings replace the run's, except for the keys in `overrides`."""

    def __init__(
        self,
        root: Path | None,
        reading: ReaderOptions,
        masked: bool,
        mask_root: Path | None,
        overrides: Collection[str],
    ) -> None:
        self.root, self.reading, self.mask_root = root, reading, mask_root and Path(mask_root)
        if "resolution" in overrides or "buckets" in overrides:
            overrides = [*overrides, "fixed_size"]
        subsets = read_subsets(root, reading.encoding) if root and is_toml(root) else []
        self.subsets = [
            replace(subset, settings={key: value for key, value in subset.settings.items() if key not in overrides})
            for subset in subsets
        ]
        self.reference_roots: Sequence[Path] = ()
        self.skip_unpaired = False
        self._wants_masks = masked or mask_root is not None
        self.is_masked = self._wants_masks or any(subset.mask_folder or subset.alpha_mask for subset in self.subsets)

    def _stated(self, key: str) -> list[Any]:
        return sorted({subset.settings[key] for subset in self.subsets if key in subset.settings})

    def batch_size(self) -> int | None:
        if len(sizes := self._stated("batch_size")) > 1:
            raise UserError(f"{self.root} has the batch sizes {sizes}, and a run has one. Give data.batch_size.")
        return sizes[0] if sizes else None

    def resolution(self) -> int | None:
        return max(self._stated("resolution"), default=None)

    def find(self, treat: Treat) -> Found:
        if self.subsets:
            plural = "s" if len(self.subsets) > 1 else ""
            found = Found(f"{len(self.subsets)} kohya subset{plural}", self.records(treat))
        else:
            found = find_records(self.root, self.reading)
            found.train, found.val = (
                self._masked(split, self.root, self.mask_root) for split in (found.train, found.val)
            )
            if self.reference_roots:  # Both splits at once, or each would find the other's references spare.
                held_out = {record.picture.name for record in found.val}
                paired = self._paired([*found.train, *found.val], self.root or Path(), self.reference_roots)
                found.train = [record for record in paired if record.picture.name not in held_out]
                found.val = [record for record in paired if record.picture.name in held_out]
        if self.is_masked and found.train:
            report_masks([*found.train, *found.val], self.root)
        return found

    def records(self, treat: Treat, prior: bool = False) -> list[Record]:
        """Returns the records of the TOML subsets: the class (regularisation) images if `prior`, else the others."""
        records = []
        for subset in self.subsets:
            if subset.is_prior == prior:
                transform = treat(subset.settings)
                records += [replace(record, transform=transform) for record in self._of_subset(subset)]
        return records

    def _of_subset(self, subset: Subset) -> list[Record]:
        records = read_subset(subset, self.reading)
        if subset.reference_folder:
            records = self._paired(records, subset.folder, [subset.reference_folder])
        elif self.reference_roots and not subset.is_prior:
            records = self._paired(records, subset.folder, self.reference_roots)
        if subset.mask_folder:
            records = self._masked(records, subset.folder, subset.mask_folder, "red")
        else:
            records = self._masked(records, subset.folder, self.mask_root)
        if not subset.alpha_mask:
            return records
        return [
            replace(record, picture=AlphaMaskedFile(record.picture.name), mask=MaskFile(record.picture.name, "alpha"))
            for record in records
        ]

    def _paired(self, records: Sequence[Record], root: Path, folders: Sequence[Path]) -> list[Record]:
        return with_references(records, root, folders, self.skip_unpaired)

    def _masked(
        self, records: Sequence[Record], root: Path | None, folder: Path | None, channel: Channel = "brightest"
    ) -> list[Record]:
        masks = {r.picture.name for r in records if is_mask(r.picture.name) and isinstance(r.picture, PictureFile)}
        pictures = [record for record in records if record.picture.name not in masks]
        if self._wants_masks or folder:
            return with_masks(pictures, root or Path(), folder, channel)
        if masks:
            log.warning("%s has -masklabel files, which are not used. data.masked_loss=true applies them.", root)
        return pictures


def updated(values: T, settings: Mapping[str, Any]) -> T:
    """Returns a copy of the dataclass `values`, with those `settings` applied that it has fields for."""
    names = [field.name for field in fields(values)]  # type: ignore[arg-type]
    return replace(values, **{name: settings[name] for name in names if name in settings})  # type: ignore[type-var]
