"""The built-in data: generated maps, and audio rendered for any map."""

import io
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lightning_diffusion.cache.folders import shared_folder
from lightning_diffusion.diffusion.randomness import ExampleRandom, example_keys
from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.recipes.osufusion.audio import RATE, require_osu_libraries
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import (
    FIELD,
    Beatmap,
    Difficulty,
    HitObject,
    Tempo,
    tempo_at,
)
from lightning_diffusion.recipes.osufusion.beatmaps.curves import Curve
from lightning_diffusion.recipes.osufusion.beatmaps.writing import write_beatmap
from lightning_diffusion.recipes.osufusion.data.prepare import prepare_songs

SONGS, SECONDS = 30, 24


def built_in_songs() -> Path:
    require_osu_libraries()

    def fill(out: Path) -> None:
        with tempfile.TemporaryDirectory() as songs:
            for number in range(SONGS):
                write_generated_set(number, Path(songs, f"song {number:02d}"))
            prepare_songs(Path(songs), out)

    return shared_folder(cache_folder() / "osufusion-songs-1", fill)


def write_generated_set(number: int, folder: Path, seconds: float = SECONDS) -> None:
    beatmap = generated_map(number, seconds)
    folder.mkdir(parents=True)
    (folder / "map.osu").write_text(write_beatmap(beatmap), "utf-8")
    (folder / beatmap.audio).write_bytes(wav_bytes(render_audio(beatmap.objects, beatmap.tempos, number, seconds)))


def _draws(seed: int, purpose: str) -> ExampleRandom:
    return ExampleRandom(example_keys(seed, purpose, torch.zeros(1, dtype=torch.int64)))


def generated_map(seed: int, seconds: float = SECONDS) -> Beatmap:
    """Returns a random map of circles and curved sliders on a grid of quarter beats, along a wandering path."""
    rows = iter(_draws(seed, "map").uniform("map", int(20 * seconds), 5)[0].double().numpy())
    pace, phase, density, size, _ = next(rows)
    tempo = Tempo(round(300 + 400 * phase), 60_000 / round(120 + 90 * pace))
    time, position, heading, objects = tempo.time, np.array(FIELD) / 2, 0.0, []
    while time < 1000 * (seconds - 1.5):
        gap_draw, kind, turn, bend, combo = next(rows)
        beats = (0.25, 0.5, 0.5, 0.5, 1, 1, 1, 2)[int(8 * gap_draw ** (0.6 + density))]
        heading += 3 * (turn - 0.5)
        step = np.array([np.cos(heading), np.sin(heading)]) * (60 + 120 * density) * min(beats, 1)
        goal = np.abs((position + step + FIELD) % (2 * np.array(FIELD)) - FIELD).round()
        goal = np.where(goal == position, goal + 1, goal)
        if beats >= 1 and kind < 0.5:
            segments = [
                ("B", np.array([position, (position + goal) / 2 + (bend - 0.5) * step[::-1] * (1, -1), goal]).round())
            ]
            end = time + (beats - 0.5) * tempo.beat_length
            objects.append(
                HitObject("slider", time, end, tuple(position), combo < 0.2, segments, Curve(segments).length)
            )
        else:
            objects.append(HitObject("circle", time, time, tuple(position), combo < 0.2))
        time, position = time + beats * tempo.beat_length, goal
    settings = Difficulty(round(3 + 2 * size, 1), round(7 + 3 * density, 1), round(6 + 3 * density, 1), 5)
    return Beatmap(objects, [tempo], settings, 0, "song.wav", "lightning_diffusion", f"Song {seed}", "Generated")


def render_audio(objects: Sequence[HitObject], tempos: Sequence[Tempo], seed: int, seconds: float) -> np.ndarray:
    """Renders a drum hit at each object, over noise, ticks and plucked notes that keep the beat but ignore the map."""
    random, count = _draws(seed, "audio"), int(seconds * RATE)
    noise, (pitch, key) = random.normal("noise", count)[0].numpy(), random.uniform("timbre", 2)[0].tolist()
    samples, t = 0.004 * noise.astype(float), np.arange(RATE // 3) / RATE

    def add(time: float, sound: np.ndarray) -> None:
        if 0 <= (start := round(time * RATE / 1000)) < count:
            samples[start : start + len(sound)] += sound[: count - start]

    body = np.sin(2 * np.pi * (110 + 110 * pitch) * t * (1 + np.exp(-t / 0.01)))
    drum, tick = (
        (0.3 * body + 0.1 * noise[: len(t)]) * np.exp(-t / 0.025),
        np.diff(noise[: len(t) + 1]) * np.exp(-t / 0.008),
    )
    for item, loudness in zip(objects, random.uniform("loudness", len(objects))[0].tolist(), strict=True):
        add(item.start, (0.5 + 0.5 * loudness) * drum)
    time = tempos[0].time
    for ticks, plucks, note in random.uniform("backing", int(20 * seconds), 3)[0].tolist():
        if ticks < 0.6:
            add(time, 0.05 * tick)
        if plucks < 0.4:
            phase = 2 * np.pi * 220 * 2 ** (key + int(24 * note) / 12) * t
            add(time, 0.1 * (np.sin(phase) + 0.4 * np.sin(2 * phase)) * np.exp(-t / 0.06))
        time += max(50, tempo_at(tempos, time).beat_length / 2)
    return samples.clip(-1, 1).astype(np.float32)


def wav_bytes(samples: np.ndarray) -> bytes:
    import soundfile

    soundfile.write(buffer := io.BytesIO(), samples, RATE, format="WAV")
    return buffer.getvalue()
