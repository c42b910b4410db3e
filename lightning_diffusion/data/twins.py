"""Finding an image's "twins": its exact copies, and near-duplicates that were saved again, resized or mirrored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

# The Hamming distance between 64-bit hashes. Among 158 photos, copies differed from their originals in at most
# 6 bits, and different photos in at least 7.
_MAX_DISTANCE = 6


def perceptual_hash(image: Image.Image) -> str:
    """Returns the difference hashes of the image and of its mirror image, as 32 hexadecimal digits."""
    import imagehash

    small = image.convert("L").resize((32, 32), Image.Resampling.LANCZOS, reducing_gap=3)
    return f"{imagehash.dhash(small)}{imagehash.dhash(small.transpose(Image.Transpose.FLIP_LEFT_RIGHT))}"


def as_numbers(digests: Iterable[str]) -> np.ndarray:
    """Returns the first 64 bits of each hexadecimal hash."""
    return np.frombuffer(bytes.fromhex("".join([digest[:16] for digest in digests])), ">u8").astype(np.uint64)


@dataclass(frozen=True)
class ExampleHashes:
    """A uint64 hash of each example's `content`, and for images their two `perceptual` hashes, shaped (2, N)."""

    content: np.ndarray
    perceptual: np.ndarray | None = None

    @classmethod
    def of(cls, contents: Sequence[str], perceptual: Sequence[str] | None = None) -> "ExampleHashes":
        """Builds the arrays from hexadecimal hashes. An image without a perceptual hash has only exact twins."""
        if perceptual is None or not any(perceptual):
            return cls(as_numbers(contents))
        pairs = [pair or 2 * content[:16] for pair, content in zip(perceptual, contents, strict=True)]
        return cls(as_numbers(contents), np.stack([as_numbers(pairs), as_numbers(pair[16:] for pair in pairs)]))

    def __len__(self) -> int:
        return len(self.content)

    @cached_property
    def order(self) -> np.ndarray:
        """The examples' indices, sorted by content hash."""
        return np.argsort(self.content, kind="stable")

    @cached_property
    def _sorted(self) -> np.ndarray:
        return self.content[self.order]

    def copies_of(self, content: np.uint64) -> np.ndarray:
        """Returns the indices of the examples with this content hash."""
        return self.order[self._sorted.searchsorted(content) : self._sorted.searchsorted(content, "right")]

    def twins_of(self, index: int, among: "ExampleHashes | None" = None) -> np.ndarray:
        """Returns the indices of an example's twins in `among`, or by default in its own set, itself included."""
        others = self if among is None else among
        if self.perceptual is None or others.perceptual is None:
            return others.copies_of(self.content[index])
        (plain, mirrored), (their_plain, their_mirrored) = self.perceptual[:, index], others.perceptual
        near = np.bitwise_count(their_plain ^ plain) <= _MAX_DISTANCE
        near |= np.bitwise_count(their_plain ^ mirrored) <= _MAX_DISTANCE
        near |= np.bitwise_count(their_mirrored ^ plain) <= _MAX_DISTANCE
        return np.flatnonzero(near)
