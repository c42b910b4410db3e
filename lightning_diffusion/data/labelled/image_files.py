"""Square crops of image files, all of which have been decoded once to check them."""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_diffusion.cache.fault_lists import report_problems
from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.cached_map import cached_map
from lightning_diffusion.data.history import History
from lightning_diffusion.data.labelled.source import Source
from lightning_diffusion.data.pictures import LostPicture, Picture, as_checked, content_of
from lightning_diffusion.data.twins import ExampleHashes, perceptual_hash
from lightning_diffusion.files.images import centre_crop, to_array, to_image

# Up to this total size, the crops are cached when the images are checked, and training decodes nothing.
_KEPT_BYTES = 2**29
_FINDING = struct.Struct("<24sI?32s")  # content, the crop's checksum, grey, the perceptual hash; then any pixels


@dataclass(frozen=True)
class Checking:
    """The options for checking images: whether to skip unreadable ones, and what a resumed run knows of them."""

    skip_unreadable: bool = False
    history: History = field(default_factory=History)


class _Entry(NamedTuple):
    picture: Picture
    label: int
    content: str
    checksum: int
    grey: bool
    stamp: str = ""
    finding: bytes = b""
    perceptual: str = ""


class ImageFiles(Source):
    """A split of labelled images, read as centre crops of `side` pixels."""

    def __init__(
        self, origin: Path, part: str, pictures: Sequence[Picture], labels: Sequence[int], side: int, checking: Checking
    ) -> None:
        keep = len(pictures) * 3 * side**2 <= _KEPT_BYTES

        def inspect(picture: Picture) -> bytes:
            image = picture.open("colours")
            crop = to_array(centre_crop(image, side, picture.name))
            pixels, grey = crop.tobytes(), bool((crop == crop[:1]).all())
            facts = _FINDING.pack(content_of(image).encode(), zlib.crc32(pixels), grey, perceptual_hash(image).encode())
            return facts + pixels if keep else facts

        scope = digest("labelled", str(origin.absolute()), side, keep)
        stamps, findings = cached_map(scope, pictures, lambda picture: picture.stamp, inspect, "Checking images")
        problems = [finding for finding in findings if isinstance(finding, str)]
        report_problems(problems, len(pictures), "images", checking.skip_unreadable)
        entries = []
        for picture, label, stamp, finding in zip(pictures, labels, stamps, findings, strict=True):
            if isinstance(finding, bytes):
                content, checksum, grey, perceptual = _FINDING.unpack_from(finding)
                entries.append(
                    _Entry(picture, label, content.decode(), checksum, grey, stamp, finding, perceptual.decode())
                )
        self._entries = checking.history.complete(part, entries, _row, _restored)
        self.labels = np.array([entry.label for entry in self._entries], np.int64)
        self.shape = (1 if all(entry.grey for entry in self._entries) else 3, side, side)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.labels, np.array([entry.checksum for entry in self._entries], np.int64))

    def hashes(self) -> ExampleHashes:
        entries = self._entries
        return ExampleHashes.of([entry.content for entry in entries], [entry.perceptual for entry in entries])

    def read(self, index: int) -> np.ndarray:
        entry, side = self._entries[index], self.shape[-1]
        if len(entry.finding) > _FINDING.size:
            pixels = np.frombuffer(entry.finding, np.uint8, offset=_FINDING.size).reshape(3, side, side)
        else:
            pixels = to_array(centre_crop(as_checked(entry.picture, entry.stamp, entry.content), side))
        return pixels if self.shape[0] == 3 else to_array(to_image(pixels).convert("L"))

    def name(self, index: int) -> str:
        return self._entries[index].picture.name

    @property
    def stamp(self) -> str:
        return digest([entry.content for entry in self._entries], self.shape)


def _row(entry: _Entry) -> tuple[object, ...]:
    return entry.picture.name, entry.label, entry.content, entry.checksum, entry.grey


def _restored(name: str, label: int, content: str, checksum: int, grey: bool) -> _Entry:
    return _Entry(LostPicture(name), label, content, checksum, grey)
