"""Images in a folder per class, or in one flat folder."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.data.labelled.image_files import Checking, ImageFiles
from lightning_diffusion.data.labelled.source import LabelledDataset
from lightning_diffusion.data.pictures import Picture, PictureFile, is_mask
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import IMAGE_SUFFIXES
from lightning_diffusion.files.folders import (
    file_name,
    names_under,
    outside_splits,
    prefix_of,
    split_folders,
    subfolders,
    with_suffix_in,
)
from lightning_diffusion.files.images import EARLIER_SAMPLES

log = logging.getLogger(__name__)


def images_among(names: Iterable[str]) -> list[str]:
    """Returns the names that are image files, without the `grid.png` and earlier images that `sample` leaves."""
    images = list(with_suffix_in(names, IMAGE_SUFFIXES))
    sheets = {name for name in images if name.endswith("grid.png") and file_name(name) == "grid.png"}
    if sheets and any(re.fullmatch(r"\d{6,}\.png", file_name(name)) for name in images):
        earlier = tuple(f"{sheet.removesuffix('grid.png')}{EARLIER_SAMPLES}{os.sep}" for sheet in sheets)
        return [name for name in images if name not in sheets and not name.startswith(earlier)]
    return images


def report_unused(root: Path, train: Path) -> None:
    """Warns of images in `root` that lie outside its split folders."""
    if train != root and (unused := outside_splits(root, IMAGE_SUFFIXES)):
        log.warning("%s is taken as the training split, so these are not used: %s.", train, fault_list(unused, 10))


def common_side(pictures: Sequence[Picture]) -> int | None:
    """Returns the length of the shorter side if about 32 evenly spaced images agree on it, and otherwise None."""
    sides = set()
    for picture in pictures[:: max(1, len(pictures) // 32)]:
        with suppress(UserError):  # The full check reports it.
            sides.add(min(picture.open("values").size))
        if len(sides) > 1:
            break
    return sides.pop() if len(sides) == 1 else None


def default_side(pictures: Sequence[Picture]) -> int:
    """Returns the default resolution: the images' common shorter side if that is at most 64 px, and otherwise 32."""
    side = common_side(pictures)
    return side if side and side <= 64 else 32


def open_image_folder(root: Path, resolution: int | None, conditional: bool, checking: Checking) -> LabelledDataset:
    train_folder, val_folder = split_folders(root)
    pictures = _pictures(train_folder)
    if not pictures:
        raise UserError(
            f"{train_folder} has no images. Expected pictures (in a folder per class, or all together), "
            "IDX, CIFAR or Parquet files, an LMDB or WebDataset shards."
        )
    report_unused(root, train_folder)
    side = resolution or default_side(pictures)
    names = _class_names(train_folder, pictures) if conditional else []
    train = ImageFiles(train_folder, "train", pictures, _labels(train_folder, pictures, names), side, checking)
    val = None
    if val_folder and (held_out := _pictures(val_folder)):
        if names and set(_classes(val_folder, held_out)).isdisjoint(names):
            log.warning("%s has no class folders, so it is not used for validation.", val_folder)
        else:
            val = ImageFiles(val_folder, "val", held_out, _labels(val_folder, held_out, names), side, checking)
            val.shape = train.shape
    return LabelledDataset("class folders" if names else "image folder", train, val, names)


def _pictures(folder: Path) -> list[PictureFile]:
    names = images_among(names_under(folder))
    masks = list(filter(is_mask, names))
    if masks:
        log.warning("These are masks, and are not used: %s.", fault_list(masks))
        names = [name for name in names if not is_mask(name)]
    return list(map(PictureFile, names))


def _classes(folder: Path, pictures: Sequence[Picture]) -> list[str | None]:
    start = len(prefix_of(folder))
    return [first if rest else None for first, _, rest in (p.name[start:].partition(os.sep) for p in pictures)]


def _class_names(folder: Path, pictures: Sequence[Picture]) -> list[str]:
    names = sorted(set(filter(None, _classes(folder, pictures))))
    if all(name.isdecimal() for name in names):
        names.sort(key=int)  # So that folder 10 is class 10, not class 2.
    if names and (empty := sorted({path.name for path in subfolders(folder)} - set(names))):
        log.warning("Folders without images are not classes: %s.", fault_list(empty, 10))
    return names


def _labels(folder: Path, pictures: Sequence[Picture], names: Sequence[str]) -> list[int]:
    if not names:
        return [-1] * len(pictures)
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
    classes = _classes(folder, pictures)
    if strays := [picture.name for picture, name in zip(pictures, classes, strict=True) if name not in numbers]:
        raise UserError(
            f"These images are in none of the training set's class folders: {fault_list(strays, 5)}. "
            "Move them, or add data.conditional=false to ignore the classes."
        )
    return [numbers[name] for name in classes]
