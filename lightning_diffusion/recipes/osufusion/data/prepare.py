"""Converting a Songs folder or .osz archives to upstream OsuFusion's dataset layout."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.data.prepared import PreparedSet
from lightning_diffusion.errors import UserError, as_problem, listing
from lightning_diffusion.files.atomic import (
    WriteError,
    atomic_file,
    portable_name,
    write_text,
)
from lightning_diffusion.files.partial import remove_partial_files
from lightning_diffusion.files.text import read_json
from lightning_diffusion.recipes.osufusion.audio import FRAME_MS, read_audio, require_osu_libraries, spectrogram
from lightning_diffusion.recipes.osufusion.beatmaps.encoding import encode
from lightning_diffusion.recipes.osufusion.beatmaps.rating import context_of, rate
from lightning_diffusion.recipes.osufusion.beatmaps.reading import read_beatmap
from lightning_diffusion.recipes.osufusion.data.dataset import NOTES, SUFFIX, MapsMarker, Skipped, read_features
from lightning_diffusion.recipes.osufusion.data.sets import BeatmapSet, find_sets, open_set
from lightning_diffusion.recipes.osufusion.mp3 import mended
from lightning_diffusion.runtime.threads import map_in_threads

log = logging.getLogger(__name__)

# Reasons for leaving out a map that has nothing wrong with it.
UNSUITED = ("other game mode", "no objects")

_LATE_MS = 1000  # A last object may fall just after the audio.
_MODES = {1: "taiko", 2: "catch", 3: "mania"}


class _UnusableError(UserError):
    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail)
        self.reason = reason


def prepare_songs(source: Path, out: Path, threads: int | None = None) -> tuple[int, list[Skipped]]:
    """Converts the sets of `source` into `out`, and returns the number of maps prepared and a list of the skipped."""
    require_osu_libraries()
    if not source.exists():
        raise UserError(f"source={source} does not exist.")
    if not (sets := find_sets(source)):
        raise UserError(f"source={source} has no .osu, .osz or .olz files.")
    prepared = PreparedSet(out / NOTES, MapsMarker)
    names = _distinct({path: _set_name(path, source) for path in sets})
    notes = MapsMarker(complete=False, rosu_pp_py=version("rosu-pp-py"), librosa=version("librosa"))

    with prepared:
        prepared.mark(notes)
        results = map_in_threads(lambda path: list(_convert_set(path, out / names[path])), sets, "Preparing", threads)
        outcomes = [outcome for result in results for outcome in result]
        notes.complete, notes.skipped = True, [outcome for outcome in outcomes if outcome]
        prepared.mark(notes)
    return outcomes.count(None), notes.skipped


def report(count: int, skipped: list[Skipped], out: Path) -> None:
    if skipped:
        reasons = ", ".join(
            f"{reason}: {n:,}" for reason, n in Counter(entry.reason for entry in skipped).most_common()
        )
        lines = [f"{entry.file}: {entry.reason}{f' ({entry.detail})' if entry.detail else ''}" for entry in skipped]
        log.warning(
            "Left out %s (%s). %s lists all:\n  %s", f"{len(skipped):,}", reasons, NOTES, listing(lines, 30, "\n  ")
        )
    if not count:
        raise UserError("There is no osu!standard map with objects and audio to prepare.")
    log.info("Prepared %s maps in %s", f"{count:,}", out)


def _set_name(path: Path, source: Path) -> str:
    parts = path.relative_to(source).parts if path != source else (path.resolve().name,)
    return "/".join(map(portable_name, [*parts[:-1], parts[-1] if path.is_dir() else Path(parts[-1]).stem]))


def _distinct(names: dict[Any, str]) -> dict[Any, str]:
    """Returns the names, with a hash of the key appended to those that collide on a case-insensitive file system."""
    counts = Counter(name.casefold() for name in names.values())
    return {
        key: f"{name}-{digest(str(key))[:6]}" if counts[name.casefold()] > 1 else name for key, name in names.items()
    }


def _convert_set(path: Path, folder: Path) -> Iterator[Skipped | None]:
    """Converts one set, yielding None for each map that is now in the dataset and a `Skipped` for each failure."""
    try:
        with open_set(path) as files:
            outputs = _Outputs(files, folder)
            stems = _distinct({name: portable_name(name.stem) for name in files.maps()})
            if not stems:
                raise UserError("It holds no .osu file.")
            remove_partial_files(folder)
            for name, stem in stems.items():
                try:
                    _convert_map(files, name, outputs, f"{stem}{SUFFIX}")
                    yield None
                except WriteError:
                    raise
                except UserError as error:
                    reason = getattr(error, "reason", "unreadable map")
                    yield Skipped(
                        file=_printable(path / name.name), reason=reason, detail=_printable(as_problem(error))
                    )
            outputs.remove_others()
    except WriteError:
        raise
    except UserError as error:
        yield Skipped(file=_printable(path), reason="unreadable set", detail=_printable(as_problem(error)))


def _printable(value: object) -> str:
    return str(value).encode(errors="replace").decode()


class _Outputs:
    """A set's files in the dataset, with a hash of what each was made from."""

    def __init__(self, files: BeatmapSet, folder: Path) -> None:
        self.files, self.folder, self._ledger = files, folder, folder / ".sources.json"
        self._sources: dict[str, str] = read_json(self._ledger) if self._ledger.is_file() else {}
        self._wanted: set[str] = set()
        self._songs: dict[PurePosixPath, tuple[str, int] | UserError] = {}

    def make(self, name: str, source: str, arrays: Callable[[], dict[str, np.ndarray]]) -> None:
        if self._sources.get(name) != source or not (self.folder / name).is_file():
            made = arrays()
            with atomic_file(self.folder / name) as file:
                np.savez_compressed(file, allow_pickle=False, **made)
            self._sources[name] = source
            write_text(self._ledger, json.dumps(self._sources))
        self._wanted.add(name)

    def remove_others(self) -> None:
        """Deletes outputs that earlier runs made from files that the set no longer has, or can no longer use."""
        for path in self.folder.rglob("*.npz"):
            if path.relative_to(self.folder).as_posix() in self._sources.keys() - self._wanted:
                path.unlink()

    def song(self, audio: PurePosixPath) -> tuple[str, int]:
        """Returns the spectrogram's file name and frame count, and computes it only if it is missing or stale."""
        if audio not in self._songs:
            name = portable_name("_".join([*audio.parent.parts, audio.stem, audio.suffix[1:]])) + "/spec.npz"
            try:
                data = self.files.read(audio)
                lost = mended(data)[1]  # Spectrograms that lack those samples must be made again.
                self.make(
                    name,
                    digest(data, lost) if lost else digest(data),
                    lambda: {"a": spectrogram(read_audio(data, audio))},
                )
                self._songs[audio] = name, read_features(self.folder / name).shape[1]
            except WriteError:
                raise
            except UserError as error:
                self._songs[audio] = _UnusableError("unusable audio", as_problem(error))
        if isinstance(result := self._songs[audio], UserError):
            raise result
        return result


def _convert_map(files: BeatmapSet, name: PurePosixPath, outputs: _Outputs, target: str) -> None:
    text = files.text(name)
    beatmap = read_beatmap(text, name.name)
    if beatmap.mode:
        raise _UnusableError("other game mode", _MODES.get(beatmap.mode, str(beatmap.mode)))
    if not beatmap.objects:
        raise _UnusableError("no objects")
    parts = [part for part in re.split(r"[\\/]", beatmap.audio) if part not in ("", ".")]
    if not (audio := files.find([*name.parent.parts, *parts]) if parts else None):
        raise _UnusableError("missing audio", beatmap.audio or "the map names none")
    song, frames = outputs.song(audio)
    if late := sum(item.start > frames * FRAME_MS + _LATE_MS for item in beatmap.objects):
        raise _UnusableError("unusable audio", f"{audio} ends before {late:,} of the map's objects")

    def arrays() -> dict[str, np.ndarray]:
        return {
            "x": encode(beatmap.objects, frames),
            "c": context_of(*rate(text, name.name)),
            "spec_path": np.array(song),
        }

    outputs.make(target, digest(text, song, frames), arrays)
