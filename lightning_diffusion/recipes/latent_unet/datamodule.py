"""The latent UNet's data: captioned pictures, a prepared set, or arrays that the user supplies."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from pydantic import PositiveInt
from torch import Tensor

from lightning_diffusion.data.autoencoder import DEFAULT_AUTOENCODER, Autoencoder, LatentSpace
from lightning_diffusion.data.cache import digest
from lightning_diffusion.data.captioned.framing import Framing
from lightning_diffusion.data.captioned.items import Item
from lightning_diffusion.data.examples import Examples
from lightning_diffusion.data.manifest import read_versioned
from lightning_diffusion.data.source import Dataset
from lightning_diffusion.data.store import Store
from lightning_diffusion.data.stream import Order
from lightning_diffusion.data.text_encoder import AnyTextEncoder
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.recipes.latent_unet import prepared
from lightning_diffusion.recipes.latent_unet.module import LatentUNetModule
from lightning_diffusion.recipes.latent_unet.prepare import prepare_captioned, refuse_frozen
from lightning_diffusion.recipes.latent_unet.supplied import SuppliedArrays, SuppliedExamples, find_array
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.text_data import CaptionedData
from lightning_diffusion.training.text_module import TextToImageModule

log = logging.getLogger(__name__)

DEFAULT_TEXT_ENCODER = "google/flan-t5-base"


class LatentUNetData(CaptionedData):
    """Opens whichever of the three kinds `root` holds."""

    _encoders: Mapping[str, str] = dict.fromkeys(("autoencoder", "text_encoder"), "miniature")

    def __new__(cls, root: str | Path | None = None, **options: Any) -> Any:
        if cls is LatentUNetData and root is not None:
            if find_array(Path(root), "latents"):
                return super().__new__(SuppliedData)
            if (Path(root) / prepared.NAME).is_file() or (Path(root) / prepared.STORE).is_dir():
                return super().__new__(PreparedData)
        return super().__new__(cls)

    def assume(self, resolution: PositiveInt, autoencoder: str, text_encoder: str) -> None:  # type: ignore[override]
        super().assume()
        self.resolution = self.resolution or resolution
        self._encoders = {"autoencoder": autoencoder, "text_encoder": text_encoder}

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        names = {key: configured.get(key) or usual for key, usual in self._encoders.items()}
        if self.root is not None and (stand_ins := [f"model.{key}" for key in names if not configured.get(key)]):
            log.warning("A miniature stands in for %s. Name real ones for real results.", " and ".join(stand_ins))
        autoencoder = Autoencoder(names["autoencoder"])
        channels, factor = autoencoder.geometry
        self.resolution = self.resolution or 8 * factor
        width = AnyTextEncoder(names["text_encoder"], configured["max_tokens"]).config.hidden_size
        sizes = {"channels": channels, "factor": factor, "text_width": width, "resolution": self.resolution}
        return {**configured, **names, **sizes, **_scale(autoencoder.latent_space())}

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


class PreparedData(LatentUNetData):
    @cached_property
    def index(self) -> prepared.Prepared:
        root = cast(Path, self.root)
        index = read_versioned(root / prepared.NAME, prepared.Prepared)
        if index is None:
            raise UserError(f"{root} is unfinished. Run `prepare` again to finish it.")
        refuse_frozen(self)
        if self.resolution not in (None, index.framing.resolution):
            raise UserError(
                f"data.resolution={self.resolution}, but {root} was prepared at {index.framing.resolution}."
            )
        if self.augmentation.flip and len(index.train[0].latents) < 2:
            raise UserError("data.flip cannot mirror latents. Give data.flip=true to `prepare` too.")
        if self._framing.buckets and not index.framing.buckets:
            raise UserError("data.buckets cannot reshape latents. Give data.buckets=true to `prepare`.")
        self.layout, self.encoding.store = "prepared", Store(root / prepared.STORE)
        self.encoding.empty_caption = index.empty_caption
        return index

    @cached_property
    def framing(self) -> Framing:
        return self.index.framing

    @cached_property
    def items(self) -> tuple[list[Item], list[Item]]:
        train, val = ([entry.item() for entry in entries] for entries in (self.index.train, self.index.val))
        store = self.encoding.store
        if lost := [item.name for item in [*train, *val] if not all(map(store.has, item.latents + item.embeddings))]:
            raise UserError(f"{store.folder} lacks the files for {listing(lost, 3)}. Run `prepare` again.")
        return train, val

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        index = self.index
        names = {"autoencoder": index.latent_space.autoencoder, "text_encoder": index.text_encoder}
        sizes = {key: getattr(index, key) for key in ("channels", "factor", "text_width", "max_tokens")}
        for key, name in names.items():
            if configured.get(key) not in (None, name):
                log.warning("%s was encoded by %s. model.%s is right only if it is the same.", self.root, name, key)
                names[key] = configured[key]
        return {**configured, **names, **sizes, "resolution": index.framing.resolution, **_scale(index.latent_space)}

    def connect(self, module: TextToImageModule, device: torch.device) -> None:
        """Everything is encoded already."""

    def choose_sources(self, module: TextToImageModule) -> None:
        """Likewise."""

    reference = DiffusionData.reference


class SuppliedData(LatentUNetData):
    @cached_property
    def arrays(self) -> SuppliedArrays:
        refuse_frozen(self)
        if self.augmentation.flip or self._framing.buckets:
            raise UserError("data.flip and data.buckets need pictures, and data.root holds latents.")
        return SuppliedArrays(cast(Path, self.root))

    def open(self) -> tuple[Examples, Examples | None]:
        train, val = self.held_out(len(self.arrays.latents))
        training = SuppliedExamples(self.arrays, train, self.augmentation.caption_dropout)
        return training, SuppliedExamples(self.arrays, val) if val else None

    def extreme_batches(self, module: TextToImageModule) -> list[Mapping[str, Tensor]]:
        cast(LatentUNetModule, module).preview_embeddings = torch.tensor(self.arrays.embeddings[:1].tolist())
        return DiffusionData.extreme_batches(self, module)

    def order(self, global_batch: int, start: int) -> Order:
        return DiffusionData.order(self, global_batch, start)

    def summary(self) -> str:
        (train, val), arrays = self.splits, self.arrays
        return (
            f"Using {self.root} (supplied arrays): {len(train.indices):,} training and "
            f"{len(val.indices) if val else 0:,} validation latents of {arrays.latents.shape[1:]}, "
            f"with embeddings of {arrays.null.shape}."
        )

    def fingerprint(self) -> str:
        indices = self.splits[0].indices
        return f"{len(indices):,} examples with fingerprint {digest(self.arrays.fingerprint(), indices)[:12]}"

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        autoencoder = Autoencoder(configured["autoencoder"]) if configured.get("autoencoder") else None
        (_, channels, height, width), (tokens, text_width) = self.arrays.latents.shape, self.arrays.null.shape
        factor = autoencoder.geometry[1] if autoencoder else 1
        self._picture = {"width": width * factor, "height": height * factor}
        sizes = {"channels": channels, "factor": factor, "text_width": text_width, "max_tokens": tokens}
        scale = _scale(autoencoder.latent_space()) if autoencoder else {}
        return {**scale, **configured, **sizes, "resolution": min(height, width) * factor, "supplied_embeddings": True}

    def sample_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._picture, **configured}

    def connect(self, module: TextToImageModule, device: torch.device) -> None:
        recipe = cast(LatentUNetModule, module)
        recipe.null_embedding.copy_(torch.tensor(self.arrays.null.tolist()))
        if recipe.text is None or not recipe.sample_settings.get("prompts"):
            recipe.preview_embeddings = torch.tensor(self.arrays.embeddings[self.splits[0].indices[:16]].tolist())

    def reference(self, autoencoder: str | None) -> Dataset:
        return DiffusionData.reference(self, autoencoder)


def _scale(space: LatentSpace) -> dict[str, Any]:
    return {"latent_scale": list(space.scale), "latent_shift": list(space.shift)}
