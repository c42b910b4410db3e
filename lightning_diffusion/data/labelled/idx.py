"""IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_diffusion.data.labelled.source import ArraySource, LabelledDataset
from lightning_diffusion.errors import UserError, first_line, listing
from lightning_diffusion.files.folders import visible_names
from lightning_diffusion.files.images import centre_crop

MAX_BYTES = 8 * 2**30

_NAME = re.compile(r"(?:.*[-_])?(train|t10k|test)[-_](images|labels)[-_.]idx[13][-_]ubyte(\.gz)?", re.IGNORECASE)


def find_idx_files(root: Path) -> dict[tuple[str, str], Path]:
    """Returns the IDX files in `root` by split (`train` or `val`) and content (`images` or `labels`)."""
    found: dict[tuple[str, str], Path] = {}
    for name in visible_names(root):
        if (match := _NAME.fullmatch(name)) and (path := root / name).is_file():
            key = ("train" if match[1].lower() == "train" else "val", match[2].lower())
            # An unpacked file beside its .gz is the same data; anything else is a second dataset.
            if key in found and found[key].name.lower() != path.name.lower().removesuffix(".gz"):
                names = listing([found[key].name, path.name])
                raise UserError(f"{root} holds more than one IDX dataset ({names}). Give each a folder of its own.")
            found.setdefault(key, path)
    return found


def open_idx(root: Path, resolution: int | None) -> LabelledDataset:
    files = find_idx_files(root)
    train = _open_split(root, files, "train", resolution)
    val = _open_split(root, files, "val", train.shape[-1]) if ("val", "images") in files else None
    return LabelledDataset("IDX files", train, val)


def _open_split(root: Path, files: dict[tuple[str, str], Path], split: str, resolution: int | None) -> ArraySource:
    for content in ("images", "labels"):
        if (split, content) not in files:
            raise UserError(f"{root} has IDX files, but no {'train' if split == 'train' else 't10k'}-{content} file.")
    images, labels = files[split, "images"], files[split, "labels"]
    pixels, classes = read_idx(images, 3), read_idx(labels, 1)
    if len(pixels) != len(classes):
        raise UserError(f"{images} has {len(pixels):,} images, but {labels} has {len(classes):,} labels.")
    return ArraySource(resized(pixels, resolution), classes, str(images))


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """Reads an IDX file of unsigned bytes. Gzip is detected from the content, as browsers unpack without renaming."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            header = file.read(4 + 4 * dimensions)
            if header[:4] != bytes([0, 0, 8, dimensions]) or len(header) < 4 + 4 * dimensions:
                raise UserError(f"{path} is not an IDX file of {dimensions}-dimensional unsigned bytes.")
            shape = np.frombuffer(header, ">u4", offset=4).tolist()
            size = math.prod(shape)
            if not 0 < size <= MAX_BYTES:
                raise UserError(f"{path} declares {size:,} bytes; IDX files may hold 1 byte to 8 GiB.")
            data = file.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Download it again.") from error
    if len(data) != size:
        raise UserError(f"{path} does not hold the {size:,} bytes that its header declares. Download it again.")
    return np.frombuffer(data, np.uint8).reshape(shape)


def resized(pixels: np.ndarray, resolution: int | None) -> np.ndarray:
    """Resizes and centre-crops greyscale images from (N, H, W) to (N, 1, R, R)."""
    side = resolution or min(pixels.shape[1:])
    if pixels.shape[1:] != (side, side):
        pixels = np.stack([np.asarray(centre_crop(Image.fromarray(picture), side)) for picture in pixels])
    return pixels[:, None]
