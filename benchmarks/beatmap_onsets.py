"""librosa's onset detector against real maps: the baseline for the onset F1 of `evaluate reference=<prepared>`."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.song_timing import real_songs
from lightning_diffusion.recipes.osufusion.audio import HOP, RATE
from lightning_diffusion.recipes.osufusion.beatmaps.decoding import onset_times
from lightning_diffusion.recipes.osufusion.data.dataset import MapEntry, find_entries
from lightning_diffusion.recipes.osufusion.data.examples import arrays_of_map
from lightning_diffusion.recipes.osufusion.scores import onset_f1

_LAGS_MS = range(0, 81, 4)


def baseline(songs: Path, entries: Sequence[MapEntry]) -> dict[str, float]:
    """Returns the mean F1 at ±25 ms over the maps. Choosing a lag takes the answer, which helps the detector."""
    import librosa

    maps = defaultdict(list)
    for entry in entries:
        maps[entry.path.parent.name].append(onset_times(arrays_of_map(entry)[0]))
    scores = []  # for each map, at each lag
    for name, _, samples in real_songs(songs):
        found = 1000 * librosa.onset.onset_detect(y=samples, sr=RATE, hop_length=HOP, units="time")
        scores += [[onset_f1(found - lag, truth) for lag in _LAGS_MS] for truth in maps[name]]
    return {
        "maps": len(scores),
        "as it is": statistics.fmean(row[0] for row in scores),
        "less the best lag for all songs": float(np.mean(scores, 0).max()),
        "less the best lag for each map": statistics.fmean(map(max, scores)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("songs", type=Path, help="a folder of beatmap sets")
    parser.add_argument("prepared", type=Path, help="what `prepare` made of them")
    options = parser.parse_args()
    print(baseline(options.songs, find_entries(options.prepared, False)))


if __name__ == "__main__":
    main()
