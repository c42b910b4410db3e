"""Random augmentation of images and captions."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_diffusion.data.captioned.buckets import BucketSpec
from lightning_diffusion.data.captioned.captions import mentions, prepared_caption, tags_of
from lightning_diffusion.diffusion.randomness import ExampleRandom, example_keys


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    flip: bool = False
    random_crop: bool = False
    caption_dropout: float = 0.0
    shuffle_tags: bool = False
    keep_tokens: int = 0
    tag_dropout: float = 0.0
    trigger: str | None = None
    keep_tokens_separator: str | None = None

    @property
    def rewrites_captions(self) -> bool:
        return self.shuffle_tags or self.tag_dropout > 0

    def prepared(self, captions: tuple[str, ...]) -> tuple[str, ...]:
        """Returns an image's captions with the trigger and without separators. Without any, it has the trigger."""
        if not (self.trigger or self.keep_tokens_separator):
            return captions
        texts = captions or ([""] if self.trigger else [])
        return tuple(prepared_caption(one, self.trigger, self.keep_tokens_separator, self.keep_tokens) for one in texts)

    def rewrite(self, caption: str, random: ExampleRandom) -> str:
        """Drops and shuffles the comma-separated tags that are not pinned. `random` is for one example."""
        if not self.rewrites_captions:
            return caption
        tags, leading = tags_of(caption), getattr(caption, "leading", self.keep_tokens)
        stop = len(tags) - getattr(caption, "trailing", 0)
        triggers = tags_of(self.trigger or "")
        pinned = [tag for tag in tags[leading:stop] if any(mentions(tag, trigger) for trigger in triggers)]
        free = [tag for tag in tags[leading:stop] if tag not in pinned]
        kept = (random.uniform("tag dropout", len(free))[0] >= self.tag_dropout).tolist()
        order = random.permutation("tags", len(free))[0].tolist() if self.shuffle_tags else range(len(free))
        return ", ".join([*tags[:leading], *pinned, *(free[index] for index in order if kept[index]), *tags[stop:]])

    def variants(self, caption: str, count: int, salt: str) -> list[str]:
        """Returns `count` fixed rewrites of a caption, for a text encoder that is too large to run in every step."""
        keys = example_keys(0, f"variants {salt}", torch.arange(count))
        return [self.rewrite(caption, ExampleRandom(key[None])) for key in keys]


class SubsetTransform(NamedTuple):
    """The bucketing and augmentation applied to an example. Each subset of a kohya TOML file has its own."""

    framing: BucketSpec
    augmentation: Augmentation
