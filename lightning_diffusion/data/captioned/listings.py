"""The files in which a TOML subset lists its images with their captions.

musubi-tuner's `image_jsonl_file` has a path, a caption and any references on each line. kohya's `metadata_file` is one
JSON object, from each image's name or path to its `caption` and its `tags`.
"""

from collections.abc import Iterator
from pathlib import Path

from lightning_diffusion.data.captioned.kohya_toml import Subset
from lightning_diffusion.data.captioned.metadata import MAX_BYTES, Row, json_rows, reference_names
from lightning_diffusion.data.captioned.records import ReaderOptions, Record, as_captions
from lightning_diffusion.data.pictures import PictureFile
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import IMAGE_SUFFIXES
from lightning_diffusion.files.folders import names_under, with_suffix_in, without_suffix
from lightning_diffusion.files.text import parse_json, read_bytes


def read_listing(subset: Subset, path: Path, reading: ReaderOptions) -> list[Record]:
    is_jsonl = subset.is_musubi or path.suffix.lower() == ".jsonl"
    rows = json_rows(path, reading, ["image_path", "file_name"]) if is_jsonl else _kohya_rows(path, reading)
    # kohya's names have no ending.
    pictures = [] if is_jsonl else with_suffix_in(names_under(subset.folder), IMAGE_SUFFIXES)
    by_stem, records = {without_suffix(name): name for name in pictures}, []

    def located(name: str) -> PictureFile:
        given = Path(name.strip().replace("\\", "/"))
        places = [subset.folder / given, path.parent / given, given, subset.folder / given.name]
        found = by_stem.get(str(places[0])) or next((str(one) for one in places if one.is_file()), str(places[0]))
        return PictureFile(found)

    for row in rows:
        if not isinstance(row.name, str) or not row.name.strip() or "\0" in row.name:
            raise UserError(f"{row.place} has no image_path.")
        captions = as_captions(row.caption, row.place) or as_captions(subset.class_tokens, row.place)
        references = tuple(map(located, reference_names(row)))
        records.append(Record(located(row.name), captions, subset.repeats, references=references))
    return records


def _kohya_rows(path: Path, reading: ReaderOptions) -> Iterator[Row]:
    entries = parse_json(reading.decode(read_bytes(path, MAX_BYTES), path).encode(), path)
    if not (entries and isinstance(entries, dict) and all(isinstance(entry, dict) for entry in entries.values())):
        raise UserError(f'{path} is not an object such as {{"image name": {{"caption": ..., "tags": ...}}}}.')
    for name, entry in entries.items():
        place = f"{path}, entry {name}"
        yield Row(
            place,
            name,
            ", ".join([*as_captions(entry.get("caption"), place), *as_captions(entry.get("tags"), place)]),
        )
