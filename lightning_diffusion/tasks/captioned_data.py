"""The data module of the text-to-image recipes."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from lightning_diffusion.config.build import Fraction
from lightning_diffusion.data.captioned.buckets import BucketOrder, Framing, Interpolation, Size
from lightning_diffusion.data.captioned.encoding import encode_captions, encode_pictures
from lightning_diffusion.data.captioned.examples import Augmentation, CaptionedExamples, Encoding
from lightning_diffusion.data.captioned.items import Item, Tolerance, check_records
from lightning_diffusion.data.captioned.layouts import find_records
from lightning_diffusion.data.captioned.records import Reading
from lightning_diffusion.data.captioned.square_crops import SquareCrops
from lightning_diffusion.data.labelled.source import LabelledDataset
from lightning_diffusion.data.stream import Examples, Order
from lightning_diffusion.data.tensor_store import TensorStore
from lightning_diffusion.diffusion.randomness import shuffled
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.cache import digest
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.files.text import check_encoding
from lightning_diffusion.models.autoencoder import Autoencoder
from lightning_diffusion.models.text_encoder import TextEncoder
from lightning_diffusion.tasks.text_to_image import TextToImageModule
from lightning_diffusion.training.datamodule import DiffusionData, hold_out, shaped

log = logging.getLogger(__name__)

_PREVIEW_PROMPTS = 16


class CaptionedData(DiffusionData):
    """Without a `root`, captioned digits. docs/captioned-data.md describes the layouts and every argument."""

    free_keys = (*DiffusionData.free_keys, "skip_uncaptioned")

    threads: int | None = None  # that check the pictures; None: one for each core
    assumed = False  # whether it stands for pictures of every bucket, and reads none

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        batch_size: PositiveInt = 32,
        num_workers: NonNegativeInt = 0,
        resolution: PositiveInt | None = None,
        buckets: bool = False,
        bucket_step: PositiveInt | None = None,
        bucket_min: PositiveInt | None = None,
        bucket_max: PositiveInt | None = None,
        bucket_no_upscale: bool = False,
        interpolation: Interpolation = "lanczos",
        flip: bool = False,
        random_crop: bool = False,
        caption_dropout: Fraction = 0.0,
        shuffle_tags: bool = False,
        keep_tokens: NonNegativeInt = 0,
        tag_dropout: Fraction = 0.0,
        caption_column: str | None = None,
        image_column: str = "image",
        caption_lines: Literal["first", "all"] = "first",
        default_caption: str | None = None,
        encoding: str | None = None,
        skip_unreadable: bool = False,
        skip_uncaptioned: bool = False,
        cache_latents: bool | None = None,
        cache_text: bool | None = None,
        val_size: NonNegativeFloat = 0.05,
        val_max: PositiveInt = 256,
        seed: int = 0,
    ) -> None:
        super().__init__(root, batch_size, num_workers, seed)
        check_encoding(encoding)
        self.resolution, self.val_size, self.val_max = resolution, val_size, val_max
        self.cache_latents, self.cache_text = cache_latents, cache_text
        self.reading = Reading(
            caption_column=caption_column, image_column=image_column, caption_lines=caption_lines, encoding=encoding
        )
        self.tolerance = Tolerance(default_caption, skip_unreadable, skip_uncaptioned)
        self.augmentation = Augmentation(
            flip=flip,
            random_crop=random_crop,
            caption_dropout=caption_dropout,
            shuffle_tags=shuffle_tags,
            keep_tokens=keep_tokens,
            tag_dropout=tag_dropout,
        )
        self._bucket_sizes = bucket_step, bucket_min, bucket_max
        self._framing = Framing(
            resolution=0, buckets=buckets, no_upscale=bucket_no_upscale, interpolation=interpolation
        )
        self.encoding = Encoding(TensorStore(cache_folder() / "encoded-1"))
        self.layout = ""
        if cache_latents and random_crop:
            raise UserError("A cache would freeze data.random_crop. Set data.cache_latents=false, or leave it out.")
        if cache_text and self.augmentation.rewrites_captions:
            raise UserError(
                "A cache would freeze the tags' order and dropout. Set data.cache_text=false, or leave it out."
            )

    @cached_property
    def framing(self) -> Framing:
        """The defaults scale kohya's for 512 px: steps of 64, and sides from 256 to 1,024."""
        side, (step, smallest, largest) = self.resolution or 16, self._bucket_sizes
        step = step or min(64, 2 ** max(0, side.bit_length() - 3))
        return replace(
            self._framing, resolution=side, step=step, smallest=smallest or side // 2, largest=largest or 2 * side
        )

    @cached_property
    def items(self) -> tuple[list[Item], list[Item]]:
        """The dataset's own training and validation splits."""
        found = find_records(self.root, self.reading)
        self.layout, where = found.layout, self.root and str(self.root.absolute())
        if not found.train:
            raise UserError(f"data.root={self.root} has no training pictures.")
        train, val = (
            check_records(records, self.framing, self.tolerance, digest(where, name), self.threads)
            for name, records in (("train", found.train), ("val", found.val))
        )
        return train, val

    def held_out(self, count: int) -> tuple[Sequence[int], Sequence[int]]:
        """A set too small to spare a whole example, as DreamBooth's are, keeps them all."""
        train, val = hold_out(count, self.val_size if self.val_size * count >= 1 else 0, self.val_max)
        return train.tolist(), val.tolist()

    def open(self) -> tuple[Examples, Examples | None]:
        train, val = self.items
        if val:
            val = [val[index] for index in shuffled(0, "validation", len(val))[: self.val_max].tolist()]
        else:
            train, val = ([train[index] for index in indices] for indices in self.held_out(len(train)))
        training = CaptionedExamples(train, self.framing, self.encoding, self.augmentation, repeat=True)
        return training, CaptionedExamples(val, self.framing, self.encoding) if val else None

    @property
    def training_items(self) -> Sequence[Item]:
        return cast(CaptionedExamples, self.splits[0]).items

    def order(self, global_batch: int, start: int) -> Order:
        buckets: dict[Size, list[int]] = defaultdict(list)
        for index in self.splits[0].indices:
            buckets[self.training_items[index].bucket].append(index)
        return BucketOrder([buckets[size] for size in sorted(buckets)], self.seed, global_batch, start)

    @property
    def validation_batch_size(self) -> int:
        return 1 if self.framing.buckets else self.batch_size

    def summary(self) -> str:
        (train, val), items = self.splits, self.training_items
        repeated = f" ({len(train.indices):,} with repeats)" if len(train.indices) != len(items) else ""
        found = f"{len(items):,} training{repeated} and {len(val.indices) if val else 0:,} validation examples"
        counts = Counter(item.bucket for item in items)
        sizes = ", ".join(f"{width}×{height}: {count:,}" for (width, height), count in sorted(counts.items()))
        if self.root is None:
            return (
                f'Using the built-in digits ({found}, captioned as in "the digit seven"). '
                "Add data.root=<folder> to train on your own captioned images."
            )
        return f"Using {self.root} ({self.layout}): {found}. Buckets: {sizes}."

    def fingerprint(self) -> str:
        items = self.training_items
        content = digest([(item.content, item.bucket, item.captions, item.repeats) for item in items])
        return f"{len(items):,} examples at {self.framing.resolution} px with fingerprint {content[:12]}"

    def sample_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        if configured.get("prompts") or self.assumed:
            return dict(configured)
        captions = list(dict.fromkeys(item.captions[0] for item in self.training_items))
        return {**configured, "prompts": captions[:_PREVIEW_PROMPTS]}

    def reference(self, autoencoder: str | None) -> LabelledDataset:
        return LabelledDataset(self.layout, SquareCrops(self.items[0], self.framing.resolution))

    def setup(self, stage: str) -> None:
        if self.trainer:
            self.encode_for(cast(TextToImageModule, self.trainer.lightning_module), self.trainer.strategy.root_device)

    def all_items(self) -> list[Item]:
        return [item for split in self.splits if split for item in cast(CaptionedExamples, split).items]

    def assume(self) -> None:  # type: ignore[override]
        self.assumed = True

    def extreme_batches(self, module: TextToImageModule) -> list[Mapping[str, Tensor]]:
        self.check_buckets(module.factor)
        if self.assumed:
            sizes = self.framing.sizes if self.framing.buckets else [self.framing.bucket((1, 1))]
        else:
            sizes = [item.bucket for item in self.training_items]
        extremes = dict.fromkeys(pick(sizes, key=math.prod) for pick in (max, min))
        return [self.batch_of(size, module) for size in extremes]

    def batch_of(self, size: Size, module: TextToImageModule) -> dict[str, Tensor]:
        """The shapes of a batch from one bucket."""
        (width, height), count, config = size, self.batch_size, module.model.config
        tensors = {"sizes": shaped(count, 6, dtype=torch.int64)}
        if self.live_pictures:
            tensors["pixels"] = shaped(count, 3, height, width, dtype=torch.uint8)
        else:
            tensors["moments"] = shaped(count, 2 * config.in_channels, height // module.factor, width // module.factor)
        tokenize = cast(TextEncoder, module.text).tokenize
        if self.live_text(cast(TextEncoder, module.text)):
            return {**tensors, **tokenize([""] * count)}
        tensors["hidden"] = shaped(count, tokenize.length, config.cross_attention_dim)
        if config.addition_embed_type == "text_time":
            added = config.projection_class_embeddings_input_dim
            tensors["pooled"] = shaped(count, added - 6 * config.addition_time_embed_dim)
        return tensors

    @property
    def live_pictures(self) -> bool:
        """Whether they are encoded in every step, and not once."""
        return self.cache_latents is False or self.augmentation.random_crop

    def live_text(self, text: TextEncoder) -> bool:
        if self.cache_text and text.trained:
            raise UserError("A cache would freeze the text encoder being trained. Set data.cache_text=false.")
        return self.cache_text is False or self.augmentation.rewrites_captions or text.trained

    def encode_for(self, module: TextToImageModule, device: torch.device) -> None:
        """Fill the caches with the module's encoders, apart from those that must run in every step."""
        text = cast(TextEncoder, module.text)
        live = self.live_text(text)
        self.check_buckets(module.factor)
        self.encode(
            self.all_items(), None if self.live_pictures else module.autoencoder, None if live else text, device
        )
        self.report_long_captions(text)
        self.encoding.tokenizers = text.tokenize if live else None
        for encoder in module.frozen_networks():  # The model is about to move to the device.
            encoder.unload()

    def report_long_captions(self, text: TextEncoder) -> None:
        tokenizer, limit = text.tokenize.tokenizers[0], text.tokenize.length
        # A token takes at least a byte, which spares tokenizing most captions.
        suspects = [(item, c) for item in self.all_items() for c in item.captions if len(c.encode()) + 2 > limit]
        if cut := [item.name for item, caption in suspects if len(tokenizer(caption).input_ids) > limit]:
            log.warning("%s captions are cut at %s tokens: those of %s.", f"{len(cut):,}", limit, listing(cut, 3))

    def check_buckets(self, factor: int) -> None:
        key, side = (
            ("bucket_step", self.framing.step) if self.framing.buckets else ("resolution", self.framing.resolution)
        )
        if side % factor:
            raise UserError(f"data.{key}={side} must be a multiple of {factor} for this autoencoder.")

    def encode(
        self, items: Sequence[Item], autoencoder: Autoencoder | None, text: TextEncoder | None, device: torch.device
    ) -> None:
        store, pictures, captions = self.encoding.store, 0, 0
        if autoencoder is not None:
            pictures = encode_pictures(items, store, autoencoder, self.framing, self.augmentation.flip, device)
        if text is not None:
            self.encoding.empty_caption, captions = encode_captions(items, store, text, device)
        if pictures or captions:
            log.info("Encoded %s pictures and %s captions into %s", f"{pictures:,}", f"{captions:,}", store.folder)
