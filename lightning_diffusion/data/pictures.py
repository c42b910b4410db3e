"""Between a model's values and the pictures written to disk."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from PIL.ExifTags import Base
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from lightning_diffusion.data.images import to_image
from lightning_diffusion.files import atomic_file


def from_pixels(pixels: Tensor) -> Tensor:
    """uint8 to [−1, 1]."""
    return pixels.float() / 127.5 - 1


def to_pixels(x: Tensor, rounded: bool = False) -> Tensor:
    """[−1, 1] to uint8, truncated as MaskDiT and ADM have it, or `rounded` as diffusers does."""
    return ((x.float() + 1) * 127.5 + 0.5 * rounded).clamp(0, 255).to(torch.uint8)


def make_grid(pixels: Tensor) -> Tensor:
    """One picture from (N, C, H, W), as near square as it can be. Tiny pictures are enlarged without smoothing."""
    from torchvision import utils

    zoom = max(1, 48 // max(pixels.shape[-2:]))
    pixels = pixels.cpu().repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    return utils.make_grid(pixels, nrow=math.ceil(math.sqrt(len(pixels))), padding=2 * zoom, pad_value=64)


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
    """What `save_png` or `save_webp` noted in the file, if anything."""
    try:
        with Image.open(path, formats=["PNG", "WEBP"]) as image:
            return image.info if image.format == "PNG" else dict(json.loads(image.getexif()[Base.ImageDescription]))
    except (OSError, KeyError, TypeError, ValueError):
        return {}
