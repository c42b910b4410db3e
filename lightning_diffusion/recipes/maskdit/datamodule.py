"""MaskDiT's data module, for labelled images or latents in any layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from lightning_diffusion.config.build import Side
from lightning_diffusion.data.labelled.examples import LabelledExamples
from lightning_diffusion.data.labelled.layouts import open_dataset
from lightning_diffusion.data.labelled.source import ArraySource, LabelledDataset, Source
from lightning_diffusion.data.stream import Examples
from lightning_diffusion.diffusion.randomness import ExampleRandom, splitmix64
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.models.encoders.autoencoder import Autoencoder, LatentSpace
from lightning_diffusion.recipes.maskdit.architecture import preset_numbers
from lightning_diffusion.recipes.maskdit.prepare import encode_dataset, open_source, pictures_of
from lightning_diffusion.training.labelled_data import LabelledData

_LEAST_RAE_CHANNELS = 64  # Below that the autoencoder need not be read, which may be offline.


class WithPictures(LabelledExamples):
    """Latents that also bring the images from which they were prepared."""

    def __init__(self, examples: LabelledExamples, pictures: Source) -> None:
        super().__init__(examples.source, examples.indices, examples.flip)
        self.pictures = pictures

    def load(self, indices: Sequence[int], random: ExampleRandom) -> Mapping[str, Tensor]:
        return {**super().load(indices, random), "pixels": torch.from_numpy(pictures_of(self.pictures, indices))}


class ClassGroups(LabelledExamples):
    """Examples that each bring a group of random others of their class.

    A loss may then compare whole groups, and still be the same however a step is divided among devices.
    """

    def __init__(self, examples: LabelledExamples, size: int) -> None:
        super().__init__(examples.source, examples.indices, examples.flip)
        self.size, indices = size, np.asarray(examples.indices)
        self.by_class = indices[np.argsort(self.source.labels[indices], kind="stable")]
        self.sorted_labels = self.source.labels[self.by_class]

    def load(self, indices: Sequence[int], random: ExampleRandom) -> Mapping[str, Tensor]:
        labels = self.source.labels[indices][:, None]
        start, stop = self.sorted_labels.searchsorted(labels), self.sorted_labels.searchsorted(labels, "right")
        keys = splitmix64(random.branch("group").keys[:, None], torch.arange(self.size))
        members = self.by_class[start + keys.numpy() % (stop - start)]
        members[:, 0] = indices
        tensors = super().load(members.flatten().tolist(), ExampleRandom(keys.flatten()))
        groups = {name: tensor.unflatten(0, members.shape) for name, tensor in tensors.items()}
        return {**groups, "labels": groups["labels"][:, 0]}


class MaskDiTData(LabelledData):
    """Reads labelled images or latents in any of the layouts of docs/data.md.

    Args:
        root: A folder, an archive or a prepared set; by default scikit-learn's digits.
        batch_size: The examples on each device. The default shrinks to fit a small dataset.
        num_workers: The data loader's processes. Their number does not affect the results.
        resolution: The images' side in pixels; by default their own if all have one of at most 64, else 32.
        conditional: With false, class labels are ignored.
        flip: Flips each image horizontally with probability ½.
        val_size: How much to hold out if the data has no validation split: a fraction if below 1, else a count.
        val_max: The most validation examples taken by a fraction, or from an existing split.
        skip_unreadable: Lists unreadable images and trains without them.
        latent_channels: The channels of an LMDB without `dataset.json`, whose records do not store their shape.
        pictures: For `model.repa_weight`, the folder from which the latents of `root` were prepared.
        group_size: For `model.few_steps`, the images of one class that make one example of a batch.
    """

    free_keys = (*LabelledData.free_keys, "pictures")
    prepare_dataset = staticmethod(encode_dataset)  # type: ignore[assignment]

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        batch_size: PositiveInt = 64,
        num_workers: NonNegativeInt = 0,
        resolution: Side | None = None,
        conditional: bool = True,
        flip: bool = False,
        val_size: NonNegativeFloat = 0.05,
        val_max: PositiveInt = 2048,
        skip_unreadable: bool = False,
        latent_channels: PositiveInt = 4,
        seed: int = 0,
        pictures: str | Path | None = None,
        group_size: Annotated[int, Field(ge=2, le=1024)] | None = None,
    ) -> None:
        super().__init__(root, batch_size, num_workers, seed)
        self.resolution, self.conditional, self.flip = resolution, conditional, flip
        self.val_size, self.val_max = val_size, val_max
        self.skip_unreadable, self.latent_channels = skip_unreadable, latent_channels
        self.pictures = None if pictures is None else Path(pictures)
        self.group_size = group_size

    @cached_property
    def dataset(self) -> LabelledDataset:
        return open_dataset(
            self.root,
            self.resolution,
            conditional=self.conditional,
            skip_unreadable=self.skip_unreadable,
            latent_channels=self.latent_channels,
            history=self.history,
        )

    def assume(self, shape: tuple[int, int, int], classes: int, latents: bool = False) -> None:  # type: ignore[override]
        """Substitutes blank data for `plan`. `shape` is that of an image, or of its latent's moments."""
        if self.resolution or self.pictures:
            raise UserError("data.resolution and data.pictures cannot be planned without data.root.")
        records = np.broadcast_to(np.zeros(shape, np.float32 if latents else np.uint8), (max(2, classes), *shape))
        source = ArraySource(records, np.arange(len(records)) % max(1, classes), "assumed")
        names: list[str] | None = None if classes and self.conditional else []
        self.dataset = LabelledDataset("assumed", source, source, names, LatentSpace() if latents else None)

    def open(self) -> tuple[Examples, Examples | None]:
        if self.flip and self.dataset.latent_space:
            raise UserError("data.flip cannot mirror latents. Give data.flip=true to `prepare` instead.")
        train, val = self.labelled_splits()
        if self.pictures:
            train = WithPictures(train, open_source(self.pictures, self.root, self.skip_unreadable))
        if self.group_size is None:
            return train, val
        return ClassGroups(train, self.group_size), val and ClassGroups(val, self.group_size)

    def summary(self) -> str:
        dataset, (train, val) = self.dataset, self.splits
        channels, side = self._input_shape()
        classes = f"{dataset.classes} classes" if dataset.classes else "no classes"
        if dataset.class_names:
            classes += f" ({listing(dataset.class_names, 3)})"
        found = (
            f"{len(train.indices):,} training and {len(val.indices) if val else 0:,} validation examples "
            f"of {channels}×{side}×{side}, {classes}"
        )
        if self.root is None:
            return f"Using the built-in digits ({found}). Add data.root=<folder> to train on your own images."
        return f"Using {self.root} ({dataset.layout}): {found}."

    def fingerprint(self) -> str:
        return super().fingerprint().replace("examples", "examples and their pictures" if self.pictures else "examples")

    def _input_shape(self) -> tuple[int, int]:
        channels, _, side = self.dataset.train.shape
        return channels // 2 if self.dataset.latent_space else channels, side

    def model_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        dataset, space = self.dataset, self.dataset.latent_space
        given = {key: value for key, value in configured.items() if value is not None}
        channels, side = self._input_shape()
        for key, value in (("channels", channels), ("resolution", side)):
            if given.get(key, value) != value:
                raise UserError(
                    f"model.{key}={given[key]}, but the data ({dataset.layout}) has {value}. "
                    f"Set model.{key}=null to follow the data, or change data.root."
                )
        if isinstance(classes := given.get("classes"), int) and classes < dataset.classes:
            raise UserError(
                f"model.classes={classes}, but the data has {dataset.classes}. "
                "Set model.classes=null to follow the data, or data.conditional=false to ignore its classes."
            )
        if "autoencoder" in given and space is None:
            raise UserError("model.autoencoder is set, but data.root holds pictures. Encode them with `prepare` first.")
        if self.pictures and not given.get("repa_weight"):
            raise UserError("data.pictures is only for the teacher of model.repa_weight. Set that, or leave it out.")
        if bool(self.group_size) != bool(given.get("few_steps")):
            raise UserError("model.few_steps and data.group_size go together. Set both, as in data.group_size=32.")
        detected: dict[str, Any] = {"channels": channels, "resolution": side, "classes": dataset.classes}
        latents = space and {"autoencoder": space.autoencoder, "latent_scale": space.scale, "latent_shift": space.shift}
        if self._rae_shift is not None:
            _require_rae_settings(configured, channels, side)
            detected["noise_mean"] = self._rae_shift
        return {**configured, **detected, "class_names": dataset.class_names or None, **(latents or {}), **given}

    def sample_settings(self, configured: Mapping[str, Any]) -> dict[str, Any]:
        return {**({} if self._rae_shift is None else {"mu": self._rae_shift}), **configured}

    @cached_property
    def _rae_shift(self) -> float | None:
        """For a representation autoencoder, its paper's time shift of √(dimension/4096), as a logarithm."""
        space, (channels, side) = self.dataset.latent_space, self._input_shape()
        if space is None or channels < _LEAST_RAE_CHANNELS or not Autoencoder(space.autoencoder).is_rae:
            return None
        return round(math.log(channels * side**2 / 4096) / 2, 4)

    def reference(self, autoencoder: str | None) -> LabelledDataset:
        space = self.dataset.latent_space
        if space and autoencoder:
            return replace(self.dataset, latent_space=replace(space, autoencoder=autoencoder))
        return self.dataset


def _require_rae_settings(model: Mapping[str, Any], channels: int, side: int) -> None:
    if model.get("objective", "edm") in ("edm", "ddpm"):
        raise UserError("An AutoencoderRAE's latents need a time shift, which is a flow's. Add model.objective=flow.")
    preset = preset_numbers(model.get("preset", "tiny"), side)
    patch, width = (model.get(key) or preset[key] for key in ("patch", "width"))
    if model.get("use_decoder", True):
        width = min(width, model.get("decoder_width") or preset["decoder_width"])
    if patch**2 * channels > width and model.get("prediction") != "clean" and not model.get("network"):
        raise UserError(
            f"A token has {patch**2 * channels:,} values, whose noise a transformer of width {width:,} cannot predict. "
            f"Give model.patch=1 model.use_decoder=false and a width from {channels:,} up, or model.prediction=clean."
        )
