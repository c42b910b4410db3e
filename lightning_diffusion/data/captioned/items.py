"""Checked examples, in an order that does not depend on the layout they came from."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from operator import attrgetter
from typing import Any, cast

import numpy as np
from PIL import Image

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.cached_map import Finding, cached_map
from lightning_diffusion.data.captioned.augmentation import Augmentation, SubsetTransform
from lightning_diffusion.data.captioned.buckets import BucketSpec
from lightning_diffusion.data.captioned.records import Record
from lightning_diffusion.data.captioned.references import FreeFrame, Reference, Size
from lightning_diffusion.data.history import History
from lightning_diffusion.data.pictures import LostPicture, Picture, as_checked, content_of
from lightning_diffusion.data.twins import ExampleHashes, perceptual_hash
from lightning_diffusion.errors import UserError

log = logging.getLogger(__name__)

_MAY_HOLD_CAPTIONS = re.compile(r"(?i)\.(tags?|cap\w*|te?xt|prompt|wd14|jsonl|csv)$|captions?\.json$")


@dataclass(slots=True)
class Item:
    """One captioned example, whose image has been checked and assigned to a bucket."""

    name: str
    content: str  # a hash of the decoded pixels
    size: Size
    bucket: Size
    captions: tuple[str, ...]
    repeats: int = 1
    picture: Picture | None = None  # None in a prepared set
    stamp: str = ""  # the image's stamp when it was checked
    perceptual: str = ""  # a perceptual hash, for finding near-duplicates
    transform: SubsetTransform | None = None  # None means the dataset's default
    mask: Picture | None = None
    mask_content: str = ""
    # Keys in the store: the image's moments (then its mirror image's), and each caption's embedding.
    latents: tuple[str, ...] = ()
    embeddings: tuple[str, ...] = ()
    references: tuple[Reference, ...] = ()
    # Keys again, as it is and then mirrored: the references' moments, and for a text encoder that sees the references,
    # the embedding of the empty caption and then of each caption.
    reference_latents: tuple[tuple[str, ...], ...] = ()
    seen_embeddings: tuple[tuple[str, ...], ...] = ()

    @property
    def extras(self) -> tuple[object, ...]:
        """Any mask, subset settings and references, which distinguish examples with the same image and captions."""
        if not (self.mask_content or self.transform or self.references):
            return ()
        references = (reference.content for reference in self.references)
        return tuple(filter(None, (self.mask_content, self.transform and _spelled(self.transform), *references)))

    def image(self) -> Image.Image:
        return as_checked(cast(Picture, self.picture), self.stamp, self.content)

    def free_frames(self, usual: BucketSpec) -> list[FreeFrame | None]:
        """Returns each reference's own geometry, or None if it is aligned with the image."""
        framing = self.transform.framing if self.transform else usual
        sizing, side = framing.references, framing.resolution
        sizes = (reference.size for reference in self.references)
        return [None if sizing.is_aligned(size, self.size) else sizing.free_frame(size, side) for size in sizes]

    def shapes(self, usual: BucketSpec) -> tuple[Size, ...]:
        """Returns the sizes at which the image and its references are trained. A batch's examples share them."""
        if not self.references:
            return (self.bucket,)
        return self.bucket, *(frame.size if frame else self.bucket for frame in self.free_frames(usual))

    def reference_pixels(
        self, number: int, usual: BucketSpec, mirrored: bool = False, position: float = 0.5
    ) -> np.ndarray:
        image, framing = self.references[number].image(), self.transform.framing if self.transform else usual
        if frame := self.free_frames(usual)[number]:
            return frame.pixels(image, mirrored)
        return framing.frame(image, self.bucket, mirrored, position, like=self.size)


@cache
def _spelled(transform: SubsetTransform | None) -> str:
    """Formats a subset's settings for its examples' fingerprint. Checkpoints store a hash of this exact text."""
    if transform is None:
        return "None"
    sizes: tuple[str, ...] = ("resolution", "buckets", "step", "smallest", "largest", "no_upscale", "interpolation")
    changes = ("flip", "random_crop", "caption_dropout", "shuffle_tags", "keep_tokens", "tag_dropout")
    sizes += ("fixed_size",) if transform.framing.fixed_size else ()
    framing = ", ".join(f"{name}={getattr(transform.framing, name)!r}" for name in sizes)
    if (sizing := transform.framing.references).reference_resolution or sizing.reference_sizing != "auto":
        framing += f", references={sizing.reference_sizing} {sizing.reference_resolution}"
    augmentation = ", ".join(f"{name}={getattr(transform.augmentation, name)!r}" for name in changes)
    return f"Treatment(framing=Framing({framing}), augmentation=Augmentation({augmentation}))"


@dataclass(frozen=True)
class SkipPolicy:
    default_caption: str | None = None
    skip_unreadable: bool = False
    skip_uncaptioned: bool = False


@dataclass(frozen=True)
class RecordCheck:
    framing: BucketSpec
    tolerance: SkipPolicy
    history: History
    threads: int | None = None
    advice: Callable[[], str] = str  # returns advice on missing captions
    augmentation: Augmentation = field(default_factory=Augmentation)  # of the records that belong to no subset
    unread: Callable[[], list[str]] = list  # returns the files beside the images that were not read

    def items(self, records: Sequence[Record], origin: object, part: str) -> list[Item]:
        """Turns records into items. Decodes each new or changed image once, and reports all problems together."""
        pictures = [one for record in records for one in (record.picture, record.mask, *record.references) if one]
        scope = digest("captioned", origin, part)
        results = zip(
            *cached_map(scope, pictures, attrgetter("stamp"), _inspect, "Checking images", self.threads), strict=True
        )
        default = () if self.tolerance.default_caption is None else (self.tolerance.default_caption,)
        usual_bucket, own_bucket = cache(self.framing.bucket), cache(BucketSpec.bucket)
        items, unreadable, uncaptioned, bare = [], [], [], []
        for record in records:
            picture, own = record.picture, record.transform
            (stamp, finding), mask = next(results), next(results)[1] if record.mask else b""
            references = [(reference, *next(results)) for reference in record.references]
            findings = finding, mask, *(found for _, _, found in references)
            if problems := [problem for problem in findings if isinstance(problem, str)]:
                unreadable += problems
                continue
            size, content, perceptual = _parsed(finding)
            if mask and (misfit := _misfit(record, size, _parsed(mask)[0])):
                unreadable.append(misfit)
            elif captions := self._captions(record, default):
                if not (record.captions or default):
                    bare.append(picture.name)
                bucket = own_bucket(own.framing, size) if own else usual_bucket(size)
                item = Item(
                    picture.name, content, size, bucket, captions, record.repeats, picture, stamp, perceptual, own
                )
                if mask:
                    item.mask, item.mask_content = record.mask, _parsed(mask)[1]
                if references:
                    item.references = tuple(Reference(one, *_parsed(found), mark) for one, mark, found in references)
                items.append(item)
            else:
                uncaptioned.append(picture.name)
        self._report(unreadable, uncaptioned, bool(items))
        if bare and (unread := [name for name in self.unread() if _MAY_HOLD_CAPTIONS.search(name)]):
            raise UserError(
                f"{len(bare):,} images have no caption, and these files were not read: {fault_list(unread)}. A caption "
                'is sought in a.txt or a.caption. To train on the trigger alone, add "data.default_caption=[trigger]".'
            )
        if bare:
            log.info("%s images have no caption, and get the trigger word alone.", f"{len(bare):,}")
        items.sort(key=attrgetter("content", "captions", "repeats", "extras"))
        return self.history.complete(part, items, _row, partial(_restored, records))

    def _captions(self, record: Record, default: tuple[str, ...]) -> tuple[str, ...]:
        if not (record.captions or default) and self.tolerance.skip_uncaptioned:
            return ()
        return (record.transform.augmentation if record.transform else self.augmentation).prepared(
            record.captions or default
        )

    def _report(self, unreadable: Sequence[str], uncaptioned: Sequence[str], any_left: bool) -> None:
        tolerance, errors = self.tolerance, []
        for names, problem, skip in (
            (unreadable, "cannot be read", tolerance.skip_unreadable),
            (uncaptioned, "have no caption", tolerance.skip_uncaptioned or self.history.has_manifest),
        ):
            report = f"{len(names):,} images {problem}:\n  " + fault_list(names, 50, "\n  ")
            if names and skip and any_left:
                log.warning("%s\nThey are skipped.", report)
            elif names and names is unreadable:
                errors.append(f"{report}\nRepair them, or add data.skip_unreadable=true.")
            elif names:
                remedy = (
                    "If they have none, add data.trigger=..., data.default_caption=... or data.skip_uncaptioned=true."
                )
                errors.append(f"{report}\n{self.advice()}{remedy}")
        if errors:
            raise UserError("\n".join(errors))


def hashes_of(items: Sequence[Item]) -> ExampleHashes:
    """Returns the hashes that decide the split. An edit goes by its first reference, which other edits may share."""
    images = [item.references[0] if item.references else item for item in items]
    return ExampleHashes.of([image.content for image in images], [image.perceptual for image in images])


def _inspect(picture: Picture) -> bytes:
    image = picture.open("colours")
    return f"{image.width} {image.height} {content_of(image)} {perceptual_hash(image)}".encode()


def _parsed(finding: Finding) -> tuple[Size, str, str]:
    width, height, content, perceptual = cast(bytes, finding).decode().split()
    return (int(width), int(height)), content, perceptual


def _misfit(record: Record, size: Size, mask: Size) -> str | None:
    """Returns an error message if a mask's aspect ratio differs from its image's. Their sizes may differ."""
    if math.isclose(size[0] / size[1], mask[0] / mask[1], rel_tol=0.02):
        return None
    return f"{cast(Picture, record.mask).name}: it is {mask[0]}×{mask[1]}, and its picture is {size[0]}×{size[1]}"


def _row(item: Item) -> tuple[object, ...]:
    facts = item.content, item.size, item.bucket, item.captions, item.repeats
    references = ((reference.size, reference.content) for reference in item.references)
    return item.name, *facts, item.mask_content, item.transform and digest(_spelled(item.transform)), *references


def _restored(records: Sequence[Record], name: str, *row: Any) -> Item:
    content, size, bucket, captions, repeats, mask_content, transform, *references = row
    item = Item(name, content, tuple(size), tuple(bucket), tuple(captions), repeats, LostPicture(name))
    item.mask, item.mask_content = LostPicture(name) if mask_content else None, mask_content
    item.references = tuple(Reference(LostPicture(name), tuple(size), content) for size, content in references)
    if transform:
        item.transform = next((r.transform for r in records if digest(_spelled(r.transform)) == transform), None)
    return item
