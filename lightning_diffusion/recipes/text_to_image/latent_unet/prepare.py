"""Encoding captioned images into a prepared set of latents and text embeddings."""

import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_diffusion.checkpoint.migrate import PreparedStore
from lightning_diffusion.config.build import checked
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.data.prepared import PreparedSet
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.autoencoder import Autoencoder
from lightning_diffusion.models.encoders.text import AnyTextEncoder
from lightning_diffusion.models.pretrained import lasting_name
from lightning_diffusion.recipes.text_to_image.datamodule import CaptionedData
from lightning_diffusion.recipes.text_to_image.latent_unet import prepared

log = logging.getLogger(__name__)

_FOR_TRAINING = {"batch_size", "caption_dropout", "cache_latents", "cache_text", "val_size", "val_max", "seed"}


def prepare_captioned(
    source: Path,
    out: Path,
    device: torch.device,
    autoencoder: str,
    text_encoder: str,
    max_tokens: int,
    options: Mapping[str, Any],
) -> None:
    """Encodes what `out` lacks, then lists the examples. Run again after an edit, it encodes only what changed."""
    destination = PreparedSet(out / prepared.NAME, prepared.EncodedMarker, [prepared.STORE])
    earlier = destination.earlier
    options = checked(CaptionedData, {"resolution": 256, **options}, "data.")
    if misplaced := sorted(options.keys() & _FOR_TRAINING):
        raise UserError(f"data.{misplaced[0]} does nothing here. Give it to `train`.")
    data = CaptionedData(source, **{**options, "val_size": 0, "val_max": sys.maxsize})
    data.threads = options.get("num_workers")
    refuse_frozen(data)
    train, val = data.items
    if earlier:
        _refuse_another_set(earlier, [*train, *val], source, out)
    log.info(data.summary())
    pictures, text = Autoencoder(autoencoder), AnyTextEncoder(text_encoder, max_tokens)
    channels, factor = pictures.geometry
    data.check_buckets(factor)
    data.report_long_captions(text)
    data.encoding.store = PreparedStore(out / prepared.STORE, data.threads)
    with destination:
        data.encoding.store.verify(earlier.stored_keys() if earlier else [])
        data.encode([*train, *val], pictures, text, device)
        index = prepared.EncodedMarker(
            framing=data.framing,
            latent_space=pictures.latent_space(),
            channels=channels,
            factor=factor,
            text_encoder=lasting_name(text_encoder),
            text_width=text.config.hidden_size,
            max_tokens=text.tokenize.length,
            empty_caption=data.encoding.empty_caption,
            train=[prepared.EncodedItem.of(item, source) for item in train],
            val=[prepared.EncodedItem.of(item, source) for item in val],
        )
        destination.mark(index, indent=None)
    if earlier and earlier.examples() != index.examples():
        log.info("The set in %s has changed, so a run on it resumes only with allow_changes.", out)
    log.info("Prepared %s examples. Train on them with data.root=%s", f"{len(train) + len(val):,}", out)


def _refuse_another_set(earlier: prepared.EncodedMarker, items: Sequence[Item], source: Path, out: Path) -> None:
    if {entry.content for entry in [*earlier.train, *earlier.val]}.isdisjoint(item.content for item in items):
        raise UserError(
            f"out={out} holds a set with none of the pictures of {source}. "
            f"Choose another out=, or delete {out / prepared.NAME} to replace it."
        )


def refuse_frozen(data: CaptionedData) -> None:
    if data.source.subsets or data.source.is_masked:
        raise UserError(
            "Encoded examples keep neither masks nor a TOML file's subsets. Train on the pictures themselves."
        )
    if data.smaller_resolutions or data.bucketing.fixed_size:
        raise UserError(
            "Encoded examples take one data.resolution and no data.fixed_size. Train on the pictures themselves."
        )
    if data.augmentation.random_crop or data.augmentation.rewrites_captions:
        raise UserError(
            "data.random_crop, data.shuffle_tags and data.tag_dropout cannot act on encoded examples. "
            "Train on the pictures themselves."
        )
