"""Encoding images into latents, in the LMDB layout of Anima-Lab/MaskDiT."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.config.build import Side
from lightning_diffusion.data.labelled import marker
from lightning_diffusion.data.labelled.latent_lmdb import DATA_FILE, HASHES_FILE, latent_writer
from lightning_diffusion.data.labelled.layouts import open_dataset
from lightning_diffusion.data.labelled.source import LabelledDataset, Source
from lightning_diffusion.data.prepared import PreparedSet
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.tensors import save_tensors
from lightning_diffusion.models.encoders.autoencoder import DEFAULT_AUTOENCODER, Autoencoder
from lightning_diffusion.runtime.progress import progress_bar
from lightning_diffusion.runtime.threads import map_in_threads

log = logging.getLogger(__name__)


def encode_dataset(
    source: Path,
    out: Path,
    device: torch.device,
    *,
    autoencoder: str = DEFAULT_AUTOENCODER,
    resolution: Side = 256,
    batch_size: PositiveInt = 16,
    num_workers: NonNegativeInt | None = None,
    flip: bool = False,
    conditional: bool = True,
    skip_unreadable: bool = False,
) -> None:
    """Writes `out/train`, `out/val` if the source has that split, and `out/dataset.json`. Resumes unfinished work."""
    prepared = PreparedSet(out / marker.NAME, marker.LatentsMarker)
    dataset = open_dataset(source, resolution, conditional=conditional, skip_unreadable=skip_unreadable, key="source")
    if dataset.latent_space:
        raise UserError(f"source={source} already holds latents. Train on it with data.root={source}.")
    splits = {name: split for name, split in (("train", dataset.train), ("val", dataset.val)) if split}

    encoder = Autoencoder(autoencoder)
    channels, factor = encoder.geometry
    if resolution % factor:
        raise UserError(f"data.resolution={resolution} must be a multiple of {factor} for {autoencoder}.")
    wanted = marker.LatentsMarker(
        resolution=resolution,
        shape=(2 * channels, resolution // factor, resolution // factor),
        flip=flip,
        class_names=dataset.class_names,
        latent_space=encoder.latent_space(),
        source_fingerprint=_fingerprint(dataset),
    )
    with prepared:
        _refuse_another_set(out, wanted)
        prepared.mark(wanted)
        # A set that is there already keeps its split, for the runs that have begun on it.
        if not (out / "train" / DATA_FILE).exists():
            hashes = dataset.train.hashes()
            arrays = {"draws": hashes.content, "perceptual": hashes.perceptual}
            tensors = {name: torch.from_numpy(a.view(np.int64)) for name, a in arrays.items() if a is not None}
            save_tensors(out / "train" / HASHES_FILE, tensors, {})
        for name, split in splits.items():
            total = len(split) * (2 if flip and name == "train" else 1)
            _encode_split(split, total, out / name, wanted.shape, encoder, device, batch_size, num_workers)
    log.info("Prepared %s images in %s. Train on them with data.root=%s", f"{len(dataset.train):,}", out, out)


def _fingerprint(dataset: LabelledDataset) -> str:
    return digest(*(split.fingerprint for split in (dataset.train, dataset.val) if split))


def open_source(pictures: Path, root: Path | None, skip_unreadable: bool) -> Source:
    """Returns the training images that the latents in `root` were made from, with the same crop and order."""
    prepared = root and marker.read_marker(root)
    if not prepared:
        raise UserError("data.pictures needs a data.root that `prepare` wrote. Without it, latents are decoded.")
    dataset = open_dataset(
        pictures,
        prepared.resolution,
        conditional=prepared.class_names != [],
        skip_unreadable=skip_unreadable,
        key="data.pictures",
    )
    if _fingerprint(dataset) != prepared.source_fingerprint:
        raise UserError(f"data.pictures={pictures} does not hold the pictures that {root} was prepared from.")
    return dataset.train


def pictures_of(split: Source, records: Sequence[int]) -> np.ndarray:
    """Returns the images of the given records. In a split of N images, record N + i is image i mirrored."""
    return np.stack([split.read(i) if i < len(split) else split.read(i - len(split))[..., ::-1] for i in records])


def _refuse_another_set(out: Path, wanted: marker.LatentsMarker) -> None:
    existing = marker.read_marker(out)
    if existing and existing != wanted:
        keys = {"resolution": "data.resolution", "flip": "data.flip", "latent_space": "model.autoencoder"}
        changed = [key for field, key in keys.items() if getattr(existing, field) != getattr(wanted, field)]
        raise UserError(f"{out} was prepared with another {' and '.join(changed) or 'source'}. Choose another out=.")


def _encode_split(
    split: Source,
    total: int,
    folder: Path,
    shape: Sequence[int],
    encoder: Autoencoder,
    device: torch.device,
    batch_size: int,
    threads: int | None,
) -> None:
    read = partial(pictures_of, split)
    with latent_writer(folder, total, shape) as writer:
        if writer.written:
            log.info("%s already has %s of %s records.", folder, f"{writer.written:,}", f"{total:,}")
        batches = [range(start, min(start + batch_size, total)) for start in range(writer.written, total, batch_size)]
        with progress_bar(f"Encoding {folder.name}", total, initial=writer.written) as bar:
            for records, pixels in zip(batches, map_in_threads(read, batches, threads=threads), strict=True):
                moments = encoder.encode(torch.from_numpy(pixels).to(device)).cpu().numpy()
                writer.append(moments, split.labels[np.array(records) % len(split)].tolist())
                bar.update(len(records))
