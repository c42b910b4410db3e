"""Checked examples, in an order that does not depend on the layout they came from."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_diffusion.data.captioned.buckets import Framing, Size
from lightning_diffusion.data.captioned.records import Picture, Record
from lightning_diffusion.errors import UserError, as_problem, listing
from lightning_diffusion.files.cache import digest, read_cached, write_cached
from lightning_diffusion.runtime.threads import map_in_threads

log = logging.getLogger(__name__)

_CACHE = "pictures-1"


@dataclass
class Item:
    name: str
    content: str  # a hash of the decoded pixels
    size: Size
    bucket: Size
    captions: tuple[str, ...]
    repeats: int = 1
    picture: Picture | None = None  # None in a prepared set
    # Keys in the store: the picture's moments (then its mirror image's), and each caption's embedding.
    latents: tuple[str, ...] = ()
    embeddings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tolerance:
    default_caption: str | None = None
    skip_unreadable: bool = False
    skip_uncaptioned: bool = False


def check_records(
    records: Sequence[Record], framing: Framing, tolerance: Tolerance, cache_key: str, threads: int | None = None
) -> list[Item]:
    """Decode each new or changed picture once, and report every problem together."""
    saved = read_cached(_CACHE, cache_key)
    known = {} if saved is None else dict(zip(saved["stamps"].tolist(), saved["facts"].tolist(), strict=True))

    def inspect(record: Record) -> tuple[str, str | UserError]:
        stamp = record.picture.stamp
        if stamp in known:
            return stamp, known[stamp]
        try:
            image = record.picture.open()
        except UserError as error:
            return stamp, error
        return stamp, f"{image.width} {image.height} {digest(image.size, image.tobytes())}"

    items, unreadable, uncaptioned, facts = [], [], [], {}
    inspected = map_in_threads(inspect, records, "Checking images", threads)
    for record, (stamp, result) in zip(records, inspected, strict=True):
        captions = record.captions or ((tolerance.default_caption,) if tolerance.default_caption is not None else ())
        if isinstance(result, UserError):
            unreadable.append(as_problem(result))
            continue
        facts[stamp] = result
        if not captions:
            uncaptioned.append(record.picture.name)
            continue
        width, height, content = result.split()
        size = int(width), int(height)
        items.append(
            Item(record.picture.name, content, size, framing.bucket(size), captions, record.repeats, record.picture)
        )
    if facts != known:
        write_cached(
            _CACHE, cache_key, {"stamps": np.array(list(facts), str), "facts": np.array(list(facts.values()), str)}
        )

    _report(unreadable, uncaptioned, tolerance, bool(items))
    return sorted(items, key=lambda item: (item.content, item.captions, item.repeats))


def _report(unreadable: Sequence[str], uncaptioned: Sequence[str], tolerance: Tolerance, any_left: bool) -> None:
    kinds = (
        (unreadable, "cannot be read", tolerance.skip_unreadable, "Repair them, or add data.skip_unreadable=true."),
        (
            uncaptioned,
            "have no caption",
            tolerance.skip_uncaptioned,
            "Add data.default_caption=... or data.skip_uncaptioned=true.",
        ),
    )
    errors = []
    for names, problem, skip, remedy in kinds:
        report = f"{len(names)} images {problem}:\n  " + listing(names, 1000, "\n  ")
        if names and skip and any_left:
            log.warning("%s\nThey are skipped.", report)
        elif names:
            errors.append(f"{report}\n{remedy}")
    if errors:
        raise UserError("\n".join(errors))
