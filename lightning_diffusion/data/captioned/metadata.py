"""`metadata.jsonl`, `.csv` and `.parquet`: a `file_name` and a caption on each row."""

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
from typing import Any

from lightning_diffusion.data.captioned.records import (
    ReaderOptions,
    Record,
    as_captions,
    column_name,
    find_column,
)
from lightning_diffusion.data.pictures import PictureFile
from lightning_diffusion.errors import UserError, first_line, missing_extra
from lightning_diffusion.files.folders import prefix_of
from lightning_diffusion.files.text import read_bytes

SUFFIXES = (".jsonl", ".csv", ".parquet")

MAX_BYTES = 2**32
_OUTSIDE = re.compile(r"/|\.\.(/|$)|[A-Za-z]:/")

# Where the row is, its file name, and its caption or captions.
Row = tuple[str, Any, Any]


def read_metadata(tables: Sequence[Path], pictures: Sequence[str], reading: ReaderOptions) -> dict[str, Record]:
    """Returns the tables' records by image path. A table's rows for the same image pool their captions.

    `pictures` are the image files on disk.
    """
    alike: dict[str, list[str]] = defaultdict(list)
    for picture in pictures:
        alike[_folded(picture)].append(picture)
    return {name: record for table in tables for name, record in _records(table, alike, reading).items()}


def _records(path: Path, alike: Mapping[str, Sequence[str]], reading: ReaderOptions) -> dict[str, Record]:
    readers: dict[str, Callable[[Path, ReaderOptions], Iterator[Row]]] = {
        ".jsonl": json_rows,
        ".csv": _csv_rows,
        ".parquet": _parquet_rows,
    }
    records: dict[str, Record] = {}
    prefix = prefix_of(path.parent)
    for place, name, value in readers[path.suffix.lower()](path, reading):
        if not isinstance(name, str) or not name.strip():
            raise UserError(f"{place} has no file_name.")
        relative = posixpath.normpath(name.strip().replace("\\", "/"))
        if _OUTSIDE.match(relative) or "\0" in relative:
            raise UserError(f"{place}: {name} lies outside the folder. Give paths relative to the metadata file.")
        picture = prefix + relative.replace("/", os.sep)
        # Windows and macOS would find the file in another letter case or Unicode form.
        if len(matches := alike.get(_folded(picture), [])) == 1:
            picture = matches[0]
        record = records.setdefault(picture, Record(PictureFile(picture), ()))
        record.captions += as_captions(value, place)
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
    file_key = column_name(find_column(columns, file_columns, path))
    caption_key = column_name(reading.caption_key(columns, path))
    return ((place, row.get(file_key), row.get(caption_key)) for place, row, _ in rows)


def _csv_rows(path: Path, reading: ReaderOptions) -> Iterator[Row]:
    lines = io.StringIO(reading.decode(read_bytes(path, MAX_BYTES), path)).readlines()
    start, separator, header = _find_header(lines, path)
    file_at = header.index(find_column(header, ["file_name"], path))
    caption_at = header.index(reading.caption_key(header, path))
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            place = f"{path} line {start + 1 + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(f"{place} has more cells than the header. Put quotes around text with {separator!r}.")
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells[: len(header)]] != header:
                cells += [""] * len(header)
                yield place, cells[file_at], cells[caption_at]
    except csv.Error as error:
        raise UserError(f"{path} line {start + 1 + reader.line_num} has a stray or unclosed quote: {error}.") from error


def _find_header(lines: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """Returns the line index, separator and cells of the first row with a `file_name` cell. Titles may precede it."""
    for number, line in enumerate(lines[:50]):
        for separator in ",;\t|":
            cells = [
                cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            ]
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) > 1 and "filename" in map(column_name, cells):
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
    keys = find_column(table.column_names, ["file_name"], path), reading.caption_key(table.column_names, path)
    for number, (name, value) in enumerate(zip(*(table[key].to_pylist() for key in keys), strict=True), 1):
        if name or value:
            yield f"{path} row {number}", name, value
