"""Filling a store with the latents of references, and with the embeddings of captions whose encoder sees them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.cache.tensor_store import TensorStore
from lightning_diffusion.data.captioned.augmentation import SubsetTransform
from lightning_diffusion.data.captioned.encoding import captions_of
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.models.encoders.autoencoder import Autoencoder


def encode_references(
    items: Sequence[Item], store: TensorStore, autoencoder: Autoencoder, usual: SubsetTransform, device: torch.device
) -> int:
    """Sets each item's `reference_latents`, encodes those that the store lacks, and returns their count."""
    wanted: dict[str, tuple[Item, int, bool]] = {}
    for item in items:
        sides = [[digest(autoencoder.identity, one) for one in side] for side in _identities(item, usual)]
        item.reference_latents = tuple(map(tuple, sides))
        wanted.update({key: (item, n, bool(flip)) for flip, side in enumerate(sides) for n, key in enumerate(side)})

    def read(job: tuple[Item, int, bool]) -> torch.Tensor:
        item, number, mirrored = job
        return torch.from_numpy(item.reference_pixels(number, usual.framing, mirrored))[None]

    return store.fill(wanted, read, lambda x: {"moments": autoencoder.encode(x.to(device))}, "Encoding references")


def encode_instructions(
    items: Sequence[Item], store: TensorStore, encoder: Any, usual: SubsetTransform, variants: int, device: torch.device
) -> int:
    """Sets each item's `seen_embeddings`, encodes those that the store lacks, and returns their count."""
    wanted: dict[str, tuple[Item, str, bool]] = {}
    for item in items:
        texts, sides = ["", *captions_of(item, usual, variants)], _identities(item, usual)
        item.seen_embeddings = tuple(tuple(digest(encoder.storage_key(text), side) for text in texts) for side in sides)
        first = 0 if (item.transform or usual).augmentation.caption_dropout else 1  # Only dropout reads the empty one.
        for flip, keys in enumerate(item.seen_embeddings):
            wanted.update(
                {key: (item, text, bool(flip)) for key, text in zip(keys[first:], texts[first:], strict=True)}
            )

    def read(job: tuple[Item, str, bool]) -> tuple[str, list[np.ndarray]]:
        item, text, mirrored = job
        return text, [item.reference_pixels(n, usual.framing, mirrored) for n in range(len(item.references))]

    return store.fill(wanted, read, lambda job: encoder.encode(job[0], device, job[1]), "Encoding instructions")


def _identities(item: Item, usual: SubsetTransform) -> list[list[str]]:
    """Returns a hash of each reference's prepared pixels, and then of their mirror images if they may flip."""
    framing, augmentation = item.transform or usual
    aligned = item.bucket, framing.place(item.size, item.bucket), framing.interpolation
    pairs = list(zip(item.references, item.free_frames(usual.framing), strict=True))
    return [
        [digest(reference.content, frame or aligned, mirrored) for reference, frame in pairs]
        for mirrored in (False, True)[: 1 + augmentation.flip]
    ]
