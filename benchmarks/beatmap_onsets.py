"""Whether OsuFusion learns rhythm on real maps, whose audio is rendered: a drum at each object, over distractors.

`render` writes a Songs folder. After `prepare` and `train`, `baseline` scores librosa on the run's held-out songs.
"""

import argparse
import re
import statistics
from pathlib import Path

import numpy as np

from benchmarks.beatmap_round_trip import read_maps
from lightning_diffusion import OsuFusionData, load_model
from lightning_diffusion.config.build import build
from lightning_diffusion.recipes.osufusion.audio import HOP, RATE, read_audio
from lightning_diffusion.recipes.osufusion.beatmaps.decoding import onset_times
from lightning_diffusion.recipes.osufusion.beatmaps.reading import beatmap_text
from lightning_diffusion.recipes.osufusion.data.examples import arrays_of_map
from lightning_diffusion.recipes.osufusion.data.generated import render_audio, wav_bytes
from lightning_diffusion.recipes.osufusion.scores import matches, onset_f1


def render(maps: Path, songs: Path, without: list[str]) -> None:
    for seed, (name, beatmap) in enumerate(read_maps(maps).items()):
        if not any(part in name for part in without):
            (folder := songs / Path(name).stem).mkdir(parents=True)
            text = re.sub(r"(?m)^AudioFilename.*\n", "", beatmap_text((maps / name).read_bytes(), name))
            (folder / name).write_text(f"{text}\n[General]\nAudioFilename: song.wav\n", "utf-8")
            seconds = max(item.end for item in beatmap.objects) / 1000 + 2
            (folder / "song.wav").write_bytes(wav_bytes(render_audio(beatmap.objects, beatmap.tempos, seed, seconds)))


def baseline(run: Path, songs: Path) -> dict[str, float]:
    """F1 at ±25 ms by song, after removing the median lag, which takes knowing the answer."""
    import librosa

    scores = {}
    for entry in build(load_model(run).run.config.data, OsuFusionData, "data").entries[1]:
        samples, truth = read_audio(songs / entry.path.parent.name / "song.wav"), onset_times(arrays_of_map(entry)[0])
        found = 1000 * librosa.onset.onset_detect(y=samples, sr=RATE, hop_length=HOP, units="time")
        lag = np.median([found[i] - truth[j] for i, j in matches(found, truth, 50)])
        scores[entry.path.parent.name] = onset_f1(found - lag, truth)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["render", "baseline"])
    parser.add_argument("source", type=Path, help="a folder of .osu files, or the run")
    parser.add_argument("songs", type=Path)
    parser.add_argument("--without", nargs="*", default=[], help="parts of the names of maps to leave out")
    options = parser.parse_args()
    if options.action == "render":
        render(options.source, options.songs, options.without)
    else:
        scores = baseline(options.source, options.songs)
        print(
            "".join(f"{score:.3f}  {name}\n" for name, score in scores.items())
            + f"{statistics.fmean(scores.values()):.3f}  mean"
        )


if __name__ == "__main__":
    main()
