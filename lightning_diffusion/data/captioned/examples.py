"""From items to batches: which caption, which crop, and whether from the store or the files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from lightning_diffusion.data.captioned.buckets import Framing
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.data.captioned.records import Picture
from lightning_diffusion.data.stream import Examples
from lightning_diffusion.data.tensor_store import TensorStore
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.models.text_encoder import Tokenizers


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
        """Drop and shuffle the comma-separated tags after the first `keep_tokens`. `random` is one example's."""
        if not self.rewrites_captions:
            return caption
        tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
        pinned, free = tags[: self.keep_tokens], tags[self.keep_tokens :]
        kept = (random.uniform("tag dropout", len(free))[0] >= self.tag_dropout).tolist()
        order = random.permutation("tags", len(free))[0].tolist() if self.shuffle_tags else range(len(free))
        return ", ".join([*pinned, *(free[index] for index in order if kept[index])])


@dataclass
class Encoding:
    """Where encoded values come from. All splits share one, which is completed once the model is known."""

    store: TensorStore
    empty_caption: str = ""  # its key in the store
    tokenizers: Tokenizers | None = None  # set when captions are encoded during training


class CaptionedExamples(Examples):
    def __init__(
        self,
        items: Sequence[Item],
        framing: Framing,
        encoding: Encoding,
        augmentation: Augmentation = Augmentation(),
        repeat: bool = False,
    ) -> None:
        self.items, self.framing, self.encoding, self.augmentation = items, framing, encoding, augmentation
        self.indices = [index for index, item in enumerate(items) for _ in range(item.repeats if repeat else 1)]
        # Class pictures for prior preservation; one joins each example.
        self.prior: CaptionedExamples | None = None

    def name(self, index: int) -> str:
        return self.items[index].name

    def load(self, indices: Sequence[int], random: ExampleRandom) -> Mapping[str, Tensor]:
        items = [self.items[index] for index in indices]
        tensors = {**self._pictures(items, random), **self._captions(items, random)}
        if self.prior is not None:
            chosen = (random.uniform("prior") * len(self.prior.indices)).long().tolist()
            prior = self.prior.load([self.prior.indices[place] for place in chosen], random.branch("prior"))
            tensors.update({f"prior.{name}": tensor for name, tensor in prior.items()})
        return tensors

    def _pictures(self, items: Sequence[Item], random: ExampleRandom) -> dict[str, Tensor]:
        flips = ((random.uniform("flip") < 0.5) & self.augmentation.flip).tolist()
        positions = random.uniform("crop").tolist() if self.augmentation.random_crop else [0.5] * len(items)
        rows: list[dict[str, Any]] = []
        for item, mirrored, position in zip(items, flips, positions, strict=True):
            if item.latents:
                row = self.encoding.store.read(item.latents[mirrored])
            else:
                image = cast(Picture, item.picture).open()
                row = {"pixels": torch.from_numpy(self.framing.frame(image, item.bucket, mirrored, position))}
            _, left, top = self.framing.place(item.size, item.bucket, position)
            # As SDXL is told them: the original size, the crop's corner and the target size, heights first.
            rows.append({**row, "sizes": torch.tensor([*item.size[::-1], top, left, *item.bucket[::-1]])})
        return _stacked(rows)

    def _captions(self, items: Sequence[Item], random: ExampleRandom) -> dict[str, Tensor]:
        dropped = (random.uniform("caption dropout") < self.augmentation.caption_dropout).tolist()
        picks = [int(u * len(item.captions)) for u, item in zip(random.uniform("caption").tolist(), items, strict=True)]
        choices = list(zip(items, picks, dropped, random.keys, strict=True))
        if self.encoding.tokenizers is None:
            keys = [self.encoding.empty_caption if drop else item.embeddings[pick] for item, pick, drop, _ in choices]
            return _stacked([self.encoding.store.read(key) for key in keys])
        rewrite = self.augmentation.rewrite
        texts = [
            "" if drop else rewrite(item.captions[pick], ExampleRandom(key[None])) for item, pick, drop, key in choices
        ]
        return self.encoding.tokenizers(texts)


def _stacked(rows: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
