"""Datasets from EDM's and StyleGAN's `dataset_tool.py`: numbered folders, and labels in `dataset.json`.

The folders hold images, or for EDM2 and REPA, latents.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from PIL import Image

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.cache.hashing import digest, file_stamp
from lightning_diffusion.data.labelled.image_files import Checking, ImageFiles
from lightning_diffusion.data.labelled.image_folder import default_side, images_among
from lightning_diffusion.data.labelled.latent_arrays import LatentArrays
from lightning_diffusion.data.labelled.source import LabelledDataset
from lightning_diffusion.data.pictures import Picture, PictureFile
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.archives import LastingArchive
from lightning_diffusion.files.decoding import IMAGE_SUFFIXES, Decoding, open_image
from lightning_diffusion.files.folders import names_under, prefix_of, with_suffix_in
from lightning_diffusion.files.text import parse_json, read_json
from lightning_diffusion.models.encoders.autoencoder import LatentSpace

LABELS = "dataset.json"

_MAX_CLASSES = 10**6


@dataclass(frozen=True, slots=True)
class PictureInZip:
    archive: LastingArchive
    archive_stamp: str
    member: PurePosixPath

    @property
    def name(self) -> str:
        return f"{self.member} in {self.archive.name}"

    @property
    def stamp(self) -> str:
        return digest(self.archive_stamp, str(self.member))

    def open(self, decoding: Decoding) -> Image.Image:
        return open_image(io.BytesIO(self.archive.read(self.member)), self.name, decoding)


def is_dataset_tool(root: Path) -> bool:
    if root.is_file():
        return root.suffix.lower() == ".zip"
    try:
        return (root / LABELS).is_file() and _has_labels(read_json(root / LABELS))
    except UserError:
        if (root / "00000").is_dir():
            raise
        return False  # It is some other program's file.


def _has_labels(content: Any) -> bool:
    """Returns whether `labels` is null or a list of rows. Other programs list class names under that key."""
    if not isinstance(content, dict) or "labels" not in content:
        return False
    labels = content["labels"]
    return labels is None or (isinstance(labels, list) and all(isinstance(row, list) for row in labels))


def open_dataset_tool(root: Path, resolution: int | None, conditional: bool, checking: Checking) -> LabelledDataset:
    archive = LastingArchive(root) if root.is_file() else None
    pictures, content = _in_zip(archive) if archive else _in_folder(root)
    rows = content["labels"] if conditional else None
    if not pictures:
        return _latents(root, archive, rows, checking)
    labels = _labels(rows, list(pictures), root) if rows else [-1] * len(pictures)
    found = list(pictures.values())
    train = ImageFiles(root, "train", found, labels, resolution or default_side(found), checking)
    return LabelledDataset("dataset_tool", train, class_names=None if rows else [])


def _in_folder(root: Path) -> tuple[dict[str, Picture], Any]:
    start = len(prefix_of(root))
    pictures: dict[str, Picture] = {name[start:]: PictureFile(name) for name in images_among(names_under(root))}
    return pictures, read_json(root / LABELS)


def _latents(root: Path, archive: LastingArchive | None, rows: Any, checking: Checking) -> LabelledDataset:
    if archive:
        names = sorted(str(path) for path in archive.members if path.suffix.lower() == ".npy")
    else:
        names = [name[len(prefix_of(root)) :] for name in with_suffix_in(names_under(root), [".npy"])]
    if not names:
        raise UserError(f"{root} has neither pictures nor .npy latents.")
    labels = _labels(rows, names, root) if rows else [-1] * len(names)
    train = LatentArrays(archive or root, names, labels, checking.skip_unreadable)
    return LabelledDataset("dataset_tool latents", train, None, None if rows else [], LatentSpace())


def _in_zip(archive: LastingArchive) -> tuple[dict[str, Picture], Any]:
    root, stamp = archive.name, file_stamp([Path(archive.name)])
    tables = sorted((path for path in archive.members if path.name == LABELS), key=lambda path: len(path.parts))
    content = parse_json(archive.read(tables[0]), f"{LABELS} in {root}") if tables else None
    if not _has_labels(content):
        raise UserError(f"{root} has no {LABELS} with labels, as dataset_tool writes it. Unpack other archives first.")
    inside = (path for path in archive.members if path.is_relative_to(tables[0].parent))
    members = sorted((path for path in inside if path.suffix.lower() in IMAGE_SUFFIXES), key=lambda path: path.parts)
    return {str(path.relative_to(tables[0].parent)): PictureInZip(archive, stamp, path) for path in members}, content


def _labels(rows: Sequence[list[Any]], names: Sequence[str], root: Path) -> list[int]:
    for row in rows:
        if [type(cell) for cell in row] != [str, int] or not 0 <= row[1] < _MAX_CLASSES:
            raise UserError(
                f"{LABELS} of {root} has {str(row)[:60]}, not a file's name and a class number. "
                "data.conditional=false ignores the labels."
            )
    labels = {name.replace("\\", "/"): label for name, label in rows}
    names = [name.replace("\\", "/") for name in names]
    if bare := [name for name in names if name not in labels]:
        raise UserError(f"{LABELS} of {root} has no label for {fault_list(bare)}. data.conditional=false ignores all.")
    return [labels[name] for name in names]
