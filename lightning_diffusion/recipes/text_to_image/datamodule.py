"""The data module of the text-to-image recipes."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Annotated, Any, cast

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.cache.tensor_store import encoded_cache
from lightning_diffusion.config.build import Fraction, Side
from lightning_diffusion.data.captioned.augmentation import Augmentation, SubsetTransform
from lightning_diffusion.data.captioned.buckets import (
    Bucketing,
    BucketOrder,
    BucketSpec,
    Interpolation,
    side_of_area,
)
from lightning_diffusion.data.captioned.captions import mentions, with_placeholder_filled
from lightning_diffusion.data.captioned.encoding import (
    assign_caption_keys,
    assign_latent_keys,
    caption_bytes,
    cut_captions,
    encode_pictures,
    latent_bytes,
)
from lightning_diffusion.data.captioned.examples import PRESERVED, CaptionedExamples, Encoding
from lightning_diffusion.data.captioned.folder import SIDECARS
from lightning_diffusion.data.captioned.items import Item, RecordCheck, SkipPolicy, hashes_of
from lightning_diffusion.data.captioned.prompt_file import as_prompt_lines, read_prompts, report_unused
from lightning_diffusion.data.captioned.records import CaptionLines, ReaderOptions
from lightning_diffusion.data.captioned.references import ReferenceSizing, Size
from lightning_diffusion.data.captioned.sidecars import unread_files, what_was_sought
from lightning_diffusion.data.captioned.source import CaptionedSource, updated
from lightning_diffusion.data.captioned.square_crops import SquareCrops
from lightning_diffusion.data.history import History
from lightning_diffusion.data.labelled.source import LabelledDataset
from lightning_diffusion.data.splitting import report_leaks
from lightning_diffusion.data.stream import Examples, Order
from lightning_diffusion.data.twins import ExampleHashes
from lightning_diffusion.diffusion.randomness import shuffled
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.text import check_encoding
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.encoders.text import PromptEncoder, TextEncoder
from lightning_diffusion.recipes.text_to_image.module import TextToImageModule
from lightning_diffusion.recipes.text_to_image.output_preservation import preserved_captions, preserves
from lightning_diffusion.recipes.text_to_image.prior_preservation import ClassImages
from lightning_diffusion.runtime.ragged import SLOTS, reference_name
from lightning_diffusion.training.datamodule import DiffusionData, shaped
from lightning_diffusion.training.weights import frozen_networks

log = logging.getLogger(__name__)

_PREVIEW_PROMPTS = 16
_COUNTED_TAGS = 1000


class CaptionedData(DiffusionData):
    """Reads captioned images in any of the layouts of docs/captioned-data.md.

    Args:
        root: A folder, a kohya or musubi-tuner TOML file, or a Hub dataset; by default the built-in captioned digits.
        batch_size: The examples on each device. The default shrinks to fit a small dataset.
        num_workers: The data loader's processes. Their number does not affect the results.
        resolution: The side of the square images in pixels, and about the area of buckets; by default the model's.
            With a list, each image is trained at each size, and validation and previews use the largest.
        fixed_size: The width and height to which every image is cropped, in the place of squares or buckets.
        buckets: Turns on aspect ratio bucketing, as in kohya's scripts.
        bucket_step: The step of a bucket's sides; 64 by default, and less below 256 px.
        bucket_min: The shortest side of a bucket; by default half of the resolution.
        bucket_max: The longest side of a bucket; by default twice the resolution.
        bucket_no_upscale: Only shrinks images, and rounds their sides down to a multiple of the step.
        interpolation: The filter that resizes images.
        flip: Flips each image horizontally with probability ½.
        random_crop: Crops at a random place instead of the centre, so that latents cannot be cached.
        trigger: A word that every caption gets: in the place of `[trigger]`, or else at its start unless it has it.
        caption_dropout: The fraction of captions replaced by the empty one, for classifier-free guidance.
        shuffle_tags: Shuffles a caption's comma-separated tags.
        keep_tokens: How many leading tags are neither shuffled nor dropped.
        keep_tokens_separator: In a caption that has it, such as `|||`, the tags before it are kept instead.
        tag_dropout: The probability of dropping each tag.
        caption_column: A table's caption column; by default the first of `text`, `caption`, `captions` and `prompt`.
        image_column: A table's image column; by default `image`, or `file_name` in a metadata file.
        caption_lines: Reads a caption file's `first` line, its `whole` text, or `all` lines as separate captions.
            By default it is whole for flow transformers and under musubi-tuner's dataset files.
        default_caption: The caption of images without one, such as DreamBooth's instance prompt.
        encoding: The encoding of text files that are neither UTF-8 nor marked, such as `cp1252`.
        skip_unreadable: Lists unreadable images and trains without them.
        skip_uncaptioned: Lists images without a caption and trains without them.
        cache_latents: Whether images are encoded once; by default they are, unless crops are random.
        cache_text: Whether captions are encoded once; by default they are, unless they or their encoder change.
        val_size: How much to hold out if the data has no validation split: a fraction if below 1, else a count.
        val_max: The most validation examples taken by a fraction, or from an existing split.
        masked_loss: Weights the loss by each image's mask or alpha channel.
        mask_root: A folder of masks with the images' names.
        overrides: The keys that win over a TOML file's values. Those that you type join them.
    """

    free_keys = (*DiffusionData.free_keys, "skip_uncaptioned", "mask_root", "overrides", "prior_root")

    class_images: ClassImages | None = None  # in the fine-tuning recipes
    class_word: str | None = None  # likewise
    threads: int | None = None  # How many threads check the images; by default one for each core.
    assumed = False  # Whether `plan` assumes images of every bucket, and reads none.
    # Whether the text encoder may run in every step. If not, a few variants of each augmented caption are cached.
    can_encode_live, caption_variants = True, 1
    usual_caption_lines: CaptionLines | None = None
    reference_sizing = ReferenceSizing()
    editing_refusal: str | None = "Only FLUX.2 klein and Qwen-Image 2.1 can take reference images."

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        batch_size: PositiveInt = 32,
        num_workers: NonNegativeInt = 0,
        resolution: Side | Annotated[Sequence[Side], Field(min_length=1)] | None = None,
        fixed_size: tuple[Side, Side] | None = None,
        buckets: bool = False,
        bucket_step: PositiveInt | None = None,
        bucket_min: PositiveInt | None = None,
        bucket_max: Annotated[int, Field(gt=0, le=16_384)] | None = None,
        bucket_no_upscale: bool = False,
        interpolation: Interpolation = "lanczos",
        flip: bool = False,
        random_crop: bool = False,
        trigger: Annotated[str, Field(pattern=r"[^\s,]")] | None = None,
        caption_dropout: Fraction = 0.0,
        shuffle_tags: bool = False,
        keep_tokens: NonNegativeInt = 0,
        keep_tokens_separator: str | None = None,
        tag_dropout: Fraction = 0.0,
        caption_column: str | None = None,
        image_column: str = "image",
        caption_lines: CaptionLines | None = None,
        default_caption: str | None = None,
        encoding: str | None = None,
        skip_unreadable: bool = False,
        skip_uncaptioned: bool = False,
        cache_latents: bool | None = None,
        cache_text: bool | None = None,
        val_size: NonNegativeFloat = 0.05,
        val_max: PositiveInt = 256,
        masked_loss: bool = False,
        mask_root: Path | None = None,
        overrides: Sequence[str] = (),
        seed: int = 0,
    ) -> None:
        super().__init__(root, batch_size, num_workers, seed)
        check_encoding(encoding)
        self.val_size, self.val_max = val_size, val_max
        self.cache_latents, self.cache_text = cache_latents, cache_text
        reading = ReaderOptions(
            caption_column=caption_column,
            image_column=image_column,
            caption_lines=caption_lines or self.usual_caption_lines,
            encoding=encoding,
        )
        self.source = CaptionedSource(self.root, reading, masked_loss, mask_root, overrides)
        self.skip_unreadable = skip_unreadable
        self.tolerance = SkipPolicy(default_caption, skip_unreadable, skip_uncaptioned)
        self.augmentation = Augmentation(
            flip=flip,
            random_crop=random_crop,
            caption_dropout=caption_dropout,
            shuffle_tags=shuffle_tags,
            keep_tokens=keep_tokens,
            tag_dropout=tag_dropout,
            trigger=trigger and trigger.strip(),
            keep_tokens_separator=keep_tokens_separator,
        )
        self.bucketing = Bucketing(
            buckets, bucket_step, bucket_min, bucket_max, bucket_no_upscale, interpolation, fixed_size
        )
        self.encoding = Encoding(encoded_cache())
        self.layout = ""
        self.batch_size, self.states_batch_size = self.source.batch_size() or batch_size, bool(self.source.batch_size())
        sides = self.source.resolution() or resolution or (fixed_size and side_of_area(fixed_size))
        if fixed_size and isinstance(resolution, Sequence):
            raise UserError("data.fixed_size is the one size of every image, so data.resolution cannot be a list.")
        *smaller, largest = sorted(set(sides)) if isinstance(sides, Sequence) else [sides]
        self.smaller_resolutions = cast(list[int], smaller)
        self.resolution: int | None = largest
        if cache_latents and self.live_pictures:
            raise UserError("A cache would freeze data.random_crop. Set data.cache_latents=false, or leave it out.")
        if cache_text and self.rewrites_captions and self.can_encode_live:
            raise UserError(
                "A cache would freeze the tags' order and dropout. Set data.cache_text=false, or leave it out."
            )

    def reset(self, history: History) -> None:
        super().reset(history)
        self.source.reading = replace(self.source.reading, history=history)
        if self.class_images:
            self.class_images = replace(self.class_images, items=[])

    @property
    def origin(self) -> str:
        """The dataset's name in the cache."""
        return str(self.root and self.root.absolute())

    @cached_property
    def framing(self) -> BucketSpec:
        return self.framing_for({})

    def framing_for(self, settings: Mapping[str, Any]) -> BucketSpec:
        """Returns the bucket specification, with a subset's `settings` replacing the data module's."""
        framing = updated(self.bucketing, settings).framing(settings.get("resolution") or self.resolution or 16)
        return replace(framing, references=updated(self.reference_sizing, settings))

    def transform_for(self, settings: Mapping[str, Any]) -> SubsetTransform:
        return SubsetTransform(self.framing_for(settings), updated(self.augmentation, settings))

    @property
    def framings(self) -> list[BucketSpec]:
        own = [subset.settings for subset in self.source.subsets if not subset.is_prior] or [{}]
        smaller = [{**settings, "resolution": side} for settings in own for side in self.smaller_resolutions]
        return [self.framing_for(settings) for settings in [*own, *smaller]]

    @property
    def augmentations(self) -> list[Augmentation]:
        return [updated(self.augmentation, subset.settings) for subset in self.source.subsets] or [self.augmentation]

    @property
    def rewrites_captions(self) -> bool:
        return any(augmentation.rewrites_captions for augmentation in self.augmentations)

    @cached_property
    def items(self) -> tuple[list[Item], list[Item]]:
        """The dataset's own training and validation splits."""
        if self.class_images is None and any(subset.is_prior for subset in self.source.subsets):
            raise UserError(f"{self.root} has is_reg, which only the fine-tuning recipes support.")
        found = self.source.find(self.transform_for)
        self.layout = found.layout
        if not found.train:
            raise UserError(f"data.root={self.root} has no training pictures.")
        if self.editing_refusal and any(record.references for record in found.train):
            remedy = "" if self.source.subsets else " data.reference_column=[] reads a table without them."
            raise UserError(f"{self.root} has references. {self.editing_refusal}{remedy}")
        check = RecordCheck(self.framing, self.tolerance, self.history, self.threads, augmentation=self.augmentation)
        if self.root and found.layout == SIDECARS:
            check = replace(check, advice=partial(what_was_sought, self.root), unread=partial(unread_files, self.root))
        return check.items(found.train, self.origin, "train"), check.items(found.val, self.origin, "val")

    def held_out(self, count: int, hashes: Callable[[], ExampleHashes]) -> tuple[Sequence[int], Sequence[int]]:
        """Returns the training and validation indices. A set too small to spare one, as in DreamBooth, keeps all."""
        train, val = self.hold_out(count, hashes, self.val_size if self.val_size * count >= 1 else 0, self.val_max)
        return train.tolist(), val.tolist()

    def open(self) -> tuple[Examples, Examples | None]:
        train, val = self.items
        if val:
            val = [val[index] for index in shuffled(0, "validation", len(val))[: self.val_max].tolist()]
            report_leaks(hashes_of(train), hashes_of(val), range(len(val)), [item.name for item in val].__getitem__)
        elif self.source.subsets:  # An image may be in several, at different sizes.
            distinct = list({item.content: item for item in train}.values())
            sides = self.held_out(len(distinct), partial(hashes_of, distinct))
            contents = [{distinct[index].content for index in indices} for indices in sides]
            train, val = [[item for item in train if item.content in side] for side in contents]
        else:
            sides = self.held_out(len(train), partial(hashes_of, train))
            train, val = ([train[index] for index in indices] for indices in sides)
        train = [*train, *(item for side in self.smaller_resolutions for item in self._at_resolution(train, side))]
        training = CaptionedExamples(train, self.framing, self.encoding, self.augmentation, repeat=True)
        return training, CaptionedExamples(val, self.framing, self.encoding) if val else None

    def _at_resolution(self, items: Sequence[Item], side: int) -> Iterator[Item]:
        """Yields a copy of each item for another resolution, with the other settings of its subset."""
        resized: dict[SubsetTransform | None, SubsetTransform] = {None: self.transform_for({"resolution": side})}
        for subset in self.source.subsets:
            resized[self.transform_for(subset.settings)] = self.transform_for({**subset.settings, "resolution": side})
        bucket = cache(BucketSpec.bucket)
        for item in items:
            transform = resized[item.transform]
            yield replace(item, transform=transform, bucket=bucket(transform.framing, item.size))

    @property
    def training_items(self) -> Sequence[Item]:
        return cast(CaptionedExamples, self.splits[0]).items

    def order(self, global_batch: int, start: int) -> Order:
        buckets: dict[tuple[Size, ...], list[int]] = defaultdict(list)
        items = self.training_items
        for index in self.splits[0].indices:
            buckets[items[index].shapes(self.framing)].append(index)
        return BucketOrder([buckets[size] for size in sorted(buckets)], self.seed, global_batch, start)

    @property
    def validation_batch_size(self) -> int:
        return 1 if any(one.buckets or one != self.framings[0] for one in self.framings) else self.batch_size

    @property
    def _at_one_resolution(self) -> Sequence[Item]:
        """The training items without their copies at smaller resolutions."""
        return self.training_items[: len(self.training_items) // (1 + len(self.smaller_resolutions))]

    def summary(self) -> str:
        (train, val), items = self.splits, self.training_items
        count = len(self._at_one_resolution)
        why = "in an epoch, at all resolutions" if self.smaller_resolutions else "with repeats"
        repeated = f" ({len(train.indices):,} {why})" if len(train.indices) != count else ""
        found = f"{count:,} training{repeated} and {len(val.indices) if val else 0:,} validation examples"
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
        content = digest([(item.content, item.bucket, item.captions, item.repeats, *item.extras) for item in items])
        own = f"{len(items):,} examples at {self.framing.resolution} px with fingerprint {content[:12]}"
        return own + self.class_images.fingerprint() if self.class_images else own

    def validation_fingerprint(self) -> str:
        if not isinstance(held_out := self.splits[1], CaptionedExamples):
            return super().validation_fingerprint()
        facts = ((one, (reference.content for reference in one.references)) for one in held_out.items)
        return digest([(one.content, one.bucket, one.captions, one.mask_content, *others) for one, others in facts])

    def sample_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        settings, prompts, trigger = dict(configured), configured.get("prompts"), self.augmentation.trigger
        if len(sizes := {one.fixed_size for one in self.framings}) == 1 and (size := sizes.pop()):
            settings.update(width=settings.get("width") or size[0], height=settings.get("height") or size[1])
        if not prompts:
            captions = () if self.assumed else dict.fromkeys(str(item.captions[0]) for item in self.training_items)
            return {**settings, "prompts": list(captions)[:_PREVIEW_PROMPTS]} if captions else settings
        lines = read_prompts(Path(prompts), "sample.prompts") if isinstance(prompts, str) else as_prompt_lines(prompts)
        report_unused(lines)
        if trigger:  # Beside prompts that have it, one without it shows what happens to the rest of the model.
            lacking = not any(mentions(line.text, trigger) for line in lines)
            texts = (
                f"{trigger}, {line.text}" if lacking else with_placeholder_filled(line.text, trigger) for line in lines
            )
            lines = [line._replace(text=text) for line, text in zip(lines, texts, strict=True)]
        return {**settings, "prompts": [line.entry for line in lines]}

    def reference(self, autoencoder: str | None) -> LabelledDataset:
        return LabelledDataset(self.layout, SquareCrops(self.items[0], self.framing.resolution))

    def all_items(self) -> list[Item]:
        own = [item for split in self.splits if split for item in cast(CaptionedExamples, split).items]
        return own + self.class_images.items if self.class_images else own

    def assume(self) -> None:  # type: ignore[override]
        self.assumed = True

    def extreme_batches(self, module: TextToImageModule) -> list[Mapping[str, Tensor]]:
        self.check_buckets(module.side_multiple)
        shapes = self.trained_shapes()
        extremes = dict.fromkeys(pick(shapes, key=lambda sizes: sum(map(math.prod, sizes))) for pick in (max, min))
        prior = {}
        if preserves(module, self.class_word):
            prior = {PRESERVED + name: tensor for name, tensor in self.text_of(module).items()}
        if self.class_images and self.class_images.is_used:
            square = self.batch_of(replace(self.framing, buckets=False).bucket((1, 1)), module)
            prior |= {f"prior.{name}": tensor for name, tensor in square.items()}
        return [{**self.batch_of(size, module, references), **prior} for size, *references in extremes]

    def trained_shapes(self) -> list[tuple[Size, ...]]:
        """Returns the sizes of each example's image and references, or if the data is assumed, of each bucket."""
        if self.assumed:
            return [(size,) for one in self.framings for size in (one.sizes if one.buckets else [one.bucket((1, 1))])]
        return [item.shapes(self.framing) for item in self.training_items]

    def cache_bytes(self, module: TextToImageModule) -> int:
        text, usual, size = cast(PromptEncoder, module.text), SubsetTransform(self.framing, self.augmentation), 0
        items = [(item, (item.transform or usual).augmentation) for item in self.all_items()]
        if not self.live_pictures:
            buckets = (size for item, one in items for size in item.shapes(self.framing) * (1 + one.flip))
            size += latent_bytes(buckets, *module.latent_geometry)
        if not self.live_text(text):
            text.stored_dtype = module.text_dtype(module.trainer.precision)
            fixed = {caption for item, one in items if not one.rewrites_captions for caption in item.captions}
            rewritten = [caption for item, one in items if one.rewrites_captions for caption in item.captions]
            size += caption_bytes(sorted(fixed), text) + self.caption_variants * caption_bytes(rewritten, text)
        return size

    def batch_of(self, size: Size, module: TextToImageModule, references: Sequence[Size] = ()) -> dict[str, Tensor]:
        """Returns placeholder tensors with the shapes of a batch from one bucket."""
        count, (channels, factor) = self.batch_size, module.latent_geometry
        tensors = {"sizes": shaped(count, 6, dtype=torch.int64), **self.text_of(module)}
        if self.source.is_masked:
            tensors["loss_mask"] = shaped(count, 1, size[1], size[0], dtype=torch.uint8)
        prefixes = ["", *(f"{reference_name(number)}." for number in range(len(references)))]
        for prefix, (width, height) in zip(prefixes, [size, *references], strict=True):
            if self.live_pictures:
                tensors[f"{prefix}pixels"] = shaped(count, 3, height, width, dtype=torch.uint8)
            else:
                tensors[f"{prefix}moments"] = shaped(count, 2 * channels, height // factor, width // factor)
        if references:
            tensors[SLOTS] = torch.tensor([range(1, len(references) + 1)] * count)
        return tensors

    def text_of(self, module: TextToImageModule) -> dict[str, Tensor]:
        """Returns tensors with the shapes of a batch's tokens or text embeddings."""
        text = cast(TextEncoder, module.text)
        if self.live_text(text):
            return text.tokenize([""] * self.batch_size)
        return text.batch_shapes(self.batch_size, module.model.config)

    @property
    def live_pictures(self) -> bool:
        """Whether images are encoded in every step, instead of once into the cache."""
        return self.cache_latents is False or any(one.random_crop for one in self.augmentations)

    def live_text(self, text: PromptEncoder) -> bool:
        if self.cache_text and text.trained:
            raise UserError("A cache would freeze the text encoder being trained. Set data.cache_text=false.")
        return self.cache_text is False or self.rewrites_captions or text.trained

    def encode_for(self, module: TextToImageModule, device: torch.device) -> None:
        """Fills the caches with the module's encoders, apart from those that must run in every step."""
        text = cast(PromptEncoder, module.text)
        if self.class_images and self.class_images.is_used:
            self._add_class_images(self.class_images, module, device)
        self.check_buckets(module.side_multiple)
        text.stored_dtype = module.text_dtype(self.precision.precision)
        cast(CaptionedExamples, self.splits[0]).preserves = preserves(module, self.class_word)
        self.fill_cache(module, device)
        self.report_long_captions(text)
        self.encoding.tokenizers = cast(TextEncoder, text).tokenize if self.live_text(text) else None
        module.prepare_sampling([module.sampling(), *(own for _, own in module.own_previews())], device)
        for encoder in frozen_networks(module):  # The model is about to move to the device.
            encoder.unload()
        if self.class_images:  # The metadata of a fine-tuned model's exports counts its examples and tags.
            captions = (caption for item in self._at_one_resolution for caption in item.captions)
            tags = Counter(filter(None, (tag.strip().lower() for caption in captions for tag in caption.split(","))))
            module.run.notes.update(examples=len(self.splits[0].indices), tags=dict(tags.most_common(_COUNTED_TAGS)))

    def _add_class_images(self, class_images: ClassImages, module: TextToImageModule, device: torch.device) -> None:
        items = class_images.items = [*class_images.given, *self.draw_class_images(module, device)]
        prior = CaptionedExamples(items, self.framing, self.encoding, self.augmentation, repeat=True)
        cast(CaptionedExamples, self.splits[0]).prior = prior
        log.info("Using %s class pictures for prior preservation.", len(items))

    def draw_class_images(self, module: TextToImageModule, device: torch.device) -> list[Item]:
        """Returns the class images that the base draws in addition to the given ones."""
        return []

    def fill_cache(self, module: TextToImageModule, device: torch.device) -> None:
        text = cast(PromptEncoder, module.text)
        encoders = None if self.live_pictures else module.codec.autoencoder, None if self.live_text(text) else text
        self.encode(self.all_items(), *encoders, device)
        if cast(CaptionedExamples, self.splits[0]).preserves:
            self.encoding.preserved = preserved_captions(self, encoders[1], device)

    def report_long_captions(self, text: PromptEncoder) -> None:
        tokenizer, limit = text.token_limit()
        if limit and (cut := cut_captions(self.all_items(), tokenizer, limit, self.origin)):
            log.warning("%s captions are cut at %s tokens: those of %s.", f"{len(cut):,}", limit, fault_list(cut))

    def check_buckets(self, factor: int) -> None:
        for framing in self.framings:
            key, side = ("bucket_step", framing.step) if framing.buckets else ("resolution", framing.resolution)
            if side % factor:
                raise UserError(f"data.{key}={side} must be a multiple of {factor} for this autoencoder.")
            if framing.fixed_size and any(side % factor for side in framing.fixed_size):
                size = "×".join(map(str, framing.fixed_size))
                raise UserError(
                    f"The sides of the fixed size {size} must be multiples of {factor} for this autoencoder."
                )

    def encode(
        self, items: Sequence[Item], autoencoder: Autoencoder | None, text: PromptEncoder | None, device: torch.device
    ) -> None:
        store, usual, pictures, captions = self.encoding.store, SubsetTransform(self.framing, self.augmentation), 0, 0
        latents, texts, size = {}, {}, 0
        if autoencoder is not None:
            latents = assign_latent_keys(items, autoencoder, usual)
            if missing := store.lacking(latents):
                size += latent_bytes((latents[key][0].bucket for key in missing), *autoencoder.geometry)
        if text is not None:
            keys = assign_caption_keys(items, text, usual, self.caption_variants, self.origin)
            self.encoding.empty_caption, texts = keys[""], {key: caption for caption, key in keys.items()}
            size += caption_bytes([texts[key] for key in store.lacking(texts)], text)
        store.require_space(size)
        if autoencoder is not None:
            pictures = encode_pictures(latents, store, autoencoder, usual, device)
            autoencoder.unload()  # A large text encoder may need all of the GPU's memory.
        if text is not None:
            captions = store.fill(texts, str, partial(text.encode, device=device), "Encoding captions")
        self.refuse_unreadable(list(store.unreadable.values()))
        if pictures or captions:
            log.info("Encoded %s pictures and %s captions into %s", f"{pictures:,}", f"{captions:,}", store.folder)
