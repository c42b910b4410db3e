"""`metadata.jsonl`, `.csv` and `.parquet`: a `file_name`, a caption and any references on each row."""

import csv
import io
import json
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_diffusion.data.captioned.columns import RESULT_COLUMNS, column_name, find_columns
from lightning_diffusion.data.captioned.records import ReaderOptions, Record, as_captions
from lightning_diffusion.data.pictures import PictureFile
from lightning_diffusion.errors import UserError, first_line, missing_extra
from lightning_diffusion.files.folders import prefix_of
from lightning_diffusion.files.text import read_bytes

SUFFIXES = (".jsonl", ".csv", ".parquet")

MAX_BYTES = 2**32
_OUTSIDE = re.compile(r"/|\.\.(/|$)|[A-Za-z]:/")


class Row(NamedTuple):
    place: str
    name: Any  # of the image's file
    caption: Any  # or a list of captions
    references: Sequence[Any] = ()  # file names, of which any may be blank


def reference_names(row: Row) -> list[str]:
    cells = [name for cell in row.references for name in (cell if isinstance(cell, list) else [cell]) if name]
    if not all(isinstance(name, str) and "\0" not in name for name in cells):
        raise UserError(f"{row.place}: a reference must be the name of a file.")
    return [name.strip() for name in cells if name.strip()]


def read_metadata(tables: Sequence[Path], pictures: Sequence[str], reading: ReaderOptions) -> list[Record]:
    """Returns a record for each image of the tables, and one without a caption for each other of `pictures`.

    `pictures` are the image files on disk. A table's rows for the same image and references pool their captions.
    """
    alike: dict[str, list[str]] = defaultdict(list)
    for picture in pictures:
        alike[_folded(picture)].append(picture)
    listed = {key: record for table in tables for key, record in _records(table, alike, reading).items()}
    named = {name for key in listed for name in key}
    return [*listed.values(), *(Record(PictureFile(name), ()) for name in pictures if name not in named)]


def _records(path: Path, alike: Mapping[str, Sequence[str]], reading: ReaderOptions) -> dict[tuple[str, ...], Record]:
    readers: dict[str, Callable[[Path, ReaderOptions], Iterator[Row]]] = {
        ".jsonl": json_rows,
        ".csv": _csv_rows,
        ".parquet": _parquet_rows,
    }
    records: dict[tuple[str, ...], Record] = {}
    prefix = prefix_of(path.parent)

    def located(name: str, place: str) -> str:
        relative = posixpath.normpath(name.strip().replace("\\", "/"))
        if _OUTSIDE.match(relative) or "\0" in relative:
            raise UserError(f"{place}: {name} lies outside the folder. Give paths relative to the metadata file.")
        picture = prefix + relative.replace("/", os.sep)
        # Windows and macOS would find the file in another letter case or Unicode form.
        return matches[0] if len(matches := alike.get(_folded(picture), [])) == 1 else picture

    for row in readers[path.suffix.lower()](path, reading):
        if not isinstance(row.name, str) or not row.name.strip():
            raise UserError(f"{row.place} has no file_name.")
        names = tuple(located(name, row.place) for name in (row.name, *reference_names(row)))
        picture, *references = map(PictureFile, names)
        record = records.setdefault(names, Record(picture, (), references=tuple(references)))
        record.captions += as_captions(row.caption, row.place)
    return records


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def json_rows(path: Path, reading: ReaderOptions, file_columns: Sequence[str] = ("file_name",)) -> Iterator[Row]:
    text = reading.decode(read_bytes(path, MAX_BYTES), path)
    decoder, gap = json.JSONDecoder(parse_int=str, parse_float=str, strict=False), re.compile(r"[\s,]*")
    position, line, rows = 0, 1, []
    # Value by value, so that indented objects and one enclosing array read as well as lines do.
    while (start := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} line {line} is not valid JSON: {getattr(error, 'msg', 'too deep')}.") from error
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                raise UserError(f'{path} line {line} is not an object such as {{"file_name": ..., "text": ...}}.')
            if any(row.values()):
                rows.append((f"{path} line {line}", {column_name(key): cell for key, cell in row.items()}, row))
        line += text.count("\n", start, position)
    if not rows:
        raise UserError(f"{path} is empty.")
    columns = {column_name(key): key for _, _, row in rows for key in row}.values()
    found = find_columns(columns, file_columns, reading, path)
    image, caption, *references = map(column_name, (found.image, found.caption, *found.references))
    return (Row(place, row.get(image), row.get(caption), list(map(row.get, references))) for place, row, _ in rows)


def _csv_rows(path: Path, reading: ReaderOptions) -> Iterator[Row]:
    lines = io.StringIO(reading.decode(read_bytes(path, MAX_BYTES), path)).readlines()
    start, separator, header = _find_header(lines, reading, path)
    found = find_columns(header, ["file_name"], reading, path)
    file_at, caption_at, *references_at = map(header.index, (found.image, found.caption, *found.references))
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            place = f"{path} line {start + 1 + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(f"{place} has more cells than the header. Put quotes around text with {separator!r}.")
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells[: len(header)]] != header:
                cells += [""] * len(header)
                yield Row(place, cells[file_at], cells[caption_at], [cells[at] for at in references_at])
    except csv.Error as error:
        raise UserError(f"{path} line {start + 1 + reader.line_num} has a stray or unclosed quote: {error}.") from error


def _find_header(lines: Sequence[str], reading: ReaderOptions, path: Path) -> tuple[int, str, list[str]]:
    """Returns the line index, separator and cells of the first row that names the images. Titles may precede it."""
    images = set(map(column_name, ("file_name", reading.image_column, *RESULT_COLUMNS)))
    for number, line in enumerate(lines[:50]):
        for separator in ",;\t|":
            cells = [
                cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            ]
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) > 1 and images.intersection(map(column_name, cells)):
                return number, separator, cells
    raise UserError(f"{path} has no header row with file_name and a caption column, such as `file_name,text`.")


def _parquet_rows(path: Path, reading: ReaderOptions) -> Iterator[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise missing_extra(str(path), "datasets") from error
    try:
        table = parquet.read_table(path)
    except (ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from error
    found = find_columns(table.column_names, ["file_name"], reading, path)
    columns = (table[key].to_pylist() for key in (found.image, found.caption, *found.references))
    for number, (name, caption, *references) in enumerate(zip(*columns, strict=True), 1):
        if name or caption:
            yield Row(f"{path} row {number}", name, caption, references)
