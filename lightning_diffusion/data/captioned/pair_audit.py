"""Finding the editing pairs that are shifted or zoomed against each other, from which a model learns to do the same.

Offsets are measured by phase correlation (Kuglin and Hines, 1975), which ignores changes of colour and brightness.
"""

import logging
import math
from collections.abc import Sequence

import numpy as np

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.cached_map import cached_map
from lightning_diffusion.data.captioned.buckets import BucketSpec
from lightning_diffusion.data.captioned.items import Item

log = logging.getLogger(__name__)

MAX_OFFSET = 2  # pixels, at the training size
_LARGEST_SIDE = 512  # of the grey copies that are compared
# A peak counts if it is this many deviations above the rest. Unrelated photos stay below it.
_SIGNIFICANCE = 12
_LEAST_TILES = 4  # with such a peak; or else the images are compared whole


def audit_pairs(items: Sequence[Item], usual: BucketSpec, origin: str, threads: int | None = None) -> None:
    """Warns of the aligned pairs that are identical, and of those that lie more than `MAX_OFFSET` pixels apart."""
    pairs = [(item, n) for item in items for n, frame in enumerate(item.free_frames(usual)) if frame is None]
    if same := [item.name for item, number in pairs if item.content == item.references[number].content]:
        log.warning("%s images are identical to their reference: %s.", f"{len(same):,}", fault_list(same))

    def stamp(pair: tuple[Item, int]) -> str:
        item, number = pair
        return digest(item.content, item.references[number].content, item.bucket)

    def inspect(pair: tuple[Item, int]) -> bytes:
        item, number = pair
        shrink = min(1, _LARGEST_SIDE / max(item.bucket))
        size = round(item.bucket[0] * shrink), round(item.bucket[1] * shrink)
        images = item.references[number].image(), item.image()
        reference, target = (usual.frame(image.convert("L"), size, like=item.size)[0] for image in images)
        return str(misalignment(reference, target) / shrink).encode()

    findings = cached_map(digest("offsets", origin), pairs, stamp, inspect, "Comparing pairs", threads)[1]
    measured = (
        (float(found), item) for (item, _), found in zip(pairs, findings, strict=True) if isinstance(found, bytes)
    )
    shifted = sorted(((offset, item.name) for offset, item in measured if offset > MAX_OFFSET), reverse=True)
    if shifted:
        log.warning(
            "%s of %s aligned pairs are shifted or zoomed against each other, and the model will learn that too. "
            "Align them or leave them out, unless the shift is the edit:\n  %s",
            *(f"{len(shifted):,}", f"{len(pairs):,}"),
            fault_list([f"{name}: {offset:.0f} px" for offset, name in shifted], 20, "\n  "),
        )


def misalignment(first: np.ndarray, second: np.ndarray) -> float:
    """Returns how many pixels apart two grey images lie, or 0 if they have too little in common to tell.

    That is the offset which three quarters of their 3×3 tiles reach. So a zoom counts, and a moved object does not.
    """
    offsets = (_offset(*pair) for pair in zip(_tiles(first), _tiles(second), strict=True))
    if len(found := sorted(offset for offset in offsets if offset is not None)) >= _LEAST_TILES:
        return found[len(found) // 4]
    return _offset(first, second, 2 * _SIGNIFICANCE) or 0.0


def _tiles(image: np.ndarray) -> list[np.ndarray]:
    return [tile for band in np.array_split(image, 3) for tile in np.array_split(band, 3, axis=1)]


def _offset(first: np.ndarray, second: np.ndarray, significance: float = _SIGNIFICANCE) -> float | None:
    window = np.outer(*map(np.hanning, first.shape))
    one, other = (np.fft.rfft2((image - image.mean()) * window) for image in (first, second))
    cross = other * one.conj()
    # The magnitude also finds an image whose brightness is inverted.
    surface = np.abs(np.fft.irfft2(cross / (np.abs(cross) + 1e-6), first.shape))
    row, column = map(int, np.unravel_index(surface.argmax(), surface.shape))
    if surface[row, column] <= significance * math.sqrt(np.square(surface).mean()):
        return None
    return math.hypot(_peak_position(surface[:, column], row), _peak_position(surface[row], column))


def _peak_position(line: np.ndarray, index: int) -> float:
    """Returns a peak's signed position to a fraction of a pixel, as the centre of mass of it and its neighbours."""
    (before, peak, after), half = line.take([index - 1, index, index + 1], mode="wrap"), len(line) // 2
    return (index + half) % len(line) - half + (after - before) / (before + peak + after)
