"""What `sample` writes: one .osz with a difficulty for each seed and star rating, and an image of plots."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from lightning_diffusion.cache.locks import exclusive
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.files.atomic import portable_name
from lightning_diffusion.files.images import save_png
from lightning_diffusion.recipes.osufusion.audio import audio_bytes, read_audio, spectrogram
from lightning_diffusion.recipes.osufusion.audio_files import as_vorbis, playable_ending
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Beatmap
from lightning_diffusion.recipes.osufusion.beatmaps.correcting import at_rating, thinned
from lightning_diffusion.recipes.osufusion.beatmaps.decoding import decode, onset_times
from lightning_diffusion.recipes.osufusion.beatmaps.polishing import polished
from lightning_diffusion.recipes.osufusion.beatmaps.reading import beatmap_text, read_beatmap
from lightning_diffusion.recipes.osufusion.beatmaps.tempo import PLACEHOLDER, lag_behind
from lightning_diffusion.recipes.osufusion.beatmaps.writing import CREATOR, write_beatmap
from lightning_diffusion.recipes.osufusion.judging import Generate
from lightning_diffusion.recipes.osufusion.plots import plot
from lightning_diffusion.recipes.osufusion.sampling import OsuFusionSampling
from lightning_diffusion.recipes.osufusion.set_archive import earlier_files, is_set_of, write_archive
from lightning_diffusion.recipes.osufusion.set_template import given_template, heard_tempos, named
from lightning_diffusion.recipes.osufusion.spread import Tier
from lightning_diffusion.runtime import ranks
from lightning_diffusion.sampling.files import SampleRequest, check_replaceable, finite, save_undecoded

log = logging.getLogger(__name__)

MAX_DIFFICULTIES = 128

_PLOTTED = 4


def write_mapset(
    generate: Generate, request: SampleRequest, sampling: OsuFusionSampling, notes: Mapping[str, str]
) -> None:
    if sampling.audio is None:
        raise UserError("audio is required. Add audio=song.mp3 to the command.")
    if sampling.bpm and sampling.timing:
        raise UserError("Give either bpm= or timing=, not both.")
    if (count := len(request.seeds) * len(sampling.levels)) > MAX_DIFFICULTIES:
        raise UserError(f"seeds and stars name {count:,} difficulties, and a set holds up to {MAX_DIFFICULTIES}.")
    jobs = [(level, seed) for seed in request.seeds for level in sampling.levels]
    song = audio_bytes(sampling.audio)
    features = spectrogram(samples := read_audio(song, sampling.audio))

    def signal_of(job: tuple[Tier, int]) -> np.ndarray:
        return finite(torch.from_numpy(generate(features, job[0].context, job[1]))).numpy()

    if not request.decode:
        paths = [request.path(seed, f"_{level.stars:g}.npy" if level.name else ".npy") for level, seed in jobs]
        check_replaceable(paths)
        for path, signal in zip(paths, ranks.map_items(signal_of, jobs, "Sampling"), strict=True):
            if not ranks.rank():
                save_undecoded(torch.from_numpy(signal), path)
        return

    template, backgrounds = given_template(sampling.timing) if sampling.timing else (Beatmap([], []), {})
    template = named(template, sampling.artist, sampling.title, song, sampling.audio)
    stem = portable_name(
        f"{sampling.artist or template.song.artist_unicode} - {sampling.title or template.song.title_unicode}", 120
    )
    if not (sampling.artist or sampling.title or (request.out / f"{stem}.osz").exists()):
        stem = next((other.stem for other in sorted(request.out.glob("*.osz")) if is_set_of(other, song)), stem)
    path, plot_path = request.out / f"{stem}.osz", request.out / f"{stem}.png"
    earlier_files(path, song)  # It refuses another song's set before any time is spent.
    check_replaceable([plot_path])
    made = ranks.map_items(signal_of, jobs, "Sampling")
    if ranks.rank():
        return

    versions = [level.version(sampling.version, seed) for level, seed in jobs]
    prefix = sampling.version and portable_name(sampling.version, 60)
    names = [f"{stem} ({CREATOR}) [{level.version(prefix, seed)}].osu" for level, seed in jobs]
    with exclusive(path, wait=True):  # Another command may be adding difficulties to the same set.
        files = earlier_files(path, song) | backgrounds
        others = {name: content for name, content in files.items() if name.endswith(".osu") and name not in names}
        if replaced := [version for version, name in zip(versions, names, strict=True) if name in files]:
            log.info("Replacing earlier difficulties: %s.", listing(replaced))
        template = _with_timing(template, others, samples, sampling)
        ending = playable_ending(song)
        template = replace(template, audio=f"{portable_name(sampling.audio.stem)}.{ending or 'ogg'}")
        files[template.audio] = song if ending else files.get(template.audio) or as_vorbis(song, sampling.audio)
        missed = []
        for (level, _), name, version, signal in zip(jobs, names, versions, made, strict=True):
            beatmap, stars = _difficulty(template, level, version, signal, sampling)
            if abs(stars - level.stars) > sampling.allowed_miss:
                missed.append(f"{version} has {stars:.1f} stars, not {level.stars:g}")
            else:
                files[name] = write_beatmap(beatmap).replace("\n", "\r\n").encode(errors="replace")
        if len(missed) < len(jobs):
            write_archive(path, files, song)
    plots = [plot(version, features, [signal]) for version, signal in zip(versions[:_PLOTTED], made, strict=False)]
    save_png(torch.cat(plots, 1), plot_path, {"seed": "several", **notes})
    if len(missed) < len(jobs):
        log.info("Open %s in osu!", path)
    if missed:
        raise UserError(
            f"Even after correction, {listing(missed, 4, '; ')}. Such a difficulty is not written. "
            "Try another seed, a rating that the model was trained on, or a larger stars_tolerance."
        )


def _with_timing(
    template: Beatmap, others: Mapping[str, bytes], samples: np.ndarray, sampling: OsuFusionSampling
) -> Beatmap:
    """Returns the template with its timing set. Unless given, timing and metadata come from the set's `others`.

    If those have no timing either, it is estimated from the audio.
    """
    earlier = {name: read_beatmap(beatmap_text(content, name), name) for name, content in others.items()}
    if earlier and not sampling.timing:
        first = list(earlier.values())[-1]
        template = replace(template, artist=first.artist, title=first.title, song=first.song)
        if first.tempos != [PLACEHOLDER] and sampling.bpm in (None, round(60_000 / first.tempos[0].beat_length, 6)):
            log.info("The timing is that of the set's other difficulties.")
            template = replace(template, tempos=first.tempos)
    template = replace(template, tempos=template.tempos or heard_tempos(samples, sampling.bpm))
    wanted = np.array(template.tempos or [PLACEHOLDER])
    if differing := [
        one.version for one in earlier.values() if len(one.tempos) != len(wanted) or not np.allclose(one.tempos, wanted)
    ]:
        log.warning("These earlier difficulties keep another timing, so sample them again: %s.", listing(differing))
    return template


def _difficulty(
    template: Beatmap, level: Tier, version: str, signal: np.ndarray, sampling: OsuFusionSampling
) -> tuple[Beatmap, float]:
    """Returns the finished map and its star rating."""
    grid = template.tempos if sampling.snap else ()
    lag = lag_behind(onset_times(signal), grid)
    empty = replace(template, tempos=template.tempos or [PLACEHOLDER], settings=level.settings, mode=0, version=version)

    def build(signal: np.ndarray, gap: float) -> Beatmap:
        objects = decode(signal, grid, lag)
        return polished(replace(empty, objects=thinned(objects, grid, gap) if gap else objects), snapped=bool(grid))

    beatmap, stars, before = at_rating(build, signal, level.stars, sampling.allowed_miss)
    if beatmap.objects:
        corrected = "" if stars == before else f", corrected from {before:.2f}"
        log.info("%s: %s objects, %.2f stars%s", version, f"{len(beatmap.objects):,}", stars, corrected)
    else:
        log.warning("%s has no objects. The model may need more training, or this song is unlike its data.", version)
    return beatmap, stars
