"""Embedded ICC profiles, applied as a colour-managed viewer does."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_LEVELS = np.linspace(0, 255, 18).round().astype(np.uint8)


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Converts an RGB or RGBA image from the ICC `profile` to sRGB."""
    if not isinstance(profile, bytes) or (transform := _transform(profile)) is None:
        return image
    converted = transform.apply(image.convert(transform.input_mode))
    if image.mode == "RGBA":
        converted.putalpha(image.getchannel("A"))
    return converted


def is_grey(profile: object) -> bool:
    return isinstance(profile, bytes) and profile[16:20] == b"GRAY"


@lru_cache(maxsize=32)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform to sRGB, or None if the profile is equivalent to sRGB or unusable (viewers ignore it)."""
    mode = "L" if is_grey(profile) else "RGB"
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), -1).reshape(1, -1, 3)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None
