"""Pairing images with their references in other folders, by file name.

For `a.jpg`, a folder has `a.png`, or `a_0.png`, `a_1.png` and so on, with any image ending.
"""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.data.captioned.records import Record
from lightning_diffusion.data.pictures import PictureFile
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import IMAGE_SUFFIXES
from lightning_diffusion.files.folders import files_under

log = logging.getLogger(__name__)

_NUMBERED = re.compile(r"(.+)_([0-9]{1,9})")


def with_references(
    records: Sequence[Record], root: Path, folders: Sequence[Path], skip_unpaired: bool = False
) -> list[Record]:
    """Returns the records with a reference or more from each of `folders`, leaving out any that lie in those."""
    if not all(isinstance(record.picture, PictureFile) for record in records):
        raise UserError("data.reference_root needs images that are files. For a table, give data.reference_column.")
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"data.reference_root={folder} is not a folder.")
        if root.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"The references in {folder} need a folder that does not hold the results in {root}.")
    resolved = [folder.resolve() for folder in folders]
    paths = ((record, Path(record.picture.name).resolve()) for record in records)
    records = [record for record, path in paths if not any(map(path.is_relative_to, resolved))]
    keys = [_key(Path(record.picture.name), root) for record in records]
    found = [_references_in(folder, keys) for folder in folders]
    paired, unpaired = [], []
    for record, key in zip(records, keys, strict=True):
        if lacking := [str(folder) for folder, own in zip(folders, found, strict=True) if key not in own]:
            unpaired.append(f"{record.picture.name} has none in {' or '.join(lacking)}")
        else:
            files = (PictureFile(str(path)) for own in found for path in own[key])
            paired.append(replace(record, references=(*record.references, *files)))
    report = f"{len(unpaired):,} images lack a reference:\n  " + fault_list(unpaired, 50, "\n  ")
    if unpaired and not (skip_unpaired and paired):
        raise UserError(f"{report}\nFor a.jpg, give a.png, or a_0.png and a_1.png. Or add data.skip_unpaired=true.")
    if unpaired:
        log.warning("%s\nThey are skipped.", report)
    return paired


def _key(path: Path, folder: Path) -> str:
    relative = path.relative_to(folder) if path.is_relative_to(folder) else Path(path.name)
    return unicodedata.normalize("NFC", relative.with_suffix("").as_posix())


def _references_in(folder: Path, keys: Sequence[str]) -> dict[str, list[Path]]:
    """Returns the folder's files for each of the images' `keys` that has any, in the order of their numbers."""
    exact, loose = set(keys), defaultdict[str, set[str]](set)
    for key in keys:  # The folder may spell a name in another case, and may lack the images' subfolders.
        for spelling in (key, key.rpartition("/")[2]):
            loose[spelling.casefold()].add(key)

    def owner(name: str) -> str | None:
        if name in exact:
            return name
        return next(iter(matches)) if len(matches := loose.get(name.casefold(), ())) == 1 else None

    numbered: dict[str, dict[int, Path]] = defaultdict(dict)
    spare: list[str] = []
    for path in files_under(folder, IMAGE_SUFFIXES):
        # The whole name comes first, so that `a_1.png` belongs to `a_1.jpg` before it belongs to `a.jpg`.
        name = _key(path, folder)
        target, number = owner(name), -1
        if target is None and (match := _NUMBERED.fullmatch(name)):
            target, number = owner(match[1]), int(match[2])
        if target is None:
            spare.append(str(path))
        elif (other := numbered[target].setdefault(number, path)) != path:
            raise UserError(f"{other} and {path} are the same reference of {target}. Keep one, or number them.")
    if spare:
        log.warning("%s references belong to no image, and are not used: %s.", f"{len(spare):,}", fault_list(spare))
    return {key: [files[number] for number in sorted(files)] for key, files in numbered.items()}
