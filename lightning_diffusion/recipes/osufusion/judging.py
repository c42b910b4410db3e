"""Comparing generated maps with held-out ones."""

from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from lightning_diffusion.recipes.osufusion.audio import SILENCE
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Beatmap
from lightning_diffusion.recipes.osufusion.beatmaps.decoding import decode, onset_times
from lightning_diffusion.recipes.osufusion.beatmaps.rating import from_context, rate
from lightning_diffusion.recipes.osufusion.beatmaps.tempo import PLACEHOLDER
from lightning_diffusion.recipes.osufusion.beatmaps.writing import write_beatmap
from lightning_diffusion.recipes.osufusion.data.dataset import MapEntry
from lightning_diffusion.recipes.osufusion.data.examples import arrays_of_map, features_of
from lightning_diffusion.recipes.osufusion.plots import plot
from lightning_diffusion.recipes.osufusion.scores import onset_f1
from lightning_diffusion.runtime import ranks

# Generates a signal from a spectrogram, a context and a seed.
Generate = Callable[[np.ndarray, np.ndarray, int], np.ndarray]

EXCERPT_FRAMES = 2048


def judge_excerpts(generate: Generate, entries: Sequence[MapEntry], frames: int) -> tuple[float, Tensor]:
    """Generates the middle of each map, and returns the mean onset F1 and the stacked plots.

    All excerpts have one length, since sharded ranks must make equally many forward passes.
    """

    def judge(entry: MapEntry) -> tuple[float, Tensor]:
        (truth, context), start = arrays_of_map(entry), max(0, (entry.frames - frames) // 2)
        truth, features = truth[:, start : start + frames], features_of(entry)[:, start : start + frames]
        padded = np.pad(features, ((0, 0), (0, frames - features.shape[1])), constant_values=SILENCE)
        signal = generate(padded, context, 0)[:, : features.shape[1]]
        image = plot(
            f"{entry.path.parent.name}/{entry.path.name}",
            features,
            [signal, truth],
            start,
        )
        return onset_f1(onset_times(signal), onset_times(truth)), image

    scores, images = zip(*ranks.map_items(judge, entries), strict=True)
    return fmean(scores), torch.cat(images, 1)


def judge_songs(generate: Generate, entries: Sequence[MapEntry], seeds: Sequence[int]) -> dict[str, float]:
    """Returns mean scores over whole maps, each generated with its own settings and stars, and left unsnapped."""
    import rosu_pp_py

    def judge(job: tuple[MapEntry, int]) -> dict[str, float]:
        entry, seed = job
        truth, context = arrays_of_map(entry)
        signal, (settings, stars) = generate(features_of(entry), context, seed), from_context(context)
        wanted, objects = onset_times(truth), decode(np.nan_to_num(signal))
        text = write_beatmap(Beatmap(objects, [PLACEHOLDER], settings))
        achieved = rate(text)[1]
        scores = {
            **{f"onset_f1_{tolerance}ms": onset_f1(onset_times(signal), wanted, tolerance) for tolerance in (25, 50)},
            **{"stars_requested": stars, "stars_achieved": achieved, "stars_error": abs(achieved - stars)},
            "parsed": float(rosu_pp_py.Beatmap(content=text).n_objects == len(objects)),
        }
        place = entries.index(entry)
        if other := next((e for e in [*entries[place:], *entries[:place]] if e.song != entry.song), None):
            wrong = features_of(other).take(range(entry.frames), 1, mode="wrap")
            scores["onset_f1_25ms_wrong_audio"] = onset_f1(onset_times(generate(wrong, context, seed)), wanted)
        return scores

    results = ranks.map_items(judge, [(entry, seed) for entry in entries for seed in seeds], "Scoring")
    return {**{name: fmean(result[name] for result in results) for name in results[0]}, "count": len(results)}
