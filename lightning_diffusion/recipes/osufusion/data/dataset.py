"""Reading upstream OsuFusion's dataset layout: a `.map.npz` for each difficulty, which names its song's `spec.npz`."""

import json
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, cast

import numpy as np
from pydantic import BaseModel

from lightning_diffusion.cache.fault_lists import report_problems
from lightning_diffusion.cache.hashing import digest, file_stamp
from lightning_diffusion.data.cached_map import Finding, cached_map
from lightning_diffusion.data.history import History
from lightning_diffusion.data.prepared import read_versioned
from lightning_diffusion.errors import UserError, as_problem, first_line
from lightning_diffusion.files.folders import files_under
from lightning_diffusion.recipes.osufusion.audio import BINS

SUFFIX, NOTES = ".map.npz", "osufusion.json"

_MAX_UNPACKED_BYTES = 2**30


class Skipped(BaseModel):
    file: str
    reason: str
    detail: str = ""


class MapsMarker(BaseModel):
    format: Literal["lightning_diffusion.osufusion"] = "lightning_diffusion.osufusion"
    format_version: Literal[1] = 1
    complete: bool
    rosu_pp_py: str
    librosa: str
    skipped: list[Skipped] = []


@dataclass(frozen=True)
class MapEntry:
    path: Path
    song_path: Path
    frames: int
    content: str
    song: str  # a hash of the spectrogram, so that sets with the same audio count as one song


def _read(path: Path, *names: str) -> list[np.ndarray]:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as file:
            if sum(member.file_size for member in cast(zipfile.ZipFile, file.zip).infolist()) > _MAX_UNPACKED_BYTES:
                raise ValueError("it unpacks to more than 1 GB")
            return [file[name] for name in names]
    except (OSError, ValueError, KeyError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from error


def _checked(array: np.ndarray, rows: int, dimensions: int, name: str, path: Path) -> np.ndarray:
    if array.dtype.kind not in "fiu" or array.ndim != dimensions or len(array) != rows or not array.size:
        raise UserError(f"{path}: {name} has shape {array.shape} and type {array.dtype}, not {rows} rows of numbers.")
    if not np.isfinite(array).all():
        raise UserError(f"{path}: {name} has values that are not finite.")
    return array.astype(np.float32)


def read_features(path: Path) -> np.ndarray:
    return _checked(_read(path, "a")[0], BINS, 2, "a", path)


def read_map(path: Path) -> tuple[np.ndarray, np.ndarray, Path]:
    """Returns a map's signal, its conditioning vector and the path of its spectrogram."""
    signal, context, song = _read(path, "x", "c", "spec_path")
    name = song.item().decode() if song.dtype.kind == "S" else str(song)
    return _checked(signal, 6, 2, "x", path), _checked(context, 5, 1, "c", path), path.parent / name.replace("\\", "/")


def find_entries(root: Path, skip: bool, key: str = "data.root", history: History | None = None) -> list[MapEntry]:
    """Returns every map below `root`. Each is checked once, and again when it or a file of its song has changed."""
    if not root.is_dir():
        raise UserError(f"{key}={root} is not a folder.")
    if (notes := read_versioned(root / NOTES, MapsMarker)) and not notes.complete:
        raise UserError(f"{root} is only partly prepared. Run the same `prepare` command again.")
    files = list(files_under(root, [".npz"]))
    if not (paths := [path for path in files if path.name.lower().endswith(SUFFIX)]):
        raise UserError(
            f"{key}={root} has no {SUFFIX} files. To make them from a Songs folder or .osz archives, run: "
            "lightning-diffusion prepare recipe=osufusion source=... out=..."
        )
    findings = _check_maps(root, paths, files)
    report_problems([finding for finding in findings if isinstance(finding, str)], len(paths), "maps", skip)
    entries = [
        _entry(str(path), *json.loads(finding))
        for path, finding in zip(paths, findings, strict=True)
        if isinstance(finding, bytes)
    ]
    return (history or History()).complete("maps", entries, _row, _entry)


def _row(entry: MapEntry) -> tuple[object, ...]:
    folder, song = entry.path.parent, entry.song_path
    relative = song.relative_to(folder) if song.is_relative_to(folder) else song
    return str(entry.path), str(relative), entry.frames, entry.content, entry.song


def _entry(name: str, song_path: str, frames: int, content: str, song: str) -> MapEntry:
    return MapEntry(Path(name), Path(name).parent / song_path, frames, content, song)


def _check_maps(root: Path, paths: Sequence[Path], files: Sequence[Path]) -> list[Finding]:
    @cache
    def song_facts(path: Path) -> tuple[int, str]:
        features = read_features(path)
        return features.shape[1], digest(features)

    def inspect(path: Path) -> bytes:
        try:
            signal, context, song_path = read_map(path)
            frames, song = song_facts(song_path)
        except UserError as error:
            problem = as_problem(error)
            raise UserError(problem if str(path) in problem else f"{path}: {problem}") from error
        if frames != signal.shape[1]:
            raise UserError(f"{path} has {signal.shape[1]:,} frames, and its spectrogram has {frames:,}.")
        return json.dumps(_row(MapEntry(path, song_path, frames, digest(signal, context), song))[1:]).encode()

    # Which song a map names is known only once it is read. It is below the map's folder, or else could be any.
    songs = sorted(set(files) - set(paths))
    below: dict[Path, list[Path]] = defaultdict(list)
    for song in songs:
        for folder in song.parents:
            below[folder].append(song)
    all_songs = cache(lambda: file_stamp(songs))
    songs_of = cache(lambda folder: file_stamp(below[folder]) if folder in below else all_songs())

    def stamp(path: Path) -> str:
        return digest(file_stamp([path]), songs_of(path.parent))

    return cached_map(digest("maps", str(root.absolute())), paths, stamp, inspect, "Checking maps")[1]
