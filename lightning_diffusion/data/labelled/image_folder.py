"""Pictures in a folder per class, or in one flat folder."""

import logging
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from lightning_diffusion.data.labelled.source import LabelledDataset, Source
from lightning_diffusion.errors import UserError, as_problem, listing, report_problems
from lightning_diffusion.files.cache import Arrays, cached, digest, file_stamp
from lightning_diffusion.files.folders import files_under, outside_splits, split_folders, visible_entries
from lightning_diffusion.files.images import IMAGE_SUFFIXES, centre_crop, open_image, to_array, to_image
from lightning_diffusion.runtime.threads import map_in_threads

log = logging.getLogger(__name__)

# Up to this size the cropped pictures are kept from the first reading, and training decodes nothing.
_KEPT_BYTES = 2**29


class ImageFiles(Source):
    """Square crops of image files, all of which have been decoded once to check them."""

    def __init__(self, paths: Sequence[Path], labels: Sequence[int], side: int, skip_unreadable: bool) -> None:
        self._stamp = digest(file_stamp(paths), side)
        survey = cached("images-1", self._stamp, lambda: _survey(paths, side))
        report_problems(survey["problems"].tolist(), len(paths), "images", skip_unreadable)
        self.paths = [paths[index] for index in survey["readable"]]
        self.labels = np.asarray(labels, np.int64)[survey["readable"]]
        self.shape = (1 if survey["grey"] else 3, side, side)
        self._pixels = survey.get("pixels")
        self._checksums = survey["checksums"]

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.labels, self._checksums)

    def read(self, index: int) -> np.ndarray:
        pixels = _read(self.paths[index], self.shape[-1]) if self._pixels is None else self._pixels[index]
        return pixels if self.shape[0] == 3 else to_array(to_image(pixels).convert("L"))

    def name(self, index: int) -> str:
        return str(self.paths[index])

    @property
    def stamp(self) -> str:
        return self._stamp


def _read(path: Path, side: int) -> np.ndarray:
    return to_array(centre_crop(open_image(path), side))


def _survey(paths: Sequence[Path], side: int) -> Arrays:
    def attempt(path: Path) -> np.ndarray | str:
        try:
            return _read(path, side)
        except UserError as error:
            return as_problem(error)

    keep = len(paths) * 3 * side**2 <= _KEPT_BYTES
    readable, checksums, problems, kept, grey = [], [], [], [], True
    for index, result in enumerate(map_in_threads(attempt, paths, "Checking images")):
        if isinstance(result, str):
            problems.append(result)
            continue
        readable.append(index)
        checksums.append(zlib.crc32(result.tobytes()))
        grey = grey and bool((result == result[:1]).all())
        if keep:
            kept.append(result)
    survey = {
        "readable": np.array(readable, np.int64),
        "checksums": np.array(checksums, np.int64),
        "problems": np.array(problems, str),
        "grey": np.array(grey),
    }
    return {**survey, "pixels": np.stack(kept)} if kept else survey


def image_paths(folder: Path) -> list[Path]:
    paths = list(files_under(folder, IMAGE_SUFFIXES))
    # The contact sheet that `sample` writes beside its pictures is not one of them.
    sampled = any(re.fullmatch(r"\d{6,}\.png", path.name) for path in paths)
    return [path for path in paths if not (sampled and path.name == "grid.png")]


def report_unused(root: Path, train: Path) -> None:
    if train != root and (unused := outside_splits(root, IMAGE_SUFFIXES)):
        log.warning("%s is taken as the training split, so these are not used: %s.", train, listing(unused))


def common_side(paths: Sequence[Path]) -> int | None:
    """The shorter side, if 32 pictures spread through the list agree on it."""
    sides = set()
    for path in paths[:: max(1, len(paths) // 32)]:
        with suppress(UserError):  # The full check reports it.
            sides.add(min(open_image(path).size))
        if len(sides) > 1:
            break
    return sides.pop() if len(sides) == 1 else None


def open_image_folder(root: Path, resolution: int | None, conditional: bool, skip_unreadable: bool) -> LabelledDataset:
    """Without a `resolution`, pictures of one size up to 64 px keep it, and all others become 32 px."""
    train_folder, val_folder = split_folders(root)
    paths = image_paths(train_folder)
    if not paths:
        raise UserError(
            f"{train_folder} has no images. Expected pictures (in a folder per class, or all together), "
            "IDX files, an LMDB or WebDataset shards."
        )
    report_unused(root, train_folder)
    if resolution is None:
        side = common_side(paths)
        resolution = side if side and side <= 64 else 32
    names = _class_names(train_folder, paths) if conditional else []
    train = ImageFiles(paths, _labels(train_folder, paths, names), resolution, skip_unreadable)
    val = None
    if val_folder and (val_paths := image_paths(val_folder)):
        if names and {_class_of(val_folder, path) for path in val_paths}.isdisjoint(names):
            log.warning("%s has no class folders, so it is not used for validation.", val_folder)
        else:
            val = ImageFiles(val_paths, _labels(val_folder, val_paths, names), resolution, skip_unreadable)
            val.shape = train.shape
    return LabelledDataset("class folders" if names else "image folder", train, val, names)


def _class_of(folder: Path, path: Path) -> str | None:
    parts = path.parts[len(folder.parts) :]
    return parts[0] if len(parts) > 1 else None


def _class_names(folder: Path, paths: Sequence[Path]) -> list[str]:
    names = sorted({name for path in paths if (name := _class_of(folder, path))})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)  # So that folder 10 is class 10, not class 2.
    if names and (empty := sorted({p.name for p in visible_entries(folder) if p.is_dir()} - set(names))):
        log.warning("Folders without images are not classes: %s.", listing(empty))
    return names


def _labels(folder: Path, paths: Sequence[Path], names: Sequence[str]) -> list[int]:
    if not names:
        return [-1] * len(paths)
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
    if strays := [str(path) for path in paths if _class_of(folder, path) not in numbers]:
        raise UserError(
            f"These images are in none of the training set's class folders: {listing(strays, 5)}. "
            "Move them, or add data.conditional=false to ignore the classes."
        )
    return [numbers[_class_of(folder, path)] for path in paths]
