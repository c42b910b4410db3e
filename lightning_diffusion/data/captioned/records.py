"""The records that every captioned layout yields: an image's location and its captions."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_diffusion.data.captioned.augmentation import SubsetTransform
from lightning_diffusion.data.history import History
from lightning_diffusion.data.pictures import Picture
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.text import decode_text

CaptionLines = Literal["first", "all", "whole"]


@dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    """The `data.*` keys that say how to read a layout."""

    caption_column: str | None = None
    image_column: str = "image"
    reference_columns: Sequence[str] | None = ()  # None detects them
    caption_lines: CaptionLines | None = None  # None leaves it to the layout, and else means the first line
    encoding: str | None = None
    history: History = field(default_factory=History, repr=False)

    def decode(self, data: bytes, name: object) -> str:
        return decode_text(data, name, self.encoding, remedy=", or name it, as in data.encoding=cp1252")

    def lines(self, text: str) -> tuple[str, ...]:
        """Returns the captions in a caption file: its first non-blank line, each of its lines, or its whole text."""
        if self.caption_lines == "whole":
            whole = "\n".join(map(_tidied, text.strip().split("\n")))
            return (whole,) if whole else ()
        captions = tuple([_tidied(line) for line in text.split("\n") if line.strip()])
        return captions if self.caption_lines == "all" else captions[:1]


def as_captions(value: Any, origin: object) -> tuple[str, ...]:
    """Turns a value or list into captions with normalised whitespace, dropping blanks. Numbers such as 1984 count."""
    values = [entry for entry in (value if isinstance(value, list) else [value]) if entry is not None]
    if any(isinstance(entry, bool) or not isinstance(entry, str | int | float) for entry in values):
        raise UserError(f"{origin}: a caption must be text or a list of texts, not {str(value)[:60]}.")
    # A table stores a missing number as NaN, the one value that differs from itself.
    return tuple(filter(None, (_tidied(str(entry)) for entry in values if entry == entry)))


def _tidied(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


@dataclass(slots=True)
class Record:
    picture: Picture
    captions: tuple[str, ...]
    repeats: int = 1
    mask: Picture | None = None
    transform: SubsetTransform | None = None  # None means the dataset's default
    references: tuple[Picture, ...] = ()


@dataclass
class Found:
    """A dataset's training and validation records, and the name of its layout."""

    layout: str
    train: list[Record]
    val: list[Record] = field(default_factory=list)
