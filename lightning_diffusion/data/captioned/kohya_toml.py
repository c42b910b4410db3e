"""The dataset files of kohya's sd-scripts and musubi-tuner: `[general]`, `[[datasets]]` and their subsets."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from lightning_diffusion.config.build import Fraction, Side
from lightning_diffusion.data.captioned.buckets import side_of_area
from lightning_diffusion.data.captioned.records import ReaderOptions
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.toml import parse_toml

log = logging.getLogger(__name__)

_MAX_BYTES = 2**22
# Unsupported keys, each with the value at which it has no effect.
_IDLE: Mapping[str, Any] = {
    **dict.fromkeys(("color_aug", "enable_wildcard"), False),
    "secondary_separator": "",
    **dict.fromkeys(("caption_dropout_every_n_epochs", "token_warmup_step", "validation_split"), 0),
    **dict.fromkeys(("token_warmup_min", "network_multiplier"), 1),
    "caption_separator": ",",
    "resize_interpolation": "lanczos",
}
# musubi-tuner has spelled these keys in several ways.
_CONTROL_RESOLUTION = ("control_resolution", "qwen_image_edit_control_resolution")
_NO_RESIZE_CONTROL = ("no_resize_control", "flux_kontext_no_resize_control", "qwen_image_edit_no_resize_control")
_OWN_CACHES = ("cache_directory", "cache_info")


class _Keys(BaseModel):
    """The TOML keys that correspond to `data.*` keys. An alias is kohya's name for the key."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    resolution: Side | Annotated[list[Side], Field(min_length=1, max_length=2)] | None = None
    batch_size: PositiveInt | None = None
    buckets: bool | None = Field(None, alias="enable_bucket")
    bucket_step: PositiveInt | None = Field(None, alias="bucket_reso_steps")
    bucket_min: PositiveInt | None = Field(None, alias="min_bucket_reso")
    bucket_max: Annotated[int, Field(gt=0, le=16_384)] | None = Field(None, alias="max_bucket_reso")
    bucket_no_upscale: bool | None = None
    flip: bool | None = Field(None, alias="flip_aug")
    random_crop: bool | None = None
    shuffle_tags: bool | None = Field(None, alias="shuffle_caption")
    keep_tokens: NonNegativeInt | None = None
    keep_tokens_separator: str | None = None
    caption_dropout: Fraction | None = Field(None, alias="caption_dropout_rate")
    tag_dropout: Fraction | None = Field(None, alias="caption_tag_dropout_rate")


class _SubsetKeys(_Keys):
    image_dir: str | None = None
    image_directory: str | None = None  # musubi-tuner's name
    image_jsonl_file: str | None = None
    metadata_file: str | None = None
    num_repeats: Annotated[int, Field(ge=1, le=999_999)] = 1
    class_tokens: str = ""
    caption_extension: str | None = None
    caption_prefix: str = ""
    caption_suffix: str = ""
    is_reg: bool = False
    conditioning_data_dir: str | None = None
    alpha_mask: bool = False
    control_directory: str | None = None
    control_resolution: tuple[Side, Side] | None = Field(None, validation_alias=AliasChoices(*_CONTROL_RESOLUTION))
    no_resize_control: bool = Field(False, validation_alias=AliasChoices(*_NO_RESIZE_CONTROL))


_KNOWN = {
    *(field.alias or name for name, field in _SubsetKeys.model_fields.items()),
    *_CONTROL_RESOLUTION,
    *_NO_RESIZE_CONTROL,
}


@dataclass(frozen=True, kw_only=True)
class Subset:
    folder: Path
    listing: Path | None  # a file that lists the images with their captions
    is_musubi: bool
    repeats: int
    class_tokens: str
    sidecar: str | None  # the extension of its caption files
    prefix: str
    suffix: str
    is_prior: bool
    mask_folder: Path | None
    alpha_mask: bool
    reference_folder: Path | None
    settings: Mapping[str, Any]  # `data.*` keys


def is_toml(root: object) -> bool:
    return Path(str(root)).suffix.lower() == ".toml" and not Path(str(root)).is_dir()


def read_subsets(path: Path, encoding: str | None = None) -> list[Subset]:
    tables = list(_merged_tables(_content(path, encoding), path))
    strange = {
        key: value for table in tables for key, value in table.items() if key not in _KNOWN and not _is_idle(key, value)
    }
    if caches := [key for key in _OWN_CACHES if strange.pop(key, None)]:
        log.info("%s: %s is not used, since this program has a cache of its own.", path, " and ".join(caches))
    if strange:
        raise UserError(f"{path} has keys that are not supported: {listing(sorted(strange), 40)}. Remove them.")
    return [_subset(table, path) for table in tables]


def stated_keys(path: Path) -> list[set[str]]:
    """Returns the keys that a dataset file gives each of its subsets."""
    return list(map(set, _merged_tables(_content(path, None), path)))


def _is_idle(key: str, value: Any) -> bool:
    """Returns whether an unsupported key can be ignored because it has no effect at this value."""
    return key == "validation_seed" or (key in _IDLE and value == _IDLE[key])  # The seed's split is refused anyway.


def _content(path: Path, encoding: str | None) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"data.root={path} does not exist.")
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"data.root={path} is larger than {_MAX_BYTES // 2**20} MB, so it is no dataset file.")
    return parse_toml(ReaderOptions(encoding=encoding).decode(path.read_bytes(), path), path)


def _merged_tables(content: dict[str, Any], path: Path) -> Iterator[dict[str, Any]]:
    """Yields each subset's keys, merged over those of its dataset and of `[general]`."""

    def tables(value: Any) -> list[dict[str, Any]]:
        if not (value and isinstance(value, list) and all(isinstance(table, dict) for table in value)):
            raise UserError(f"{path} is not a dataset file: it needs [[datasets]], each with [[datasets.subsets]].")
        return value

    (general,) = tables([content.pop("general", {})])
    if "datasets" not in content and "train_data_dir" in content:
        raise UserError(
            f"{path} is a training configuration. `lightning-diffusion import source={path} out=job.yaml` converts it."
        )
    datasets = tables(content.pop("datasets", None))
    if content:
        raise UserError(f"{path} has {listing(sorted(content))} outside [general] and [[datasets]].")
    for dataset in datasets:
        for subset in tables(dataset.pop("subsets", [{}])):
            yield {**general, **dataset, **subset}


def _subset(table: Mapping[str, Any], path: Path) -> Subset:
    try:
        keys = _SubsetKeys.model_validate(table)
    except ValidationError as error:
        key, reason = error.errors()[0]["loc"][0], error.errors()[0]["msg"].replace("Input should", "it should")
        raise UserError(f"{path}: {key} = {table[str(key)]!r} is not valid: {reason}.") from error
    listed = keys.image_jsonl_file or keys.metadata_file
    listing_file = _located(listed, path, "file") if listed else None
    if named := keys.image_dir or keys.image_directory:
        folder = _located(named, path, "folder")
    elif listing_file:
        folder = listing_file.parent
    else:
        raise UserError(f"{path} has a subset without an image_dir.")
    settings = keys.model_dump(include=set(_Keys.model_fields), exclude_none=True)
    if isinstance(sides := keys.resolution, list):
        settings["resolution"] = side_of_area(sides)
        if sides[0] != sides[-1] and not keys.buckets:
            settings["fixed_size"] = sides
    if keys.control_resolution:
        settings["reference_resolution"] = side_of_area(keys.control_resolution)
    if keys.no_resize_control:
        settings["reference_sizing"] = "original"
    return Subset(
        folder=folder,
        listing=listing_file,
        is_musubi=bool(keys.image_directory or keys.image_jsonl_file),
        repeats=keys.num_repeats,
        class_tokens=keys.class_tokens,
        sidecar=keys.caption_extension and f".{keys.caption_extension.lstrip('.').lower()}",
        prefix=keys.caption_prefix,
        suffix=keys.caption_suffix,
        is_prior=keys.is_reg,
        mask_folder=_located(keys.conditioning_data_dir, path, "folder") if keys.conditioning_data_dir else None,
        alpha_mask=keys.alpha_mask,
        reference_folder=_located(keys.control_directory, path, "folder") if keys.control_directory else None,
        settings=settings,
    )


def _located(name: str, path: Path, kind: str) -> Path:
    """Finds a file or folder relative to the TOML file or else, as kohya's scripts do, to the working directory."""
    given = Path(name.replace("\\", "/"))
    given = given.expanduser() if given.parts[:1] == ("~",) else given
    for found in (path.parent / given, given):
        if "\0" not in name and (found.is_dir() if kind == "folder" else found.is_file()):
            return found
    raise UserError(f"{path} names the {kind} {name}, which does not exist. Paths may be relative to that file.")
