"""Images in the rows of a Hugging Face table, read through `datasets` for random access."""

import glob
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from lightning_diffusion.cache.hashing import digest, file_stamp
from lightning_diffusion.errors import UserError, first_line, missing_extra
from lightning_diffusion.files.cache_location import private_cache
from lightning_diffusion.files.decoding import Decoding, open_image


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


def datasets_library(what: object) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise missing_extra(f"Reading {what}", "datasets") from error
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    return datasets


def open_parquet(path: Path) -> Any:
    library = datasets_library(path)
    try:
        return library.Dataset.from_parquet(glob.escape(str(path)), cache_dir=str(private_cache("parquet")))
    except Exception as error:  # datasets wraps pyarrow's errors in several of its own.
        raise UserError(f"Cannot read {path}: {first_line(error.__cause__ or error)}") from error


def pictures_in(table: Any, column: str, origin: str, folder: Path) -> list[PictureInTable]:
    library = datasets_library(origin)
    stamp = digest(file_stamp(Path(entry["filename"]) for entry in table.cache_files), table._fingerprint, column)
    pictures = table.select_columns([column])
    if isinstance(pictures.features[column], library.Image):
        pictures = pictures.cast_column(column, library.Image(decode=False))
    return [PictureInTable(pictures, origin, stamp, folder, row) for row in range(len(table))]
