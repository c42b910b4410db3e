"""Image folders, captioned by metadata files, by sidecar text files, or by kohya's `<repeats>_<name>` folders."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.data.captioned import metadata
from lightning_diffusion.data.captioned.kohya_toml import Subset
from lightning_diffusion.data.captioned.listings import read_listing
from lightning_diffusion.data.captioned.records import Found, ReaderOptions, Record, as_captions
from lightning_diffusion.data.captioned.sidecars import ENDINGS, with_sidecars
from lightning_diffusion.data.labelled.image_folder import images_among, report_unused
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.folders import (
    names_under,
    prefix_of,
    split_folders,
    subfolders,
    visible_names,
    with_suffix_in,
    without_suffix,
)

log = logging.getLogger(__name__)

SIDECARS = "sidecar captions"

_REPEATS = re.compile(r"(0*[1-9][0-9]{0,2})_(.*)")
_DATE = re.compile(r"0*[1-9][0-9]{3,}_")  # A number from 1,000 on is likelier a year or a date than a count of repeats.


def read_folder(root: Path, names: Sequence[str], reading: ReaderOptions) -> Found:
    """Returns the records of an image folder's splits. `names` are all files below `root`."""
    train, val = split_folders(root)
    report_unused(root, train)
    tables = [path for path in map(Path, with_suffix_in(names, metadata.SUFFIXES)) if path.stem.lower() == "metadata"]
    if not tables:
        layout, records = _captioned(train, _within(train, names), reading)
        return Found(layout, records, _captioned(val, _within(val, names), reading)[1] if val else [])

    for first, second in pairwise(tables):
        if first.parent == second.parent:
            raise UserError(f"{first.parent} has both {first.name} and {second.name}. Keep one.")
    records = metadata.read_metadata(tables, images_among(names), reading)
    return Found(tables[0].name.lower(), _records_in(train, records), _records_in(val, records) if val else [])


def _records_in(folder: Path, records: Sequence[Record]) -> list[Record]:
    prefix = prefix_of(folder)
    return [record for record in records if record.picture.name.startswith(prefix)]


def _within(folder: Path, names: Sequence[str]) -> list[str]:
    prefix = prefix_of(folder)
    return [name for name in names if name.startswith(prefix)]


def _captioned(folder: Path, names: Sequence[str], reading: ReaderOptions) -> tuple[str, list[Record]]:
    """Returns the layout's name and the records of a folder that has no metadata file."""
    inner = subfolders(folder)
    repeated = {path.name: match for path in inner if (match := _REPEATS.fullmatch(path.name))}
    # If any folder is numbered zero or starts with a date, the numbers are an ordering, not repeat counts.
    odd = next((path.name for path in inner if re.match("0+_", path.name) or _DATE.match(path.name)), None)
    if repeated and odd:
        log.info("Because of %s, the numbers of the folders in %s are not taken as repeats.", odd, folder)
    if odd or not repeated:
        _refuse_project(inner)
        own = _REPEATS.fullmatch(folder.name)
        fallback, repeats = (as_captions(own[2], folder), int(own[1])) if own else ((), 1)
        return SIDECARS, with_sidecars(images_among(names), names, reading, fallback, repeats)
    start, groups = len(prefix_of(folder)), dict[str, list[str]]()
    for name in names:
        groups.setdefault(name[start:].partition(os.sep)[0], []).append(name)
    if others := sorted(key for key, group in groups.items() if key not in repeated and images_among(group)):
        log.warning("Beside kohya's <repeats>_<name> folders, these are skipped: %s.", fault_list(others, 10))
    records = []
    for key, match in repeated.items():
        group = groups.get(key, [])
        records += with_sidecars(images_among(group), group, reading, as_captions(match[2], folder), int(match[1]))
    return "kohya folders", records


def _refuse_project(folders: Sequence[Path]) -> None:
    """Refuses a kohya project folder: read as one dataset, its regularisation images would be learnt as the subject."""
    parts = {path.name.lower(): path for path in folders if path.name.lower() in ("img", "reg")}
    if any(_REPEATS.fullmatch(name) for part in parts.values() for name in visible_names(part)):
        keys = " ".join(f"data.{'root' if name == 'img' else 'prior_root'}={path}" for name, path in parts.items())
        raise UserError(f"{folders[0].parent} is a kohya project. Give {keys}")


def read_subset(subset: Subset, reading: ReaderOptions) -> list[Record]:
    """Returns the records of a TOML subset. musubi-tuner reads the whole of a caption file, and kohya a line."""
    if subset.is_musubi and reading.caption_lines is None:
        reading = replace(reading, caption_lines="whole")
    records = read_listing(subset, subset.listing, reading) if subset.listing else _of_folder(subset, reading)
    before, after = (" ".join(as_captions(text, subset.folder)) for text in (subset.prefix, subset.suffix))
    for record in records:
        record.captions = tuple(f"{before} {text} {after}".strip() for text in record.captions)
    return records


def _of_folder(subset: Subset, reading: ReaderOptions) -> list[Record]:
    """Returns the records of a subset's folder. As in kohya's scripts, images in its subfolders do not count."""
    folder, endings = subset.folder, [subset.sidecar] if subset.sidecar else ENDINGS
    names, start = list(names_under(folder)), len(prefix_of(folder))
    pictures = [name for name in images_among(names) if os.sep not in name[start:]]
    if not pictures:
        raise UserError(
            f"The subset {folder} has no pictures. As in kohya's scripts, those in subfolders do not count."
        )
    usual, read = (set(map(without_suffix, with_suffix_in(names, kinds))) for kinds in (ENDINGS, endings))
    if count := len((usual - read).intersection(map(without_suffix, pictures))):
        log.warning(
            "caption_extension = %r leaves captions in %s unread, for %s of its pictures.", *endings, folder, count
        )
    return with_sidecars(pictures, names, reading, as_captions(subset.class_tokens, folder), subset.repeats, endings)
