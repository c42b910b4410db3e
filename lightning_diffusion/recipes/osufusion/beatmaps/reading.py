"""Reading .osu files of versions 3 to 14 and 128."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.text import decode_text
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import (
    MAX_VELOCITY,
    MIN_VELOCITY,
    Beatmap,
    Difficulty,
    HitObject,
    Song,
    Tempo,
    tempo_at,
)
from lightning_diffusion.recipes.osufusion.beatmaps.curves import Curve, Segment

MAX_BYTES = 2**24

_MAX_ANCHORS, _MAX_SLIDES = 20_000, 9000
_NAMES = "[General] [Difficulty] [TimingPoints] [HitObjects] Mode StackLeniency HPDrainRate CircleSize"
_SPELLINGS = {
    name.lower(): name for name in f"{_NAMES} OverallDifficulty ApproachRate SliderMultiplier SliderTickRate".split()
}
_LARGEST = 2.0**31
_OLD_VERSION_DELAY = 24

T = TypeVar("T")
Lines = list[tuple[int, str]]


def beatmap_text(data: bytes, name: object) -> str:
    """Decodes an .osu file and normalises its spelling and spacing, as rosu-pp rates anything else as an empty map."""
    # In a legacy code page, only the metadata can come out wrong.
    text = decode_text(data, name, "any")
    return "\n".join(map(_tidied, text.lstrip().split("\n")))


def _tidied(line: str) -> str:
    line = line.strip()
    if re.match(r"[-\d]", line):
        return "".join(line.split())
    key, colon, value = line.partition(":")
    return _SPELLINGS.get(key.strip().lower(), key) + colon + value


def read_beatmap(text: str, name: object = "The map") -> Beatmap:
    """Parses the text of an .osu file. Maps of other game modes are returned without objects."""
    header = re.match(r"(?i)\s*osu file format v(\d{1,4})\b", text)
    if not header:
        raise UserError(f'{name} is not a beatmap: it does not begin with "osu file format".')
    sections, delay = _sections(text), _OLD_VERSION_DELAY * (int(header[1]) < 5)

    def parsed(section: str, parse: Callable[[list[str]], T]) -> Iterable[T]:
        for number, line in sections[section]:
            try:
                yield parse([field.strip() for field in line.partition("//")[0].split(",")])
            except (ValueError, IndexError) as error:
                raise UserError(f"{name}: cannot read line {number}: {line[:60]}") from error

    pairs = (line.partition(":") for part in ("general", "metadata", "difficulty") for _, line in sections[part])
    values = {key.strip().lower(): value.strip() for key, _, value in pairs}

    def setting(key: str, default: float) -> float:
        try:
            return _number(values[key.lower()].partition("//")[0]) if values.get(key.lower()) else default
        except ValueError as error:
            raise UserError(f"{name}: {key} is not a number.") from error

    # Among points with the same time, inherited ones come last, and so win.
    points = sorted(parsed("timingpoints", lambda fields: _timing_point(fields, delay)), key=lambda p: (p[0], not p[2]))
    tempos, od = [tempo for _, _, tempo in points if tempo], setting("OverallDifficulty", 5)
    multiplier, mode = min(max(setting("SliderMultiplier", 1.4), 0.4), 3.6), int(setting("Mode", 0))

    def speed(time: float) -> float:
        """Returns the slider speed at `time`, in pixels per millisecond."""
        place = bisect_right(points, time, key=lambda point: point[0])
        beat_length = tempo_at(tempos, time).beat_length if tempos else 1000
        return 100 * multiplier * (points[place - 1][1] if place else 1) / beat_length

    objects = [] if mode else parsed("hitobjects", lambda fields: _hit_object(fields, delay, speed))
    audio, artist, title, version = (values.get(key, "") for key in ("audiofilename", "artist", "title", "version"))
    return Beatmap(
        sorted(objects, key=lambda item: item.start),
        tempos,
        Difficulty(setting("CircleSize", 5), setting("ApproachRate", od), od, setting("HPDrainRate", 5)),
        mode,
        audio,
        artist,
        title,
        version,
        _song(values, sections, delay),
        multiplier,
    )


def _song(values: dict[str, str], sections: dict[str, Lines], delay: int) -> Song:
    """Returns the set's shared metadata. Training needs none of it, so what cannot be read is left out."""
    points = (line.partition("//")[0].replace(" ", "").split(",") for _, line in sections["timingpoints"])
    effects = [
        (_number(row[0]), row[6:7] == ["0"], row[7:8] != [] and row[7].endswith(tuple("13579"))) for row in points
    ]
    states = {round(time) + delay: is_kiai for time, _, is_kiai in sorted(effects, key=lambda effect: effect[:2])}
    kiai = [
        (time, now)
        for (time, now), before in zip(states.items(), [False, *states.values()], strict=False)
        if now != before
    ]
    backgrounds = (
        re.match(r'(?i)(?:0|background) *,[^,]*, *(?:"(.+?)"|([^,"]+))', line) for _, line in sections["events"]
    )
    preview = re.match(r"\d{1,9}", values.get("previewtime", ""))
    artist, title, source, tags = (values.get(key, "") for key in ("artistunicode", "titleunicode", "source", "tags"))
    background = next((match[1] or match[2] for match in backgrounds if match), "")
    return Song(artist, title, source, tags, int(preview[0]) + delay if preview else -1, kiai, background)


def _sections(text: str) -> dict[str, Lines]:
    sections: dict[str, Lines] = defaultdict(list)
    section = ""
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if re.fullmatch(r"\[\w+\]", line):
            section = line[1:-1].lower()
        elif line and not line.startswith("//"):
            sections[section].append((number, line))
    return sections


def _number(text: str) -> float:
    """Parses a number and clamps it to ±2³¹, since trick maps hold values up to the largest float."""
    if math.isnan(value := float(text)):
        raise ValueError(text)
    return min(max(value, -_LARGEST), _LARGEST)


def _timing_point(fields: Sequence[str], delay: int) -> tuple[float, float, Tempo | None]:
    """Returns the point's time, the slider velocity from then on, and its tempo if it sets one."""
    time, length = _number(fields[0]) + delay, float(fields[1])
    velocity = min(max(-100 / length, MIN_VELOCITY), MAX_VELOCITY) if length < 0 else 1.0
    if length < 0 or math.isnan(length) or fields[6:7] == ["0"]:
        return time, velocity, None
    meter = int(_number(fields[2])) if len(fields) > 2 and fields[2] else 4
    return time, 1.0, Tempo(time, min(max(length, 6), 60_000), meter if meter > 0 else 4)  # the game's bounds


def _hit_object(fields: Sequence[str], delay: int, speed: Callable[[float], float]) -> HitObject:
    x, y, time, bits = _number(fields[0]), _number(fields[1]), _number(fields[2]) + delay, int(fields[3])
    circle = HitObject("circle", time, time, (x, y), bool(bits & 4))
    if bits & 1:
        return circle
    if bits & 2:
        segments, slides = _segments(circle.position, fields[5]), max(1, int(fields[6]))
        if slides > _MAX_SLIDES:
            raise ValueError(slides)
        length = (max(0, _number(fields[7])) if len(fields) > 7 and fields[7] else 0) or Curve(segments).length
        end = time + slides * length / speed(time)
        return replace(circle, kind="slider", end=end, segments=segments, length=length, slides=slides)
    if bits & 8:
        return HitObject("spinner", time, max(time, _number(fields[5]) + delay), new_combo=circle.new_combo)
    raise ValueError(bits)


def _segments(head: tuple[float, float], text: str) -> list[Segment]:
    """Parses a slider's path into segments.

    From version 128, a further curve letter begins a new segment at the next anchor, where the previous segment ends.
    """
    first, *words = text.upper().split("|")
    if not re.fullmatch(r"[CLP]|B\d?", first) or len(words) > _MAX_ANCHORS:
        raise ValueError(first)
    segments, pending = [(first, [head])], None
    for word in filter(None, words):
        if re.fullmatch(r"[CLP]|B\d?", word):
            pending = word
            continue
        x, y = map(_number, word.split(":"))
        segments[-1][1].append((x, y))
        if pending:
            segments.append((pending, [(x, y)]))
            pending = None
    return [(kind, np.array(anchors)) for kind, anchors in segments]
