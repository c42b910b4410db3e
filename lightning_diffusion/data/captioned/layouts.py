"""Detecting the layout of a captioned dataset, and reading its records."""

import io
import re
from pathlib import Path

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.captioned.folder import read_folder
from lightning_diffusion.data.captioned.records import Found, ReaderOptions, Record
from lightning_diffusion.data.captioned.shards import read_shards
from lightning_diffusion.data.captioned.tables import read_dataset, read_parquet
from lightning_diffusion.data.labelled.digits import DIGIT_NAMES, open_digits
from lightning_diffusion.data.pictures import PictureBytes
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.decoding import IMAGE_SUFFIXES
from lightning_diffusion.files.folders import is_validation, names_under, with_suffix_in
from lightning_diffusion.files.images import to_image


def find_records(root: Path | None, reading: ReaderOptions, key: str = "data.root") -> Found:
    if root is None:
        return _digits()
    if not root.exists():
        # `data/photos` is likelier a mistyped folder than a hub id when `data` is one.
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", root.as_posix()) and not root.parent.is_dir():
            return read_dataset(root, reading)
        raise UserError(f"{key}={root} does not exist.")
    if (root / "dataset_dict.json").is_file() or ((root / "state.json").is_file() and any(root.glob("*.arrow"))):
        return read_dataset(root, reading)
    names = list(names_under(root)) if root.is_dir() else []
    if any(with_suffix_in(names, IMAGE_SUFFIXES)):
        return read_folder(root, names, reading)

    for suffix in (".tar", ".parquet"):
        if root.is_dir():
            paths = list(map(Path, with_suffix_in(names, [suffix])))
        else:
            paths = [root] if root.suffix.lower() == suffix else []
        val = [path for path in paths if is_validation(path.relative_to(root))]
        train, val = ([path for path in paths if path not in val], val) if val != paths else (paths, [])
        if train and suffix == ".tar":
            return Found("WebDataset", read_shards(train, reading), read_shards(val, reading))
        if train:
            return read_parquet(train, val, reading)
    raise UserError(f"{key}={root} has no pictures, .tar shards or .parquet files.")


def _digits() -> Found:
    """Returns the built-in digits with captions, enlarged to 16 px because the miniature autoencoder halves them."""
    source, records = open_digits().train, []
    for index, label in enumerate(source.labels):
        file = io.BytesIO()
        to_image(source.read(index).repeat(2, 1).repeat(2, 2)).save(file, "BMP")
        picture = PictureBytes(source.name(index), digest(file.getvalue()), file.getvalue())
        records.append(Record(picture, (f"the digit {DIGIT_NAMES[label]}", f"a handwritten {DIGIT_NAMES[label]}")))
    return Found("built-in digits", records)
