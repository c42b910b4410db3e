"""References to a dataset's images, with one interface for all layouts."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from PIL import Image

from lightning_diffusion.cache.hashing import digest, file_stamp
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import Decoding, open_image

_MASK = re.compile(r"(?i)-(mask|cond)label\d?\.\w+$")  # as OneTrainer names them


class Picture(Protocol):
    """An image that can be opened on demand, wherever it is stored."""

    @property
    def name(self) -> str:
        """The name by which a user would find the image."""

    @property
    def stamp(self) -> str:
        """A hash that changes whenever the image may have changed."""

    def open(self, decoding: Decoding) -> Image.Image: ...


@dataclass(frozen=True, slots=True)
class PictureFile:
    name: str

    @property
    def path(self) -> Path:
        return Path(self.name)

    @property
    def stamp(self) -> str:
        return file_stamp([self.name])

    def open(self, decoding: Decoding) -> Image.Image:
        return open_image(self.name, decoding=decoding)


@dataclass(frozen=True)
class PictureBytes:
    name: str
    stamp: str
    data: bytes

    def open(self, decoding: Decoding) -> Image.Image:
        return open_image(io.BytesIO(self.data), self.name, decoding)


@dataclass(frozen=True)
class LostPicture:
    """A placeholder for an image that was lost or damaged during the run. Opening it raises an error."""

    name: str
    stamp: str = ""

    def open(self, decoding: Decoding) -> Image.Image:
        raise UserError(f"{self.name}: it was lost or damaged during the run")


def is_mask(name: str) -> bool:
    return _MASK.search(name[-20:]) is not None


def content_of(image: Image.Image) -> str:
    """Returns a hash of the image's size and decoded pixels."""
    return digest(image.size, image.tobytes())


def as_checked(picture: Picture, stamp: str, content: str) -> Image.Image:
    """Opens the image, and refuses it if both its stamp and its content hash differ from those given."""
    image = picture.open("colours")
    if picture.stamp != stamp and content_of(image) != content:
        raise UserError(f"{picture.name}: it has changed since the run began")
    return image
