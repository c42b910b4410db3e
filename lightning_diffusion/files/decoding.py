"""Decoding image files so that they look as they do in an image viewer."""

import io
import struct
import warnings
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import IO, Literal

import numpy as np
from PIL import Image, ImageCms, UnidentifiedImageError
from PIL.ExifTags import Base

from lightning_diffusion.errors import UserError, first_line, missing_extra
from lightning_diffusion.files import png_chunks
from lightning_diffusion.files.colour_profiles import in_srgb, is_grey

# `values` ignores RGB and grey profiles, for masks and normals.
Decoding = Literal["colours", "values"]
File = Path | str | IO[bytes]

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM", "JPEG2000")
_READABLE = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".jp2"}
_READABLE |= {".ppm", ".pgm", ".pbm", ".heic", ".heif"}
# Image formats that we cannot open. They are reported as unreadable, not ignored like text files.
_UNREADABLE = {".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".psd", ".svg", ".exr", ".tga"}
IMAGE_SUFFIXES = frozenset(_READABLE | _UNREADABLE)
MAX_PIXELS = 170_000_000

_HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")
_FAULTS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error, TypeError)
# The transpose that makes an image upright, for each EXIF orientation.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}

# MAX_PIXELS is the limit; Pillow would warn from half of it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", "Corrupt EXIF data")


def open_image(file: File, name: str | None = None, decoding: Decoding = "colours") -> Image.Image:
    """Decodes an image to upright 8-bit sRGB, with transparency over white. The format is detected from content."""
    return on_white(_open(file, name, decoding))


def open_rgba(file: File, name: str | None = None, decoding: Decoding = "colours") -> Image.Image:
    return _open(file, name, decoding).convert("RGBA")


def on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _open(file: File, name: str | None, decoding: Decoding) -> Image.Image:
    path = name or file
    try:
        # Given a path, Pillow maps an uncompressed TIFF with its rotated size, which scrambles its rows.
        with Path(file).open("rb") if isinstance(file, Path | str) else nullcontext(file) as stream:
            image, profile = _upright(stream)
        return in_srgb(image, profile) if decoding == "colours" else image
    except Image.DecompressionBombError as error:
        raise UserError(f"{path}: it has more than {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise UserError(f"{path}: not an image in a supported format; save it as PNG or JPEG") from error
    except ImportError as error:
        raise missing_extra(f"{path}: HEIC", "heic") from error
    except _FAULTS as error:
        raise UserError(f"{path}: {getattr(error, 'strerror', None) or first_line(error)}") from error


def _within_limit(file: File, formats: tuple[str, ...]) -> Image.Image:
    image = Image.open(file, formats=formats)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def _upright(file: IO[bytes]) -> tuple[Image.Image, bytes | None]:
    """Returns the image in 8 bits with its EXIF orientation applied, and the ICC profile that is yet to be applied."""
    start, profile = file.read(12), None
    try:
        image = _within_limit(file, _FORMATS)
        image.load()
    except _FAULTS:
        if start.startswith(png_chunks.SIGNATURE):
            bare, profile = png_chunks.without_metadata(file)
            image = _within_limit(bare, ("PNG",))
        elif start[4:11] in _HEIF_BRANDS:
            _enable_heif()
            image = _within_limit(file, ("HEIF",))
        else:
            raise
        image.load()
    turn = None
    with suppress(*_FAULTS):  # Viewers also ignore an invalid EXIF block.
        turn = _TURNS.get(image.getexif().get(Base.Orientation, 1))
    profile = profile or image.info.get("icc_profile")
    if image.mode == "CMYK" or (is_grey(profile) and Image.getmodebase(image.mode) != "L"):
        profile = None
    image = to_8_bits(image)
    return image.transpose(Image.Transpose[turn]) if turn else image, profile


@cache
def _enable_heif() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def to_8_bits(image: Image.Image) -> Image.Image:
    """Converts an image to 8-bit RGB, or RGBA if it has transparency."""
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips values of more than 8 bits, which turns mid-grey white.
        values, key = np.asarray(image, dtype=np.float32), image.info.get("transparency")
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
        if key is not None:
            image.putalpha(Image.fromarray(values != key))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Viewers also ignore a profile that does not fit the image.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGBA" if image.has_transparency_data else "RGB")
