"""Random augmentation of images and captions."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_diffusion.data.captioned.buckets import BucketSpec
from lightning_diffusion.diffusion.randomness import ExampleRandom, example_keys


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    flip: bool = False
    random_crop: bool = False
    caption_dropout: float = 0.0
    shuffle_tags: bool = False
    keep_tokens: int = 0
    tag_dropout: float = 0.0

    @property
    def rewrites_captions(self) -> bool:
        return self.shuffle_tags or self.tag_dropout > 0

    def rewrite(self, caption: str, random: ExampleRandom) -> str:
        """Drops and shuffles the comma-separated tags after the first `keep_tokens`. `random` is for one example."""
        if not self.rewrites_captions:
            return caption
        tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
        pinned, free = tags[: self.keep_tokens], tags[self.keep_tokens :]
        kept = (random.uniform("tag dropout", len(free))[0] >= self.tag_dropout).tolist()
        order = random.permutation("tags", len(free))[0].tolist() if self.shuffle_tags else range(len(free))
        return ", ".join([*pinned, *(free[index] for index in order if kept[index])])

    def variants(self, caption: str, count: int, salt: str) -> list[str]:
        """Returns `count` fixed rewrites of a caption, for a text encoder that is too large to run in every step."""
        keys = example_keys(0, f"variants {salt}", torch.arange(count))
        return [self.rewrite(caption, ExampleRandom(key[None])) for key in keys]


class SubsetTransform(NamedTuple):
    """The bucketing and augmentation applied to an example. Each subset of a kohya TOML file has its own."""

    framing: BucketSpec
    augmentation: Augmentation
