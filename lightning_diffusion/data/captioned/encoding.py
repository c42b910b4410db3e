"""Filling a store with the latents of pictures and the embeddings of captions."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from lightning_diffusion.data.captioned.buckets import Framing
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.data.captioned.records import Picture
from lightning_diffusion.data.tensor_store import TensorStore
from lightning_diffusion.files.cache import digest
from lightning_diffusion.models.autoencoder import Autoencoder
from lightning_diffusion.models.text_encoder import TextEncoder


def encode_pictures(
    items: Sequence[Item],
    store: TensorStore,
    autoencoder: Autoencoder,
    framing: Framing,
    flip: bool,
    device: torch.device,
) -> int:
    """Store each item's moments, and note their keys on it."""
    wanted = {}
    for item in items:
        recipe = (
            autoencoder.identity,
            item.content,
            item.bucket,
            framing.place(item.size, item.bucket),
            framing.interpolation,
        )
        item.latents = tuple(digest(*recipe, mirrored) for mirrored in (False, True)[: 1 + flip])
        wanted.update({key: (item, bool(mirrored)) for mirrored, key in enumerate(item.latents)})

    def read(job: tuple[Item, bool]) -> Tensor:
        item, mirrored = job
        return torch.from_numpy(framing.frame(cast(Picture, item.picture).open(), item.bucket, mirrored))[None]

    return store.fill(
        wanted, read, lambda pixels: {"moments": autoencoder.encode(pixels.to(device))}, "Encoding pictures"
    )


def encode_captions(
    items: Sequence[Item], store: TensorStore, encoder: TextEncoder, device: torch.device
) -> tuple[str, int]:
    """Store each caption's embedding and note their keys on the items. Also returns the empty one's key."""
    texts, keys = list(dict.fromkeys(["", *(caption for item in items for caption in item.captions)])), {}
    for start in range(0, len(texts), 1024):
        chunk = texts[start : start + 1024]
        for text, tokens, mask in zip(chunk, *encoder.tokenize(chunk).values(), strict=True):
            keys[text] = digest(encoder.embedding_identity, tokens.numpy(), mask.numpy())
    for item in items:
        item.embeddings = tuple(keys[caption] for caption in item.captions)
    wanted = {key: text for text, key in keys.items()}
    return keys[""], store.fill(
        wanted, lambda text: [text], lambda text: encoder.embed(text, device), "Encoding captions"
    )
