"""Parquet files, saved datasets and Hugging Face Hub datasets, read through `datasets` for random access."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_diffusion.data.captioned.columns import find_columns
from lightning_diffusion.data.captioned.records import Found, ReaderOptions, Record, as_captions
from lightning_diffusion.data.picture_tables import datasets_library, open_parquet, pictures_in
from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.files.folders import VALIDATION_NAMES


def read_parquet(train: Sequence[Path], val: Sequence[Path], reading: ReaderOptions) -> Found:
    def records(paths: Sequence[Path]) -> list[Record]:
        return [one for path in paths for one in _records(open_parquet(path), str(path), path.parent, reading)]

    return Found("parquet", records(train), records(val))


def read_dataset(root: Path, reading: ReaderOptions) -> Found:
    """Returns the records of a folder that `save_to_disk` wrote, or of a Hugging Face Hub dataset id."""
    library = datasets_library(root)
    try:
        loaded = library.load_from_disk(str(root)) if root.is_dir() else library.load_dataset(root.as_posix())
    except Exception as error:  # The hub, its HTTP client and datasets share no exception type.
        what = "cannot be read" if root.is_dir() else "is neither a folder nor a hub dataset that can be reached"
        raise UserError(f"data.root={root} {what}: {first_line(error)}") from error
    splits = loaded if isinstance(loaded, Mapping) else {"train": loaded}
    if "train" not in splits:
        raise UserError(f"data.root={root} has no train split. It has: {', '.join(splits)}.")
    names = ["train", *[name for name in VALIDATION_NAMES if name in splits][:1]]
    return Found("dataset", *(_records(splits[name], f"{root} ({name})", root, reading) for name in names))


def _records(table: Any, origin: str, folder: Path, reading: ReaderOptions) -> list[Record]:
    columns = find_columns(table.column_names, [reading.image_column], reading, origin)
    captions, pictures = (
        table.data.column(columns.caption).to_pylist(),
        pictures_in(table, columns.image, origin, folder),
    )
    records = [Record(one, as_captions(value, one.name)) for one, value in zip(pictures, captions, strict=True)]
    for column in columns.references:
        references = pictures_in(table, column, f"{origin}, column {column}", folder)
        for record, reference, is_blank in zip(
            records, references, table.data.column(column).is_null().to_pylist(), strict=True
        ):
            record.references += () if is_blank else (reference,)
    return records
