"""Captions in "sidecars": text files beside each image, with the same name."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.cache.hashing import digest, file_stamp
from lightning_diffusion.data.cached_map import Finding, attempt, cached_map
from lightning_diffusion.data.captioned.records import ReaderOptions, Record
from lightning_diffusion.data.pictures import PictureFile
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import IMAGE_SUFFIXES
from lightning_diffusion.files.folders import file_name, names_under, with_suffix_in, without_suffix
from lightning_diffusion.files.text import check_size

log = logging.getLogger(__name__)

ENDINGS = (".txt", ".caption")

_CACHED_FROM = 2000
_MAX_BYTES = 2**20


def with_sidecars(
    pictures: Sequence[str],
    names: Sequence[str],
    reading: ReaderOptions,
    fallback: tuple[str, ...],
    repeats: int,
    endings: Sequence[str] = ENDINGS,
) -> list[Record]:
    """Returns a record for each image, captioned by its sidecar or else `fallback`. `names` are the folder's files."""
    sidecars = list(with_suffix_in(names, endings))
    found = _matched(pictures, sidecars, endings)
    records, problems, longer, contents = [], [], [], _contents(list(filter(None, found)))
    for picture, sidecar in zip(pictures, found, strict=True):
        captions: tuple[str, ...] = ()
        if sidecar:
            try:
                if isinstance(content := contents[sidecar], str):
                    raise UserError(content)
                text = reading.decode(content, sidecar)
            except UserError as error:
                problems.append(str(error))
                continue
            captions = reading.lines(text)
            if reading.caption_lines in (None, "first") and "\n" in text.strip():
                longer.append(sidecar)
        records.append(Record(PictureFile(picture), captions or fallback, repeats))
    if problems and not reading.history.has_manifest:  # On resume, the manifest keeps these images' places.
        raise UserError(fault_list(list(dict.fromkeys(problems)), 50, "\n"))
    if longer:
        log.warning(
            "Only the first line of %s is used. data.caption_lines=whole reads all of it, and =all draws a line.",
            fault_list(longer),
        )
    return records


def _contents(sidecars: list[str]) -> dict[str, Finding]:
    """Returns each sidecar's bytes or error. Large sets are cached: opening a file costs several times a `stat`."""
    if len(sidecars) < _CACHED_FROM:
        return {name: attempt(_read, name) for name in sidecars}
    scope = digest("sidecars", str(Path(os.path.commonpath([min(sidecars), max(sidecars)])).absolute()))
    return dict(
        zip(
            sidecars,
            cached_map(scope, sidecars, lambda name: file_stamp([name]), _read, "Reading captions")[1],
            strict=True,
        )
    )


def _read(name: str) -> bytes:
    try:
        with open(name, "rb") as file:  # noqa: PTH123
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}.") from error
    check_size(len(content), _MAX_BYTES, name)
    return content


def _candidates(picture: str, endings: Sequence[str]) -> list[str]:
    return [base + ending for ending in endings for base in (without_suffix(picture), picture)]


def _matched(pictures: Sequence[str], sidecars: Sequence[str], endings: Sequence[str]) -> list[str | None]:
    """Returns each image's sidecar, or None. One in another letter case matches unless another image has it exactly."""
    exact = {without_suffix(name) + name[name.rfind(".") :].lower(): name for name in sidecars}
    found = [
        exact.get(without_suffix(picture) + endings[0])
        or next((exact[name] for name in _candidates(picture, endings) if name in exact), None)
        for picture in pictures
    ]
    if all(found):
        return found
    taken = set(found)
    loose = _matched_ignoring_case(pictures, [name for name in sidecars if name not in taken], endings)
    return [one or other for one, other in zip(found, loose, strict=True)]


def _matched_ignoring_case(
    pictures: Sequence[str], sidecars: Sequence[str], endings: Sequence[str]
) -> list[str | None]:
    folded = {name.casefold(): name for name in sidecars}
    return [
        next((folded[name] for name in _candidates(picture.casefold(), endings) if name in folded), None)
        for picture in pictures
    ]


def unread_files(root: Path) -> list[str]:
    """Returns the files that are named like an image or like a table of captions, and that are not read."""
    names = list(names_under(root))
    pictures = set(with_suffix_in(names, IMAGE_SUFFIXES))
    stems, known = set(map(without_suffix, pictures)), pictures.union(with_suffix_in(names, [*ENDINGS, ".npz"]))
    return [
        name
        for name in names
        if name not in known and (without_suffix(name) in stems or re.search("(?i)meta|caption", file_name(name)))
    ]


def what_was_sought(root: Path) -> str:
    """Returns advice for images without captions: where captions are sought, and unread files that may hold them."""
    advice = "The caption of a.png is sought in a.txt or a.caption, or in a metadata.jsonl, .csv or .parquet. "
    if unread := unread_files(root):
        advice += f"These files were not read: {fault_list(unread)}. "
    return advice
