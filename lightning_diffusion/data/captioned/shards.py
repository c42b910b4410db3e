"""WebDataset shards of images and captions, indexed once and then read at random."""

import io
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_diffusion.cache.hashing import Arrays, cached, digest, file_stamp
from lightning_diffusion.data.captioned.columns import caption_column
from lightning_diffusion.data.captioned.records import ReaderOptions, Record, as_captions
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.archives import tar_members
from lightning_diffusion.files.decoding import IMAGE_SUFFIXES, Decoding, open_image
from lightning_diffusion.files.text import check_size
from lightning_diffusion.runtime.threads import map_in_threads


@dataclass(frozen=True)
class PictureInShard:
    shard: Path
    shard_stamp: str
    member: str
    offset: int
    size: int

    @property
    def name(self) -> str:
        return f"{self.member} in {self.shard}"

    @property
    def stamp(self) -> str:
        return digest(self.shard_stamp, self.offset)

    def open(self, decoding: Decoding) -> Image.Image:
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            return open_image(io.BytesIO(file.read(self.size)), self.name, decoding)


def read_shards(paths: Sequence[Path], reading: ReaderOptions) -> list[Record]:
    def records(path: Path) -> list[Record]:
        stamp = file_stamp([path])
        rows = json.loads(
            cached("captioned-shard-2", digest(stamp, reading), lambda: _index(path, reading))["rows"].tobytes()
        )
        return [Record(PictureInShard(path, stamp, *place), tuple(captions)) for *place, captions in rows]

    return [record for shard in map_in_threads(records, paths, "Indexing shards") for record in shard]


def _index(path: Path, reading: ReaderOptions) -> Arrays:
    """Lists each example's image and captions. Members whose paths match up to the name's first dot are one example."""
    pictures: dict[str, tuple[str, int, int]] = {}
    texts: dict[str, dict[str, str]] = defaultdict(dict)
    for name, member, read in tar_members(path):
        key, suffix = str(name.with_name(name.name.partition(".")[0])), name.suffix.lower()
        if suffix in IMAGE_SUFFIXES:
            if key in pictures:
                raise UserError(f"{path} has two pictures for one example: {pictures[key][0]} and {member.name}.")
            pictures[key] = (member.name, member.offset_data, member.size)
        elif suffix in (".txt", ".caption", ".json"):
            check_size(member.size, 2**24, place := f"{member.name} in {path}")
            texts[key][suffix] = reading.decode(read(), place)
    rows = [[*found, _captions(texts[key], reading, f"{key}.json in {path}")] for key, found in pictures.items()]
    return {"rows": np.frombuffer(json.dumps(rows).encode(), np.uint8)}


def _captions(texts: dict[str, str], reading: ReaderOptions, origin: str) -> tuple[str, ...]:
    plain = texts.get(".txt", texts.get(".caption"))
    if ".json" not in texts or (plain is not None and not reading.caption_column):
        return reading.lines(plain or "")
    try:
        fields = dict(json.loads(texts[".json"], parse_int=str, parse_float=str))
    except (ValueError, TypeError) as error:
        raise UserError(f"{origin} is not a JSON object.") from error
    try:
        key = caption_column(fields, reading, origin)
    except UserError:
        return ()  # It is listed with the other missing captions.
    return as_captions(fields[key], origin)
