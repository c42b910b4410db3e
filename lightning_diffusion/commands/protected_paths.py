"""Keeping a command's output away from the files that a run reads."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lightning_diffusion.config.arguments import key_kinds
from lightning_diffusion.config.schema import TrainConfig
from lightning_diffusion.data.captioned.kohya_toml import is_toml, read_subsets
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import refuse_inside


def _paths_in(config: TrainConfig, section: str) -> Iterator[tuple[str, Path]]:
    keys = key_kinds().paths | set(config.path_keys)
    for key, value in getattr(config, section).items():
        for entry in value if isinstance(value, list) else [value]:
            if key in keys and isinstance(entry, str | Path):
                yield f"{section}.{key}", Path(entry)


def refuse_inside_data(path: Path, key: str, config: TrainConfig) -> None:
    """Refuses an output path inside the training data, where an image would be trained on at the next launch."""
    for name, place in _paths_in(config, "data"):
        refuse_inside(path, key, place, name)
    data, subsets = config.data, []
    if is_toml(data.get("root")):
        with suppress(UserError):  # A finished run's dataset file may be gone.
            subsets = read_subsets(Path(data.root), data.get("encoding"))
    for subset in subsets:
        if not subset.listing or subset.folder != subset.listing.parent:  # A list of images may lie anywhere.
            refuse_inside(path, key, subset.folder, "the dataset file's image_dir")
        if subset.reference_folder:
            refuse_inside(path, key, subset.reference_folder, "the dataset file's control_directory")
        if subset.mask_folder:
            refuse_inside(path, key, subset.mask_folder, "the dataset file's conditioning_data_dir")


def refuse_onto_inputs(path: Path, key: str, config: TrainConfig) -> None:
    """Refuses an output path inside the training data, the base model or the encoders, when writing weights."""
    refuse_inside_data(path, key, config)
    for name, place in _paths_in(config, "model"):
        if place.exists():
            refuse_inside(path, key, place, name)
