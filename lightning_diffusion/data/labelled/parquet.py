"""Labelled images in Parquet files, as the Hugging Face Hub has CIFAR-10, ImageNet and others."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_diffusion.data.labelled.image_files import Checking, ImageFiles
from lightning_diffusion.data.labelled.image_folder import default_side
from lightning_diffusion.data.labelled.source import LabelledDataset
from lightning_diffusion.data.picture_tables import open_parquet, pictures_in
from lightning_diffusion.data.pictures import Picture
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.folders import is_validation, visible_names, with_suffix_in

_IMAGE_COLUMNS, _LABEL_COLUMNS = ("image", "img"), ("label", "labels", "fine_label")
_FOLDERS = ("", "data", "plain_text", "cifar100", "train", "val", "validation", "test")
_MAX_CLASSES = 10**6


def find_parquet(root: Path) -> list[Path]:
    """Returns the Parquet files of a dataset. A `metadata.parquet` only describes images that are files."""
    if root.is_file():
        return [root] if root.suffix.lower() == ".parquet" else []
    folders = (root / name for name in _FOLDERS if (root / name).is_dir())
    paths = (folder / name for folder in folders for name in with_suffix_in(visible_names(folder), [".parquet"]))
    return [path for path in paths if path.stem.lower() != "metadata"]


def open_labelled_parquet(
    root: Path, paths: Sequence[Path], resolution: int | None, conditional: bool, checking: Checking
) -> LabelledDataset:
    held_out = [path for path in paths if root.is_dir() and is_validation(path.relative_to(root))]
    held_out = [] if len(held_out) == len(paths) else held_out
    train = [path for path in paths if path not in held_out]
    # A test split beside a validation split is often without labels.
    held_out = [path for path in held_out if "val" in path.relative_to(root).as_posix().lower()] or held_out
    pictures, labels, names = _rows(train, conditional, None)
    side = resolution or default_side(pictures)
    val = None
    if held_out:
        others, their_labels, _ = _rows(held_out, conditional, names)
        val = ImageFiles(root, "val", others, their_labels, side, checking)
    source = ImageFiles(root, "train", pictures, labels, side, checking)
    if val and val.shape != source.shape:  # One split is all grey.
        val.shape = source.shape
    return LabelledDataset("parquet", source, val, names if max(labels) >= 0 else [])


def _rows(
    paths: Sequence[Path], conditional: bool, names: list[str] | None
) -> tuple[list[Picture], list[int], list[str] | None]:
    """Returns the images, their class numbers and any class names. Labels that are text are numbered by `names`."""
    pictures, values = list[Picture](), list[Any]()
    for path in paths:
        table = open_parquet(path)
        columns = {name.lower(): name for name in table.column_names}
        image, label = (next(filter(None, map(columns.get, own)), None) for own in (_IMAGE_COLUMNS, _LABEL_COLUMNS))
        if image is None or (label is None and conditional and len(columns) > 1):
            raise UserError(
                f"{path} needs the columns image and label. It has: {', '.join(table.column_names)}. "
                "data.conditional=false needs no labels."
            )
        pictures += pictures_in(table, image, str(path), path.parent)
        values += table.data.column(label).to_pylist() if label and conditional else [-1] * len(table)
        names = names or (getattr(table.features[label], "names", None) if label else None)
    if not pictures:
        raise UserError(f"{paths[0]} has no rows.")
    if all(isinstance(value, str) for value in values):
        names = names or sorted(set(values))
        numbers = {name: number for number, name in enumerate(names)}
        values = [numbers.get(value, value) for value in values]
    for picture, value in zip(pictures, values, strict=True):
        if type(value) is not int or not -1 <= value < (len(names) if names else _MAX_CLASSES):
            raise UserError(f"{picture.name} has the label {value!r}, which is no class.")
    return pictures, values, names
