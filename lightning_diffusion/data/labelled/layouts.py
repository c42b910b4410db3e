"""Detecting the layout of a labelled dataset, and opening it."""

import re
from pathlib import Path

import numpy as np

from lightning_diffusion.data.history import History
from lightning_diffusion.data.labelled.cifar import find_cifar, open_cifar
from lightning_diffusion.data.labelled.dataset_tool import is_dataset_tool, open_dataset_tool
from lightning_diffusion.data.labelled.digits import open_digits
from lightning_diffusion.data.labelled.idx import find_idx_files, open_idx
from lightning_diffusion.data.labelled.image_files import Checking
from lightning_diffusion.data.labelled.image_folder import open_image_folder
from lightning_diffusion.data.labelled.latent_arrays import LatentArrays
from lightning_diffusion.data.labelled.latent_lmdb import DATA_FILE, LatentLMDB
from lightning_diffusion.data.labelled.latent_shards import LatentShards
from lightning_diffusion.data.labelled.marker import read_marker
from lightning_diffusion.data.labelled.parquet import find_parquet, open_labelled_parquet
from lightning_diffusion.data.labelled.source import LabelledDataset, Source
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import IMAGE_SUFFIXES
from lightning_diffusion.files.folders import (
    is_validation,
    split_folders,
    subfolders,
    visible_names,
    with_suffix_in,
)
from lightning_diffusion.models.encoders.autoencoder import LatentSpace

_REPA_LATENTS = "vae-sd"  # the folder beside REPA's `images`


def open_dataset(
    root: Path | None,
    resolution: int | None = None,
    *,
    conditional: bool = True,
    skip_unreadable: bool = False,
    latent_channels: int = 4,
    key: str = "data.root",
    history: History | None = None,
) -> LabelledDataset:
    """Opens the dataset at `root`, or the built-in digits if it is None. `key` names the option in error messages."""
    checking = Checking(skip_unreadable, history or History())
    if root is None:
        dataset = open_digits(resolution)
    elif is_dataset_tool(root):
        dataset = open_dataset_tool(root, resolution, conditional, checking)
    elif (root / _REPA_LATENTS / "dataset.json").is_file():
        dataset = open_dataset_tool(root / _REPA_LATENTS, resolution, conditional, checking)
    elif cifar := find_cifar(root):
        dataset = open_cifar(cifar, resolution)
    elif tables := find_parquet(root):
        dataset = open_labelled_parquet(root, tables, resolution, conditional, checking)
    elif not root.is_dir():
        raise UserError(f"{key}={root} {'is not a folder' if root.exists() else 'does not exist'}.")
    elif find_idx_files(root):
        dataset = open_idx(root, resolution)
    else:
        dataset = _open_latents(root, resolution, latent_channels) or open_image_folder(
            root, resolution, conditional, checking
        )
    if isinstance(dataset.train, LatentArrays) and resolution not in (None, side := dataset.train.shape[-1], 8 * side):
        raise UserError(f"data.resolution={resolution}, but {root} holds latents of {8 * side} px pictures.")
    if not conditional:
        dataset.class_names = []
        for split in filter(None, (dataset.train, dataset.val)):
            split.labels = np.full(len(split), -1)
    return dataset


def _open_latents(root: Path, resolution: int | None, channels: int) -> LabelledDataset | None:
    """Opens `root` as LMDB or WebDataset latents, or returns None if it is neither."""
    train_folder, val_folder = split_folders(root)
    val: Source | None
    if (train_folder / DATA_FILE).is_file():
        manifest = read_marker(root.resolve().parent if train_folder == root else root)
        channels = manifest.shape[0] // 2 if manifest else channels
        train: Source = LatentLMDB(train_folder, channels)
        val = LatentLMDB(val_folder, channels) if val_folder and (val_folder / DATA_FILE).is_file() else None
        layout = "LMDB latents"
    elif shards := _shards(train_folder):
        held_out = _shards(val_folder) if val_folder else [path for path in shards if is_validation(Path(path.name))]
        if shards == held_out:
            held_out = []
        train = LatentShards([path for path in shards if path not in held_out])
        val = LatentShards(held_out) if held_out else None
        manifest, layout = None, "WebDataset latents"
    else:
        return None

    if val and val.shape != train.shape:
        raise UserError(f"{root} has training records of shape {train.shape}, and validation records of {val.shape}.")
    pixels = manifest.resolution if manifest else 8 * train.shape[-1]
    if resolution not in (None, pixels, train.shape[-1]):
        raise UserError(
            f"data.resolution={resolution}, but {root} holds latents of {pixels} px pictures. "
            f"Set data.resolution={pixels}, or prepare the pictures again."
        )
    if manifest:
        train.mirrored = manifest.flip
        return LabelledDataset(layout, train, val, manifest.class_names, manifest.latent_space)
    # The tool that wrote these sorts by class, so labels can only repeat like this when it added mirror images.
    first, second = np.array_split(train.labels, 2)
    train.mirrored = np.array_equal(first, second) and first[0] != first[-1]
    return LabelledDataset(layout, train, val, latent_space=LatentSpace())


def _shards(folder: Path) -> list[Path]:
    """Returns the folder's tar shards. Beside images or subfolders, unnumbered ones count as leftover archives."""
    names = visible_names(folder)
    shards = [folder / name for name in with_suffix_in(names, [".tar"]) if (folder / name).is_file()]
    if subfolders(folder) or any(with_suffix_in(names, IMAGE_SUFFIXES)):
        return [path for path in shards if re.search(r"-\d+$", path.stem)]
    return shards
