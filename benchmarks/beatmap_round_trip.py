"""How much of a map survives encoding, decoding, writing and reading, and how well its tempo is estimated."""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lightning_diffusion.recipes.osufusion.audio import FRAME_MS
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Beatmap
from lightning_diffusion.recipes.osufusion.beatmaps.decoding import decode, onset_times
from lightning_diffusion.recipes.osufusion.beatmaps.encoding import SLIDER, SUSTAIN, encode
from lightning_diffusion.recipes.osufusion.beatmaps.reading import beatmap_text, read_beatmap
from lightning_diffusion.recipes.osufusion.beatmaps.tempo import PLACEHOLDER, estimate_bpm, tempo_for
from lightning_diffusion.recipes.osufusion.beatmaps.writing import write_beatmap
from lightning_diffusion.recipes.osufusion.scores import matches


@dataclass
class Trip:
    text: str
    # For each object that came back: its error in time, at its head and tail, and whether its slides are right.
    errors: np.ndarray


def read_maps(folder: Path) -> dict[str, Beatmap]:
    maps = {
        path.name: read_beatmap(beatmap_text(path.read_bytes(), path), path) for path in sorted(folder.glob("*.osu"))
    }
    return {name: beatmap for name, beatmap in maps.items() if beatmap.objects}


def signal_of(beatmap: Beatmap) -> np.ndarray:
    return encode(beatmap.objects, int(max(item.end for item in beatmap.objects) / FRAME_MS) + 100)


def round_trip(beatmap: Beatmap, shift: int = 0, tempo: str = "none") -> Trip:
    """An object comes back if one of its kind starts within 10 ms. `shift` delays the two hold channels."""
    signal = signal_of(beatmap)
    signal[[SUSTAIN, SLIDER]] = np.roll(signal[[SUSTAIN, SLIDER]], shift, 1)
    tempos = beatmap.tempos if tempo == "given" else []
    if tempo == "estimated" and (bpm := estimate_bpm(onset_times(signal))):
        tempos = [tempo_for(bpm, onset_times(signal))]
    text = write_beatmap(replace(beatmap, objects=decode(signal, tempos), tempos=tempos or [PLACEHOLDER]))
    again, rows = read_beatmap(text).objects, []
    for kind in ("circle", "slider", "spinner"):
        found, truth = ([item for item in objects if item.kind == kind] for objects in (again, beatmap.objects))
        for i, j in matches([item.start for item in found], [item.start for item in truth], 10):
            a, b = found[i], truth[j]
            tail = np.linalg.norm(a.curve.at(np.ones(1)) - b.curve.at(np.ones(1))) if kind == "slider" else np.nan
            head = np.linalg.norm(np.subtract(a.position, b.position))
            rows.append((a.start - b.start, head, tail, a.slides == b.slides if kind == "slider" else np.nan))
    return Trip(text, np.array(rows, float).reshape(-1, 4))


def single_tempo(beatmap: Beatmap) -> float | None:
    lengths = [tempo.beat_length for tempo in beatmap.tempos]
    return 60_000 / lengths[0] if np.ptp(lengths) < 1e-3 * lengths[0] else None


def is_close(estimate: float | None, truth: float) -> bool:
    return estimate is not None and any(abs(estimate * factor / truth - 1) < 0.01 for factor in (0.5, 1, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", type=Path)
    parser.add_argument("--without", nargs="*", default=[], help="parts of the names of maps to leave out")
    options = parser.parse_args()
    maps = {name: m for name, m in read_maps(options.maps).items() if not any(part in name for part in options.without)}
    total = sum(len(beatmap.objects) for beatmap in maps.values())
    print(f"{len(maps)} maps, {total:,} objects. Positions are the median and the 95th percentile.\n")
    print(
        "| Decoding | Recovered | Mean time error (ms) | Head (px) | Slider tail (px) | Slides right |\n"
        + "|---" * 6
        + "|"
    )
    for name, shift, tempo in (
        ("Unsnapped", 0, "none"),
        ("Holds a frame late", 1, "none"),
        ("Holds a frame early", -1, "none"),
        ("The map's timing points", 0, "given"),
        ("One estimated tempo", 0, "estimated"),
    ):
        times, heads, tails, slides = np.concatenate([round_trip(m, shift, tempo).errors for m in maps.values()]).T
        places = " | ".join("{:.1f} / {:.1f}".format(*np.nanpercentile(x, [50, 95])) for x in (heads, tails))
        print(f"| {name} | {len(times) / total:.2%} | {times.mean():+.2f} | {places} | {np.nanmean(slides):.1%} |")
    steady = {
        name: (estimate_bpm(onset_times(signal_of(m))), bpm) for name, m in maps.items() if (bpm := single_tempo(m))
    }
    wrong = {name: pair for name, pair in steady.items() if not is_close(*pair)}
    print(
        f"\nTempo within 1% (or half, double): {len(steady) - len(wrong)} of {len(steady)} steady maps. {wrong or ''}"
    )


if __name__ == "__main__":
    main()
