"""Building batches from items: choosing each caption and crop, and reading cached tensors or image files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_diffusion.cache.tensor_store import TensorStore
from lightning_diffusion.data.captioned.augmentation import Augmentation, SubsetTransform
from lightning_diffusion.data.captioned.buckets import BucketSpec
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.data.stream import Examples
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.text import Tokenizers
from lightning_diffusion.runtime.ragged import TEXT, padded

MAX_EXAMPLES = 100_000_000  # in an epoch


@dataclass
class Encoding:
    """The source of latents and text embeddings. All splits share one, which is completed once the model is known."""

    store: TensorStore
    empty_caption: str = ""  # its key in the store
    tokenizers: Tokenizers | None = None  # set when captions are encoded during training


class CaptionedExamples(Examples):
    def __init__(
        self,
        items: Sequence[Item],
        framing: BucketSpec,
        encoding: Encoding,
        augmentation: Augmentation | None = None,
        repeat: bool = False,
    ) -> None:
        self.items, self.encoding, self.usual = (
            items,
            encoding,
            SubsetTransform(framing, augmentation or Augmentation()),
        )
        self.has_masks = any(item.mask for item in items)
        repeats = [item.repeats if repeat else 1 for item in items]
        if sum(repeats) > MAX_EXAMPLES:
            raise UserError(
                f"With its repeats the data has {sum(repeats):,} examples, and the limit is {MAX_EXAMPLES:,}."
            )
        self.indices = np.repeat(np.arange(len(items)), repeats).tolist()
        # Class images for prior preservation; one joins each example.
        self.prior: CaptionedExamples | None = None

    def name(self, index: int) -> str:
        return self.items[index].name

    def substitutes(self, index: int) -> Sequence[int]:
        """Returns the examples in the same bucket. A lone one fills its whole batch, so any other can replace it."""
        bucket = self.items[index].bucket
        alike = [other for other, item in enumerate(self.items) if item.bucket == bucket]
        return alike if len(alike) > 1 else [(index + 1) % len(self.items)]

    def load(self, indices: Sequence[int], random: ExampleRandom) -> Mapping[str, Tensor]:
        items = [self.items[index] for index in indices]
        tensors = {**self._pictures(items, random), **self._captions(items, random)}
        if self.prior is not None:
            chosen = (random.uniform("prior") * len(self.prior.indices)).long().tolist()
            prior = self.prior.load([self.prior.indices[place] for place in chosen], random.branch("prior"))
            tensors.update({f"prior.{name}": tensor for name, tensor in prior.items()})
        return tensors

    def _pictures(self, items: Sequence[Item], random: ExampleRandom) -> dict[str, Tensor]:
        rows: list[dict[str, Any]] = []
        for item, flip, crop in zip(
            items, random.uniform("flip").tolist(), random.uniform("crop").tolist(), strict=True
        ):
            framing, augmentation = item.transform or self.usual
            mirrored, position = augmentation.flip and flip < 0.5, crop if augmentation.random_crop else 0.5
            if item.latents:
                row = self.encoding.store.read(item.latents[mirrored])
            else:
                row = {"pixels": torch.from_numpy(framing.frame(item.image(), item.bucket, mirrored, position))}
            if self.has_masks:
                mask = item.mask.open("values").resize(item.size) if item.mask else Image.new("L", item.size, "white")
                row["loss_mask"] = torch.from_numpy(framing.frame(mask, item.bucket, mirrored, position))
            _, left, top = framing.place(item.size, item.bucket, position)
            # SDXL's size conditioning: the original size, the crop's corner and the target size, heights first.
            rows.append({**row, "sizes": torch.tensor([*item.size[::-1], top, left, *item.bucket[::-1]])})
        return _stacked(rows)

    def _captions(self, items: Sequence[Item], random: ExampleRandom) -> dict[str, Tensor]:
        tokenize, chosen = self.encoding.tokenizers, []
        draws = zip(random.uniform("caption dropout"), random.uniform("caption").tolist(), random.keys, strict=True)
        for item, (dropout, pick, key) in zip(items, draws, strict=True):
            augmentation, choices = (
                (item.transform or self.usual).augmentation,
                item.captions if tokenize else item.embeddings,
            )
            choice = choices[int(pick * len(choices))]
            if dropout < augmentation.caption_dropout:
                chosen.append("" if tokenize else self.encoding.empty_caption)
            else:
                chosen.append(augmentation.rewrite(choice, ExampleRandom(key[None])) if tokenize else choice)
        return tokenize(chosen) if tokenize else _stacked([self.encoding.store.read(key) for key in chosen])


def _stacked(rows: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    if TEXT in rows[0]:
        return padded([row[TEXT] for row in rows])
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
