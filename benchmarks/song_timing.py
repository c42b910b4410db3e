"""How often the tempo and the downbeat of real songs are estimated as their mappers wrote them."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lightning_diffusion.recipes.osufusion.audio import read_audio
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Beatmap, Tempo, tempo_at
from lightning_diffusion.recipes.osufusion.beatmaps.reading import read_beatmap
from lightning_diffusion.recipes.osufusion.data.sets import find_sets, open_set
from lightning_diffusion.recipes.osufusion.timing.estimation import Timing, estimate_timing


def real_songs(folder: Path) -> Iterator[tuple[str, Beatmap, np.ndarray]]:
    """Yields each set's name, its map with the most objects, and its audio."""
    for path in find_sets(folder):
        with open_set(path) as files:
            maps = (read_beatmap(files.text(name)) for name in files.maps())
            beatmap = max(maps, key=lambda one: (one.mode == 0, len(one.objects)))
            if audio := files.find([beatmap.audio]):
                yield path.stem, beatmap, read_audio(files.read(audio))


def errors(found: Tempo, truth: Sequence[Tempo]) -> tuple[float, float]:
    """Returns the ratio of the tempos, and the milliseconds from the nearest of the map's downbeats."""
    true = tempo_at(truth, found.time + 25)
    bar = true.beat_length * true.meter
    return true.beat_length / found.beat_length, (found.time - true.time + bar / 2) % bar - bar / 2


def is_steady(tempos: Sequence[Tempo]) -> bool:
    return all(abs(tempo.beat_length / tempos[0].beat_length - 1) < 1e-4 for tempo in tempos)


def verdicts(timing: Timing, truth: Sequence[Tempo], end: float) -> dict[str, bool]:
    found, times = timing.tempos, np.arange(truth[0].time, end, 250)
    ratio, miss = errors(found[0], truth)
    share = np.mean([abs(tempo_at(found, t).beat_length / tempo_at(truth, t).beat_length - 1) < 0.005 for t in times])
    is_right = abs(ratio - 1) < 0.001 and len(found) == 1 if is_steady(truth) else share > 0.9
    return {
        "songs": True,
        "tempo right": bool(is_right),
        "downbeat right": abs(miss) <= 15,
        "both right": bool(is_right) and abs(miss) <= 15,
        "several timing points": len(found) > 1,
        "wrong tempo without a warning": not is_right and not any("tempo" in doubt for doubt in timing.doubts),
        "warned of the tempo": any("tempo" in doubt for doubt in timing.doubts),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("songs", type=Path, help="a folder of beatmap sets")
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for name, beatmap, samples in real_songs(parser.parse_args().songs):
        timing = estimate_timing(samples)
        ratio, miss = errors(timing.tempos[0], beatmap.tempos)
        kind = "one tempo" if is_steady(beatmap.tempos) else "several tempos"
        totals[kind].update(
            {key: int(value) for key, value in verdicts(timing, beatmap.tempos, len(samples) / 22.05).items()}
        )
        print(f"{name} ({kind}): ×{ratio:.4f}, {miss:+.0f} ms. {timing} {timing.doubts}")
    for kind, counts in totals.items():
        print(f"{kind}: {dict(counts)}")


if __name__ == "__main__":
    main()
