"""Building batches from items: choosing each caption and crop, and reading cached tensors or image files."""

from collections.abc import Callable, Mapping, Sequence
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
from lightning_diffusion.runtime.ragged import TEXT, padded, reference_name

MAX_EXAMPLES = 100_000_000  # in an epoch
PRESERVED = "preserved."  # begins the names of the tensors of the captions without their trigger


@dataclass
class Encoding:
    """The source of latents and text embeddings. All splits share one, which is completed once the model is known."""

    store: TensorStore
    empty_caption: str = ""  # its key in the store
    tokenizers: Tokenizers | None = None  # set when captions are encoded during training
    # For output preservation: a caption, or its key, to that of the caption without its trigger.
    preserved: Callable[[str], str] | None = None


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
        self.preserves = False  # whether batches also have their captions without the trigger

    def name(self, index: int) -> str:
        return self.items[index].name

    def image(self, index: int) -> Image.Image:
        return self.items[index].image()

    def substitutes(self, index: int) -> Sequence[int]:
        """Returns the examples of the same shapes. A lone one fills its whole batch, so any other can replace it."""
        shapes = self.items[index].shapes(self.usual.framing)
        alike = [other for other, item in enumerate(self.items) if item.shapes(self.usual.framing) == shapes]
        return alike if len(alike) > 1 else [(index + 1) % len(self.items)]

    def load(self, indices: Sequence[int], random: ExampleRandom) -> Mapping[str, Tensor]:
        items = [self.items[index] for index in indices]
        draws = zip(items, random.uniform("flip").tolist(), strict=True)
        flips = [(item.transform or self.usual).augmentation.flip and draw < 0.5 for item, draw in draws]
        tensors = {**self._pictures(items, flips, random), **self._captions(items, flips, random)}
        if self.prior is not None:
            chosen = (random.uniform("prior") * len(self.prior.indices)).long().tolist()
            prior = self.prior.load([self.prior.indices[place] for place in chosen], random.branch("prior"))
            tensors.update({f"prior.{name}": tensor for name, tensor in prior.items()})
        return tensors

    def _pictures(self, items: Sequence[Item], flips: Sequence[bool], random: ExampleRandom) -> dict[str, Tensor]:
        rows: list[dict[str, Any]] = []
        for item, mirrored, crop in zip(items, flips, random.uniform("crop").tolist(), strict=True):
            framing, augmentation = item.transform or self.usual
            position = crop if augmentation.random_crop else 0.5
            if item.latents:
                row = self.encoding.store.read(item.latents[mirrored])
            else:
                row = {"pixels": torch.from_numpy(framing.frame(item.image(), item.bucket, mirrored, position))}
            if self.has_masks:
                mask = item.mask.open("values").resize(item.size) if item.mask else Image.new("L", item.size, "white")
                row["loss_mask"] = torch.from_numpy(framing.frame(mask, item.bucket, mirrored, position))
            for number in range(len(item.references)):
                row.update(self._reference(item, number, mirrored, position))
            _, left, top = framing.place(item.size, item.bucket, position)
            # SDXL's size conditioning: the original size, the crop's corner and the target size, heights first.
            rows.append({**row, "sizes": torch.tensor([*item.size[::-1], top, left, *item.bucket[::-1]])})
        return _stacked(rows)

    def _reference(self, item: Item, number: int, mirrored: bool, position: float) -> dict[str, Tensor]:
        if item.reference_latents:
            own = self.encoding.store.read(item.reference_latents[mirrored][number])
        else:
            own = {"pixels": torch.from_numpy(item.reference_pixels(number, self.usual.framing, mirrored, position))}
        return {f"{reference_name(number)}.{name}": tensor for name, tensor in own.items()}

    def _captions(self, items: Sequence[Item], flips: Sequence[bool], random: ExampleRandom) -> dict[str, Tensor]:
        tokenize, chosen = self.encoding.tokenizers, []
        draws = zip(random.uniform("caption dropout"), random.uniform("caption").tolist(), random.keys, strict=True)
        for item, mirrored, (dropout, pick, key) in zip(items, flips, draws, strict=True):
            augmentation = (item.transform or self.usual).augmentation
            if tokenize:
                empty, *choices = "", *item.captions
            elif item.seen_embeddings:
                empty, *choices = item.seen_embeddings[mirrored]
            else:
                empty, *choices = self.encoding.empty_caption, *item.embeddings
            choice = choices[int(pick * len(choices))]
            if dropout < augmentation.caption_dropout:
                chosen.append(empty)
            else:
                chosen.append(augmentation.rewrite(choice, ExampleRandom(key[None])) if tokenize else choice)
        tensors = self._encoded(chosen)
        if self.preserves and self.encoding.preserved:
            plain = self._encoded(list(map(self.encoding.preserved, chosen)))
            tensors.update({PRESERVED + name: tensor for name, tensor in plain.items()})
        return tensors

    def _encoded(self, captions: list[str]) -> dict[str, Tensor]:
        """Returns the tokens of captions, or if they are keys, the stored embeddings."""
        tokenize = self.encoding.tokenizers
        return tokenize(captions) if tokenize else _stacked([self.encoding.store.read(key) for key in captions])


def _stacked(rows: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    stacks = {name: torch.stack([row[name] for row in rows]) for name in rows[0] if name != TEXT}
    return {**padded([row[TEXT] for row in rows]), **stacks} if TEXT in rows[0] else stacks
