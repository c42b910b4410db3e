"""Converting between images and model tensors, and writing image files."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.ExifTags import Base
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import atomic_file
from lightning_diffusion.files.decoding import MAX_PIXELS

EARLIER_SAMPLES = "earlier"  # the folder to which `sample` moves those of another prompt


def centre_crop(image: Image.Image, side: int, name: str = "An image") -> Image.Image:
    """Crops to a square as ADM does: halves with a box filter while possible, resizes bicubically, keeps the centre."""
    while min(image.size) >= 2 * side:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = side / min(image.size)
    if image.width * image.height * scale**2 > MAX_PIXELS:
        raise UserError(f"{name}: it is so thin that, enlarged to {side} px, it has more than {MAX_PIXELS:,} pixels")
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return image.crop((left, top, left + side, top + side))


def to_array(image: Image.Image) -> np.ndarray:
    """Returns the image as a uint8 array shaped (channels, height, width)."""
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()


def to_image(array: np.ndarray) -> Image.Image:
    return Image.fromarray(array[0] if len(array) == 1 else array.transpose(1, 2, 0))


def from_pixels(pixels: Tensor) -> Tensor:
    """Converts uint8 pixels to floats in [−1, 1]."""
    return pixels.float() / 127.5 - 1


def to_pixels(x: Tensor, rounded: bool = False) -> Tensor:
    """Converts [−1, 1] to uint8, by truncating as ADM does or, if `rounded`, by rounding as diffusers does."""
    return ((x.float() + 1) * 127.5 + 0.5 * rounded).clamp(0, 255).to(torch.uint8)


def make_grid(pixels: Tensor) -> Tensor:
    """Tiles (N, C, H, W) images into one nearly square grid. Tiny images are enlarged without smoothing."""
    from torchvision import utils

    zoom = max(1, 48 // max(pixels.shape[-2:]))
    pixels = pixels.cpu().repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    return utils.make_grid(pixels, nrow=math.ceil(math.sqrt(len(pixels))), padding=2 * zoom, pad_value=64)


def make_table(rows: Sequence[Sequence[Tensor]]) -> Tensor:
    """Tiles rows of (C, H, W) images of any sizes. The rows end in the same column, and each image keeps its size."""
    from torchvision import utils

    height, width = (max(image.shape[axis] for row in rows for image in row) for axis in (1, 2))
    columns = max(map(len, rows))
    cells = torch.full((len(rows), columns, 3, height, width), 64, dtype=torch.uint8)
    for own, row in zip(cells, rows, strict=True):
        for cell, image in zip(own[columns - len(row) :], row, strict=True):
            cell[:, : image.shape[1], : image.shape[2]] = image
    return utils.make_grid(cells.flatten(0, 1), nrow=columns, padding=4, pad_value=64)


def save_png(pixels: Tensor, path: Path, notes: Mapping[str, str] | None = None) -> None:
    info = PngInfo()
    for name, text in (notes or {}).items():
        info.add_text(name, text)
    with atomic_file(path, durable=False) as file:
        to_image(pixels.cpu().numpy()).save(file, "PNG", pnginfo=info)


def save_webp(pixels: Tensor, path: Path, notes: Mapping[str, str], **options: Any) -> None:
    image, exif = to_image(pixels.cpu().numpy()), Image.Exif()
    image.thumbnail((16383, 16383))  # WebP's limit.
    exif[Base.ImageDescription] = json.dumps(notes)
    with atomic_file(path, durable=False) as file:
        image.save(file, "WEBP", exif=exif, **options)


def picture_notes(path: Path) -> Mapping[Any, Any]:
    """Returns the metadata that `save_png` or `save_webp` stored in the file, if any."""
    try:
        with Image.open(path, formats=["PNG", "WEBP"]) as image:
            return image.info if image.format == "PNG" else dict(json.loads(image.getexif()[Base.ImageDescription]))
    except (OSError, KeyError, TypeError, ValueError):
        return {}
