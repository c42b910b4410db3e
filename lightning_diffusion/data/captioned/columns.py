"""Finding a table's columns: the image, its caption and any reference images."""

import logging
import re
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from lightning_diffusion.data.captioned.records import ReaderOptions
from lightning_diffusion.errors import UserError

log = logging.getLogger(__name__)

_say_once = cache(log.info)

CAPTION_COLUMNS = ("text", "caption", "captions", "prompt")
# The names of the reference, the result and the instruction in well-known editing datasets. Only all three together
# are a sign of one: `file_name` is the reference in the first, and the image to learn in any other table.
_EDITING_TABLES = (
    (("file_name",), "output", ("instruction",)),
    (("src_img",), "edited_img", ("edited_prompt_list",)),
    (("source_image",), "target_image", ("instruction", "caption")),
    (("conditioning_image", "cond_image"), "image", ("text", "caption")),
    (("source_img",), "target_img", ("instruction",)),
    (("input_image", "original_image"), "edited_image", ("edit_prompt",)),
)
RESULT_COLUMNS = tuple(result for _, result, _ in _EDITING_TABLES)
_CONTROL_PATH = re.compile(r"controlpath(\d{0,6})")  # musubi-tuner's


class Columns(NamedTuple):
    image: str
    caption: str
    references: Sequence[str] = ()


def find_columns(columns: Iterable[str], images: Sequence[str], reading: ReaderOptions, origin: object) -> Columns:
    """Returns the columns that `reading` names, or else the usual ones. `images` are the usual names of the image."""
    columns, named = list(columns), reading.reference_columns
    is_image_named = reading.image_column != ReaderOptions.image_column
    if named is None and not is_image_named and (known := _editing_table(columns, origin)):
        if reading.caption_column:
            known = known._replace(caption=caption_column(columns, reading, origin))
        _say_once(
            f"Reading the column {known.references[0]} as the reference, {known.image} as the result and "
            f"{known.caption} as the instruction. data.reference_column and data.image_column choose others."
        )
        return known
    references = [find_column(columns, [name], origin, "data.reference_column") for name in named or ()]
    return Columns(
        find_column(columns, [reading.image_column] if is_image_named else images, origin, "data.image_column"),
        caption_column(columns, reading, origin),
        references or _control_paths(columns),
    )


def caption_column(columns: Iterable[str], reading: ReaderOptions, origin: object) -> str:
    wanted = [reading.caption_column] if reading.caption_column else CAPTION_COLUMNS
    return find_column(columns, wanted, origin, "data.caption_column")


def _editing_table(columns: Sequence[str], origin: object) -> Columns | None:
    present = set(map(column_name, columns))
    for references, result, instructions in _EDITING_TABLES:
        wanted = [result], instructions, references
        if all(present.intersection(map(column_name, names)) for names in wanted):
            image, caption, reference = (find_column(columns, names, origin) for names in wanted)
            return Columns(image, caption, [reference])
    return None


def _control_paths(columns: Sequence[str]) -> list[str]:
    matches = ((_CONTROL_PATH.fullmatch(column_name(column)), column) for column in columns)
    return [column for _, column in sorted((int(match[1] or -1), column) for match, column in matches if match)]


@lru_cache(maxsize=1024)
def column_name(name: str) -> str:
    """Normalises a column's name, so that `File Name` and `file_name` match."""
    return "".join(character for character in name.casefold() if character.isalnum())


def find_column(columns: Iterable[str], wanted: Iterable[str], origin: object, key: str | None = None) -> str:
    columns, wanted = list(columns), list(wanted)
    for name in wanted:
        if found := [column for column in columns if column_name(column) == column_name(name)]:
            if len(found) > 1:
                raise UserError(f"{origin} has {len(found)} columns named {name}. Keep one.")
            return found[0]
    remedy = f" Name one as {key}." if key else ""
    raise UserError(f"{origin} has no column {' or '.join(wanted)}. It has: {', '.join(columns)}.{remedy}")
