"""Filling a store with the latents of images and the embeddings of captions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from lightning_diffusion.cache.hashing import digest, joined_digest, part_digest
from lightning_diffusion.cache.tensor_store import TensorStore
from lightning_diffusion.data.cached_map import cached_map_or_raise
from lightning_diffusion.data.captioned.augmentation import SubsetTransform
from lightning_diffusion.data.captioned.buckets import BucketSpec
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.data.captioned.references import Size
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.encoders.text import PromptEncoder, TextEncoder, count_tokens, tokenizer_identity


def assign_latent_keys(
    items: Sequence[Item], autoencoder: Autoencoder, usual: SubsetTransform
) -> dict[str, tuple[Item, bool]]:
    """Sets each item's `latents` to its cache keys. Returns, for each key, the item and whether it is mirrored."""

    @cache
    def framed(own: BucketSpec | None, size: Size, bucket: Size) -> bytes:
        framing = own or usual.framing
        return b"".join(map(part_digest, (bucket, framing.place(size, bucket), framing.interpolation)))

    encoder, sides, wanted = part_digest(autoencoder.identity), [part_digest(False), part_digest(True)], {}
    for item in items:
        own = item.transform
        recipe = encoder + part_digest(item.content) + framed(own.framing if own else None, item.size, item.bucket)
        item.latents = tuple(
            [joined_digest(recipe, side) for side in sides[: 2 if (own or usual).augmentation.flip else 1]]
        )
        for mirrored, key in enumerate(item.latents):
            wanted[key] = item, bool(mirrored)
    return wanted


def encode_pictures(
    wanted: Mapping[str, tuple[Item, bool]],
    store: TensorStore,
    autoencoder: Autoencoder,
    usual: SubsetTransform,
    device: torch.device,
) -> int:
    """Encodes the images whose VAE moments are not yet in the store, and returns their count."""

    def read(job: tuple[Item, bool]) -> Tensor:
        (item, mirrored), framing = job, (job[0].transform or usual).framing
        return torch.from_numpy(framing.frame(item.image(), item.bucket, mirrored))[None]

    return store.fill(
        wanted, read, lambda pixels: {"moments": autoencoder.encode(pixels.to(device))}, "Encoding pictures"
    )


def captions_of(item: Item, usual: SubsetTransform, variants: int) -> Sequence[str]:
    """Returns the texts that are encoded for an item: its captions, or `variants` rewrites of each."""
    augmentation = (item.transform or usual).augmentation
    if not augmentation.rewrites_captions:
        return item.captions
    return [text for caption in item.captions for text in augmentation.variants(caption, variants, item.content)]


def assign_caption_keys(
    items: Sequence[Item], encoder: PromptEncoder, usual: SubsetTransform, variants: int, dataset: str
) -> dict[str, str]:
    """Sets each item's `embeddings` to its cache keys. Returns the key of each text, the empty one included."""
    captions = [captions_of(item, usual, variants) for item in items]
    texts = list(dict.fromkeys(["", *(caption for own in captions for caption in own)]))
    if isinstance(encoder, TextEncoder):  # Its keys need the tokens.
        scope = digest("keys", dataset, encoder.embedding_identity, encoder.tokenize.identity)
        keys = _remembered(scope, texts, encoder.storage_key)
    else:
        keys = {text: encoder.storage_key(text) for text in texts}
    for item, own in zip(items, captions, strict=True):
        item.embeddings = tuple([keys[caption] for caption in own])
    return keys


def latent_bytes(buckets: Iterable[Size], channels: int, factor: int) -> int:
    """Returns the size in bytes of the float32 latent means and log-variances for images of these sizes."""
    return sum(width * height for width, height in buckets) // factor**2 * 2 * channels * 4


def caption_bytes(texts: Sequence[str], encoder: PromptEncoder) -> int:
    """Estimates the size in bytes of these texts' embeddings, from an evenly spaced sample of them."""
    some = texts[:: max(1, len(texts) // 100)]
    return sum(map(encoder.stored_values, some)) * encoder.stored_dtype.itemsize * len(texts) // max(1, len(some))


def cut_captions(items: Sequence[Item], tokenizer: Callable[..., object], limit: int, dataset: str) -> list[str]:
    """Returns the names of the items that have a caption of more than `limit` tokens."""
    # A token takes at least a byte, so most captions are too short to need tokenizing.
    suspects = list(dict.fromkeys(c for item in items for c in item.captions if len(c.encode()) + 2 > limit))
    if not suspects:
        return []
    scope = digest("lengths", dataset, tokenizer_identity(tokenizer))
    counts = _remembered(scope, suspects, lambda text: str(count_tokens(tokenizer, text)))
    cut = (item for item in items if any(int(counts.get(caption, 0)) > limit for caption in item.captions))
    return list(dict.fromkeys(item.name for item in cut))


def _remembered(scope: str, texts: Sequence[str], tokenize: Callable[[str], str]) -> dict[str, str]:
    """Returns `tokenize` of each text, cached on disk because tokenizing a million captions takes minutes.

    It runs in one thread, since tokenizers cannot be shared between threads.
    """

    def stamp(text: str) -> str:
        return joined_digest(text.encode(errors="surrogatepass"))

    findings = cached_map_or_raise(scope, texts, stamp, lambda text: tokenize(text).encode(), "Tokenizing captions")
    return dict(zip(texts, map(bytes.decode, findings), strict=True))
