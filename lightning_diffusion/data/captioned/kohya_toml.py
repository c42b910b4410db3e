"""The dataset files of kohya's sd-scripts and musubi-tuner: `[general]`, `[[datasets]]` and their subsets."""

import logging
import math
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from lightning_diffusion.config.build import Fraction, Side
from lightning_diffusion.data.captioned.records import ReaderOptions
from lightning_diffusion.errors import UserError, listing

log = logging.getLogger(__name__)

_MAX_BYTES, _MAX_KEY_PARTS = 2**22, 32
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MAX_KEY_PARTS}}}""")
# Unsupported keys, each with the value at which it has no effect.
_IDLE: Mapping[str, Any] = {
    **dict.fromkeys(("color_aug", "enable_wildcard"), False),
    **dict.fromkeys(("keep_tokens_separator", "secondary_separator"), ""),
    **dict.fromkeys(("caption_dropout_every_n_epochs", "token_warmup_step", "validation_split"), 0),
    **dict.fromkeys(("token_warmup_min", "network_multiplier"), 1),
    "caption_separator": ",",
    "resize_interpolation": "lanczos",
}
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
    caption_dropout: Fraction | None = Field(None, alias="caption_dropout_rate")
    tag_dropout: Fraction | None = Field(None, alias="caption_tag_dropout_rate")


class _SubsetKeys(_Keys):
    image_dir: str | None = None
    image_directory: str | None = None  # musubi-tuner's name
    num_repeats: Annotated[int, Field(ge=1, le=999_999)] = 1
    class_tokens: str = ""
    caption_extension: str | None = None
    caption_prefix: str = ""
    caption_suffix: str = ""
    is_reg: bool = False
    conditioning_data_dir: str | None = None
    alpha_mask: bool = False


_KNOWN = {field.alias or name for name, field in _SubsetKeys.model_fields.items()}


@dataclass(frozen=True, kw_only=True)
class Subset:
    folder: Path
    repeats: int
    class_tokens: str
    sidecar: str | None  # the extension of its caption files
    prefix: str
    suffix: str
    is_prior: bool
    mask_folder: Path | None
    alpha_mask: bool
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


def _is_idle(key: str, value: Any) -> bool:
    """Returns whether an unsupported key can be ignored because it has no effect at this value."""
    return key == "validation_seed" or (key in _IDLE and value == _IDLE[key])  # The seed's split is refused anyway.


def _content(path: Path, encoding: str | None) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"data.root={path} does not exist.")
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"data.root={path} is larger than {_MAX_BYTES // 2**20} MB, so it is no dataset file.")
    text = ReaderOptions(encoding=encoding).decode(path.read_bytes(), path)
    if _LONG_KEY.search(text):  # The parser's time grows with the square of a key's parts.
        raise UserError(f"{path} has a key of more than {_MAX_KEY_PARTS} parts, so it is no dataset file.")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}. A path with backslashes needs 'single' quotes.") from error


def _merged_tables(content: dict[str, Any], path: Path) -> Iterator[dict[str, Any]]:
    """Yields each subset's keys, merged over those of its dataset and of `[general]`."""

    def tables(value: Any) -> list[dict[str, Any]]:
        if not (value and isinstance(value, list) and all(isinstance(table, dict) for table in value)):
            raise UserError(f"{path} is not a dataset file: it needs [[datasets]], each with [[datasets.subsets]].")
        return value

    (general,) = tables([content.pop("general", {})])
    if "datasets" not in content and "train_data_dir" in content:
        raise UserError(f"{path} is a training configuration. Give its train_data_dir as data.root.")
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
    if not (folder := keys.image_dir or keys.image_directory):
        raise UserError(f"{path} has a subset without an image_dir.")
    settings = keys.model_dump(include=set(_Keys.model_fields), exclude_none=True)
    if isinstance(sides := keys.resolution, list):
        if sides[0] != sides[-1] and not keys.buckets:
            raise UserError(f"{path}: resolution = {sides} is not square, so it needs enable_bucket = true.")
        # Buckets go by the area. Previews and class images are squares of it, whose sides must suit any model.
        side = math.sqrt(sides[0] * sides[-1])
        settings["resolution"] = sides[0] if sides[0] == sides[-1] else 32 * max(1, round(side / 32))
    return Subset(
        folder=_folder(folder, path),
        repeats=keys.num_repeats,
        class_tokens=keys.class_tokens,
        sidecar=keys.caption_extension and f".{keys.caption_extension.lstrip('.').lower()}",
        prefix=keys.caption_prefix,
        suffix=keys.caption_suffix,
        is_prior=keys.is_reg,
        mask_folder=_folder(keys.conditioning_data_dir, path) if keys.conditioning_data_dir else None,
        alpha_mask=keys.alpha_mask,
        settings=settings,
    )


def _folder(name: str, path: Path) -> Path:
    """Finds a folder relative to the TOML file or else, as kohya's scripts do, to the working directory."""
    given = Path(name.replace("\\", "/"))
    given = given.expanduser() if given.parts[:1] == ("~",) else given
    for folder in (path.parent / given, given):
        if "\0" not in name and folder.is_dir():
            return folder
    raise UserError(f"{path} names the folder {name}, which does not exist. Paths may be relative to that file.")
