"""The latent UNet's data: captioned images, a prepared set, or arrays that the user supplies."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from pydantic import PositiveInt
from torch import Tensor

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.checkpoint.migrate import PreparedStore
from lightning_diffusion.data.captioned.augmentation import Augmentation, SubsetTransform
from lightning_diffusion.data.captioned.buckets import BucketSpec
from lightning_diffusion.data.captioned.encoding import assign_latent_keys
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.data.labelled.source import LabelledDataset
from lightning_diffusion.data.prepared import read_versioned
from lightning_diffusion.data.stream import Examples, Order
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.autoencoder import DEFAULT_AUTOENCODER, Autoencoder, LatentSpace
from lightning_diffusion.models.encoders.text import AnyTextEncoder
from lightning_diffusion.recipes.text_to_image.datamodule import CaptionedData
from lightning_diffusion.recipes.text_to_image.latent_unet import prepared
from lightning_diffusion.recipes.text_to_image.latent_unet.module import LatentUNetModule
from lightning_diffusion.recipes.text_to_image.latent_unet.prepare import prepare_captioned, refuse_frozen
from lightning_diffusion.recipes.text_to_image.latent_unet.supplied import SuppliedArrays, SuppliedExamples, find_array
from lightning_diffusion.recipes.text_to_image.module import TextToImageModule
from lightning_diffusion.training.datamodule import DiffusionData

DEFAULT_TEXT_ENCODER = "google/flan-t5-base"


class LatentUNetData(CaptionedData):
    """Reads captioned images, a prepared set or supplied arrays, whichever `root` holds."""

    _encoders: Mapping[str, str] = dict.fromkeys(("autoencoder", "text_encoder"), "miniature")

    @cached_property
    def arrays(self) -> SuppliedArrays | None:
        if self.root is None or not find_array(self.root, "latents"):
            return None
        self._refuse_changes()
        if self.augmentation.flip or self.bucketing.buckets:
            raise UserError("data.flip and data.buckets need pictures, and data.root holds latents.")
        return SuppliedArrays(self.root)

    @cached_property
    def marker(self) -> prepared.EncodedMarker | None:
        """The contents of a prepared set's `encoded.json`, or None for other kinds of data."""
        root = self.root
        if root is None or self.arrays or not ((root / prepared.NAME).is_file() or (root / prepared.STORE).is_dir()):
            return None
        marker = read_versioned(root / prepared.NAME, prepared.EncodedMarker)
        if marker is None:
            raise UserError(f"{root} is unfinished. Run `prepare` again to finish it.")
        self._refuse_changes()
        if self.resolution not in (None, marker.framing.resolution):
            raise UserError(
                f"data.resolution={self.resolution}, but {root} was prepared at {marker.framing.resolution}."
            )
        if self.augmentation.flip and len(marker.train[0].latents) < 2:
            raise UserError("data.flip cannot mirror latents. Give data.flip=true to `prepare` too.")
        if self.bucketing.buckets and not marker.framing.buckets:
            raise UserError("data.buckets cannot reshape latents. Give data.buckets=true to `prepare`.")
        self.layout = "prepared"
        self.encoding.store = PreparedStore(root / prepared.STORE, remedy="Running `prepare` again mends it.")
        self.encoding.empty_caption = marker.empty_caption
        return marker

    def _refuse_changes(self) -> None:
        refuse_frozen(self)
        if self.augmentation.trigger or self.augmentation.keep_tokens_separator:
            raise UserError("data.trigger and data.keep_tokens_separator change captions. Give them to `prepare`.")

    @cached_property
    def framing(self) -> BucketSpec:
        return self.marker.framing if self.marker else super().framing

    @cached_property
    def items(self) -> tuple[list[Item], list[Item]]:
        return self.marker.items(self.encoding.store) if self.marker else super().items

    def open(self) -> tuple[Examples, Examples | None]:
        if not self.arrays:
            return super().open()
        train, val = self.held_out(len(self.arrays.latents), self.arrays.hashes)
        training = SuppliedExamples(self.arrays, train, self.augmentation.caption_dropout)
        return training, SuppliedExamples(self.arrays, val) if val else None

    def order(self, global_batch: int, start: int) -> Order:
        return DiffusionData.order(self, global_batch, start) if self.arrays else super().order(global_batch, start)

    def summary(self) -> str:
        if not (arrays := self.arrays):
            return super().summary()
        train, val = self.splits
        return (
            f"Using {self.root} (supplied arrays): {len(train.indices):,} training and "
            f"{len(val.indices) if val else 0:,} validation latents of {arrays.latents.shape[1:]}, "
            f"with embeddings of {arrays.null.shape}."
        )

    def fingerprint(self) -> str:
        if not self.arrays:
            return super().fingerprint()
        indices = self.splits[0].indices
        return f"{len(indices):,} examples with fingerprint {digest(self.arrays.fingerprint(), indices)[:12]}"

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        if self.arrays:
            return self._supplied_settings(self.arrays, configured)
        if self.marker:
            return self._prepared_settings(self.marker, configured)
        names = {key: configured.get(key) or usual for key, usual in self._encoders.items()}
        autoencoder = Autoencoder(names["autoencoder"])
        channels, factor = autoencoder.geometry
        self.resolution = self.resolution or 8 * factor
        width = AnyTextEncoder(names["text_encoder"], configured["max_tokens"]).config.hidden_size
        sizes = {"channels": channels, "factor": factor, "text_width": width, "resolution": self.resolution}
        return {**configured, **names, **sizes, **_scale(autoencoder.latent_space())}

    def _prepared_settings(self, marker: prepared.EncodedMarker, configured: Mapping[str, Any]) -> dict[str, Any]:
        names = {"autoencoder": marker.latent_space.autoencoder, "text_encoder": marker.text_encoder}
        sizes = {key: getattr(marker, key) for key in ("channels", "factor", "text_width", "max_tokens")}
        for key, name in names.items():
            names[key] = configured.get(key) or name
        return {**configured, **names, **sizes, "resolution": marker.framing.resolution, **_scale(marker.latent_space)}

    def _supplied_settings(self, arrays: SuppliedArrays, configured: Mapping[str, Any]) -> dict[str, Any]:
        autoencoder = Autoencoder(configured["autoencoder"]) if configured.get("autoencoder") else None
        (_, channels, height, width), (tokens, text_width) = arrays.latents.shape, arrays.null.shape
        factor = autoencoder.geometry[1] if autoencoder else 1
        self._picture = {"width": width * factor, "height": height * factor}
        sizes = {"channels": channels, "factor": factor, "text_width": text_width, "max_tokens": tokens}
        scale = _scale(autoencoder.latent_space()) if autoencoder else {}
        return {**scale, **configured, **sizes, "resolution": min(height, width) * factor, "supplied_embeddings": True}

    def sample_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._picture, **configured} if self.arrays else super().sample_settings(configured)

    def encode_for(self, module: TextToImageModule, device: torch.device) -> None:
        if self.arrays:
            cast(LatentUNetModule, module).null_embedding.copy_(torch.tensor(self.arrays.null.tolist()))
        elif self.marker:
            self._refuse_other_encoders(self.marker, module.hparams)
        else:
            super().encode_for(module, device)

    def _refuse_other_encoders(self, marker: prepared.EncodedMarker, settings: Mapping[str, Any]) -> None:
        for key, name in (("autoencoder", marker.latent_space.autoencoder), ("text_encoder", marker.text_encoder)):
            if settings[key] not in (None, name) and not _has_encoded(marker, key, settings[key]):
                raise UserError(f"{self.root} was encoded by {name}, and model.{key}={settings[key]} is another model.")

    def cache_bytes(self, module: TextToImageModule) -> int:
        return 0 if self.arrays or self.marker else super().cache_bytes(module)

    def reference(self, autoencoder: str | None) -> LabelledDataset:
        encoded = self.arrays or self.marker
        return DiffusionData.reference(self, autoencoder) if encoded else super().reference(autoencoder)

    def assume(self, resolution: PositiveInt, autoencoder: str, text_encoder: str) -> None:  # type: ignore[override]
        super().assume()
        self.resolution = self.resolution or resolution
        self._encoders = {"autoencoder": autoencoder, "text_encoder": text_encoder}

    def extreme_batches(self, module: TextToImageModule) -> list[Mapping[str, Tensor]]:
        return DiffusionData.extreme_batches(self, module) if self.arrays else super().extreme_batches(module)

    @classmethod
    def prepare_dataset(
        cls,
        source: Path,
        out: Path,
        device: torch.device,
        autoencoder: str = DEFAULT_AUTOENCODER,
        text_encoder: str = DEFAULT_TEXT_ENCODER,
        max_tokens: PositiveInt = 77,
        **options: Any,
    ) -> None:
        prepare_captioned(source, out, device, autoencoder, text_encoder, max_tokens, options)


def _has_encoded(marker: prepared.EncodedMarker, key: str, name: str) -> bool:
    """Returns whether the encoder `name` made the set. Its keys hash the weights, so a moved encoder matches."""
    if key == "text_encoder":
        return AnyTextEncoder(name, marker.max_tokens).storage_key("") == marker.empty_caption
    first = marker.train[0]
    return first.latents[0] in assign_latent_keys(
        [first.item()], Autoencoder(name), SubsetTransform(marker.framing, Augmentation())
    )


def _scale(space: LatentSpace) -> dict[str, Any]:
    return {"latent_scale": list(space.scale), "latent_shift": list(space.shift)}
