"""Parquet files, saved datasets and Hugging Face Hub datasets, read through `datasets` for random access."""

import glob
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from lightning_diffusion.cache.hashing import digest, file_stamp
from lightning_diffusion.data.captioned.columns import find_columns
from lightning_diffusion.data.captioned.records import Found, ReaderOptions, Record, as_captions
from lightning_diffusion.errors import UserError, first_line, missing_extra
from lightning_diffusion.files.cache_location import private_cache
from lightning_diffusion.files.decoding import Decoding, open_image
from lightning_diffusion.files.folders import VALIDATION_NAMES


@dataclass(frozen=True)
class PictureInTable:
    table: Any  # of the image column alone, undecoded
    origin: str
    table_stamp: str
    folder: Path
    row: int

    @property
    def name(self) -> str:
        return f"row {self.row + 1} of {self.origin}"

    @property
    def stamp(self) -> str:
        return digest(self.table_stamp, self.row)

    def open(self, decoding: Decoding) -> Image.Image:
        (cell,) = self.table[self.row].values()
        cell = cell if isinstance(cell, dict) else {"bytes" if isinstance(cell, bytes) else "path": cell}
        if cell.get("bytes"):
            return open_image(io.BytesIO(cell["bytes"]), self.name, decoding)
        if not isinstance(cell.get("path"), str):
            raise UserError(f"{self.name}: it has no picture")
        return open_image(self.folder / cell["path"], self.name, decoding)


def _library(what: object) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise missing_extra(f"Reading {what}", "datasets") from error
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    return datasets


def read_parquet(train: Sequence[Path], val: Sequence[Path], reading: ReaderOptions) -> Found:
    def records(paths: Sequence[Path]) -> list[Record]:
        found = []
        for path in paths:
            library = _library(path)
            try:
                table = library.Dataset.from_parquet(glob.escape(str(path)), cache_dir=str(private_cache("parquet")))
            except Exception as error:  # datasets wraps pyarrow's errors in several of its own.
                raise UserError(f"Cannot read {path}: {first_line(error.__cause__ or error)}") from error
            found += _records(table, str(path), path.parent, reading)
        return found

    return Found("parquet", records(train), records(val))


def read_dataset(root: Path, reading: ReaderOptions) -> Found:
    """Returns the records of a folder that `save_to_disk` wrote, or of a Hugging Face Hub dataset id."""
    library = _library(root)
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
    captions, pictures = table.data.column(columns.caption).to_pylist(), _pictures(table, columns.image, origin, folder)
    records = [Record(one, as_captions(value, one.name)) for one, value in zip(pictures, captions, strict=True)]
    for column in columns.references:
        references = _pictures(table, column, f"{origin}, column {column}", folder)
        for record, reference, is_blank in zip(
            records, references, table.data.column(column).is_null().to_pylist(), strict=True
        ):
            record.references += () if is_blank else (reference,)
    return records


def _pictures(table: Any, column: str, origin: str, folder: Path) -> list[PictureInTable]:
    library = _library(origin)
    stamp = digest(file_stamp(Path(entry["filename"]) for entry in table.cache_files), table._fingerprint, column)
    pictures = table.select_columns([column])
    if isinstance(pictures.features[column], library.Image):
        pictures = pictures.cast_column(column, library.Image(decode=False))
    return [PictureInTable(pictures, origin, stamp, folder, row) for row in range(len(table))]
