"""Decoding a material's texture maps, and sampling them."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from lightning_diffusion.files.decoding import MAX_PIXELS, to_8_bits

REPEAT, CLAMP, MIRROR = 10497, 33071, 33648

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TGA", "BMP", "TIFF", "GIF", "DDS", "PPM", "PSD")


@dataclass(frozen=True)
class Texture:
    pixels: np.ndarray  # uint8 (height, width, 3 or 4)
    uv_set: int = 0
    wrap: tuple[int, int] = (REPEAT, REPEAT)
    transform: tuple[tuple[float, ...], ...] = ((1, 0, 0), (0, 1, 0))  # of glTF's coordinates, whose v points down

    def at(self, uv: np.ndarray) -> np.ndarray:
        """Samples the texture bilinearly at UVs whose v points up, and returns RGBA in [0, 1]."""
        height, width, channels = self.pixels.shape
        x, y = np.array(self.transform) @ (uv[:, 0], 1 - uv[:, 1], np.ones(len(uv))) * ((width,), (height,)) - 0.5
        left, top = np.floor(x).astype(int), np.floor(y).astype(int)
        across, down = (x - left)[:, None], (y - top)[:, None]
        first, second = (_wrapped(column, width, self.wrap[0]) for column in (left, left + 1))
        upper, lower = (
            self.pixels[row, first] * (1 - across) + self.pixels[row, second] * across
            for row in (_wrapped(top, height, self.wrap[1]), _wrapped(top + 1, height, self.wrap[1]))
        )
        return np.pad((upper * (1 - down) + lower * down) / 255, ((0, 0), (0, 4 - channels)), constant_values=1)


def _wrapped(texels: np.ndarray, size: int, mode: int) -> np.ndarray:
    if mode == CLAMP:
        return texels.clip(0, size - 1)
    return np.minimum(texels % (2 * size), (-1 - texels) % (2 * size)) if mode == MIRROR else texels % size


def decoded(data: bytes | None) -> Image.Image | None:
    """Returns the RGB(A) image, or None if it is damaged. Colour profiles and EXIF are ignored, as glTF requires."""
    try:
        image = Image.open(io.BytesIO(data or b""), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return to_8_bits(image)
    except Image.DecompressionBombError as error:
        raise ValueError(f"a texture has more than {MAX_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, ValueError, NotImplementedError):
        return None


def as_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", icc_profile=None)
    return file.getvalue()
