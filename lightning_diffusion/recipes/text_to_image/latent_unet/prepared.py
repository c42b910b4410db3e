"""What `prepare` writes: a store of latents and embeddings, and `encoded.json`, which lists the examples."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.cache.tensor_store import TensorStore
from lightning_diffusion.data.captioned.buckets import BucketSpec
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.autoencoder import LatentSpace
from lightning_diffusion.recipes.text_to_image.latent_unet.supplied import find_array

NAME = "encoded.json"
STORE = "encoded"

Key = Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]


class EncodedItem(BaseModel):
    name: str
    content: str
    size: tuple[int, int]
    bucket: tuple[int, int]
    captions: tuple[str, ...]
    repeats: int
    latents: tuple[Key, ...]
    embeddings: tuple[Key, ...]
    perceptual: Annotated[str, Field(pattern=r"^([0-9a-f]{32})?$")] = ""

    @classmethod
    def of(cls, item: Item, source: Path) -> "EncodedItem":
        # Prepared sets get shared, so the source's location stays out.
        name = item.name.replace(f"{source}{os.sep}", "").replace(os.sep, "/")
        return cls(**{key: getattr(replace(item, name=name), key) for key in cls.model_fields})

    def item(self) -> Item:
        return Item(**dict(self))


class EncodedMarker(BaseModel):
    format: Literal["lightning_diffusion.captioned"] = "lightning_diffusion.captioned"
    format_version: Literal[1, 2] = 2
    framing: BucketSpec
    latent_space: LatentSpace
    channels: int
    factor: int
    text_encoder: str
    text_width: int
    max_tokens: int
    empty_caption: Key
    train: list[EncodedItem]
    val: list[EncodedItem]

    def items(self, store: TensorStore) -> tuple[list[Item], list[Item]]:
        train, val = ([entry.item() for entry in entries] for entries in (self.train, self.val))
        if lacking := set(store.lacking(self.stored_keys())):
            lost = [item.name for item in [*train, *val] if not lacking.isdisjoint(item.latents + item.embeddings)]
            what = fault_list(lost) or "the empty caption"
            raise UserError(f"{store.folder} lacks the entries for {what}. Run `prepare` again.")
        return train, val

    def examples(self) -> list[object]:
        """Returns what a run on the set depends on."""
        return [self.framing, *(entry.model_dump(exclude={"perceptual"}) for entry in [*self.train, *self.val])]

    def stored_keys(self) -> list[str]:
        entries = [*self.train, *self.val]
        return [self.empty_caption, *(key for entry in entries for key in entry.latents + entry.embeddings)]


def is_encoded(root: Path) -> bool:
    """Returns whether `root` is a prepared set or holds supplied arrays, so that training needs no encoders."""
    return (root / NAME).is_file() or (root / STORE).is_dir() or find_array(root, "latents") is not None
